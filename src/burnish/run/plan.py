"""What a run would do, found without training and without loading a weight."""

import logging
import re
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np

from burnish.data import arrow as pa
from burnish.data.columns import Columns
from burnish.data.dataset import (
    Dataset,
    Record,
    batch_indices,
    chunks,
    describe_tally,
    held_out_count,
)
from burnish.data.packing import Shape
from burnish.data.table import Tally
from burnish.data.unknown_tokens import UnknownTokens, warn_if_many
from burnish.errors import BurnishError
from burnish.mesh.layout import Layout, active
from burnish.models.model import Model
from burnish.noise import fold
from burnish.recipe.inputs import Inputs
from burnish.recipe.schema import Recipe
from burnish.run import exports
from burnish.run.examples import write_examples
from burnish.run.memory import Memory, Workload, checkpoint_bytes, count_memory, estimate_memory, planned_at_hand
from burnish.run.memory_advice import advice, largest_budget
from burnish.run.setup import Setup, set_up, sources_of
from burnish.run.task_job import check_warm_up, choose_buckets, count_steps
from burnish.tasks.labels import UnknownLabel
from burnish.tasks.task import Draw
from burnish.training.state import MODEL, Update
from burnish.transformer.splitting import check_divides
from burnish.transformer.storage import Int8Matrix, Matrix, NF4Matrix
from burnish.transformer.tokens import tokens_in
from burnish.weights import bytes_in, declared, weights_in_role, weights_of

logger = logging.getLogger(__name__)

SAMPLE_ROWS = 20_000
_UPDATES_PACKED = 50
_EXAMPLES_SHOWN = 3
_ROWS_ENCODED_AT_ONCE = 1024


@dataclass(frozen=True, kw_only=True)
class DataPlan:
    name: str
    encoding: str | None
    """None if the source is not text."""
    columns: str
    unused_columns: str | None
    rows: int
    """Rows read, which may be only the first."""
    sampled: bool
    examples: int | None
    """In the whole source, estimated if it was sampled. None if its size is unknown."""
    changes: dict[str, int]
    """Of the rows read, how many were shortened, dropped and so on."""
    unknown_tokens: UnknownTokens | None
    lengths: np.ndarray
    shown: list[str]
    records: list[Record] = field(repr=False)


@dataclass(frozen=True)
class Split:
    """How a large weight lies on the mesh, and with it its gradient and its optimizer state."""

    name: str
    """With * for the number of a layer."""
    count: int
    shape: tuple[int, ...]
    axes: tuple[tuple[str, ...], ...]
    """Those that split each dimension."""
    shard: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class TaskPlan:
    task: str
    model: str
    training: list[DataPlan]
    evaluation: DataPlan | None
    held_out: int
    """Examples that `data.eval_share` takes from the training data."""
    steps: int | None
    epochs: float | None
    """None if the recipe gives the steps."""
    batch_size: int
    learning_rate: float
    shapes: dict[Shape, int]
    """How often each micro-batch shape came up, in `updates_packed` updates."""
    updates_packed: int
    padding: float
    parameters: int
    trainable: int
    frozen: dict[str, dict[str, int]]
    """For each model that has frozen weights, their bytes in each type of storage."""
    memory: Memory
    shrunk: tuple[int, int] | None
    """The tokens of a micro-batch before and after it was made to fit, if it had to be."""
    advice: str | None
    """What to do, if the run does not fit."""
    advice_on_gpu: str | None
    """What to do, if it fits here, but would not in the share that JAX takes of a GPU of the stated size."""
    checkpoint_bytes: int
    exported_bytes: int
    """The weights in model/."""
    merges: bool
    """Whether model/ gets the whole model, with the adapters merged."""
    mesh: str | None
    """Its shape, if it has several devices."""
    splits: Sequence[Split]


def plan_task(recipe: Recipe, inputs: Inputs, examples: Path | None = None) -> TaskPlan:
    """With `examples`, it also encodes all the training data, and writes it to that file as text."""
    at_hand = planned_at_hand(recipe.train.memory_gib)
    may_shrink = recipe.train.micro_batch_tokens is None
    setup = set_up(recipe, inputs, sample_rows=SAMPLE_ROWS if examples is None else None)
    setup.check_training()
    exports.check_result(setup)
    check_divides(setup.shapes)
    recipe = setup.recipe
    data = recipe.data

    # Encoding all the data gives its warnings, with their whole counts, so the sample then gives none.
    training = [
        _sample(setup, setup.training_columns(source), source.limit, warns=examples is None)
        for source in sources_of(data).values()
    ]
    if examples is not None:
        write_examples(setup, examples)
    evaluation = _sample_evaluation(setup)

    sizes = [source.examples or 0 for source in training]
    held_out = 0
    if data.eval_share and sizes[0]:
        held_out = held_out_count(sizes[0], data.eval_share, data.eval_limit)
        sizes[0] -= held_out
    setup = setup.with_length_for(sum(sizes))
    known_steps = count_steps(setup, sizes) or None
    if known_steps:
        check_warm_up(recipe, known_steps)
    steps = known_steps or 1

    learnings = setup.learnings(steps)
    workload = Workload(setup, learnings, np.concatenate([source.lengths for source in training]), steps)
    asked = recipe.train.micro_batch_tokens
    assert asked is not None
    room = sys.maxsize if at_hand is None else at_hand
    budget, counted = largest_budget(workload, room, may_shrink)
    is_accepted = counted.peak <= room

    fitted = setup.with_micro_batch(budget)
    updates = [update for source in training for update in _pack_first_updates(fitted, source, steps)]
    packed = tokens_in([batch for update in updates for _, batch in update.batches])
    shapes = Counter(Shape(*tokens.ids.shape) for tokens in packed)
    real_tokens = sum(np.count_nonzero(tokens.segments) for tokens in packed)
    all_tokens = sum(tokens.ids.size for tokens in packed)

    # `train` refuses a run by the count, so that is the figure to show for one that it would refuse.
    memory = estimate_memory(workload, budget, updates if is_accepted else (), at_hand)
    what_to_do, on_gpu = _advice(workload, budget, memory, may_shrink)

    weights = weights_of(setup.pretrained.shapes)
    layout = active()
    return TaskPlan(
        task=recipe.task,
        model=recipe.model.name,
        training=training,
        evaluation=evaluation,
        held_out=held_out,
        steps=known_steps,
        epochs=setup.recipe.train.epochs,
        batch_size=recipe.train.batch_size,
        learning_rate=recipe.optimizer.learning_rate,
        shapes={shape: shapes[shape] for shape in sorted(shapes, key=lambda shape: shape.size)},
        updates_packed=len(updates),
        padding=1 - real_tokens / all_tokens,
        parameters=sum(weight.size for weight in weights.values()),
        trainable=sum(weights[name].size for name in learnings[MODEL].learner.trainable),
        frozen=_frozen_bytes(workload),
        memory=memory,
        shrunk=(asked, budget) if budget < asked else None,
        advice=what_to_do,
        advice_on_gpu=on_gpu,
        checkpoint_bytes=checkpoint_bytes(workload),
        exported_bytes=exports.exported_bytes(setup),
        merges=recipe.lora is not None and recipe.lora.merge,
        mesh=str(layout) if layout else None,
        splits=_splits(layout, setup.pretrained.shapes) if layout else (),
    )


def _advice(workload: Workload, budget: int, memory: Memory, may_shrink: bool) -> tuple[str | None, str | None]:
    """What to do if the run does not fit, and what if it only would not fit a GPU of the stated size."""
    if memory.at_hand is None:
        return None, None
    if memory.peak > memory.at_hand:
        # Other settings are only counted. Where the compiler found more than the count, they must leave room for that,
        # and `train`, which goes by the count, would not shrink the micro-batch so far by itself.
        uncounted = memory.peak - count_memory(workload, budget).peak
        return advice(workload, memory.at_hand - uncounted, may_shrink and not memory.compiled), None
    if memory.on_gpu is not None and largest_budget(workload, memory.on_gpu, may_shrink)[1].peak > memory.on_gpu:
        return None, advice(workload, memory.on_gpu, may_shrink)
    return None, None


def _frozen_bytes(workload: Workload) -> dict[str, dict[str, int]]:
    frozen = {MODEL: weights_in_role(workload.state.models[MODEL], "frozen")}
    frozen |= {name: weights_of(model) for name, model in workload.step.fixed.items()}
    sizes: dict[str, dict[str, int]] = {}
    for name, weights in frozen.items():
        for value in weights.values():
            sizes.setdefault(name, Counter())[_storage_of(value)] += bytes_in(value)
    return sizes


def _storage_of(value: Matrix) -> str:
    if isinstance(value, NF4Matrix):
        return "nf4"
    if isinstance(value, Int8Matrix):
        return "int8"
    return value.dtype.name  # type: ignore[union-attr]


def _sample_evaluation(setup: Setup) -> DataPlan | None:
    columns = setup.evaluation_columns()
    if columns is None:
        return None
    data = setup.recipe.data
    try:
        return _sample(setup, columns, data.eval_limit)
    except UnknownLabel as error:
        sources = [setup.training_columns(source) for source in sources_of(data).values()]
        if data.label_names or not any(source.sample(SAMPLE_ROWS).is_sample for source in sources):
            raise
        logger.warning("%s Those are from the first %s rows only; training reads all.", error, f"{SAMPLE_ROWS:,}")
        return None


def _sample(setup: Setup, columns: Columns, limit: int | None, warns: bool = True) -> DataPlan:
    """Encodes a table's first rows, and estimates the rest from the share of the file that those took."""
    table = columns.table
    tally = Tally()
    # One row more than the sample tells whether the table goes on.
    rows = list(islice(columns.rows(tally), min(limit or SAMPLE_ROWS + 1, SAMPLE_ROWS + 1)))
    sampled = len(rows) > SAMPLE_ROWS
    rows = rows[:SAMPLE_ROWS]
    records = [record for some in chunks(rows, _ROWS_ENCODED_AT_ONCE) for record in setup.encode(some, columns, tally)]
    if not records:
        raise BurnishError(
            f"{table.name} has no row with a target left{describe_tally(tally)}. Check the columns and data.max_length."
        )
    unknown_tokens = setup.unknown_tokens(Dataset([pa.RecordBatch.from_pylist(records)]))
    if warns:
        tally.log_warnings(table.name)
        warn_if_many(unknown_tokens, columns)

    examples: int | None = len(records)
    if sampled:
        fraction = table.fraction_read()
        all_rows = min(len(rows) / fraction, limit or np.inf) if fraction else limit
        examples = None if all_rows is None else round(all_rows * len(records) / len(rows))
    return DataPlan(
        name=table.name,
        encoding=table.encoding,
        columns=columns.describe(),
        unused_columns=columns.describe_unused() if columns.unused else None,
        rows=len(rows),
        sampled=sampled,
        examples=examples,
        changes={what: count for what, count in tally.items() if count},
        unknown_tokens=unknown_tokens,
        lengths=np.array([record["length"] for record in records]),
        shown=[setup.task.reader.show(record) for record in records[:_EXAMPLES_SHOWN]],
        records=records,
    )


def _pack_first_updates(setup: Setup, source: DataPlan, steps: int) -> list[Update]:
    recipe = setup.recipe
    objective = setup.task.objective

    def records_of(step: int) -> list[Record]:
        indices = batch_indices(len(source.records), objective.rows_per_update, recipe.seed, step, recipe.data.shuffle)
        return [source.records[index] for index in indices]

    buckets = choose_buckets(setup, source.lengths, records_of, steps)
    updates = []
    for step in range(min(steps, _UPDATES_PACKED)):
        updates += objective.pack(Draw(records_of(step), buckets, fold(recipe.seed, step)))
    return updates


def _splits(layout: Layout, model: Model) -> list[Split]:
    """How each matrix is split, in the orientation that checkpoints give it. The layers' are listed once."""
    splits: dict[str, Split] = {}
    for weight in declared(model):
        if weight.value.ndim < 2:
            continue
        name = re.sub(r"\.\d+\.", ".*.", weight.name, count=1)
        order = -1 if weight.transposed else 1
        dims = weight.dims[::order]
        shape = weight.value.shape[::order]
        count = splits[name].count + 1 if name in splits else 1
        splits[name] = Split(name, count, shape, tuple(layout.split(dims, shape)), layout.shard_shape(dims, shape))
    return list(splits.values())
