"""Position as attention sees it: rotations of queries and keys, or a bias by distance."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from burnish.nn.weights import Weight


class Rotary(eqx.Module):
    """Rotary embeddings (Su et al. 2021). Feature i pairs with feature i + half, as in Hub checkpoints."""

    frequencies: tuple[float, ...] = eqx.field(static=True)
    gain: float = eqx.field(static=True, default=1.0)

    def __call__(
        self, heads: Float[Array, "row time head feature"], positions: Int[Array, "row time"]
    ) -> Float[Array, "row time head feature"]:
        frequencies = np.array(self.frequencies, np.float32).reshape(1, 1, 1, -1)
        angles = positions[:, :, None, None].astype(jnp.float32) * frequencies
        cos, sin = jnp.cos(angles) * self.gain, jnp.sin(angles) * self.gain
        first, second = jnp.split(heads.astype(jnp.float32), 2, axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(heads.dtype)


class DistanceBias(eqx.Module):
    """T5's learnt bias (Raffel et al. 2020): a bucket for each near distance, and logarithmic ones beyond."""

    weight: Weight
    farthest: int = eqx.field(static=True)

    def __call__(self, ahead: Int[Array, "time place"], causal: bool) -> Float[Array, "head time place"]:
        """`ahead` is the key's place less the query's."""
        count = self.weight.value.shape[0]
        side = count if causal else count // 2
        exact = side // 2
        # Found on the host, since a device's logarithm may round across an edge.
        steps = np.log(np.arange(exact, self.farthest + 1, dtype=np.float32) / np.float32(exact))
        far = (steps / np.float32(math.log(self.farthest / exact)) * np.float32(side - exact)).astype(np.int32)
        by_distance = np.concatenate([np.arange(exact), np.minimum(exact + far, side - 1)])
        distance = jnp.maximum(-ahead, 0) if causal else jnp.abs(ahead)
        buckets = jnp.asarray(by_distance)[jnp.minimum(distance, self.farthest)]
        if not causal:
            buckets += jnp.where(ahead > 0, side, 0)
        # A product, because the gradient of a lookup is a scatter, which is slow.
        return jnp.einsum("tpb,bh->htp", jax.nn.one_hot(buckets, count), self.weight.value, precision="highest")
