"""The contrastive loss, which is no sum over micro-batches, brought into the one step (Gao et al. 2021).

Where queries and replies each fit one micro-batch, the step differentiates the loss itself. Otherwise `prepare` embeds
every text, and takes the loss's gradient with respect to the vectors and the scorer. The step then embeds each
micro-batch again, under the same dropout, and pulls that gradient back through the encoder.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from burnish.data.packing import Batch
from burnish.losses import Weighted, contrastive
from burnish.models.embedding import EmbeddingHead, Side, Similarity, Vectors, unit
from burnish.models.model import Model
from burnish.nn.noise import fold, uniform
from burnish.nn.weights import changed
from burnish.tasks.retrieval.settings import RetrievalSettings
from burnish.training.state import MODEL, Loss, Models

TERM = "retrieval_loss"
_QUERIES_AT_ONCE = 32


class Pairing(NamedTuple):
    """Which replies count for each query. The reply of query i is reply i. Padding has no cell."""

    query: Int[Array, " query"]
    """Its number, or -1 for padding."""
    allowed: Bool[Array, "query reply"]
    """The replies that may serve as negatives."""
    given: Bool[Array, "query reply"]
    """Those of them that the query's own row names."""
    key: UInt32[Array, ""]


@dataclass(frozen=True)
class Contrast:
    """The loss as a function of vectors. It scores a few queries at a time."""

    settings: RetrievalSettings

    def __call__(self, similarity: Similarity, queries: Vectors, replies: Vectors, pairing: Pairing) -> Weighted:
        settings, places = self.settings, jnp.arange(len(replies))[None, :]
        scale = settings.scale or similarity.usual_scale
        similarity = similarity.dropped(settings.scorer_dropout, pairing.key)

        def some(vectors: Vectors, query: Array, allowed: Array, given: Array) -> Weighted:
            logits, positive = scale * similarity(vectors, replies), query[:, None] == places
            if settings.loss == "softmax":
                return contrastive.in_batch_softmax(logits, positive, allowed)
            priorities = logits
            if settings.sampling != "hard":
                # The highest of log weight plus Gumbel noise are a draw without replacement.
                priorities = -jnp.log(-jnp.log(uniform(fold(pairing.key, query[:, None], places)) + 2**-26))
            if settings.sampling == "distance":
                priorities += contrastive.log_distance_weights(unit(vectors) @ unit(replies).T, replies.shape[1])
            drawn = contrastive.highest(jax.lax.stop_gradient(priorities), allowed & ~given, settings.negatives)
            return contrastive.pairwise_sigmoid(logits, positive, given | drawn)

        size = min(_QUERIES_AT_ONCE, len(queries))
        chunks = jax.tree.map(lambda array: array.reshape(-1, size, *array.shape[1:]), (queries, *pairing[:3]))
        total = jax.lax.map(jax.checkpoint(lambda chunk: some(*chunk).total), chunks).sum()
        # Counted from the masks alone, so that the step can know it without running the model.
        drawn = jnp.minimum((pairing.allowed & ~pairing.given).sum(1), settings.negatives).sum() + pairing.given.sum()
        weight = (pairing.query >= 0).sum() + (drawn if settings.loss == "sigmoid" else 0)
        return Weighted(total, weight.astype(jnp.float32))


def padded_count(queries: int) -> int:
    return queries if queries <= _QUERIES_AT_ONCE else -(-queries // _QUERIES_AT_ONCE) * _QUERIES_AT_ONCE


@dataclass(frozen=True)
class Direct:
    contrast: Contrast

    def __call__(self, models: Models, batch: tuple[Batch, Batch, Pairing]) -> dict[str, Weighted]:
        model, (queries, replies, pairing) = models[MODEL], batch

        def vectors(texts: Batch, side: Side, count: int) -> Vectors:
            embedded = model.head(model.body, texts, side)
            return jnp.zeros((count, embedded.shape[1])).at[texts.example].add(embedded)  # Empty slots add zeros.

        both = vectors(queries, "query", len(pairing.query)), vectors(replies, "reply", pairing.allowed.shape[1])
        return {TERM: self.contrast(model.head.similarity, *both, pairing)}


@dataclass(frozen=True)
class Replay:
    """Adds nothing to the loss, and the micro-batch's share to its gradient."""

    side: Side

    def __call__(self, models: Models, batch: Batch) -> dict[str, Weighted]:
        model = models[MODEL]
        pull = _pull(model.head(model.body, batch, self.side), batch.values["gradient"])
        return {TERM: Weighted(pull, jnp.zeros(()))}


def _replay_scorer(models: Models, batch: tuple[Weighted, Similarity]) -> dict[str, Weighted]:
    loss, gradient = batch
    return {TERM: Weighted(loss.total + _pull(models[MODEL].head.similarity, gradient), loss.weight)}


def _pull(values: Any, gradients: Any) -> Float[Array, ""]:
    """Zero, with the given gradient."""
    pairs = zip(jax.tree.leaves(values), jax.tree.leaves(gradients), strict=True)
    return sum((jnp.vdot(value - jax.lax.stop_gradient(value), each) for value, each in pairs), jnp.zeros(()))


@eqx.filter_jit
def _embed(model: Model[EmbeddingHead], batch: Batch, side: Side) -> Vectors:
    return model.head(model.body, batch, side)


def encoder_of(model: Model[EmbeddingHead], side: Side) -> Side:
    """With a shared encoder, both sides use the programs compiled for one."""
    return side if model.head.embedder.separate else "query"


def embed(model: Model[EmbeddingHead], batches: Sequence[Batch], side: Side, count: int) -> np.ndarray:
    vectors = np.zeros((count, model.body.width), np.float32)
    for batch in batches:
        held = np.asarray(batch.example)
        vectors[held[held >= 0]] = np.asarray(_embed(model, batch, encoder_of(model, side)))[held >= 0]
    return vectors


@eqx.filter_jit
def _gradients(contrast: Contrast, inputs: tuple[Similarity, Vectors, Vectors], pairing: Pairing) -> Any:
    def total(inputs: tuple[Similarity, Vectors, Vectors]) -> tuple[Array, Weighted]:
        loss = contrast(*inputs, pairing)
        return loss.total, loss

    return jax.grad(total, has_aux=True)(inputs)


def cached(
    contrast: Contrast, model: Model[EmbeddingHead], queries: list[Batch], replies: list[Batch], pairing: Pairing
) -> list[tuple[Loss, Any]]:
    rows, columns = pairing.allowed.shape
    vectors: tuple[Any, Any] = embed(model, queries, "query", rows), embed(model, replies, "reply", columns)
    (of_scorer, of_queries, of_replies), loss = _gradients(contrast, (model.head.similarity, *vectors), pairing)
    batches = replays(model, queries, "query", of_queries) + replays(model, replies, "reply", of_replies)
    return [*batches, (_replay_scorer, (loss, of_scorer))]


def replays(model: Model[EmbeddingHead], batches: list[Batch], side: Side, gradient: Any) -> list[tuple[Loss, Any]]:
    loss, gradient = Replay(encoder_of(model, side)), np.asarray(gradient)
    return [(loss, changed(batch, values={"gradient": gradient[batch.example]})) for batch in batches]
