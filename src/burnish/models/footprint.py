"""The memory that one device works in, counted from a model's shape. It needs neither that device nor a compilation."""

from collections.abc import Container

import jax.numpy as jnp

from burnish.losses.vocabulary import chunk_size
from burnish.mesh.layout import ways
from burnish.models.model import Model, PretrainingHead, VocabularyHead
from burnish.nn.attention import LONGEST_WHOLE, QUERY_BLOCK, Attention
from burnish.nn.splitting import bytes_a_device
from burnish.nn.transformer import Block, Transformer
from burnish.nn.weights import bytes_in, weights_of


def training_bytes(model: Model, rows: int, width: int, trained: Container[str]) -> int:
    """For the gradient of one micro-batch, whose rows are those of all devices."""
    body, tokens = model.body, rows * width / ways("batch")
    stacks = [each for each in (body.layers, body.encoder) if each is not None]
    kept = [tokens * _kept(body, block, width, layers.causal) for layers in stacks for block in layers.blocks]
    activations = len(kept) * tokens * body.width * 4 + max(kept) if body.remat else sum(kept)
    # One block's weights, gathered, and their gradient before it is added to the rest.
    block = 2 * bytes_in(body.layers.blocks[0]) / ways("mlp") + max(kept) / 2
    head = model.head.words if isinstance(model.head, PretrainingHead) else model.head
    words = body.embeddings.words
    table = bytes_in(words) / ways("vocab")
    if not isinstance(head, VocabularyHead):
        return int(activations + block + table * (words.weight.name in trained))
    copies = 2 * ((head.table or words.weight).name in trained) + (ways("embed") > 1)
    return int(
        activations
        + max(block, copies * table + 4 * min(chunk_size(body.precision), tokens) * words.rows * 4 / ways("vocab"))
    )


def decoding_bytes(model: Model, rows: int, places: int) -> int:
    """For the cache of so many rows, which is copied once, for their logits, and for a narrow copy of the weights."""
    body, size = model.body, jnp.dtype(model.body.precision).itemsize
    cache = sum(2 * each.attention.groups * each.attention.features for each in body.layers.blocks) * places * size
    row = 2 * cache / ways("heads") + 4 * body.embeddings.words.rows * 4 / ways("vocab")
    narrow = bytes_a_device(weights_of(model), model) * size / 4 if rows and size < 4 else 0
    return int(rows / ways("batch") * row + narrow)


def _kept(body: Transformer, block: Block, width: int, causal: bool) -> float:
    """The bytes that a block keeps of each token for its gradient."""
    size, forward = jnp.dtype(body.precision).itemsize, block.feed_forward

    def of_attention(attention: Attention, causal: bool) -> float:
        vectors = (3 * attention.heads + 2 * attention.groups) * attention.features * size
        seen = QUERY_BLOCK if width > LONGEST_WHOLE else width * (0.65 if causal and size == 4 and width >= 256 else 1)
        scores = attention.heads * seen * (4 + (size if attention.dropout or size < 4 else 0))
        return body.width * (4 + size) + (vectors + scores) / ways("heads")

    inner = forward.up.weight.value.shape[0] * size * (3 if forward.gate is None else 4) / ways("mlp")
    across = of_attention(block.cross[0], False) if block.cross else 0
    return of_attention(block.attention, causal) + across + body.width * (4 + size) + inner
