"""The compiled programs that every decoding loop is made of: the prefill, one step, and a selection of rows.

The loops themselves run on the host, a token at a time. So each step calls the same few programs whatever the depth of
the model, and rows can leave a batch between two steps.
"""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from burnish.data.packing import power_of_two
from burnish.mesh.layout import named, ways
from burnish.mesh.programs import Compiled
from burnish.models.model import LanguageModel
from burnish.transformer.cache import Cache, Choices
from burnish.transformer.tokens import Tokens
from burnish.weights import Flat, Quantised, Weight, changed, map_weights

Logits = Float[Array, "row vocab"]

# Each length of a shared prefix is compiled, so it is rounded down to a multiple of this.
_SHARED_MULTIPLE = 32


def for_decoding(model: LanguageModel) -> Flat:
    """The model with its float32 matrices in the precision of their products. Each step would otherwise round them."""
    body = model.body
    if body.precision == "float32":
        return Flat.of(model)

    def rounded(weight: Weight) -> Weight:
        if isinstance(weight.value, Quantised) or weight.value.ndim != 2 or weight.value.dtype != jnp.float32:
            return weight
        return changed(weight, value=weight.value.astype(body.precision))

    layers = changed(body.layers, blocks=map_weights(rounded, body.layers.blocks))
    # A tied head gets a rounded copy of its own, since the embeddings are still looked up in float32.
    head = changed(model.head, table=rounded(model.head.table_with(body)))
    return Flat.of(changed(model, body=changed(body, layers=layers), head=head))


def padded_width(length: int, narrowest: int, widest_coarse: int) -> int:
    """Each width is compiled, so widths are powers of two. Past `widest_coarse`, one more lies between each two."""
    width = max(narrowest, power_of_two(length))
    if width > widest_coarse and length <= 3 * width // 4:
        return 3 * width // 4
    return width


def shared_length(model: Flat, prompts: Int[np.ndarray, "prompt time"], lengths: Int[np.ndarray, " prompt"]) -> int:
    """How many tokens are worth reading once for all prompts, such as those of a system message and its tools."""
    real = prompts[lengths > 0]
    if model.tree.body.encoder is not None or len(real) <= ways("batch"):
        return 0
    # Each prompt keeps its last token, whose logits are wanted.
    is_shared = (real == real[0]).all(axis=0) & (np.arange(prompts.shape[1]) < lengths[lengths > 0].min() - 1)
    return int(is_shared.argmin()) // _SHARED_MULTIPLE * _SHARED_MULTIPLE


@Compiled
def read_prompts(
    model: Flat,
    prompts: Int[Array, "prompt time"],
    lengths: Int[Array, " prompt"],
    room: int,
    copies: int,
    as_beams: bool = False,
    shared: int = 0,
) -> tuple[Logits, Cache]:
    """The prefill: the logits after each prompt, and a cache with `room` for further tokens.

    A prompt is read once, and then gets `copies` rows side by side, one for each of its samples or beams. Beams never
    leave the batch, so they can share one copy of what an encoder has read. The first `shared` tokens, which all
    prompts have alike, are read once for all of them.
    """
    body = model.tree.body
    count, width = prompts.shape
    source = None
    if body.encoder is not None:
        # The prompt goes to the encoder, and the decoder reads only its start token.
        positions = jnp.broadcast_to(jnp.arange(width), prompts.shape)
        segments = (positions < lengths[:, None]).astype(jnp.int32)
        source = Tokens(prompts, positions, segments)
        prompts = jnp.full((count, 1), body.start_id)
        lengths = jnp.ones_like(lengths)

    capacity = prompts.shape[1] + room
    if shared:
        devices = ways("batch")
        prefixes = jnp.broadcast_to(prompts[:1, :shared], (devices, shared))
        _, cache = body.extend(body.empty_cache(devices, capacity), prefixes, jnp.full(devices, shared))
        cache = cache.select(jnp.zeros((devices, count // devices), jnp.int32))
    else:
        cache = body.empty_cache(count, capacity, source)
    hidden, cache = body.extend(cache, prompts[:, shared:], jnp.maximum(lengths - shared, 0))
    logits = _logits(model.tree, hidden).repeat(copies, axis=0)
    if copies != 1:
        choices = jnp.zeros((count, copies), jnp.int32)
        cache = cache.branch(choices) if as_beams else cache.select(choices)
    return logits, cache


@partial(Compiled, donated=[1])
def read_tokens(
    model: Flat, cache: Cache, tokens: Int[Array, "row *time"], counts: Int[Array, " row"] | None = None
) -> tuple[Logits, Cache]:
    """One step: the logits after one more token in each row, or after the first `counts` of each row's tokens.

    The cache that is passed in is used up.
    """
    if counts is None:
        counts = jnp.ones_like(tokens)
    hidden, cache = model.tree.body.extend(cache, tokens.reshape(len(tokens), -1), counts)
    return _logits(model.tree, hidden), cache


@Compiled
def select_rows(cache: Cache, choices: Choices) -> Cache:
    return cache.select(choices)


def _logits(model: LanguageModel, hidden: Float[Array, "row embed"]) -> Logits:
    logits = model.head(model.body, hidden).logits()
    return named(logits, "batch", "vocab")
