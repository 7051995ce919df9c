"""The Transformer (Vaswani et al. 2017) that the families share. They differ in which parts they fill in.

In bfloat16, only the blocks' products and what lies between them are narrow. The residual stream, norms and softmax
stay in float32.
"""

from operator import getitem
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from burnish.mesh.layout import named
from burnish.nn.attention import Attention, Hidden, KeyValues, Sight
from burnish.nn.noise import dropout
from burnish.nn.positions import DistanceBias
from burnish.nn.primitives import ACTIVATIONS, Linear, Norm, Table
from burnish.nn.tokens import Tokens
from burnish.nn.weights import changed

Precision = Literal["float32", "bfloat16"]
Places = Int[Array, "slot segment"]
"""Tokens, counted through all rows."""
UNLIMITED = 2**30
"""The `max_length` of a model that has no table of positions and states no limit."""


def _at(places: Places, tree: Any) -> Any:
    return jax.tree.map(lambda array: jnp.reshape(array, (-1, *array.shape[2:]))[places], tree)


class FeedForward(eqx.Module):
    up: Linear
    down: Linear
    activation: str = eqx.field(static=True)
    gate: Linear | None = None
    """If given, the activation applies to this, and multiplies `up` (Shazeer 2020)."""
    dropout: float = eqx.field(static=True, default=0.0)

    def __call__(self, hidden: Hidden, tokens: Tokens) -> Hidden:
        activate, inner = ACTIVATIONS[self.activation], self.up(hidden)
        inner = activate(inner) if self.gate is None else activate(self.gate(hidden)) * inner
        return self.down(named(dropout(inner, self.dropout, tokens.keys, self.up.name), "batch", None, "mlp"))


class Block(eqx.Module):
    attention: Attention
    attention_norm: Norm
    feed_forward: FeedForward
    feed_forward_norm: Norm
    norm_first: bool = eqx.field(static=True)
    attention_dropout: float = eqx.field(static=True)
    feed_forward_dropout: float = eqx.field(static=True)
    cross: tuple[Attention, Norm] | None = None
    """Attention to an encoder."""

    def __call__(
        self,
        hidden: Hidden,
        tokens: Tokens,
        sight: Sight,
        past: KeyValues | None = None,
        memory: KeyValues | None = None,
        precision: Precision = "float32",
        places: Places | None = None,
    ) -> tuple[Hidden, KeyValues]:
        """With `places`, only the tokens there get a result, and the rest skip the feed-forward layer."""

        def read(norm: Norm) -> Hidden:
            return (norm(hidden) if self.norm_first else hidden).astype(precision)

        def add(norm: Norm, change: Hidden, rate: float) -> Hidden:
            change = dropout(change.astype(hidden.dtype), rate, tokens.keys, norm.weight.name)
            total = named(hidden + change, "batch", None, None)
            return total if self.norm_first else norm(total)

        attended, present = self.attention(read(self.attention_norm), tokens, sight, past)
        hidden = add(self.attention_norm, attended, self.attention_dropout)
        if self.cross is not None:
            assert tokens.source is not None and memory is not None
            cross, norm = self.cross
            hidden = add(norm, cross.across(read(norm), tokens, tokens.source, memory), self.attention_dropout)
        if places is not None:
            hidden, tokens = _at(places, (hidden, changed(tokens, source=None)))
        fed = self.feed_forward(read(self.feed_forward_norm), tokens)
        return add(self.feed_forward_norm, fed, self.feed_forward_dropout), present


class Embeddings(eqx.Module):
    words: Table
    positions: Table | None = None
    dropout: float = eqx.field(static=True, default=0.0)
    types: Table | None = None
    norm: Norm | None = None
    first_position: int = eqx.field(static=True, default=0)

    def __call__(self, tokens: Tokens) -> Hidden:
        hidden = self.words(tokens.ids)
        if tokens.gains is not None:
            hidden *= tokens.gains[..., None]
        if self.positions is not None:
            hidden += self.positions(tokens.positions + self.first_position)
        if self.types is not None:
            one_type = tokens.types is None or self.types.rows == 1
            hidden += self.types(jnp.zeros_like(tokens.ids) if one_type else jnp.asarray(tokens.types))
        if self.norm is not None:
            hidden = self.norm(hidden)
        return named(dropout(hidden, self.dropout, tokens.keys, self.words.weight.name), "batch", None, None)


class Layers(eqx.Module):
    """An encoder or a decoder."""

    blocks: list[Block]
    causal: bool = eqx.field(static=True)
    final_norm: Norm | None = None
    final_dropout: float = eqx.field(static=True, default=0.0)
    bias: DistanceBias | None = None


class Cache(NamedTuple):
    """What decoding keeps: each block's keys and values at `used` places, and the segment of each place."""

    layers: list[KeyValues]
    segments: Int[Array, "row place"]
    used: Int[Array, ""]
    positions: Int[Array, " row"]
    """Of the next token."""
    source: Tokens | None = None
    memory: list[KeyValues] | None = None
    """With `source`, one row for each prompt."""

    def select(self, choices: Int[Array, "prompt new_row"]) -> "Cache":
        """Gives each prompt new rows, chosen among its own. None then moves to another device."""

        def chosen(array: Array) -> Array:
            own = array.reshape(len(choices), -1, *array.shape[1:])
            return jax.vmap(getitem)(own, choices).reshape(-1, *array.shape[1:])

        layers, segments, positions = jax.tree.map(chosen, (self.layers, self.segments, self.positions))
        return self._replace(layers=layers, segments=segments, positions=positions)


class Transformer(eqx.Module):
    embeddings: Embeddings
    layers: Layers
    max_length: int = eqx.field(static=True)
    encoder: Layers | None = None
    """If given, it reads the tokens' source through the same embeddings, and `layers` attends to it."""
    start_id: int = eqx.field(static=True, default=0)
    """What the decoder behind an encoder reads first."""
    precision: Precision = eqx.field(static=True, default="float32")
    remat: bool = eqx.field(static=True, default=False)
    """Whether the gradient computes each block's activations again, in place of keeping them."""

    @property
    def causal(self) -> bool:
        return self.layers.causal

    @property
    def width(self) -> int:
        return self.embeddings.words.weight.value.shape[1]

    def __call__(self, tokens: Tokens, places: Places | None = None) -> Hidden:
        """The last state of every token, or of those at `places`."""
        return self._run(self.layers, tokens, memory=self._memorise(tokens.source), places=places)[0]

    def begin(self, prompts: Tokens, room: int) -> tuple[Float[Array, "row embed"], Cache]:
        """The state that predicts the first token after prompts padded on the left, and a cache for `room` tokens."""
        source, memory = None, None
        if self.encoder is not None:
            source, memory, ones = prompts, self._memorise(prompts), jnp.ones_like(prompts.ids[:, :1])
            prompts = Tokens(ones * self.start_id, ones * 0, ones)
        rows, places = len(prompts.ids), prompts.ids.shape[1] + room
        layers = [block.attention.empty_cache(rows, places, self.precision) for block in self.layers.blocks]
        nothing = jnp.zeros((rows, places), jnp.int32)
        return self._extend(prompts, Cache(layers, nothing, nothing[0, 0], nothing[:, 0], source, memory))

    def step(self, ids: Int[Array, " row"], cache: Cache) -> tuple[Float[Array, "row embed"], Cache]:
        """Reads one more token in each row."""
        return self._extend(Tokens(ids[:, None], cache.positions[:, None], jnp.ones_like(ids)[:, None]), cache)

    def _extend(self, tokens: Tokens, cache: Cache) -> tuple[Float[Array, "row embed"], Cache]:
        segments = jax.lax.dynamic_update_slice_in_dim(cache.segments, tokens.segments, cache.used, axis=1)
        sight = Sight(Tokens(segments, segments, segments), True, cache.used, self.layers.bias)
        tokens = Tokens(tokens.ids, tokens.positions, tokens.segments, source=cache.source)
        hidden, layers = self._run(self.layers, tokens, sight, cache.layers, cache.memory)
        used, positions = cache.used + tokens.ids.shape[1], tokens.positions[:, -1] + 1
        return hidden[:, -1], cache._replace(layers=layers, segments=segments, used=used, positions=positions)

    def _memorise(self, source: Tokens | None) -> list[KeyValues] | None:
        if self.encoder is None:
            return None
        assert source is not None
        encoded = self._run(self.encoder, source)[0].astype(self.precision)
        return [block.cross[0].memorise(encoded) for block in self.layers.blocks if block.cross]

    def _run(
        self,
        layers: Layers,
        tokens: Tokens,
        sight: Sight | None = None,
        past: list[KeyValues] | None = None,
        memory: list[KeyValues] | None = None,
        places: Places | None = None,
    ) -> tuple[Hidden, list[KeyValues]]:
        sight = sight or Sight(tokens, layers.causal, bias=layers.bias)
        call = eqx.filter_checkpoint(Block.__call__) if self.remat and past is None else Block.__call__
        hidden, present = self.embeddings(tokens), []
        for at, block in enumerate(layers.blocks):
            kept = (past[at] if past else None, memory[at] if memory else None)
            hidden, keys = call(
                block, hidden, tokens, sight, *kept, self.precision, places if at == len(layers.blocks) - 1 else None
            )
            present.append(keys)
        if layers.final_norm is not None:
            noise = tokens.keys if places is None else _at(places, tokens.keys)
            hidden = dropout(layers.final_norm(hidden), layers.final_dropout, noise, "final")
        return hidden, present
