"""Multiple choice: picking the right one of a row's own choices.

Each choice is paired with the row's lead, which is its context or else its question, and the head gives the pair one
logit. The pairs of a row are the segments of one example, so that a softmax over them stays within a micro-batch.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from burnish.data.cells import cell_list, cell_text, holds_list, is_null_or_empty
from burnish.data.columns import WEIGHT, Columns, Form
from burnish.data.dataset import Dataset, Record, keep_long_row
from burnish.data.packing import Batch, Example, LengthBuckets
from burnish.data.pairs import Layout, bare_ids, shares
from burnish.data.table import Row, Tally
from burnish.data.tokenizer import Ids
from burnish.errors import BurnishError, brief, listing
from burnish.losses import Weighted, soft_cross_entropy
from burnish.models.loading import Pretrained
from burnish.models.model import Model
from burnish.tasks import scoring
from burnish.tasks.labels import has_trained_head, label_name, untrained_head_error
from burnish.tasks.settings import TaskSettings
from burnish.tasks.task import Draw, Prediction, Predictor, SpeltExample, Task, TaskKind, TaskObjective, TrainingColumns
from burnish.tasks.unlabelled import Unlabelled, is_usual_mark, key_for
from burnish.training.state import MODEL, Evaluation, Models, Update

_LEAD_ROLES = ("context", "question")
_FORMS = (Form(("choices", "label"), (*_LEAD_ROLES, WEIGHT)),)
_INPUT_FORM = Form(("choices",), _LEAD_ROLES)


# Reading


class ChoiceReader:
    """Makes a record of the token ids of all a row's pairs, end to end, with their lengths as its "segments"."""

    forms = _FORMS
    eval_forms = _FORMS
    needed = ("label",)
    token_fields = ("ids",)

    def __init__(self, settings: TaskSettings, pretrained: Pretrained) -> None:
        self.settings = settings
        self.max_length = scoring.max_length_of(settings)
        self.trained_on: list[str] = pretrained.config.get(scoring.TRAINED_ON_ROLES, [])
        self._tokenizer = pretrained.tokenizer
        self._layout = Layout(self._tokenizer, 2)
        self._unlabelled = Unlabelled(settings.data)

    @property
    def cache_key(self) -> Any:
        return [self.trained_on, self._unlabelled.marks]

    def encode(self, rows: Sequence[Row], columns: Columns, tally: Tally) -> list[Record]:
        rows = _without_usual_marks(self._unlabelled.drop(rows, columns, "label", tally), columns, tally)
        if "choices" in columns.named:  # Only where each choice has its own column may a cell be empty.
            rows = columns.complete(rows, ["choices"], self.settings.data.missing == "drop", tally)
        return [
            record | {"label": _label_in(row, columns, len(record["segments"])), "weight": columns.weight(row)}
            for row, record in self.encode_choices(rows, columns, tally)
        ]

    def encode_choices(self, rows: Sequence[Row], columns: Columns, tally: Tally) -> Iterator[tuple[Row, Record]]:
        """The rows that are kept, each with a record that has no label."""
        texts_by_row = [_texts_in(row, columns) for row in rows]
        scoring.count_other_roles(scoring.roles_in(columns, _LEAD_ROLES), self.trained_on, rows, tally)
        all_ids = iter(bare_ids(self._tokenizer, [text for texts in texts_by_row for text in texts]))
        room = self._layout.room(self.max_length)

        for row, texts in zip(rows, texts_by_row, strict=True):
            lead, *choices = islice(all_ids, len(texts))
            longest_choice = max(len(choice) for choice in choices)
            length = len(lead) + longest_choice + self._layout.special
            if not keep_long_row(row, length, self.max_length, self.settings.data, tally):
                continue

            # All choices see the same lead, however long each is. A context gives way to them, and a question does not.
            choice_room = longest_choice
            lead_room = room - longest_choice
            least_lead = 0 if "context" in columns else len(lead)
            if lead_room < least_lead:
                lead_room, choice_room = shares([len(lead), longest_choice], room)
                tally["cut even in the question or a choice"] += 1
            end_of_lead = lead[max(0, len(lead) - lead_room) :]
            yield row, self._record(end_of_lead, [choice[:choice_room] for choice in choices]) | {"row": row.number}

    def show(self, record: Record) -> str:
        pairs = [self._tokenizer.spell(ids) for ids in _pairs_of(record)]
        pairs[record["label"]] = f"⟦{pairs[record['label']]}⟧"
        return " | ".join(pairs)

    def spell(self, record: Record) -> list[SpeltExample]:
        """The input has a line for each pair. The right pair's second text is the target, and the others' are not."""
        pairs = _pairs_of(record)
        lead = pairs[0][: record["lead_length"]]
        # No token has a negative id, so this one shows where the second text lies.
        probe, _ = self._layout.join([lead, np.array([-1], np.int32)])
        start = int(probe.argmin())
        closing_count = len(probe) - start - 1

        choices = [self._tokenizer.spell(ids[start : len(ids) - closing_count]) for ids in pairs]
        right_choice = choices.pop(record["label"])
        return [SpeltExample("\n".join(map(self._tokenizer.spell, pairs)), [right_choice], choices)]

    def _record(self, lead: Ids, choices: Sequence[Ids]) -> Record:
        ids_by_pair, types_by_pair = zip(*(self._layout.join([lead, choice]) for choice in choices), strict=True)
        ids = np.concatenate(ids_by_pair)
        return {
            "ids": ids,
            "types": np.concatenate(types_by_pair),
            "segments": np.array([len(pair) for pair in ids_by_pair], np.int32),
            "lead_length": len(lead),
            "length": len(ids),
        }


def _texts_in(row: Row, columns: Columns) -> list[str]:
    """The row's lead, and then the second text of each of its pairs."""
    leads = [columns.text(row, role) for role in scoring.roles_in(columns, _LEAD_ROLES)]
    if not leads:
        raise BurnishError(
            f"{columns.table.name} has the columns {listing(columns.table.columns)}, but this task needs a context or "
            "a question. Say which column is one, as in data.columns.question=NAME."
        )
    choices = _choices_in(row, columns)
    if len(leads) == 1:
        return [*leads, *choices]
    context, question = leads
    if question:
        choices = [f"{question} {choice}" for choice in choices]
    return [context, *choices]


def _choices_in(row: Row, columns: Columns) -> list[str]:
    names = list(columns.of("choices"))
    if len(names) > 1:
        while names and is_null_or_empty(row.values.get(names[-1])):  # This row has fewer choices.
            names.pop()
        choices = [cell_text(row, name) for name in names]
    elif holds_list(row, names[0]):
        choices = cell_list(row, names[0])
    else:
        raise BurnishError(
            f'{row.where}: "{names[0]}" should be a list of choices, but is {brief(row.values[names[0]])}. '
            'Write it as ["a", "b"], or list a column for each choice in data.columns.choices.'
        )

    advice = "A row needs two or more, with no gaps between them."
    if "" in choices:
        raise BurnishError(f"{row.where}: choice {choices.index('')} is empty. {advice}")
    if len(choices) < 2:
        raise BurnishError(f"{row.where}: has {len(choices)} choices. {advice}")
    return choices


def _without_usual_marks(rows: Sequence[Row], columns: Columns, tally: Tally) -> list[Row]:
    """A label is the place of a choice, so here a -1 or a "?" can only mean that there is none."""
    kept = []
    for row in rows:
        label = label_name(columns.text(row, "label"))
        if is_usual_mark(label):
            advice = f"Choices count from 0. Set {key_for(label)} to drop such rows with no warning."
            tally.warn(f'dropped as unlabelled, with "{label}"', row.where, advice)
        else:
            kept.append(row)
    return kept


def _label_in(row: Row, columns: Columns, choice_count: int) -> int:
    label = label_name(columns.text(row, "label"))
    if label not in map(str, range(choice_count)):
        raise BurnishError(
            f'{row.where}: the label is "{label}", but should be the place of the right choice, '
            f"from 0 to {choice_count - 1}."
        )
    return int(label)


def _pairs_of(record: Record) -> list[np.ndarray]:
    return np.split(record["ids"], np.cumsum(record["segments"])[:-1])


def _example(record: Record, values: Mapping[str, Any] | None = None) -> Example:
    return Example(record["ids"], {"types": record["types"]}, values or {}, record["segments"].tolist())


# Training


@dataclass(frozen=True)
class _ChoiceLoss:
    """Cross-entropy over a row's own choices. Its slot has as many logits as the row with the most choices needs."""

    smoothing: float

    def __call__(self, models: Models, batch: Batch) -> dict[str, Weighted]:
        logits = models[MODEL](batch)[..., 0]
        most_choices = logits.shape[1]
        choice_counts = jnp.maximum(batch.values["choices"], 1)[:, None]  # An empty slot has none.
        is_offered = jnp.arange(most_choices)[None] < choice_counts

        one_hot = jax.nn.one_hot(batch.values["label"], most_choices)
        smoothed = (1 - self.smoothing) * one_hot + self.smoothing / choice_counts.astype(jnp.float32)
        targets = jnp.where(is_offered, smoothed, 0.0)
        logits = jnp.where(is_offered, logits, -jnp.inf)
        return {"loss": soft_cross_entropy(logits, targets, weights=batch.values["weight"])}


def _pack(loss: _ChoiceLoss, draw: Draw) -> list[Update]:
    examples = [
        _example(record, {"label": record["label"], "weight": record["weight"], "choices": len(record["segments"])})
        for record in draw.records
    ]
    return scoring.pack_update(examples, loss, draw)


# Evaluation and prediction


def _evaluate(models: Models, dataset: Dataset, buckets: LengthBuckets) -> Evaluation:
    correct = 0
    total_loss = 0.0
    label_counts: Counter[int] = Counter()
    for records in dataset.batches(buckets.examples):
        batches = scoring.pack_examples([_example(record) for record in records], buckets)
        for record, log_probs in zip(records, _choice_log_probs(models[MODEL], records, batches), strict=True):
            if log_probs.argmax() == record["label"]:
                correct += 1
            total_loss -= float(log_probs[record["label"]])
            label_counts[int(record["label"])] += 1
    count = len(dataset)
    metrics = {"accuracy": correct / count, "loss": total_loss / count, "examples": count}
    return Evaluation(metrics | {"commonest/accuracy": max(label_counts.values()) / count})


def _predict(
    reader: ChoiceReader, model: Model, row_batches: Iterable[Sequence[Row]], columns: Columns, tally: Tally
) -> Iterator[Prediction]:
    for rows in row_batches:
        records = [record for _, record in reader.encode_choices(rows, columns, tally)]
        batches = scoring.pack_for_prediction([_example(record) for record in records], reader.settings)
        for log_probs in _choice_log_probs(model, records, batches):
            yield {"choice": int(log_probs.argmax()), "scores": np.exp(log_probs).tolist()}


def _choice_log_probs(model: Model, records: Sequence[Record], batches: Sequence[Batch]) -> Iterator[np.ndarray]:
    for record, logits in zip(records, scoring.segment_outputs(model, batches), strict=True):
        # Equal choices must tie, but rounding depends on where each was packed. So all get the first one's logit.
        pairs = [ids.tobytes() for ids in _pairs_of(record)]
        first_copies = [pairs.index(pair) for pair in pairs]
        yield scoring.log_softmax(logits[first_copies, 0])


def _usage(reader: ChoiceReader) -> str:
    roles = reader.trained_on or _LEAD_ROLES
    lead = roles[0]
    second_text = 'question + " " + choice' if len(roles) > 1 else "choice"
    templates = scoring.describe_templates(_INPUT_FORM, reader.settings.data)
    return (
        f"Tokenise each choice as a pair: `tokenizer({lead}, {second_text})`.{templates} "
        f"Where a pair would exceed {reader.max_length} tokens, cut the start of the {lead}, alike for all choices.\n\n"
        "Load with `AutoModelForMultipleChoice`, and pass arrays of shape [rows, choices, tokens]. "
        "The softmax of a row's logits gives the probability of each choice."
    )


# The task


def configure(settings: TaskSettings, pretrained: Pretrained, training_columns: TrainingColumns) -> Pretrained:
    """Draws a new last layer, unless the checkpoint was trained for multiple choice."""
    sources = training_columns(_FORMS)
    pretrained = scoring.with_training_data(pretrained, sources, _LEAD_ROLES)
    if has_trained_head(pretrained):
        return pretrained
    if not sources:
        raise untrained_head_error(pretrained)
    return replace(pretrained, new_output=True)


def build(settings: TaskSettings, pretrained: Pretrained) -> Task:
    reader = ChoiceReader(settings, pretrained)
    loss = _ChoiceLoss(settings.loss.label_smoothing)
    return Task(
        reader=reader,
        objective=TaskObjective(rows_per_update=settings.train.batch_size, pack=partial(_pack, loss)),
        evaluate=_evaluate,
        predictor=Predictor(forms=(_INPUT_FORM,), predict=partial(_predict, reader), usage=partial(_usage, reader)),
    )


MULTIPLE_CHOICE = TaskKind(
    summary="Teach a model to pick the right one of a row's choices.",
    head="choice",
    roles=("question", "choices", "label"),
    metric="accuracy",
    required={"model.name": "distilbert/distilbert-base-uncased"},
    keys=("loss", "data.unlabelled"),
    defaults={"train.batch_size": 16},
    interpret=scoring.ignoring_labels,
    configure=configure,
    build=build,
)
