"""The arithmetic of PPO (Schulman et al. 2017), for text and for environments alike."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from burnish.losses.weighted import Weighted


def generalised_advantages(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    ended: ArrayLike,
    discount: float,
    trace_decay: float,
) -> Float[Array, "time ..."]:
    """GAE (Schulman et al. 2016), with time on the first axis.

    `next_values` are of the state that each action led to, before any reset. They count unless it `terminated`.
    Nothing flows back past a step that `ended` its episode, whether by termination or by a time limit.
    """
    errors = jnp.asarray(rewards) + discount * jnp.where(terminated, 0.0, next_values) - values

    def back(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        now = step[0] + jnp.where(step[1], 0.0, discount * trace_decay * later)
        return now, now

    return jax.lax.scan(back, jnp.zeros_like(errors[0]), (errors, jnp.logical_or(ended, terminated)), reverse=True)[1]


def standardise(values: ArrayLike, real: ArrayLike) -> Array:
    """Zero mean and unit deviation over the real cells."""
    centred = jnp.asarray(values) - Weighted.where(real, values).mean
    return jnp.where(real, centred / (jnp.sqrt(Weighted.where(real, centred**2).mean) + 1e-8), 0.0)


def explained_variance(values: ArrayLike, targets: ArrayLike, real: ArrayLike) -> Float[Array, ""]:
    """1 - Var(target - value) / Var(target), and 0 where the targets are all alike."""

    def variance(cells: ArrayLike) -> Array:
        return Weighted.where(real, (cells - Weighted.where(real, cells).mean) ** 2).mean

    spread = variance(targets)
    return jnp.where(spread > 0, 1 - variance(jnp.subtract(targets, values)) / spread, 0.0)


def clipped_objective(
    log_probs: Array, old_log_probs: Array, advantages: Array, clip: float
) -> tuple[Array, dict[str, Array]]:
    """-min(r A, clip(r) A) for each action, where r is its probability over its old one; and what to report of it."""
    log_ratio = log_probs - jax.lax.stop_gradient(old_log_probs)
    ratio, advantages = jnp.exp(log_ratio), jax.lax.stop_gradient(advantages)
    losses = -jnp.minimum(ratio * advantages, jnp.clip(ratio, 1 - clip, 1 + clip) * advantages)
    # r - 1 - log r estimates the KL from the old policy, and is never negative.
    return losses, {"clip_fraction": jnp.where(jnp.abs(ratio - 1) > clip, 1.0, 0.0), "update_kl": ratio - 1 - log_ratio}


@dataclass(frozen=True)
class Values:
    """How a value head's outputs are read: as one number, or as logits over buckets that are centred on zero."""

    buckets: int = 1
    bucket_width: float = 0.04
    optimism: float = 0.0
    """The buckets whose cumulative probability is below this are left out of the mean."""

    @property
    def atoms(self) -> Float[Array, " bucket"]:
        return (jnp.arange(self.buckets) - self.buckets / 2 + 0.5) * self.bucket_width

    def value(self, outputs: Float[Array, "... bucket"]) -> Float[Array, "..."]:
        if self.buckets == 1:
            return outputs[..., 0]
        shares = jax.nn.softmax(outputs)
        if self.optimism:
            # Rounding may leave the total just under the threshold, and the last bucket must stay.
            cumulative = jnp.cumsum(shares, -1)
            shares = jnp.where(cumulative >= jnp.minimum(self.optimism, cumulative[..., -1:]), shares, 0.0)
        return shares @ self.atoms / shares.sum(-1)

    def projected(self, targets: Float[Array, "..."]) -> Float[Array, "... bucket"]:
        """Each target, clipped to the support, split between its two nearest atoms (Bellemare et al. 2017)."""
        place = jnp.clip(targets / self.bucket_width + self.buckets / 2 - 0.5, 0, self.buckets - 1)[..., None]
        return jnp.maximum(1 - jnp.abs(place - jax.lax.broadcast_to_rank(jnp.arange(self.buckets), place.ndim)), 0.0)

    def report(self, values: Array, targets: Array, real: Array) -> dict[str, Array]:
        """How well the values explain the targets, and the share of those that the buckets cannot hold."""
        report = {"explained_variance": explained_variance(values, targets, real)}
        if self.buckets > 1:
            report["clipped_returns"] = Weighted.where(real, jnp.where(abs(targets) > self.atoms[-1], 1.0, 0.0)).mean
        return report

    def losses(self, outputs: Float[Array, "... bucket"], targets: Float[Array, "..."]) -> Float[Array, "..."]:
        if self.buckets == 1:
            return jnp.square(outputs[..., 0] - targets)
        return -(self.projected(targets) * jax.nn.log_softmax(outputs)).sum(-1)
