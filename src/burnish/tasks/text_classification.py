"""Text classification: one label for a text or a pair of texts, or any number of labels.

One label is chosen by a softmax. In the multi-label case, each label has a sigmoid of its own, and applies above a
threshold. A run chooses the thresholds on its evaluation rows, and the model's config holds them.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from burnish.data.columns import WEIGHT, Columns, Form
from burnish.data.dataset import Dataset, Record
from burnish.data.label_columns import with_label_columns
from burnish.data.packing import Batch, LengthBuckets
from burnish.data.table import Row, Tally
from burnish.errors import BurnishError, brief, listing
from burnish.losses import Weighted, cross_entropy, sigmoid_cross_entropy
from burnish.losses.class_weighted import class_weighted_cross_entropy, positive_weighted_cross_entropy
from burnish.metrics.classes import ClassCounts, commonest_counts
from burnish.metrics.mistakes import MistakeCounts, Mistakes, shortened
from burnish.metrics.thresholds import USUAL_THRESHOLD, above, choose_thresholds, cross_fitted_decisions
from burnish.models.family import LABEL_THRESHOLDS, Config
from burnish.models.loading import Pretrained
from burnish.models.model import Model
from burnish.tasks import scoring
from burnish.tasks.class_weights import ClassWeights, check_class_weights, weighted_log_odds
from burnish.tasks.labels import Labels, is_regression, labels_in, stated_labels, survey_labels, with_labels
from burnish.tasks.markdown import as_list
from burnish.tasks.scoring import TEXT_FORM, TEXT_ROLES, TextEncoder
from burnish.tasks.settings import TaskSettings
from burnish.tasks.task import Draw, Prediction, Predictor, SpeltExample, Task, TaskKind, TaskObjective, TrainingColumns
from burnish.tasks.unlabelled import Unlabelled
from burnish.training.state import MODEL, Evaluation, Models, Update

_FORMS = (Form(("text", "label"), ("text_pair", WEIGHT), several=("label",)),)
# Values of "problem_type" in a Transformers config.
_SINGLE_LABEL = "single_label_classification"
_MULTI_LABEL = "multi_label_classification"


# Reading


class ClassificationReader:
    """Makes a record of a row's token ids, its weight, and the indices of its labels."""

    forms = _FORMS
    eval_forms = _FORMS
    token_fields = ("ids",)

    def __init__(self, settings: TaskSettings, pretrained: Pretrained) -> None:
        self.texts = TextEncoder(settings, pretrained)
        self.labels = Labels(pretrained, settings.data)
        self.multi_label = _is_multi_label(pretrained)
        self.thresholds = _stored_thresholds(pretrained.config) if self.multi_label else None
        self._separator = settings.data.label_separator
        self._unlabelled = Unlabelled(settings.data)

    @property
    def needed(self) -> Sequence[str]:
        """Where a row may have several labels, an empty cell means that it has none."""
        return TEXT_ROLES if self.multi_label else (*TEXT_ROLES, "label")

    @property
    def cache_key(self) -> Any:
        return [
            self.labels.cache_key,
            self.multi_label,
            self._separator,
            self._unlabelled.marks,
            *self.texts.cache_key,
            "text",  # A cache whose records lack this field must not be taken.
        ]

    def encode(self, rows: Sequence[Row], columns: Columns, tally: Tally) -> list[Record]:
        rows = self._unlabelled.drop(rows, columns, "label", tally)
        if "label" in columns.listed:  # Such columns can be read in two ways, so the user is told which.
            reading = "multi-hot (several labels a row)" if self.multi_label else "one-hot (one label a row)"
            tally[f"taken as {reading}"] += len(rows)
        return [
            record
            | {
                "labels": self._label_indices(row, columns),
                "weight": columns.weight(row),
                "text": _shown_text(row, columns),
            }
            for row, record in self.texts.encode(rows, columns, tally)
        ]

    def show(self, record: Record) -> str:
        (example,) = self.spell(record)
        return f"{example.input} ⟦{', '.join(example.targets)}⟧"

    def spell(self, record: Record) -> list[SpeltExample]:
        return self.texts.spell(record, [self.labels.names[index] for index in record["labels"]])

    def _label_indices(self, row: Row, columns: Columns) -> np.ndarray:
        labels = labels_in(row, columns, self._separator)
        if isinstance(labels, str):
            labels = [labels] if labels.strip() else []
        if len(labels) != 1 and not self.multi_label:
            raise BurnishError(f"{row.where}: has {len(labels)} labels, but the model gives exactly one for each row.")
        indices = {self.labels.index(label, row.where) for label in labels}
        return np.array(sorted(indices), np.int32)


def _shown_text(row: Row, columns: Columns) -> str:
    """What stands for a row among the worst. Its tokens would have lost its case, and its unknown words."""
    return shortened(" | ".join(columns.text(row, role) for role in TEXT_ROLES if role in columns))


def _is_multi_label(pretrained: Pretrained) -> bool:
    return pretrained.config.get("problem_type", "") == _MULTI_LABEL


def _stored_thresholds(config: Config) -> np.ndarray | None:
    stored = config.values.get(LABEL_THRESHOLDS)
    if stored is None:
        return None
    count = len(config.labels)
    has_one_a_label = isinstance(stored, list) and len(stored) == count
    if not has_one_a_label or not all(isinstance(value, int | float) and 0 <= value <= 1 for value in stored):
        raise BurnishError(
            f"{config.model_name}: {LABEL_THRESHOLDS} in config.json is {brief(stored)}; wanted a list of {count} "
            "numbers from 0 to 1, in the order of id2label. Mend it, or remove it to use 0.5."
        )
    return np.array(stored, np.float64)


# Training


@dataclass(frozen=True)
class _ClassificationLoss:
    multi_label: bool
    smoothing: float
    class_weights: tuple[float, ...] | None

    def __call__(self, models: Models, batch: Batch) -> dict[str, Weighted]:
        logits = models[MODEL](batch)[:, 0]
        labels = batch.values["label"]
        weights = batch.values["weight"]
        if self.multi_label:
            # Each label is a choice between two classes, so half of the smoothing goes to each.
            smoothed = (1 - self.smoothing) * labels + self.smoothing / 2
            if self.class_weights is not None:
                return {"loss": positive_weighted_cross_entropy(logits, smoothed, self.class_weights, weights)}
            return {"loss": sigmoid_cross_entropy(logits, smoothed, weights=weights)}
        if self.class_weights is not None:
            return {"loss": class_weighted_cross_entropy(logits, labels, self.class_weights, weights, self.smoothing)}
        return {"loss": cross_entropy(logits, labels, weights=weights, label_smoothing=self.smoothing)}


def _pack(reader: ClassificationReader, smoothing: float, class_weights: ClassWeights, draw: Draw) -> list[Update]:
    loss = _ClassificationLoss(reader.multi_label, smoothing, class_weights.of(draw))
    examples = []
    for record in draw.records:
        label = _multi_hot(record, reader.labels) if reader.multi_label else record["labels"][0]
        examples.append(scoring.text_example(record, {"label": label, "weight": record["weight"]}))
    return scoring.pack_update(examples, loss, draw)


def _multi_hot(record: Record, labels: Labels) -> np.ndarray:
    return np.bincount(record["labels"], minlength=len(labels.names)).astype(np.float32)


# Evaluation and prediction


@dataclass(frozen=True)
class _ScoredRows:
    """A model's outputs for all the evaluation rows."""

    logits: np.ndarray
    """[row, label]."""
    true: np.ndarray
    """[row, label]: whether the row has the label."""
    shown: Sequence[tuple[int, str]]
    """Each row's number and text."""


def _evaluate(reader: ClassificationReader, models: Models, dataset: Dataset, buckets: LengthBuckets) -> Evaluation:
    """Scores what `predict` would give."""
    rows = _score_rows(reader, models[MODEL], dataset, buckets)
    return _evaluation(reader, rows, _decide(reader, rows.logits), by_thresholds=reader.thresholds is not None)


def _calibrate(reader: ClassificationReader, models: Models, dataset: Dataset, buckets: LengthBuckets) -> Evaluation:
    """Chooses thresholds on all the rows. The scores are cross-fitted, since those of the choice would flatter it."""
    rows = _score_rows(reader, models[MODEL], dataset, buckets)
    evaluation = _evaluation(reader, rows, cross_fitted_decisions(rows.logits, rows.true), by_thresholds=True)
    thresholds = choose_thresholds(rows.logits, rows.true)
    return replace(evaluation, calibration={LABEL_THRESHOLDS: thresholds.tolist()})


def _score_rows(reader: ClassificationReader, model: Model, dataset: Dataset, buckets: LengthBuckets) -> _ScoredRows:
    logits = np.zeros((len(dataset), len(reader.labels.names)), np.float32)
    true = np.zeros(logits.shape, bool)
    shown = []
    for index, (record, outputs) in enumerate(reader.texts.held_out_outputs(model, dataset, buckets)):
        logits[index] = outputs
        true[index, record["labels"]] = True
        shown.append((int(record["row"]), record["text"]))
    return _ScoredRows(logits, true, shown)


def _evaluation(reader: ClassificationReader, rows: _ScoredRows, chosen: np.ndarray, by_thresholds: bool) -> Evaluation:
    """`chosen` says which labels each row is given. If thresholds decided that, the F1 at 0.5 is given too."""
    pairs = zip(rows.logits, rows.true, strict=True)
    losses = [_row_loss(logits, true, reader.multi_label) for logits, true in pairs]
    counts = ClassCounts.of(chosen, rows.true)
    commonest = commonest_counts(rows.true)

    metrics = {"accuracy": counts.accuracy, "f1": counts.macro_f1}
    if reader.multi_label:
        metrics["micro_f1"] = counts.micro_f1
    if by_thresholds:
        metrics["f1_at_half"] = ClassCounts.of(above(rows.logits, USUAL_THRESHOLD), rows.true).macro_f1
    metrics |= {"loss": sum(losses) / counts.rows, "examples": counts.rows}
    metrics |= {"commonest/accuracy": commonest.accuracy, "commonest/f1": commonest.macro_f1}
    return Evaluation(metrics, mistakes=_mistakes(reader.labels.names, rows, chosen, losses))


def _row_loss(logits: np.ndarray, true: np.ndarray, multi_label: bool) -> float:
    if multi_label:
        binary_cross_entropies = np.logaddexp(0, logits) - true * logits
        return float(np.mean(binary_cross_entropies))
    return -float(scoring.log_softmax(logits)[true.argmax()])


def _mistakes(names: Sequence[str], rows: _ScoredRows, chosen: np.ndarray, losses: Sequence[float]) -> Mistakes:
    mistakes = MistakeCounts()
    for index, (number, text) in enumerate(rows.shown):
        true = list(compress(names, rows.true[index]))
        predicted = list(compress(names, chosen[index]))
        mistakes.add(true, predicted)
        if true != predicted:
            mistakes.add_wrong_row(number, text, true, predicted, losses[index])
    return mistakes.tables()


def _predict(
    reader: ClassificationReader, model: Model, row_batches: Iterable[Sequence[Row]], columns: Columns, tally: Tally
) -> Iterator[Prediction]:
    names = reader.labels.names
    for logits in reader.texts.predicted_outputs(model, row_batches, columns, tally):
        chosen = list(compress(names, _decide(reader, logits)))
        if reader.multi_label:
            log_probs = -np.logaddexp(0, -logits)  # The log of the sigmoid, which cannot overflow.
        else:
            log_probs = scoring.log_softmax(logits)
        yield {
            "label": chosen if reader.multi_label else chosen[0],
            "scores": dict(zip(names, np.exp(log_probs).tolist(), strict=True)),
        }


def _decide(reader: ClassificationReader, logits: np.ndarray) -> np.ndarray:
    """Whether each label applies, for the logits of one row or of several."""
    if not reader.multi_label:
        return np.arange(logits.shape[-1]) == logits.argmax(axis=-1, keepdims=True)
    return above(logits, USUAL_THRESHOLD if reader.thresholds is None else reader.thresholds)


def _usage(reader: ClassificationReader) -> str:
    if reader.thresholds is not None:
        meaning = (
            "A label applies if the sigmoid of its logit is above its own threshold: "
            f"`logits.sigmoid() > torch.tensor(config.{LABEL_THRESHOLDS})`, with the `config.json` of this folder. "
            "The thresholds were chosen for macro F1 on held-out rows, and Transformers does not apply them itself."
        )
    elif reader.multi_label:
        meaning = "The sigmoid of each logit is the probability of its label, and those above 0.5 apply."
    else:
        meaning = "The softmax of the logits gives the probability of each label."
    return f"{reader.texts.usage()}\n\n{meaning} The labels, as in `id2label`: {as_list(reader.labels.names)}."


# The task


def interpret(columns: Columns, settings: TaskSettings, pretrained: Pretrained) -> Columns:
    if "label" not in columns:  # Prediction does without the file of label names.
        return columns
    return with_label_columns(scoring.ignoring_labels(columns), stated_labels(settings.data))


def configure(settings: TaskSettings, pretrained: Pretrained, training_columns: TrainingColumns) -> Pretrained:
    """Gives the model a head for the labels of the training data, and decides whether a row may have several."""
    data = settings.data
    sources = training_columns(_FORMS)
    survey = survey_labels(sources, data)
    labelled = with_labels(scoring.with_training_data(pretrained, sources, TEXT_ROLES), survey.counts, data)
    names = labelled.config.labels
    labels = Labels(labelled, data)
    check_class_weights(settings, labels, sources)

    head_is_kept = not labelled.new_output
    if head_is_kept and not survey.counts and is_regression(pretrained):
        raise BurnishError(f"{pretrained.checkpoint.name} gives numbers, and not classes. Use task=text-regression.")

    data_is_multi_label = survey.has_lists or data.label_separator is not None
    if data_is_multi_label or (head_is_kept and _is_multi_label(pretrained)):
        if not head_is_kept:
            # From even odds, a pooler saturates to say no to every label, and then learns nothing more.
            labelled = replace(labelled, output_bias=weighted_log_odds(survey.log_odds(names), settings, labels))
        return scoring.with_padding(labelled.configured({"problem_type": _MULTI_LABEL}))

    is_sample = any(columns.is_sample for columns in sources)  # A sorted file starts with one class.
    if not is_sample:
        _check_two_classes(names)
    if not (head_is_kept or data.endless or is_sample):  # A new head learns only the classes that the data has.
        _check_two_classes([name for name, count in survey.counts.items() if count])
    return scoring.with_padding(labelled.configured({"problem_type": _SINGLE_LABEL}))


def _check_two_classes(classes: Sequence[str]) -> None:
    if len(classes) < 2:
        raise BurnishError(
            f"A classifier needs at least two classes, but the training data has {len(classes)}: "
            f"{listing(classes)}. Add rows of the others, or check data.columns.label."
        )


def build(settings: TaskSettings, pretrained: Pretrained) -> Task:
    reader = ClassificationReader(settings, pretrained)
    class_weights = ClassWeights(settings, reader.labels, "labels", reader.multi_label)
    pack = partial(_pack, reader, settings.loss.label_smoothing, class_weights)
    return Task(
        reader=reader,
        objective=TaskObjective(rows_per_update=settings.train.batch_size, pack=pack),
        evaluate=partial(_evaluate, reader),
        predictor=Predictor(forms=(TEXT_FORM,), predict=partial(_predict, reader), usage=partial(_usage, reader)),
        calibrate=partial(_calibrate, reader) if reader.multi_label else None,
    )


TEXT_CLASSIFICATION = TaskKind(
    summary="Teach a model to label texts, or pairs of texts.",
    head="sequence",
    roles=("text", "label"),
    metric="f1",
    required={"model.name": "distilbert/distilbert-base-uncased"},
    keys=("loss", "loss.class_weights", "data.label_names", "data.label_separator", "data.unlabelled"),
    defaults={"train.batch_size": 16},
    learning_rate=1e-4,
    most_epochs=20,
    interpret=interpret,
    configure=configure,
    build=build,
)
