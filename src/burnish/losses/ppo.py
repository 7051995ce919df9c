"""The arithmetic of PPO (Schulman et al. 2017), for text and for environments alike."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from burnish.losses.weighted import Weighted

_LEAST_DEVIATION = 1e-8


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
    td_errors = jnp.asarray(rewards) + discount * jnp.where(terminated, 0.0, next_values) - values

    def step_back(later_advantage: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        td_error, ends_episode = step
        advantage = td_error + jnp.where(ends_episode, 0.0, discount * trace_decay * later_advantage)
        return advantage, advantage

    after_the_end = jnp.zeros_like(td_errors[0])
    steps = (td_errors, jnp.logical_or(ended, terminated))
    _, advantages = jax.lax.scan(step_back, after_the_end, steps, reverse=True)
    return advantages


def standardise(values: ArrayLike, real: ArrayLike) -> Array:
    """The values with zero mean and unit deviation over the real cells, and zeros in the others."""
    centred = jnp.asarray(values) - Weighted.where(real, values).mean
    deviation = jnp.sqrt(Weighted.where(real, centred**2).mean)
    return jnp.where(real, centred / (deviation + _LEAST_DEVIATION), 0.0)


def explained_variance(values: ArrayLike, targets: ArrayLike, real: ArrayLike) -> Float[Array, ""]:
    """1 - Var(target - value) / Var(target), and 0 where the targets are all alike."""

    def variance(cells: ArrayLike) -> Array:
        centred = cells - Weighted.where(real, cells).mean
        return Weighted.where(real, centred**2).mean

    target_variance = variance(targets)
    error_variance = variance(jnp.subtract(targets, values))
    return jnp.where(target_variance > 0, 1 - error_variance / target_variance, 0.0)


def clipped_objective(
    log_probs: Array, old_log_probs: Array, advantages: Array, clip: float, clip_high: float | None = None
) -> tuple[Array, dict[str, Array]]:
    """-min(r A, clip(r) A) for each action, where r is its probability over its old one; and what to report of it.

    r is clipped at 1 - `clip`, and at 1 + `clip_high`, which by default is as far from 1.
    """
    clip_high = clip if clip_high is None else clip_high
    log_ratio = log_probs - jax.lax.stop_gradient(old_log_probs)
    ratio = jnp.exp(log_ratio)
    advantages = jax.lax.stop_gradient(advantages)
    unclipped = ratio * advantages
    clipped = jnp.clip(ratio, 1 - clip, 1 + clip_high) * advantages
    losses = -jnp.minimum(unclipped, clipped)
    report = {
        "clip_fraction": jnp.where((1 - ratio > clip) | (ratio - 1 > clip_high), 1.0, 0.0),
        # r - 1 - log r estimates the KL from the old policy, and is never negative.
        "update_kl": ratio - 1 - log_ratio,
    }
    return losses, report


@dataclass(frozen=True)
class ValueSupport:
    """How a value head's outputs are read: as one number, or as logits over buckets that are centred on zero."""

    buckets: int = 1
    bucket_width: float = 0.04
    optimism: float = 0.0
    """The buckets whose cumulative probability is below this are left out of the mean."""

    @property
    def atoms(self) -> Float[Array, " bucket"]:
        """The value that each bucket stands for."""
        return (jnp.arange(self.buckets) - self.buckets / 2 + 0.5) * self.bucket_width

    def value(self, outputs: Float[Array, "... bucket"]) -> Float[Array, "..."]:
        if self.buckets == 1:
            return outputs[..., 0]
        probabilities = jax.nn.softmax(outputs)
        if self.optimism:
            cumulative = jnp.cumsum(probabilities, -1)
            # Rounding may leave the total just under the optimism, and the last bucket must stay.
            threshold = jnp.minimum(self.optimism, cumulative[..., -1:])
            probabilities = jnp.where(cumulative >= threshold, probabilities, 0.0)
        return probabilities @ self.atoms / probabilities.sum(-1)

    def projected(self, targets: Float[Array, "..."]) -> Float[Array, "... bucket"]:
        """Each target, clipped to the support, split between its two nearest atoms (Bellemare et al. 2017)."""
        fractional_bucket = targets / self.bucket_width + self.buckets / 2 - 0.5
        fractional_bucket = jnp.clip(fractional_bucket, 0, self.buckets - 1)[..., None]
        buckets = jax.lax.broadcast_to_rank(jnp.arange(self.buckets), fractional_bucket.ndim)
        return jnp.maximum(1 - jnp.abs(fractional_bucket - buckets), 0.0)

    def report(self, values: Array, targets: Array, real: Array) -> dict[str, Array]:
        """How well the values explain the targets, and the share of those that the buckets cannot hold."""
        report = {"explained_variance": explained_variance(values, targets, real)}
        if self.buckets > 1:
            is_outside = abs(targets) > self.atoms[-1]
            report["clipped_returns"] = Weighted.where(real, jnp.where(is_outside, 1.0, 0.0)).mean
        return report

    def losses(self, outputs: Float[Array, "... bucket"], targets: Float[Array, "..."]) -> Float[Array, "..."]:
        """The squared error of one number, or the cross-entropy of buckets against the projected target."""
        if self.buckets == 1:
            return jnp.square(outputs[..., 0] - targets)
        return -(self.projected(targets) * jax.nn.log_softmax(outputs)).sum(-1)
