"""A loss or a metric as a sum and a weight, so that parts add up and are divided once."""

from typing import Literal

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from burnish.errors import BurnishError
from burnish.losses.sequences import length_mask

Reduction = Literal["token", "sequence", "none"]


class Weighted(eqx.Module):
    total: Array
    weight: Array

    @staticmethod
    def where(weights: ArrayLike, values: ArrayLike) -> "Weighted":
        """The sum of `values` under a mask or under weights."""
        return reduce(values, weights=weights)

    @property
    def mean(self) -> Array:
        """total / weight, and zero where the weight is zero."""
        empty = self.weight == 0
        return jnp.where(empty, 0.0, self.total / jnp.where(empty, 1.0, self.weight))

    def __add__(self, other: "Weighted") -> "Weighted":
        return Weighted(self.total + other.total, self.weight + other.weight)


def reduce(
    values: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "token",
) -> Weighted:
    """Sums weights * values, and the weights, over everything ("token"), each row ("sequence") or nothing ("none").

    `weights` covers the leading axes of `values`: one a row, or one a token. Values under a zero weight or past a
    row's length are left out, not multiplied by zero, so they may be NaN.

    A row's own weight cancels in its own mean. For a weighted mean of the rows' means, reduce a second time:
    `reduce(rows.mean, weights=sample_weights * (rows.weight > 0))`.
    """
    values = jnp.asarray(values, jnp.float32)
    weight = spread(values.shape, lengths, weights)
    total = jnp.where(weight != 0, values, 0.0) * weight
    axes = {"token": tuple(range(values.ndim)), "sequence": tuple(range(1, values.ndim)), "none": ()}
    if reduction not in axes:
        raise BurnishError(f'reduction must be "token", "sequence" or "none", not {reduction!r}.')
    return Weighted(total.sum(axes[reduction]), weight.sum(axes[reduction]))


def spread(shape: tuple[int, ...], lengths: ArrayLike | None, weights: ArrayLike | None) -> Array:
    """The weight of each cell of an array of `shape`."""
    weight = jnp.ones(shape, jnp.float32)
    if lengths is not None:
        lengths = jnp.asarray(lengths)
        if len(shape) < 2 or lengths.shape != shape[:1]:
            raise BurnishError(f"lengths of shape {lengths.shape} do not give one length a row of shape {shape}.")
        weight = weight * _leading(length_mask(lengths, shape[1]), shape)
    return weight if weights is None else weight * _leading(weights, shape)


def _leading(weights: ArrayLike, shape: tuple[int, ...]) -> Array:
    # NumPy would line weights up with the trailing axes, and silently so when rows equal columns.
    given = jnp.asarray(weights, jnp.float32)
    if given.ndim > len(shape) or any(size not in (1, full) for size, full in zip(given.shape, shape, strict=False)):
        raise BurnishError(f"weights of shape {given.shape} do not match the leading axes of shape {shape}.")
    return given.reshape(given.shape + (1,) * (len(shape) - given.ndim))
