"""Text regression: one number or several for a text or a pair of texts, learnt by their squared error."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from burnish.data.cells import cell_numbers
from burnish.data.columns import WEIGHT, Columns, Form
from burnish.data.dataset import Dataset, Record
from burnish.data.packing import Batch, LengthBuckets
from burnish.data.settings import DataSettings
from burnish.data.table import Row, Tally
from burnish.errors import BurnishError, listing
from burnish.losses import Weighted, squared_error
from burnish.metrics.regression import mean_squared_error, spearman
from burnish.models.loading import Pretrained
from burnish.models.model import Model
from burnish.tasks import scoring
from burnish.tasks.labels import (
    LabelSurvey,
    has_trained_head,
    is_regression,
    placeholder_labels,
    untrained_head_error,
    with_outputs,
)
from burnish.tasks.markdown import as_list
from burnish.tasks.scoring import TEXT_FORM, TEXT_ROLES, TextEncoder
from burnish.tasks.settings import TaskSettings
from burnish.tasks.task import Draw, Prediction, Predictor, SpeltExample, Task, TaskKind, TaskObjective, TrainingColumns
from burnish.tasks.unlabelled import Unlabelled, warn_of_marks
from burnish.training.state import MODEL, Evaluation, Models, Update

logger = logging.getLogger(__name__)

_FORMS = (Form(("text", "target"), ("text_pair", WEIGHT)),)
_ROWS_SURVEYED = 1000
# A new head starts near 0, and Adam moves each weight by about the learning rate, however large the error.
_LARGE_TARGET = 20


# Reading


class RegressionReader:
    """Makes a record of a row's token ids, its weight, and its targets in the order of the model's outputs."""

    forms = _FORMS
    eval_forms = _FORMS
    token_fields = ("ids",)
    needed = (*TEXT_ROLES, "target")

    def __init__(self, settings: TaskSettings, pretrained: Pretrained) -> None:
        self.texts = TextEncoder(settings, pretrained)
        self.output_names = pretrained.config.labels
        self._unlabelled = Unlabelled(settings.data)

    @property
    def cache_key(self) -> Any:
        return [self.output_names, self._unlabelled.marks, *self.texts.cache_key]

    def encode(self, rows: Sequence[Row], columns: Columns, tally: Tally) -> list[Record]:
        rows = self._unlabelled.drop(rows, columns, "target", tally)
        target_columns = columns.of("target")
        if set(target_columns) == set(self.output_names):
            target_columns = self.output_names

        records = []
        for row, record in self.texts.encode(rows, columns, tally):
            targets = [number for column in target_columns for number in cell_numbers(row, column)]
            if len(targets) != len(self.output_names):
                raise BurnishError(
                    f"{row.where}: has {len(targets)} targets, but the model gives {len(self.output_names)}: "
                    f"{listing(self.output_names)}. Check the row and data.columns.target."
                )
            records.append(record | {"target": np.array(targets), "weight": columns.weight(row)})
        return records

    def show(self, record: Record) -> str:
        targets = ", ".join(f"{number:g}" for number in record["target"])
        return f"{self.texts.tokenizer.spell(record['ids'])} ⟦{targets}⟧"

    def spell(self, record: Record) -> list[SpeltExample]:
        return self.texts.spell(record, [str(number).removesuffix(".0") for number in record["target"].tolist()])


# Training


def _regression_loss(models: Models, batch: Batch) -> dict[str, Weighted]:
    predicted = models[MODEL](batch)[:, 0]
    return {"loss": squared_error(predicted, batch.values["target"], weights=batch.values["weight"])}


def _pack(draw: Draw) -> list[Update]:
    examples = [
        scoring.text_example(record, {"target": record["target"], "weight": record["weight"]})
        for record in draw.records
    ]
    return scoring.pack_update(examples, _regression_loss, draw)


# Evaluation and prediction


def _evaluate(reader: RegressionReader, models: Models, dataset: Dataset, buckets: LengthBuckets) -> Evaluation:
    # Equal texts must tie in rank, but rounding depends on where each was packed. So all get the first one's outputs.
    outputs_by_text: dict[bytes, np.ndarray] = {}
    all_outputs = []
    all_targets = []
    for record, outputs in reader.texts.held_out_outputs(models[MODEL], dataset, buckets):
        all_outputs.append(outputs_by_text.setdefault(record["ids"].tobytes(), outputs))
        all_targets.append(record["target"])

    predicted = np.stack(all_outputs)
    true = np.stack(all_targets)
    error = mean_squared_error(predicted, true)
    metrics = {"mse": error, "spearman": spearman(predicted, true), "loss": error, "examples": len(true)}
    return Evaluation(metrics | {"mean/mse": float(true.var(axis=0).mean())})


def _predict(
    reader: RegressionReader, model: Model, row_batches: Iterable[Sequence[Row]], columns: Columns, tally: Tally
) -> Iterator[Prediction]:
    for outputs in reader.texts.predicted_outputs(model, row_batches, columns, tally):
        yield {"value": outputs.tolist() if len(outputs) > 1 else outputs.item()}


def _usage(reader: RegressionReader) -> str:
    names = as_list(reader.output_names)
    return f"{reader.texts.usage()}\n\nThe logits are the predictions as they stand, for: {names}."


# The task


def configure(settings: TaskSettings, pretrained: Pretrained, training_columns: TrainingColumns) -> Pretrained:
    """Gives the model an output for each target. It keeps a head that was trained to give the same numbers."""
    sources = training_columns(_FORMS)
    has_regression_head = has_trained_head(pretrained) and is_regression(pretrained)
    pretrained = scoring.with_training_data(pretrained, sources, TEXT_ROLES)
    if not sources:
        if not has_regression_head:
            raise untrained_head_error(pretrained, " with a number")
        return scoring.with_padding(pretrained)

    names = _survey_targets(sources[0], settings.data)
    head_is_kept = has_regression_head and _outputs_match(pretrained.config.labels, names)
    return scoring.with_padding(with_outputs(pretrained, names, "regression", new=not head_is_kept))


def _survey_targets(columns: Columns, data: DataSettings) -> list[str]:
    """The names of the targets: their columns, numbered where a column holds a list. It warns of large ones."""
    first_rows = list(islice(scoring.surveyed_rows(columns, ["target"], data), _ROWS_SURVEYED))
    rows = Unlabelled(data).drop(first_rows, columns, "target", Tally())
    names = []
    for column in columns.of("target"):
        cells = [numbers for row in rows if (numbers := cell_numbers(row, column))]
        if not cells:
            raise BurnishError(f'{columns.table.name} has no number in "{column}". Check data.columns.target.')
        if len(cells[0]) == 1:
            names.append(column)
        else:
            names += [f"{column}_{index}" for index in range(len(cells[0]))]

        _warn_of_lone_negative(rows, column, data)
        mean_size = np.mean(np.abs(np.concatenate(cells)))
        if mean_size > _LARGE_TARGET:
            logger.warning(
                '%s: the targets in "%s" are about %.3g in size, and are learnt as they stand. '
                "Scaled to about 1, they would be learnt much sooner.",
                columns.table.name,
                column,
                mean_size,
            )
    return names


def _warn_of_lone_negative(rows: Sequence[Row], column: str, data: DataSettings) -> None:
    """Where no other target is below 0, a -1 more likely marks a row that has none."""
    survey = LabelSurvey()
    for row in rows:
        survey.add([f"{number:g}" for number in cell_numbers(row, column)], row.where)
    negatives = [number for number in survey.counts if number.startswith("-")]
    if len(negatives) == 1:
        warn_of_marks(survey.counts, survey.first_row, data)


def _outputs_match(trained_for: list[str], wanted: list[str]) -> bool:
    """A lone output matches whatever its name is, and so do outputs that have no names."""
    if len(trained_for) != len(wanted):
        return False
    return len(wanted) == 1 or trained_for in (wanted, placeholder_labels(len(wanted)))


def build(settings: TaskSettings, pretrained: Pretrained) -> Task:
    reader = RegressionReader(settings, pretrained)
    return Task(
        reader=reader,
        objective=TaskObjective(rows_per_update=settings.train.batch_size, pack=_pack),
        evaluate=partial(_evaluate, reader),
        predictor=Predictor(forms=(TEXT_FORM,), predict=partial(_predict, reader), usage=partial(_usage, reader)),
    )


TEXT_REGRESSION = TaskKind(
    summary="Teach a model to give numbers for texts, or for pairs of texts.",
    head="sequence",
    roles=("text", "target"),
    metric="mse",
    required={"model.name": "distilbert/distilbert-base-uncased"},
    keys=("data.unlabelled",),
    defaults={"train.batch_size": 16},
    most_epochs=20,
    interpret=scoring.ignoring_labels,
    configure=configure,
    build=build,
)
