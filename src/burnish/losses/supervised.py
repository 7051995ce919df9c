"""Losses against labels. `lengths`, `weights` and `reduction` mean what they do in `reduce`.

Inputs are cleared where their weight is zero before any arithmetic: masking only the result would still let a NaN
there into the gradient.
"""

from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from burnish.errors import BurnishError
from burnish.losses.weighted import Reduction, Weighted, reduce, spread


def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "token",
    label_smoothing: float = 0.0,
) -> Weighted:
    """-log softmax(logits)[label]. Negative labels are ignored, and nothing is shifted.

    `label_smoothing` spreads that share of the target evenly over all classes (Szegedy et al. 2016).

    A label past the last class is an error. Compiled code cannot raise, so there it gives NaN.
    """
    logits, labels = jnp.asarray(logits), labels if isinstance(labels, jax.Array) else np.asarray(labels)
    if labels.shape != logits.shape[:-1] or not jnp.issubdtype(labels.dtype, jnp.integer):
        raise BurnishError(
            f"Logits of shape {logits.shape} need whole-number labels of shape {logits.shape[:-1]}, "
            f"but got {labels.dtype} of shape {labels.shape}."
        )
    # Labels that are known stay so, although the logits are being traced.
    with nullcontext() if isinstance(labels, jax.core.Tracer) else jax.ensure_compile_time_eval():
        weight = jnp.where(labels >= 0, spread(labels.shape, lengths, weights), 0.0)
        labels = jnp.where(weight != 0, labels, 0)
    if not isinstance(labels, jax.core.Tracer) and (largest := np.asarray(labels).max(initial=0)) >= logits.shape[-1]:
        raise BurnishError(f"Label {largest} is out of range: the logits have {logits.shape[-1]} classes.")
    log_probs = jax.nn.log_softmax(cleared(logits, weight))
    chosen = jnp.take_along_axis(log_probs, labels[..., None], -1, mode="fill", fill_value=jnp.nan)[..., 0]
    if label_smoothing:
        chosen = (1 - label_smoothing) * chosen + label_smoothing * log_probs.mean(-1)
    return reduce(-chosen, weights=weight, reduction=reduction)


def soft_cross_entropy(
    logits: ArrayLike,
    probabilities: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "token",
) -> Weighted:
    """-Σ p log softmax(logits) over the last axis. Gradients reach `probabilities` unless the caller stops them."""
    logits, probabilities = same_shape(logits, probabilities)
    weight = spread(logits.shape[:-1], lengths, weights)
    values = -expectation(cleared(probabilities, weight), jax.nn.log_softmax(cleared(logits, weight)))
    return reduce(values, weights=weight, reduction=reduction)


def sigmoid_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "token",
) -> Weighted:
    """-y log sigmoid(x) - (1 - y) log sigmoid(-x) for each cell. Negative labels are ignored."""
    logits, labels = same_shape(logits, labels)
    weight = jnp.where(labels < 0, 0.0, spread(logits.shape, lengths, weights))
    logits, labels = cleared(logits, weight), cleared(labels, weight)
    values = -labels * jax.nn.log_sigmoid(logits) - (1 - labels) * jax.nn.log_sigmoid(-logits)
    return reduce(values, weights=weight, reduction=reduction)


def entropy(
    logits: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "token",
) -> Weighted:
    """-Σ p log p over the last axis, in nats."""
    logits = jnp.asarray(logits)
    weight = spread(logits.shape[:-1], lengths, weights)
    log_probs = jax.nn.log_softmax(cleared(logits, weight))
    return reduce(-expectation(jnp.exp(log_probs), log_probs), weights=weight, reduction=reduction)


def squared_error(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "token",
) -> Weighted:
    """(prediction - target)² for each cell. Shapes never broadcast, but [n, 1] may meet [n]."""
    predictions, targets = same_shape(predictions, targets)
    weight = spread(predictions.shape, lengths, weights)
    return reduce(jnp.square(cleared(predictions - targets, weight)), weights=weight, reduction=reduction)


def cleared(values: Array, weight: Array) -> Array:
    """`values` in float32, with zeros where the weight, which covers their leading axes, is zero."""
    keep = (weight != 0).reshape(weight.shape + (1,) * (values.ndim - weight.ndim))
    return jnp.where(keep, values.astype(jnp.float32), 0.0)


def expectation(probabilities: Array, values: Array) -> Array:
    """Σ p · value over the last axis, where an impossible outcome may have an infinite value."""
    return jnp.sum(probabilities * jnp.where(probabilities > 0, values, 0.0), axis=-1)


def same_shape(outputs: ArrayLike, targets: ArrayLike) -> tuple[Array, Array]:
    outputs, targets = jnp.asarray(outputs, jnp.float32), jnp.asarray(targets, jnp.float32)
    if outputs.shape not in (targets.shape, (*targets.shape, 1)) and targets.shape != (*outputs.shape, 1):
        raise BurnishError(f"Outputs of shape {outputs.shape} do not match targets of shape {targets.shape}.")
    return outputs, targets.reshape(outputs.shape)
