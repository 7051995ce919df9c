"""Losses and returns for learning from rewards."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from burnish.errors import BurnishError
from burnish.losses.sequences import length_mask
from burnish.losses.supervised import cleared, expectation, same_shape
from burnish.losses.weighted import Reduction, Weighted, reduce, spread


def policy_gradient(
    log_probs: ArrayLike,
    advantages: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "token",
) -> Weighted:
    """REINFORCE (Williams 1992): -A log p, with one advantage a token or one a row. No gradient reaches A."""
    log_probs = jnp.asarray(log_probs)
    weight = spread(log_probs.shape, lengths, weights)
    advantages = jax.lax.stop_gradient(spread(log_probs.shape, None, advantages))
    return reduce(-cleared(advantages, weight) * cleared(log_probs, weight), weights=weight, reduction=reduction)


def kl_divergence(
    logits: ArrayLike,
    reference_logits: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "token",
) -> Weighted:
    """Σ p (log p - log q) over the last axis: exact, so whatever was sampled cannot turn it into a bonus."""
    logits, reference_logits = same_shape(logits, reference_logits)
    weight = spread(logits.shape[:-1], lengths, weights)
    log_p = jax.nn.log_softmax(cleared(logits, weight))
    log_q = jax.nn.log_softmax(cleared(reference_logits, weight))
    # The floor only removes rounding error.
    return reduce(jnp.maximum(expectation(jnp.exp(log_p), log_p - log_q), 0.0), weights=weight, reduction=reduction)


def discounted_returns(
    rewards: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    discount: float = 1.0,
    width: int | None = None,
    normalise: bool = False,
) -> Float[Array, "row time"]:
    """Q[t] = r[t] + discount * Q[t + 1], and zero past a row's length.

    Rewards of shape [row] arrive at each row's last token; the result is `width` wide, by default the longest length.
    `normalise` standardises the real tokens' returns and leaves the padding zero.
    """
    rewards = jnp.asarray(rewards, jnp.float32)
    if lengths is not None and np.shape(lengths) != rewards.shape[:1]:
        raise BurnishError(f"{len(rewards)} rows of rewards need as many lengths, but got shape {np.shape(lengths)}.")
    if rewards.ndim == 1:
        if lengths is None:
            raise BurnishError("One reward a row needs lengths, to say at which token it arrives.")
        last = jnp.asarray(lengths)[:, None] - 1
        time = jnp.arange(int(last.max()) + 1 if width is None else width)[None, :]
        rewards = jnp.where(time == jnp.minimum(last, time.shape[1] - 1), rewards[:, None], 0.0)
    real = jnp.ones(rewards.shape, bool) if lengths is None else length_mask(lengths, rewards.shape[1])

    def back(later: Array, reward: Array) -> tuple[Array, Array]:
        now = reward + discount * later
        return now, now

    returns = jax.lax.scan(back, jnp.zeros(len(rewards)), jnp.where(real, rewards, 0.0).T, reverse=True)[1].T
    if normalise:
        centred = returns - Weighted.where(real, returns).mean
        returns = centred / (jnp.sqrt(Weighted.where(real, centred**2).mean) + 1e-8)
    return jnp.where(real, returns, 0.0)
