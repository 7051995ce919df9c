"""Matrix products that have their operands' precision on every kind of device, and in their gradients too."""

from functools import partial
from typing import Any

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


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _widened(indices: str, dtype: DTypeLike, left: Array, right: Array) -> Array:
    return jnp.einsum(indices, left, right, preferred_element_type=dtype)


@_widened.defjvp
def _narrow_slope(indices: str, dtype: DTypeLike, operands: Any, slopes: Any) -> tuple[Array, Array]:
    # Left to JAX, the wide slope would make both of the gradient's products wide.
    slope = jax.jvp(partial(jnp.einsum, indices), operands, slopes)[1]
    return _widened(indices, dtype, *operands), slope.astype(dtype)
