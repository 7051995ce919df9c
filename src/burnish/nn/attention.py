"""Multi-head attention within segments."""

from functools import partial
from itertools import pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from burnish.mesh.layout import named
from burnish.mesh.products import product
from burnish.nn.noise import drop_by, fold
from burnish.nn.positions import DistanceBias, Rotary
from burnish.nn.primitives import Linear, Norm
from burnish.nn.tokens import Tokens
from burnish.nn.weights import changed

Hidden = Float[Array, "row time embed"]
Heads = Float[Array, "row time head feature"]

# Rows longer than this are attended in blocks of queries, whose scores are computed again for the gradient.
LONGEST_WHOLE = 1024
QUERY_BLOCK = 256
# Up to that length, a causal row is cut into blocks of at least this many queries, which skip the keys after them.
# Only in float32: narrower products are too quick to repay the longer program.
_CAUSAL_BLOCK, _MOST_CAUSAL_BLOCKS = 128, 4


class KeyValues(NamedTuple):
    keys: Float[Array, "row group place feature"]
    values: Float[Array, "row group place feature"]


class Sight(eqx.Module):
    """What the queries look at. Within a segment, a distance between places is one between positions."""

    seen: Tokens
    causal: bool = eqx.field(static=True, default=False)
    start: Array | int = 0
    """The place of the first query."""
    bias: DistanceBias | None = None

    def ahead(self, first: Array | int, count: int) -> Int[Array, "time place"]:
        """Each key's place less that of each of so many queries."""
        return jnp.arange(self.seen.segments.shape[1])[None, :] - (self.start + first + jnp.arange(count))[:, None]

    def visible(
        self, segments: Int[Array, "row time"], first: Array | int = 0, window: int | None = None
    ) -> Bool[Array, "row time place"]:
        later, ahead = segments[:, :, None] - self.seen.segments[:, None, :], self.ahead(first, segments.shape[1])
        visible = later == 0 if self.seen.reach is None else (later >= 0) & (later <= self.seen.reach[:, None, :])
        if self.causal:
            visible &= ahead[None] <= 0
        return visible if window is None else visible & (ahead[None] > -window)


class Attention(eqx.Module):
    inputs: tuple[Linear, ...]
    """Query, key and value projections, or one that gives all three."""
    output: Linear
    heads: int = eqx.field(static=True)
    scale: float = eqx.field(static=True)
    dropout: float = eqx.field(static=True)
    rotary: Rotary | None = None
    norms: tuple[Norm, Norm] | None = None
    """Of each query and each key."""
    window: int | None = eqx.field(static=True, default=None)
    """How many tokens a query sees, itself included."""

    @property
    def features(self) -> int:
        return self.output.weight.value.shape[1] // self.heads

    @property
    def groups(self) -> int:
        """Where there are fewer key heads than query heads, each serves a group (Ainslie et al. 2023)."""
        return self.heads if len(self.inputs) == 1 else self.inputs[1].weight.value.shape[0] // self.features

    def empty_cache(self, rows: int, places: int, dtype: Any) -> KeyValues:
        shape = (rows, self.groups, places, self.features)
        return KeyValues(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))

    def __call__(
        self, hidden: Hidden, tokens: Tokens, sight: Sight, past: KeyValues | None = None
    ) -> tuple[Hidden, KeyValues]:
        projected = [named(linear(hidden), "batch", None, "heads") for linear in self.inputs]
        queries, keys, values = map(self._split, projected if len(projected) == 3 else jnp.split(projected[0], 3, -1))
        if self.norms is not None:
            queries, keys = self.norms[0](queries), self.norms[1](keys)
        if self.rotary is not None:
            queries, keys = self.rotary(queries, tokens.positions), self.rotary(keys, tokens.positions)
        present = KeyValues(keys.swapaxes(1, 2), values.swapaxes(1, 2))
        if past is not None:
            present = jax.tree.map(
                lambda old, new: named(jax.lax.dynamic_update_slice_in_dim(old, new, sight.start, 2), "batch", "heads"),
                past,
                present,
            )
        return self._attend(queries, tokens.segments, tokens.keys, sight, present), present

    def memorise(self, encoded: Hidden) -> KeyValues:
        """An encoder's states, as `across` reads them."""
        return KeyValues(*(self._split(linear(encoded)).swapaxes(1, 2) for linear in self.inputs[1:]))

    def across(self, hidden: Hidden, tokens: Tokens, source: Tokens, memory: KeyValues) -> Hidden:
        """Attention to the source. In decoding, the samples of one prompt share its row of the memory."""
        rows = len(source.segments)
        queries = self._split(self.inputs[0](hidden).reshape(rows, -1, self.heads * self.features))
        segments = tokens.segments.reshape(rows, -1)
        return self._attend(queries, segments, tokens.keys, Sight(source), memory).reshape(hidden.shape)

    def _split(self, projected: Hidden) -> Heads:
        return named(projected.reshape(*projected.shape[:2], -1, self.features), "batch", None, "heads", None)

    def _attend(
        self, queries: Heads, segments: Array, noise: UInt32[Array, "row time"] | None, sight: Sight, seen: KeyValues
    ) -> Hidden:
        rows, time = segments.shape
        if time <= LONGEST_WHOLE:
            triangular = sight.causal and time == seen.keys.shape[2] and queries.dtype == jnp.float32
            count = min(time // _CAUSAL_BLOCK, _MOST_CAUSAL_BLOCKS) if triangular else 1
            if count <= 1:
                return self.output(self._mix(queries, segments, noise, 0, sight, seen))
            parts = []
            for first, end in pairwise(time * at // count for at in range(count + 1)):
                own: tuple[Heads, Array, Any] = jax.tree.map(
                    itemgetter(np.s_[:, first:end]), (queries, segments, noise)
                )
                near = changed(sight, seen=jax.tree.map(itemgetter(np.s_[:, :end]), sight.seen))
                parts.append(self._mix(*own, first, near, jax.tree.map(itemgetter(np.s_[:, :, :end]), seen)))
            return self.output(jnp.concatenate(parts, 1))
        count = -(-time // QUERY_BLOCK)

        def in_blocks(array: Array) -> Array:
            padding = [(0, 0), (0, count * QUERY_BLOCK - time)] + [(0, 0)] * (array.ndim - 2)
            return jnp.pad(array, padding).reshape(rows, count, QUERY_BLOCK, *array.shape[2:]).swapaxes(0, 1)

        blocks = (*jax.tree.map(in_blocks, (queries, segments, noise)), jnp.arange(count) * QUERY_BLOCK)
        mix = partial(self._mix, sight=sight, seen=seen)
        mixed = jax.lax.map(jax.checkpoint(lambda block: mix(*block)), blocks)
        return self.output(mixed.swapaxes(0, 1).reshape(rows, count * QUERY_BLOCK, -1)[:, :time])

    def _mix(
        self, queries: Heads, segments: Array, noise: Array | None, first: Array | int, sight: Sight, seen: KeyValues
    ) -> Hidden:
        (rows, time), (_, groups, places, _) = segments.shape, seen.keys.shape
        grouped = (queries * self.scale).swapaxes(1, 2).reshape(rows, groups, -1, self.features)
        scores = product("rgtf,rgpf->rgtp", grouped, seen.keys, jnp.float32)
        scores = scores.reshape(rows, self.heads, time, places)
        if sight.bias is not None:
            scores += sight.bias(sight.ahead(first, time), sight.causal)[None]
        # A finite floor, so that padding which sees nothing gets no NaN. Added, it costs the gradient nothing.
        scores += jnp.where(sight.visible(segments, first, self.window), 0.0, -1e30)[:, None]
        # The softmax divides last, where there are fewer numbers to divide and to keep.
        shares = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
        totals = shares.sum(-1, keepdims=True)
        if noise is not None and self.dropout:
            noise = fold(noise[:, None, :], self.output.weight.name, jnp.arange(self.heads)[None, :, None])
            shares = drop_by(shares, self.dropout, noise[..., None], sight.seen.positions[:, None, None, :])
        shares = shares.astype(seen.values.dtype).reshape(rows, groups, -1, places)
        mixed = product("rgtp,rgpf->rgtf", shares, seen.values).reshape(rows, self.heads, time, -1)
        return (mixed / totals).astype(mixed.dtype).swapaxes(1, 2).reshape(rows, time, -1)
