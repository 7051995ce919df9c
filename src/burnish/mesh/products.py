"""Matrix products that have their operands' precision on every kind of device."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from burnish.mesh.layout import on_cpu


def product(indices: str, left: Array, right: Array, dtype: DTypeLike | None = None) -> Array:
    """An einsum, whose result may be kept in a wider `dtype`."""
    precision: str | jax.lax.DotAlgorithmPreset | None = None
    if left.dtype == jnp.float32:
        # By default, an accelerator rounds float32 operands to three decimal digits, or fewer.
        precision = jax.config.jax_default_matmul_precision or "highest"  # type: ignore[attr-defined]
    elif left.dtype == jnp.bfloat16 and dtype == jnp.float32 and not on_cpu():
        precision = jax.lax.DotAlgorithmPreset.BF16_BF16_F32  # Or the gradient's products would be wide.
    return jnp.einsum(indices, left, right, precision=precision, preferred_element_type=dtype)
