"""Masked language modelling (Devlin et al. 2019), and filling in the masks of new texts.

With `masking.sentences`, each example is also halved, and the model judges whether the second half is its own
(next-sentence prediction, as in BERT) or whether the halves were swapped (sentence order, as in Lan et al. 2020).
A record holds a text unmasked. Masks are drawn when it is packed, so each update sees other ones.
"""

import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from burnish.data.columns import WEIGHT, Columns, Form
from burnish.data.dataset import Dataset, Record, chunks
from burnish.data.masked_lm import Masker
from burnish.data.packing import Batch, Example, LengthBuckets, unpack_tokens
from burnish.data.pairs import Layout, bare_ids
from burnish.data.spelt_lists import count_spelt_lists
from burnish.data.table import Row, Tally
from burnish.data.tokenizer import Tokenizer
from burnish.data.windows import Breaks, keep_split_row, windows
from burnish.errors import BurnishError
from burnish.losses import Weighted, cross_entropy
from burnish.losses.softmax import smoothed_cross_entropy
from burnish.losses.vocabulary import Projection, vocabulary_loss
from burnish.mesh.programs import compiled
from burnish.models.loading import Pretrained
from burnish.models.model import HeadKind, Model, PretrainingHead
from burnish.noise import fold, uniform
from burnish.tasks import scoring
from burnish.tasks.markdown import as_code
from burnish.tasks.settings import TaskSettings
from burnish.tasks.task import Draw, Prediction, Predictor, SpeltExample, Task, TaskKind, TaskObjective, TrainingColumns
from burnish.training.state import MODEL, Evaluation, Models, Update
from burnish.training.step import means, measure

_FORMS = (Form(("text",), (WEIGHT,)),)
_INPUT_FORM = Form(("text",))

_CHANGED_PAIR_SHARE = 0.5
_CANDIDATES = 5
_MASKS_AT_ONCE = 32
# The exponential of a loss much above this would overflow.
_LARGEST_LOG_PERPLEXITY = 700


# Reading and masking


class MaskReader:
    """Makes a record of each piece of a text that fits the model.

    Its "middle" is where its second half starts, or 0 if it is not halved.
    """

    forms = _FORMS
    eval_forms = _FORMS
    needed = ("text",)
    token_fields = ("ids",)

    def __init__(self, settings: TaskSettings, pretrained: Pretrained) -> None:
        self.settings = settings
        self.tokenizer = pretrained.tokenizer
        self.masker = Masker.of(self.tokenizer, pretrained.tokenizer_checkpoint)
        self.sentence_task = settings.masking.sentences
        self.max_length = scoring.max_length_of(settings)
        self.single_layout = Layout(self.tokenizer, 1)
        self._pair_layout = Layout(self.tokenizer, 2)
        training_layout = self._pair_layout if self.sentence_task else self.single_layout
        self._room = training_layout.room(self.max_length)
        self._special_tokens = training_layout.special

    @property
    def cache_key(self) -> Any:
        return [self.sentence_task, self.masker.id]

    def encode(self, rows: Sequence[Row], columns: Columns, tally: Tally) -> list[Record]:
        count_spelt_lists(rows, columns, ["text"], self.settings.data, tally)
        texts = [columns.text(row, "text") for row in rows]
        encodings = self.tokenizer.backend.encode_batch(texts, add_special_tokens=False)
        records = []
        for row, text, encoding in zip(rows, texts, encodings, strict=True):
            ids = self.tokenizer.checked(encoding.ids)
            if not self.masker.ordinary[ids].any():
                tally["dropped with no target"] += 1
                continue
            if not keep_split_row(row, len(ids) + self._special_tokens, self.max_length, self.settings.data, tally):
                continue
            breaks = Breaks.of(text, encoding)
            for piece in breaks.pieces(len(ids), self._room):
                middle = _halve(breaks, piece, tally) if self.sentence_task else 0
                length = self._longest_example(len(ids[piece]), middle)
                record = {"ids": ids[piece], "middle": middle, "weight": columns.weight(row), "length": length}
                records.append(record | {"row": row.number})
        return records

    def _longest_example(self, text_tokens: int, middle: int) -> int:
        if self.sentence_task == "next":  # Either half may be joined to one as long.
            longer_half = max(middle, text_tokens - middle)
            text_tokens = min(2 * longer_half, self._room)
        return text_tokens + self._special_tokens

    def masked_example(self, record: Record, key: Any, other: Record | None = None) -> Example:
        """A record as the model meets it once. `other` lends its second half for next-sentence prediction."""
        ids = record["ids"]
        middle = record["middle"]
        halves = [ids[:middle], ids[middle:]]
        is_changed = False
        if uniform(fold(key, "sentences")) < _CHANGED_PAIR_SHARE:
            if self.sentence_task == "order":
                halves.reverse()
                is_changed = True
            elif other is not None:
                other_half = other["ids"][other["middle"] :]
                halves[1] = other_half[: self._room - middle]
                is_changed = True

        if middle:
            targets, types = self._pair_layout.join(halves)
        else:
            targets, types = self.single_layout.join([ids])
        masked_ids, is_target = self.masker(targets, self.settings.masking.rate, key)
        per_token = {"types": types, "targets": targets, "weights": is_target * np.float32(record["weight"])}
        sentence_values = {"label": int(is_changed), "weight": record["weight"] if middle else 0.0}
        return Example(masked_ids, per_token, sentence_values)

    def show(self, record: Record) -> str:
        example = self.masked_example(record, _key_of_text(record))
        spell = self.tokenizer.backend.id_to_token
        shown = [str(spell(token)) for token in example.ids]
        for position in np.flatnonzero(example.per_token["weights"]):
            shown[position] += f"⟦{spell(example.per_token['targets'][position])}⟧"
        if record["middle"]:
            shown.append("⟦swapped⟧" if example.values["label"] else "⟦in order⟧")
        return " ".join(shown)

    def spell(self, record: Record) -> list[SpeltExample]:
        """Training draws new masks for each update, so this is one such draw: the one that evaluation makes."""
        example = self.masked_example(record, _key_of_text(record))
        hidden_ids = example.per_token["targets"][example.per_token["weights"] > 0]
        targets = [self.tokenizer.spell(ids) for ids in hidden_ids.reshape(-1, 1)]
        return [SpeltExample(self.tokenizer.spell(example.ids), targets)]


def _halve(breaks: Breaks, piece: slice, tally: Tally) -> int:
    """How far into the piece its second half starts. It counts the pieces that do not part between sentences."""
    middle = breaks.middle(piece)
    if not middle:
        tally["too short to halve"] += 1
    elif piece.start + middle not in breaks.sentences:
        tally["halved inside a sentence"] += 1
    return middle


def _key_of_text(record: Record) -> Any:
    """A key from the text alone, so that runs with any seed and batch size are scored on the same masks."""
    return fold(zlib.crc32(np.asarray(record["ids"], "<i4").tobytes()), "evaluation")


# Training


@dataclass(frozen=True)
class _MaskLoss:
    """Cross-entropy at the masked tokens, which alone are projected onto the vocabulary, and that of the sentences."""

    smoothing: float

    def __call__(self, models: Models, batch: Batch) -> dict[str, Weighted]:
        model = models[MODEL]
        hidden = model.body(batch.tokens)
        weights = batch.per_token["weights"]
        projection = _vocabulary_projection(model, hidden)
        total, by_token = vocabulary_loss(self._token_losses, projection, weights > 0, batch.per_token)
        terms = {
            "mask_loss": Weighted(total, jnp.sum(weights)),
            "accuracy": Weighted.where(weights, by_token["correct"]),
        }
        if isinstance(model.head, PretrainingHead):
            logits = model.head.sentences(model.body, hidden, batch)[:, 0]
            labels = batch.values["label"]
            weights = batch.values["weight"]
            terms["sentence_loss"] = cross_entropy(logits, labels, weights=weights, label_smoothing=self.smoothing)
            terms["sentence_accuracy"] = Weighted.where(weights, logits.argmax(-1) == labels)
        return terms

    def _token_losses(self, logits: Array, per_token: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
        targets = per_token["targets"]
        losses = per_token["weights"] * smoothed_cross_entropy(logits, targets, self.smoothing)
        target_logits = jnp.take_along_axis(logits, targets[:, None], -1)[:, 0]
        is_correct = target_logits >= logits.max(-1)
        return losses, {"correct": is_correct.astype(jnp.float32)}


def _vocabulary_projection(model: Model, hidden: Array) -> Projection:
    head = model.head.words if isinstance(model.head, PretrainingHead) else model.head
    return head(model.body, hidden)


def _minimised_terms(reader: MaskReader) -> tuple[str, ...]:
    return ("mask_loss", "sentence_loss") if reader.sentence_task else ("mask_loss",)


def _pack(reader: MaskReader, loss: _MaskLoss, draw: Draw) -> list[Update]:
    records = draw.records
    examples = []
    for index, record in enumerate(records):
        # The record farthest away is the least likely to be a piece of the same text.
        other = records[index - len(records) // 2] if len(records) > 1 else None
        examples.append(reader.masked_example(record, fold(draw.key, "masks", index), other))
    return scoring.pack_update(examples, loss, draw, _minimised_terms(reader))


# Evaluation


def _evaluate(reader: MaskReader, models: Models, dataset: Dataset, buckets: LengthBuckets) -> Evaluation:
    batches = (
        (_MaskLoss(smoothing=0.0), batch)
        for examples in chunks(_held_out_examples(reader, dataset), buckets.examples)
        for batch in scoring.pack_examples(examples, buckets)
    )
    terms = means(measure(batches, models))
    minimised = _minimised_terms(reader)
    loss = sum(terms[name] for name in minimised)
    perplexity = math.exp(min(terms["mask_loss"], _LARGEST_LOG_PERPLEXITY))
    accuracies = {name: value for name, value in terms.items() if name not in minimised}
    return Evaluation({"loss": loss, "perplexity": perplexity, **accuracies, "examples": len(dataset)})


def _held_out_examples(reader: MaskReader, dataset: Dataset) -> Iterator[Example]:
    """Every record with a weight of 1, and with masks and a partner that do not depend on the batch size."""
    count = len(dataset)
    for index in range(count):
        record, other = dataset.take([index, (index + count // 2) % count])
        yield reader.masked_example(record | {"weight": 1.0}, _key_of_text(record), other if count > 1 else None)


# Prediction


class _MaskWindow(NamedTuple):
    """A window of a new text, with the positions of the masks that are filled from it."""

    row_index: int
    example: Example
    positions: np.ndarray


def _predict(
    reader: MaskReader, model: Model, row_batches: Iterable[Sequence[Row]], columns: Columns, tally: Tally
) -> Iterator[Prediction]:
    for rows in row_batches:
        mask_windows = list(_mask_windows(reader, rows, columns, tally))
        batches = scoring.pack_for_prediction([window.example for window in mask_windows], reader.settings)
        hidden_by_window = unpack_tokens(batches, [_hidden_states(model, batch) for batch in batches])

        row_of_mask = []
        hidden_of_mask = []
        for window, hidden in zip(mask_windows, hidden_by_window, strict=True):
            for position in window.positions:
                row_of_mask.append(window.row_index)
                hidden_of_mask.append(hidden[position])

        scores_by_row: list[list[dict[str, float]]] = [[] for _ in rows]
        for row_index, candidates in zip(
            row_of_mask, _candidates(model, reader.tokenizer, hidden_of_mask), strict=True
        ):
            scores_by_row[row_index].append(candidates)
        for scores in scores_by_row:
            yield {"fills": [next(iter(candidates)) for candidates in scores], "scores": scores}


def _mask_windows(reader: MaskReader, rows: Sequence[Row], columns: Columns, tally: Tally) -> Iterator[_MaskWindow]:
    """A long text is read in windows that overlap by half. Each mask is filled where it has the most context."""
    layout = reader.single_layout
    room = layout.room(reader.max_length)
    texts = bare_ids(reader.tokenizer, [columns.text(row, "text") for row in rows])
    for row_index, (row, text) in enumerate(zip(rows, texts, strict=True)):
        # Prediction drops no row, so this only counts a long one, or refuses it.
        keep_split_row(row, len(text) + layout.special, reader.max_length, reader.settings.data, tally)
        masks = np.flatnonzero(text == reader.masker.id)
        has_no_mask = len(masks) == 0
        tally[f"with no {reader.masker.token} to fill"] += int(has_no_mask)

        for window in windows(len(text), room, room // 2):
            own_masks = masks[(window.own.start <= masks) & (masks < window.own.stop)]
            if len(own_masks):
                ids, types = layout.join([text[window.seen]])
                positions = own_masks - window.seen.start + len(reader.tokenizer.opening)
                yield _MaskWindow(row_index, Example(ids, {"types": types}), positions)


def _candidates(model: Model, tokenizer: Tokenizer, hidden_of_mask: Sequence[np.ndarray]) -> Iterator[dict[str, float]]:
    """For the hidden state of each mask, the likeliest tokens with their probabilities, best first."""
    for chunk in chunks(hidden_of_mask, _MASKS_AT_ONCE):
        padded = np.pad(np.stack(chunk), ((0, _MASKS_AT_ONCE - len(chunk)), (0, 0)))
        top_probabilities, top_ids = map(np.asarray, _likeliest_tokens(model, padded))
        for mask in range(len(chunk)):
            candidates: dict[str, float] = {}
            for probability, token in zip(top_probabilities[mask].tolist(), top_ids[mask].tolist(), strict=True):
                text = tokenizer.backend.decode([token], skip_special_tokens=False)
                # Stripped, " it" and "it" are spelt alike, and the likelier of them counts.
                candidates.setdefault(text.strip() or text, probability)
            yield candidates


@compiled
def _hidden_states(model: Model, batch: Batch) -> Array:
    return model.body(batch.tokens)


@compiled
def _likeliest_tokens(model: Model, hidden: np.ndarray) -> tuple[Array, Array]:
    logits = _vocabulary_projection(model, jnp.asarray(hidden)).logits()
    return jax.lax.top_k(jax.nn.softmax(logits), _CANDIDATES)


def _usage(reader: MaskReader) -> str:
    usage = f"Write {as_code(reader.masker.token)} for each token to be filled in."
    if reader.sentence_task:
        change = "comes from elsewhere" if reader.sentence_task == "next" else "came first"
        usage += (
            " For `tokenizer(first, second)`, the first of `seq_relationship_logits` says that the second text "
            f"follows the first, and the other that it {change}."
        )
    return usage


# The task


def _head(settings: TaskSettings) -> HeadKind:
    return "pretraining" if settings.masking.sentences else "masked-lm"


def configure(settings: TaskSettings, pretrained: Pretrained, training_columns: TrainingColumns) -> Pretrained:
    return scoring.with_training_data(pretrained, training_columns(_FORMS))


def check_training(settings: TaskSettings, pretrained: Pretrained) -> None:
    if settings.masking.sentences == "next" and settings.train.batch_size < 2:
        raise BurnishError(
            'masking.sentences="next" takes its false second halves from the other examples of an update, but '
            'train.batch_size is 1. Raise it, or use "order".'
        )


def build(settings: TaskSettings, pretrained: Pretrained) -> Task:
    reader = MaskReader(settings, pretrained)
    loss = _MaskLoss(settings.loss.label_smoothing)
    return Task(
        reader=reader,
        objective=TaskObjective(rows_per_update=settings.train.batch_size, pack=partial(_pack, reader, loss)),
        evaluate=partial(_evaluate, reader),
        predictor=Predictor(forms=(_INPUT_FORM,), predict=partial(_predict, reader), usage=partial(_usage, reader)),
    )


FILL_MASK = TaskKind(
    summary="Adapt an encoder to your texts, by teaching it to fill in hidden tokens.",
    head=_head,
    roles=("text",),
    metric="loss",
    required={"model.name": "distilbert/distilbert-base-uncased"},
    keys=("loss", "masking"),
    defaults={"train.batch_size": 32},
    interpret=scoring.ignoring_labels,
    configure=configure,
    check_training=check_training,
    build=build,
)
