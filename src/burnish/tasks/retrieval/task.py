"""Retrieval: a dual encoder learns to rank replies for a query, from pairs that belong together.

`reader.py` tokenises the rows, `objective.py` makes the updates for the loss of `loss.py`, and `search.py` ranks
vectors. This file evaluates and predicts with them, and composes the task.
"""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from burnish.data.columns import Columns, Form
from burnish.data.dataset import Dataset, chunks
from burnish.data.packing import Example, LengthBuckets
from burnish.data.readers import read_table
from burnish.data.spelt_lists import is_list_of_texts
from burnish.data.table import Row, Tally, normalized, warn_of_changes
from burnish.data.tokenizer import Ids
from burnish.errors import BurnishError
from burnish.models.embedding import Embedder, Side
from burnish.models.loading import Pretrained
from burnish.models.model import Model
from burnish.tasks.markdown import as_code
from burnish.tasks.retrieval.objective import EncoderBatch, RetrievalUpdates, embed, pack_texts
from burnish.tasks.retrieval.reader import FORMS, RetrievalReader, find_side, is_stated
from burnish.tasks.retrieval.relevance import with_relevance
from burnish.tasks.retrieval.search import ranking_metrics, search
from burnish.tasks.scoring import max_length_of, tokens_a_shard
from burnish.tasks.settings import TaskSettings
from burnish.tasks.task import Prediction, Predictor, Task, TaskKind, TaskObjective, TrainingColumns
from burnish.training.state import MODEL, Evaluation, Models

logger = logging.getLogger(__name__)

# Any table fits this form. `_find_input` then looks for its queries or replies.
_INPUT_FORM = Form((), ("text",))
# The keys of [retrieval] that describe the model, and not its training.
_MODEL_KEYS = {"separate", "pooling", "normalise", "scorer"}
_POSITIVES = re.compile(r"pos(itive)?s?(_.*|\d+)?")
_TEXTS_AT_ONCE = 512
_LEAST_ROW_WIDTH = 128


# Embedding


@dataclass(frozen=True)
class _TextEmbedding:
    """Gives the vectors of texts, without dropout, for evaluation and prediction."""

    settings: TaskSettings
    embedder: Embedder

    def vectors(self, model: Model, texts: Sequence[Ids], side: Side, micro_batch_tokens: int) -> np.ndarray:
        buckets = LengthBuckets.fit(max_length_of(self.settings), 1, micro_batch_tokens, width=_LEAST_ROW_WIDTH)
        encoder = side if self.embedder.separate else "query"
        batches = pack_texts([Example(ids) for ids in texts], buckets)
        return embed(model, [EncoderBatch(encoder, batch) for batch in batches], len(texts))

    def check_as_trained(self) -> None:
        """Refuses overrides that ask a trained model for other vectors than those that it learnt to give."""
        stated = _stated_model_keys(self.settings)
        asked_for = replace(self.embedder, **stated).plainest
        for name in stated:
            trained_with = getattr(self.embedder.plainest, name)
            if trained_with != getattr(asked_for, name):
                raise BurnishError(
                    f"This model was trained with retrieval.{name} = {trained_with}, and that cannot change."
                )


def _stated_model_keys(settings: TaskSettings) -> dict[str, Any]:
    return settings.retrieval.model_dump(include=_MODEL_KEYS, exclude_none=True)


# Evaluation


def _evaluate(embedding: _TextEmbedding, models: Models, dataset: Dataset, buckets: LengthBuckets) -> Evaluation:
    embedding.check_as_trained()
    settings = embedding.settings
    model = models[MODEL]

    def vectors_of(side: Side) -> np.ndarray:
        parts = []
        for records in dataset.batches(_TEXTS_AT_ONCE):
            texts = [record[side] for record in records]
            parts.append(embedding.vectors(model, texts, side, tokens_a_shard(buckets)))
        return np.vstack(parts)

    metrics = ranking_metrics(
        model.head.similarity,
        queries=vectors_of("query"),
        replies=vectors_of("reply"),
        query_hashes=dataset.column("query_hash"),
        reply_hashes=dataset.column("reply_hash"),
        one_in=settings.eval.one_in,
        seed=settings.seed,
    )
    if settings.retrieval.method != "sigmoid":
        del metrics["pair_accuracy"]  # A softmax gives the sign of a score no meaning.
    return Evaluation(metrics | {"examples": len(dataset)})


# Prediction


@dataclass(frozen=True)
class _RetrievalPrediction:
    """Gives each row's embedding, or with `search.candidates` its best matches."""

    settings: TaskSettings
    reader: RetrievalReader
    embedding: _TextEmbedding
    _embedded: list[tuple[Model, Any]] = field(default_factory=list)
    """The candidates as the last model embedded them, so that a model that stays loaded does so once."""

    def __call__(
        self, model: Model, row_batches: Iterable[Sequence[Row]], columns: Columns, tally: Tally
    ) -> Iterator[Prediction]:
        row_batches = iter(row_batches)
        first_rows = next(row_batches, None)
        if first_rows is None:  # An empty input needs neither columns nor candidates.
            return
        side, columns = self._find_input(columns)
        self.embedding.check_as_trained()
        vector_batches = (self._embed(model, rows, columns, side, tally) for rows in chain([first_rows], row_batches))

        if self.settings.search.candidates is not None:
            yield from self._matches(model, vector_batches)
            return
        for vectors in vector_batches:
            for vector in vectors:
                yield {"embedding": vector.tolist()}

    def _find_input(self, columns: Columns) -> tuple[Side, Columns]:
        if "text" in columns and is_stated(self.settings.data, "text"):
            # The user has picked a text, and it is read as a query.
            named = {"query": columns.named["text"]} if columns.named else {}
            templates = {"query": columns.templates["text"]} if columns.templates else {}
            return "query", Columns(columns.table, named, templates)
        sides: tuple[Side, ...] = ("query",) if self.settings.search.candidates else ("query", "reply")
        return find_side(columns.table, self.settings.data, sides)

    def _embed(self, model: Model, rows: Sequence[Row], columns: Columns, side: Side, tally: Tally) -> np.ndarray:
        assert self.settings.train.micro_batch_tokens is not None
        texts = self.reader.encode_side(rows, columns, side, tally)
        return self.embedding.vectors(model, texts, side, self.settings.train.micro_batch_tokens)

    def _matches(self, model: Model, query_batches: Iterable[np.ndarray]) -> Iterator[Prediction]:
        if not self._embedded or self._embedded[0][0] is not model:
            self._embedded[:] = [(model, self._read_candidates(model))]
        _, (replies, candidates) = self._embedded[0]
        for queries in query_batches:
            for indices, scores in search(model.head.similarity, queries, candidates, self.settings.search.top_k):
                matches = [
                    replies[index] | {"score": float(score)} for index, score in zip(indices, scores, strict=True)
                ]
                yield {"matches": matches}

    def _read_candidates(self, model: Model) -> tuple[list[Prediction], np.ndarray]:
        """Each text of `search.candidates` with the index of its row, and their vectors."""
        table = read_table(self.settings.search.candidates, self.settings.data)
        side, columns = find_side(table, self.settings.data, ("reply",))
        tally = Tally()
        replies = []
        vectors = []
        for rows in chunks(self._candidate_rows(columns, tally), _TEXTS_AT_ONCE):
            replies += [{"index": row.number - 1, "reply": columns.text(row, side)} for row in rows]
            vectors.append(self._embed(model, rows, columns, side, tally))
        if not replies:
            raise BurnishError(f"{table.name} has no candidates.")
        warn_of_changes(table, tally)
        return replies, np.vstack(vectors)

    def _candidate_rows(self, columns: Columns, tally: Tally) -> Iterator[Row]:
        """A row that lists several replies comes once for each."""
        column = columns.named.get("reply")
        for row in columns.rows(tally):
            if column is None or not is_list_of_texts(row.values.get(column)):
                yield row
                continue
            for text in self.reader.texts_in(row, columns, "reply"):
                yield row._replace(values={column: text})


def _usage(settings: TaskSettings, embedder: Embedder) -> str:
    sentences = [f"The {role} has the form {as_code(template)}." for role, template in settings.data.templates.items()]
    sentences.append(f"A text is cut to {max_length_of(settings)} tokens, and pooled by `{embedder.pooling}`.")
    sentences.append(f"Pairs are scored by `{embedder.scorer}`.")
    if embedder.portable:
        loading = "Load it with `SentenceTransformer(FOLDER)`, and use `encode_query` and `encode_document`."
    else:
        loading = "sentence-transformers cannot do that, so use `burnish predict task=retrieval model.name=FOLDER`."
    return " ".join([*sentences, loading])


# The task


def interpret(columns: Columns, settings: TaskSettings, pretrained: Pretrained) -> Columns:
    if "reply" not in columns:  # It is the input of prediction.
        return columns
    advice: dict[str, str | None] = {}
    for column in columns.unused:
        name = normalized(column)
        if name == "weight":
            advice[column] = "Retrieval counts every pair alike."
        elif _POSITIVES.fullmatch(name) and not name.endswith(("id", "ids", "score", "scores")):
            advice[column] = "It is not trained. To give a query several right replies, list them in one column."
    return with_relevance(columns.with_advice(advice))


def configure(settings: TaskSettings, pretrained: Pretrained, training_columns: TrainingColumns) -> Pretrained:
    """Lays the recipe's pooling, scorer and limit on length over those of the checkpoint."""
    assert pretrained.embedder is not None
    for columns in training_columns(FORMS):
        _check_negatives(settings, columns)
    if pretrained.embedder.separate and settings.retrieval.separate is False:
        raise BurnishError(f"{settings.model.name} has two encoders, so retrieval.separate cannot be false.")
    embedder = replace(pretrained.embedder, max_length=max_length_of(settings), **_stated_model_keys(settings))
    return replace(pretrained, embedder=embedder)


def _check_negatives(settings: TaskSettings, columns: Columns) -> None:
    batch_size = settings.train.batch_size
    retrieval = settings.retrieval
    if batch_size == 1 and "negative" not in columns:
        raise BurnishError(
            "Negatives come from the other rows of a batch, and train.batch_size is 1. "
            "Raise it, or give a column of negatives."
        )
    if "reply" in columns.templates and columns.of("negative"):
        logger.warning(
            "%s: replies have a template and negatives have none, so a model may tell them apart by that "
            "alone. Set data.templates.negative.",
            columns.table.name,
        )
    if retrieval.method == "sigmoid" and batch_size <= retrieval.negatives:
        logger.warning("A batch of %d has too few replies for %d negatives each.", batch_size, retrieval.negatives)


def build(settings: TaskSettings, pretrained: Pretrained) -> Task:
    embedder = pretrained.embedder
    assert embedder is not None
    reader = RetrievalReader(pretrained.tokenizer, embedder, settings.data, max_length_of(settings))
    updates = RetrievalUpdates(settings, embedder.separate, embedder.vector_width(pretrained.shapes.body.width))
    embedding = _TextEmbedding(settings, embedder)
    return Task(
        reader=reader,
        objective=TaskObjective(rows_per_update=settings.train.batch_size, pack=updates.pack, prepare=updates.prepare),
        evaluate=partial(_evaluate, embedding),
        predictor=Predictor(
            forms=(_INPUT_FORM,),
            predict=_RetrievalPrediction(settings, reader, embedding),
            usage=partial(_usage, settings, embedder),
        ),
    )


RETRIEVAL = TaskKind(
    summary="Teach a model to rank replies for a query.",
    head="embedding",
    roles=("query", "reply"),
    metric="mrr",
    required={"model.name": "sentence-transformers/all-MiniLM-L6-v2"},
    keys=("retrieval", "search", "eval.one_in"),
    defaults={"train.batch_size": 64},
    interpret=interpret,
    configure=configure,
    build=build,
)
