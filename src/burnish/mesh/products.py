"""Matrix products that have their operands' precision on every kind of device, and in their gradients too."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array


def product(indices: str, left: Array, right: Array, dtype: DTypeLike | None = None) -> Array:
    """An einsum, whose result may be kept in a wider `dtype`."""
    if left.dtype == jnp.float32:
        # By default, an accelerator rounds float32 operands to three decimal digits, or fewer.
        precision = jax.config.jax_default_matmul_precision or "highest"  # type: ignore[attr-defined]
        return jnp.einsum(indices, left, right, precision=precision, preferred_element_type=dtype)
    return jnp.einsum(indices, left, right) if dtype is None else _widened(indices, dtype, left, right)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _widened(indices: str, dtype: DTypeLike, left: Array, right: Array) -> Array:
    return jnp.einsum(indices, left, right, preferred_element_type=dtype)


def _forward(indices: str, dtype: DTypeLike, left: Array, right: Array) -> tuple[Array, tuple[Array, Array]]:
    return _widened(indices, dtype, left, right), (left, right)


def _backward(indices: str, _: DTypeLike, operands: tuple[Array, Array], slope: Array) -> tuple[Array, Array]:
    # Left to JAX, a wide slope would make both of these products wide.
    narrow, pull = jax.vjp(partial(jnp.einsum, indices), *operands)
    return pull(slope.astype(narrow.dtype))


_widened.defvjp(_forward, _backward)
