"""Losses over the scores of queries against replies, and the choice of negatives."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from burnish.losses.weighted import Weighted

Scores = Float[Array, "query reply"]
Cells = Bool[Array, "query reply"]


def in_batch_softmax(logits: Scores, positive: Cells, negative: Cells) -> Weighted:
    """-log of the positive's share among itself and the negatives (Henderson et al. 2017), for each query with one."""
    competing = jnp.where(positive | negative, logits, jnp.finfo(logits.dtype).min)
    return Weighted.where(positive, -jax.nn.log_softmax(competing))


def pairwise_sigmoid(logits: Scores, positive: Cells, negative: Cells) -> Weighted:
    """Binary cross-entropy, as one mean over positive and negative pairs."""
    return Weighted.where(positive | negative, jax.nn.softplus(jnp.where(positive, -logits, logits)))


def highest(priorities: Scores, allowed: Cells, count: int) -> Cells:
    """Each query's `count` allowed replies of highest priority, or all of them if it has fewer."""
    _, chosen = jax.lax.top_k(jnp.where(allowed, priorities, -jnp.inf), min(count, allowed.shape[1]))
    return jnp.zeros_like(allowed).at[jnp.arange(len(allowed))[:, None], chosen].set(True) & allowed


def log_distance_weights(cosines: Scores, dimensions: int) -> Scores:
    """Weights that undo how random points on a sphere crowd at one distance (Wu et al. 2017).

    Distances count as at least 0.5, which caps the weight, and at most that of a right angle, past which a negative
    teaches nothing and the weight would rise again.
    """
    squared = jnp.clip(2 - 2 * cosines, 0.25, 2.0)
    return (2 - dimensions) / 2 * jnp.log(squared) - (dimensions - 3) / 2 * jnp.log1p(-squared / 4)
