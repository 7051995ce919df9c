"""What every decoding loop asks of a model."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from burnish.mesh.layout import named
from burnish.models.model import LanguageModel
from burnish.nn.primitives import along_last, project
from burnish.nn.tokens import Tokens
from burnish.nn.transformer import Cache
from burnish.nn.weights import Weight, changed


def narrowed(model: LanguageModel) -> LanguageModel:
    """With the matrices that every step reads in the precision of their products. XLA would round them at each step."""
    body = model.body

    def narrow(weight: Weight) -> Weight:
        return changed(weight, value=weight.value.astype(body.precision)) if weight.value.ndim == 2 else weight

    blocks = jax.tree.map(narrow, body.layers.blocks, is_leaf=lambda node: isinstance(node, Weight))
    head = changed(model.head, table=narrow(model.head.table or body.embeddings.words.weight))
    return changed(model, body=changed(body, layers=changed(body.layers, blocks=blocks)), head=head)


def read_prompts(
    model: LanguageModel, prompts: Int[Array, "prompt time"], lengths: Int[Array, " prompt"], room: int, copies: int
) -> tuple[Float[Array, "row embed"], Cache]:
    """The state after each prompt and a cache for `room` more tokens, in so many rows side by side."""
    count, width = prompts.shape
    # Prompts are padded on the left, so all rows write to one place of the cache. Positions do not count the padding.
    positions = jnp.arange(width)[None, :] - (width - lengths)[:, None]
    tokens = Tokens(prompts, jnp.maximum(positions, 0), (positions >= 0).astype(jnp.int32))
    hidden, cache = model.body.begin(tokens, room)
    if copies == 1:
        return hidden, cache
    return hidden.repeat(copies, axis=0), cache.select(jnp.zeros((count, copies), jnp.int32))


def next_logits(model: LanguageModel, hidden: Float[Array, "row embed"]) -> Float[Array, "row vocab"]:
    """In float32, as a loss has them: rounded to bfloat16, the likeliest tokens would often tie."""
    projection = model.head(model.body, hidden)
    logits = named(project(projection.hidden, projection.table, jnp.float32), "batch", "vocab")
    return logits if projection.bias is None else logits + along_last(projection.bias, logits)
