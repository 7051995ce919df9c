"""Token classification: a tag for each word, as for named entities or parts of speech.

A word's tag is trained and read at its first token. A long sentence is read in windows, and each word counts in one.
"""

import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from burnish.data.columns import SENTENCE_ID, SPANS, WEIGHT, Columns, Form
from burnish.data.dataset import Dataset, Record
from burnish.data.packing import Batch, LengthBuckets
from burnish.data.spans import word_offsets
from burnish.data.table import Row, Tally
from burnish.data.words import encode_words, keeps_spaces, lists_words, words_in
from burnish.errors import BurnishError
from burnish.losses import Weighted, cross_entropy
from burnish.losses.class_weighted import class_weighted_cross_entropy
from burnish.metrics.entities import OUTSIDE, are_bare, entities, entity_scores
from burnish.metrics.mistakes import MistakeCounts, shortened
from burnish.models.loading import Pretrained
from burnish.models.model import Model
from burnish.tasks import scoring
from burnish.tasks.class_weights import ClassWeights, check_class_weights
from burnish.tasks.labels import Labels, LabelSurvey, with_labels
from burnish.tasks.markdown import as_list
from burnish.tasks.settings import TaskSettings
from burnish.tasks.tagged_words import find_tags, other_tags, tagged_words
from burnish.tasks.task import Draw, Prediction, Predictor, SpeltExample, Task, TaskKind, TaskObjective, TrainingColumns
from burnish.tasks.text_windows import ScoredWindow, TextWindow, WindowSplitter, score_windows, window_examples
from burnish.tasks.unlabelled import IGNORE_INDEX, Unlabelled, warn_of_marks
from burnish.training.state import MODEL, Evaluation, Models, Update

logger = logging.getLogger(__name__)

_NEEDED = ("tokens", "tags")
_FORMS = (Form(_NEEDED, (SENTENCE_ID, WEIGHT)), Form(("tokens", SPANS), (WEIGHT,)))
_INPUT_FORM = Form(("tokens",), (SENTENCE_ID,))
# In a record, the tag of a word that is unlabelled.
_NO_TAG = -1


# Reading


class TagReader:
    """Makes a record of a sentence's token ids and weight, and of each word's first token and tag.

    The first token of a word that yields none is negative.
    """

    forms = _FORMS
    eval_forms = _FORMS
    needed = _NEEDED
    token_fields = ("ids",)

    def __init__(self, settings: TaskSettings, pretrained: Pretrained) -> None:
        self.settings = settings
        self.tokenizer = pretrained.tokenizer
        self.splitter = WindowSplitter(settings, self.tokenizer, text_count=1)
        self.labels = Labels(pretrained, settings.data)
        self.trained_on_spans = SPANS in pretrained.config.get(scoring.TRAINED_ON_ROLES, [])
        self._unlabelled = Unlabelled(settings.data)

    @property
    def cache_key(self) -> Any:
        # A cache whose records lack the field "words" must not be taken.
        return [self.labels.cache_key, self._unlabelled.marks, "words"]

    def encode(self, rows: Sequence[Row], columns: Columns, tally: Tally) -> list[Record]:
        sentences = [tagged_words(row, columns, tally) for row in rows]
        encoded = self.encode_sentences(rows, [words for words, _ in sentences], tally)
        records = []
        index_by_tag: dict[str, int] = {}  # Matching a label is too slow to repeat for every word.
        for row, (words, tags), record in zip(rows, sentences, encoded, strict=True):
            for tag in tags:
                if tag not in index_by_tag:
                    is_a_tag = _is_a_tag(tag, self._unlabelled)
                    index_by_tag[tag] = self.labels.index(tag, row.where) if is_a_tag else _NO_TAG
            if record is None:
                continue

            indices = np.array([index_by_tag[tag] for tag in tags], np.int32)
            is_tagged = indices != _NO_TAG
            if not (record["first_tokens"][is_tagged] >= 0).any():
                tally["dropped with no target"] += 1
                continue
            if not is_tagged.all():
                tally["with an unlabelled word, which is not trained"] += 1
            records.append(
                record | {"row": row.number, "tags": indices, "weight": columns.weight(row), "words": json.dumps(words)}
            )
        return records

    def encode_sentences(
        self, rows: Sequence[Row], sentences: Sequence[Sequence[str]], tally: Tally
    ) -> Iterator[Record | None]:
        """For the words of each row, a record that has no tags, or None if the row is dropped."""
        for row, (ids, first_tokens) in zip(rows, encode_words(self.tokenizer, sentences), strict=True):
            if not self.splitter.keeps(row, len(ids), tally):
                yield None
                continue
            loses_a_word = (first_tokens < 0).any()
            tally["with a word that yields no token"] += int(loses_a_word)
            yield {"ids": ids, "first_tokens": first_tokens, "length": self.splitter.window_length(len(ids))}

    def show(self, record: Record) -> str:
        """The first window, with each word's tag behind its first token."""
        window = self.splitter.split(record["ids"])[0]
        tokens = [str(self.tokenizer.backend.id_to_token(token)) for token in window.ids.tolist()]
        for position, tag in zip(*_targets(record, window), strict=True):
            tokens[position] += f"⟦{self.labels.names[tag]}⟧"
        return " ".join(tokens)

    def spell(self, record: Record) -> list[SpeltExample]:
        """An example for each window, with the tags of the words that count in it."""
        examples = []
        for window in self.splitter.split(record["ids"]):
            _, tags = _targets(record, window)
            examples.append(SpeltExample(self.tokenizer.spell(window.ids), [self.labels.names[tag] for tag in tags]))
        return examples


def _is_a_tag(tag: str, unlabelled: Unlabelled) -> bool:
    return tag != IGNORE_INDEX and tag not in unlabelled


def _targets(record: Record, window: TextWindow) -> tuple[np.ndarray, np.ndarray]:
    """The positions in this window that are trained, and their tags."""
    words, positions = _own_words(record, window)
    tags = record["tags"][words]
    is_tagged = tags != _NO_TAG
    return positions[is_tagged], tags[is_tagged]


def _own_words(record: Record, window: TextWindow) -> tuple[np.ndarray, np.ndarray]:
    """The indices of the words that count in this window, and the positions of their first tokens in it."""
    first_tokens = record["first_tokens"]
    words = np.flatnonzero((window.own.start <= first_tokens) & (first_tokens < window.own.stop))
    return words, first_tokens[words] + window.shift


# Training


@dataclass(frozen=True)
class _TagLoss:
    smoothing: float
    class_weights: tuple[float, ...] | None

    def __call__(self, models: Models, batch: Batch) -> dict[str, Weighted]:
        logits = models[MODEL](batch)
        tags = batch.per_token["tags"]
        weights = batch.per_token["weights"]
        if self.class_weights is not None:
            return {"loss": class_weighted_cross_entropy(logits, tags, self.class_weights, weights, self.smoothing)}
        return {"loss": cross_entropy(logits, tags, weights=weights, label_smoothing=self.smoothing)}


def _pack(reader: TagReader, smoothing: float, class_weights: ClassWeights, draw: Draw) -> list[Update]:
    loss = _TagLoss(smoothing, class_weights.of(draw))
    examples = []
    for record in draw.records:
        for window in reader.splitter.split(record["ids"]):
            positions, true_tags = _targets(record, window)
            tags = np.zeros(len(window.ids), np.int32)
            tags[positions] = true_tags
            weights = np.zeros(len(window.ids), np.float32)
            weights[positions] = record["weight"]
            examples.append(window.example({"tags": tags, "weights": weights}))
    return scoring.pack_update(examples, loss, draw)


# Evaluation and prediction


def _evaluate(reader: TagReader, models: Models, dataset: Dataset, buckets: LengthBuckets) -> Evaluation:
    names = reader.labels.names
    predicted = []
    true = []
    mistakes = MistakeCounts()
    total_loss = 0.0
    word_count = 0
    for records in dataset.batches(buckets.examples):
        windows = [reader.splitter.split(record["ids"]) for record in records]
        batches = scoring.pack_examples(window_examples(windows), buckets)
        for record, scored in zip(records, score_windows(models[MODEL], windows, batches), strict=True):
            chosen = _chosen_tags(record, scored, names)
            scored_words = np.flatnonzero(record["tags"] != _NO_TAG)
            predicted.append([chosen[word] for word in scored_words])
            true.append([names[index] for index in record["tags"][scored_words]])
            loss = 0.0
            for window, logits in scored:
                positions, tags = _targets(record, window)
                loss -= float(scoring.log_softmax(logits)[positions, tags].sum())
                word_count += len(tags)
            total_loss += loss
            _count_mistakes(mistakes, record, (true[-1], predicted[-1]), loss, bare=are_bare(names))

    metrics = entity_scores(predicted, true) | {"loss": total_loss / word_count, "examples": len(dataset)}
    return Evaluation(metrics, mistakes=mistakes.tables())


def _count_mistakes(
    mistakes: MistakeCounts, record: Record, sides: tuple[Sequence[str], Sequence[str]], loss: float, bare: bool
) -> None:
    """`sides` are the true and the predicted tags. An entity with other bounds is one that is missed and one extra."""
    true, predicted = ({(first, last): kind for kind, first, last in entities(tags, bare)} for tags in sides)

    def labels_at(span: tuple[int, int], side: dict[tuple[int, int], str]) -> list[str]:
        if span not in side:
            return []
        return [side[span] or "entity"]  # Bare tags name no kind.

    for span in sorted({*true, *predicted}):
        mistakes.add(labels_at(span, true), labels_at(span, predicted))
    if true == predicted:
        return
    all_words = json.loads(record["words"])
    words = [all_words[index] for index in np.flatnonzero(record["tags"] != _NO_TAG)]

    def differing(side: dict[tuple[int, int], str], other: dict[tuple[int, int], str]) -> list[str]:
        spans = [span for span in sorted(side) if other.get(span) != side[span]]
        return [shortened(f"{' '.join(words[first : last + 1])} ({side[first, last]})") for first, last in spans]

    text = shortened(" ".join(all_words))
    mistakes.add_wrong_row(int(record["row"]), text, differing(true, predicted), differing(predicted, true), loss)


def _predict(
    reader: TagReader, model: Model, row_batches: Iterable[Sequence[Row]], columns: Columns, tally: Tally
) -> Iterator[Prediction]:
    for rows in row_batches:
        texts = [_running_text(reader, row, columns) for row in rows]
        sentences = [_words_to_tag(row, columns, text) for row, text in zip(rows, texts, strict=True)]
        # Prediction drops no row.
        records = [record for record in reader.encode_sentences(rows, sentences, tally) if record is not None]
        windows = [reader.splitter.split(record["ids"]) for record in records]
        batches = scoring.pack_for_prediction(window_examples(windows), reader.settings)
        for text, record, scored in zip(texts, records, score_windows(model, windows, batches), strict=True):
            tags = _chosen_tags(record, scored, reader.labels.names)
            if SENTENCE_ID in columns:  # Each word is a row of the input.
                yield from ({"tags": [tag]} for tag in tags)
            elif text is None:
                yield {"tags": tags}
            else:
                yield {"tags": tags, **_words_and_entities(text, tags)}


def _running_text(reader: TagReader, row: Row, columns: Columns) -> str | None:
    """The row's text, if it is to be split as the texts of training were. Otherwise the row gives its words."""
    if not reader.trained_on_spans or lists_words(row, columns, "tokens"):
        return None
    return columns.text(row, "tokens")


def _words_to_tag(row: Row, columns: Columns, running_text: str | None) -> list[str]:
    if running_text is None:
        return words_in(row, columns, "tokens")
    return [running_text[start:end] for start, end in word_offsets(running_text)]


def _words_and_entities(text: str, tags: Sequence[str]) -> Prediction:
    offsets = word_offsets(text)
    found = []
    for label, first, last in sorted(entities(tags), key=lambda entity: entity[1]):
        start, _ = offsets[first]
        _, end = offsets[last]
        found.append({"start": start, "end": end, "label": label, "text": text[start:end]})
    return {"words": [text[start:end] for start, end in offsets], "entities": found}


def _chosen_tags(record: Record, scored: Sequence[ScoredWindow], names: Sequence[str]) -> list[str]:
    """The likeliest tag of each word. A word that yields no token is outside every entity."""
    default = names.index(OUTSIDE) if OUTSIDE in names else 0
    chosen = np.full(len(record["first_tokens"]), default)
    for window, logits in scored:
        words, positions = _own_words(record, window)
        chosen[words] = logits[positions].argmax(-1)
    return [names[index] for index in chosen]


def _usage(reader: TagReader) -> str:
    words = '[" " + word for word in words]' if keeps_spaces(reader.tokenizer) else "words"
    templates = scoring.describe_templates(_INPUT_FORM, reader.settings.data)
    splitting = ""
    if reader.trained_on_spans:
        splitting = "Each punctuation mark, and each Chinese or Japanese character, is a word. "
    return (
        f"Tokenise a sentence of at most {reader.splitter.max_length} tokens as "
        f"`tokenizer({words}, is_split_into_words=True)`.{templates} "
        f"{splitting}A word's tag is the largest logit at its first token, which `word_ids()` finds. "
        f"The tags, as in `id2label`: {as_list(reader.labels.names)}."
    )


# The task


def interpret(columns: Columns, settings: TaskSettings, pretrained: Pretrained) -> Columns:
    columns = find_tags(scoring.ignoring_labels(columns))
    if "tags" not in columns or "tags" in settings.data.columns:
        return columns
    # The fields of a CoNLL file have no names, so it is only by custom that the last has the tags.
    advice = {}
    for field, example in other_tags(columns).items():
        if field.isdecimal() and example.startswith(("B-", "I-")):
            advice[field] = (
                f'That field has tags too, such as "{example}". Set data.columns.tags={field} to learn those, '
                f"or data.columns.tags={columns.named['tags']} to keep the usual field."
            )
    return columns.with_advice(advice)


def configure(settings: TaskSettings, pretrained: Pretrained, training_columns: TrainingColumns) -> Pretrained:
    """Gives the model a head for the tags of the training data."""
    sources = training_columns(_FORMS)
    data = settings.data
    unlabelled = Unlabelled(data)
    survey = LabelSurvey()
    for columns in sources:
        for row in scoring.surveyed_rows(columns, _NEEDED, data):
            _, tags = tagged_words(row, columns, Tally())
            survey.add([tag for tag in set(tags) if _is_a_tag(tag, unlabelled)], row.where)
    has_seen_all = not data.endless and not any(columns.is_sample for columns in sources)
    if len(survey.counts) == 1 and has_seen_all:
        raise _one_tag_error(sources[0], *survey.counts)
    if data.label_names is None:
        warn_of_marks(survey.counts, survey.first_row, data)

    labelled = with_labels(scoring.with_training_data(pretrained, sources, [SPANS]), survey.counts, data)
    check_class_weights(settings, Labels(labelled, data), sources)
    if all(name.isdecimal() for name in labelled.config.labels):
        logger.warning("The tags are numbers, so f1 counts words and not entities. Name them in data.label_names.")
    return labelled


def _one_tag_error(columns: Columns, tag: str) -> BurnishError:
    advice = "Add rows that have others, or check data.columns.tags."
    if examples := other_tags(columns):
        # Entities come last, after any parts of speech and chunks.
        column, example = examples.popitem()
        place = f"Field {column}" if column.isdecimal() else f'The column "{column}"'
        advice = f'{place} has others, such as "{example}". To use those, set data.columns.tags={column}'
    return BurnishError(f'{columns.table.name}: the only tag is "{tag}", so there is nothing to learn. {advice}')


def build(settings: TaskSettings, pretrained: Pretrained) -> Task:
    reader = TagReader(settings, pretrained)
    pack = partial(_pack, reader, settings.loss.label_smoothing, ClassWeights(settings, reader.labels, "tags"))
    return Task(
        reader=reader,
        objective=TaskObjective(rows_per_update=settings.train.batch_size, pack=pack),
        evaluate=partial(_evaluate, reader),
        predictor=Predictor(forms=(_INPUT_FORM,), predict=partial(_predict, reader), usage=partial(_usage, reader)),
    )


TOKEN_CLASSIFICATION = TaskKind(
    summary="Teach a model to tag each word, as for named entities or parts of speech.",
    head="token",
    roles=("tokens", "tags"),
    metric="f1",
    required={"model.name": "distilbert/distilbert-base-uncased"},
    keys=("loss", "loss.class_weights", "window", "data.label_names", "data.unlabelled"),
    defaults={"train.batch_size": 16},
    learning_rate=1e-4,
    most_epochs=20,
    interpret=interpret,
    configure=configure,
    build=build,
)
