"""A task with its data, as a job for the loop, and the building of its training.

For each step the job chooses a source, draws that source's records, and has the task's objective pack them.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import optax

from burnish.data import mixing
from burnish.data.dataset import Dataset, Record, Stream, updates_per_epoch
from burnish.data.held_out import HeldOut
from burnish.data.packing import LengthBuckets, thinned
from burnish.errors import BurnishError
from burnish.hub import open_checkpoint
from burnish.learner.learner import Learner
from burnish.learner.patterns import matching
from burnish.mesh import hosts
from burnish.mesh.layout import on_cpu, ways
from burnish.models.export import write_description
from burnish.models.family import LABEL_THRESHOLDS
from burnish.models.loading import Pretrained
from burnish.models.model import Model
from burnish.noise import fold
from burnish.recipe.inputs import Inputs
from burnish.recipe.schema import Recipe, effective_keys
from burnish.run import exports
from burnish.run.base_model import base_of
from burnish.run.defaults import usual_eval_every
from burnish.run.lifecycle import Training
from burnish.run.memory import Workload, memory_at_hand
from burnish.run.memory_advice import fit_to_memory, is_out_of_memory
from burnish.run.setup import Setup, set_up, sources_of, with_common_precision
from burnish.tasks.task import Draw
from burnish.training.balance import Balancing
from burnish.training.loop import Course
from burnish.training.state import MODEL, Calibration, Evaluation, Metrics, Models, Round, Sample, State, Update
from burnish.training.step import Step
from burnish.transformer.splitting import check_divides
from burnish.transformer.tokens import tokens_in

logger = logging.getLogger(__name__)

_CANDIDATE_SHAPES = 64
_UPDATES_SAMPLED = 32
_STEPS_OF_A_BRIEF_RUN = 100
# About how many tokens a small model trains on in the time that compiling a shape takes.
_TOKENS_A_SHAPE_ON_CPU = 4_000
_TOKENS_A_SHAPE_ON_ACCELERATOR = 250_000


def build_task_training(
    recipe: Recipe,
    inputs: Inputs,
    optimizer: optax.GradientTransformation | None = None,
    resuming: bool = False,
    stored_split: HeldOut | None = None,
) -> Training:
    """Builds the task, encodes the data, builds the learners, and fits the micro-batch to the memory, each once."""
    bytes_at_hand = memory_at_hand(recipe.train.memory_gib)
    budget_was_chosen = recipe.train.micro_batch_tokens is not None
    recipe = with_common_precision(recipe)
    with hosts.each_alone():
        setup = replace(set_up(_with_pinned_models(recipe), inputs, resuming=resuming), stored_split=stored_split)
        setup.check_training()
        exports.check_result(setup)
        exports.warn_if_no_room(setup)
        check_divides(setup.shapes)

        sources = open_sources(setup)
        held_out = setup.evaluation_data()
        split = setup.describe_split()
        sizes = [len(source.records) for source in sources if isinstance(source.records, Dataset)]
        setup = setup.with_length_for(sum(sizes))
        steps = count_steps(setup, sizes)
        check_warm_up(recipe, steps)
        learnings = setup.learnings(steps, optimizer)

        lengths = np.concatenate([source.records.lengths for source in sources])
        workload = Workload(setup, learnings, lengths, steps, optimizer)
        setup = setup.with_micro_batch(fit_to_memory(workload, bytes_at_hand, budget_was_chosen, resuming))

        weight_masks = _weight_masks(recipe, learnings[MODEL].learner)
        job = TaskJob(setup, sources, steps, held_out, weight_masks, Balancing(learnings, setup.shapes))
        stored = setup.recipe.model_copy(update={"optimizer": setup.recipe.optimizer.pinned(steps)})
        return Training(
            job=job,
            step=Step(learnings, setup.fixed_models(Pretrained.load)),
            course=_course(stored, steps, held_out, job.calibrates),
            shapes=setup.shapes,
            starting_models=setup.starting_models,
            base=base_of(setup.pretrained),
            keys=effective_keys(stored),
            recipe_text=stored.toml(),
            callbacks=setup.task.objective.callbacks,
            held_out=split,
        )


@dataclass(frozen=True)
class DataSource:
    name: str | None
    """None for the one source of a run that has no others."""
    records: Dataset | Stream

    @property
    def steps_key(self) -> str:
        """The entry of the run's totals that counts the steps drawn from this source."""
        return f"source/{self.name}/steps"


class TaskJob:
    def __init__(
        self,
        setup: Setup,
        sources: Sequence[DataSource],
        steps: int,
        held_out: Dataset | None,
        weight_masks: Mapping[int, frozenset[str]],
        balancing: Balancing,
    ) -> None:
        # The starting model's thresholds do not hold for other weights.
        self.setup = setup.configured({LABEL_THRESHOLDS: None})
        self.sources = sources
        self._objective = setup.task.objective
        self._steps = steps
        self._held_out = held_out
        self._weight_masks = weight_masks
        """By the index of a source, the only weights that its updates may change."""
        self._balancing = balancing
        self._buckets: dict[int, LengthBuckets] = {}
        """By the index of a source."""
        self._packed_ahead: dict[int, list[Update]] = {}
        """By step, the updates that were packed while the device computed the step before."""

    def prepare(self, state: State) -> Round:
        index, draw = self._draw(state.step, state.progress.totals)
        source = self.sources[index]
        packed = self._packed_ahead.pop(state.step, None)
        if self._objective.prepare is not None:
            prepared = self._objective.prepare(state, draw)
        else:
            prepared = Round(packed or self._objective.pack(draw))

        meanwhile = None
        if self._can_pack_ahead and state.step + 1 < self._steps:
            meanwhile = partial(self._pack_next, state, source)
        return replace(
            prepared,
            updates=[self._balancing(self._masked(update, index)) for update in prepared.updates],
            metrics=prepared.metrics | _changed_rows(source),
            counts=self._counts(draw, prepared.updates),
            source=source.name,
            meanwhile=meanwhile,
        )

    @property
    def calibrates(self) -> bool:
        return self._held_out is not None and self.setup.task.calibrate is not None

    def evaluate(self, models: Models) -> Evaluation | None:
        if self._held_out is None:
            return None
        return self.setup.evaluate(models, self._held_out, in_training=True)

    def preview(self, model: Model) -> Sequence[Sample]:
        if self._held_out is None or self.setup.task.preview is None:
            return []
        try:
            return self.setup.task.preview(model, self._held_out)
        except Exception as error:  # The count of memory leaves it out, so that it cannot cost a run its place.
            if not is_out_of_memory(error):
                raise
            logger.warning("There is too little memory to write texts for the report, so it will have none.")
            return []

    def describe(self, folder: Path) -> None:
        write_description(self.setup.pretrained, folder)

    def export(self, model: Model, folder: Path, calibration: Calibration | None = None) -> None:
        exports.write_result(self.setup.configured(calibration or {}), model, folder)

    def _draw(self, step: int, totals: Mapping[str, int]) -> tuple[int, Draw]:
        """The index of the step's source, and the records that it gives. Both follow from the seed and the step."""
        recipe = self.setup.recipe
        if recipe.data.source:
            index = mixing.choose(recipe.data, recipe.data.source, recipe.seed, step)
            turn = totals.get(self.sources[index].steps_key, 0)
        else:
            index = 0
            turn = step
        records = self._records(index, turn)
        key = fold(recipe.seed, "update", step)
        return index, Draw(records, self._buckets_of(index), key, self.sources[index].records, self._steps)

    def _records(self, index: int, turn: int) -> list[Record]:
        """The records that a source gives after it has given those of `turn` steps."""
        recipe = self.setup.recipe
        seed = int(fold(recipe.seed, index)) if index else recipe.seed
        return self.sources[index].records.draw(turn, self._objective.rows_per_update, seed, recipe.data.shuffle)

    def _buckets_of(self, index: int) -> LengthBuckets:
        if index not in self._buckets:
            records = self.sources[index].records
            if isinstance(records, Stream):  # It cannot be read ahead.
                self._buckets[index] = self.setup.training_buckets(records.lengths)
            else:
                steps = math.ceil(self._steps / len(self.sources))
                self._buckets[index] = choose_buckets(self.setup, records.lengths, partial(self._records, index), steps)
        return self._buckets[index]

    def _masked(self, update: Update, index: int) -> Update:
        if update.learner != MODEL:
            return update
        return replace(update, only=self._weight_masks.get(index))

    def _counts(self, draw: Draw, updates: Sequence[Update]) -> dict[str, int]:
        # Where a row is sampled several times, train.batch_size counts the samples, and so does the log.
        examples = len(draw.records) * self.setup.recipe.train.batch_size // self._objective.rows_per_update
        batches = [batch for update in updates for _, batch in update.batches]
        tokens = sum(int(np.count_nonzero(side.segments)) for side in tokens_in(batches))
        return {"examples": examples, "tokens": tokens}

    @property
    def _can_pack_ahead(self) -> bool:
        """Not where a round depends on the model, nor where reading rows runs a user's code, which may wait or fail."""
        is_all_read = all(isinstance(source.records, Dataset) for source in self.sources)
        return self._objective.prepare is None and is_all_read

    def _pack_next(self, state: State, source: DataSource) -> None:
        totals = Counter(state.progress.totals) + Counter([source.steps_key])
        # A failure comes again when the step is prepared. Raised here, it would cost the update that is under way.
        with suppress(Exception):
            _, draw = self._draw(state.step + 1, totals)
            self._packed_ahead = {state.step + 1: self._objective.pack(draw)}


def open_sources(setup: Setup) -> list[DataSource]:
    data = setup.recipe.data
    if data.endless and not setup.recipe.train.steps:
        raise BurnishError("Data that has no end has no epochs. Give the length of the run with train.steps.")
    sources = []
    for name, settings in sources_of(data).items():
        records = setup.training_data(settings)
        if isinstance(records, Dataset) and len(records) < setup.task.objective.rows_per_update:
            logger.warning("With only %d rows, updates are smaller than train.batch_size.", len(records))
        sources.append(DataSource(name, records))
    return sources


def choose_buckets(
    setup: Setup, lengths: np.ndarray, records_of: Callable[[int], Sequence[Record]], steps: int
) -> LengthBuckets:
    """Packs the first updates into many candidate shapes, and keeps the shapes that will repay their compilation.

    A short run then meets one or two shapes, and a long one more.
    """
    candidates = setup.training_buckets(lengths, parts=_CANDIDATE_SHAPES, brief=steps < _STEPS_OF_A_BRIEF_RUN)
    sampled_steps = min(steps, _UPDATES_SAMPLED)
    sizes = []
    for step in range(sampled_steps):
        draw = Draw(records_of(step), candidates, fold(setup.recipe.seed, "update", step))
        for update in setup.task.objective.pack(draw):
            sizes += [max(side.ids.size for side in tokens_in(batch)) for _, batch in update.batches]
    if not sizes:
        return setup.training_buckets(lengths)
    tokens_a_shape = _TOKENS_A_SHAPE_ON_CPU if on_cpu() else _TOKENS_A_SHAPE_ON_ACCELERATOR
    return thinned(candidates, sizes, steps / sampled_steps, ways("batch") * tokens_a_shape)


def count_steps(setup: Setup, sizes: Sequence[int]) -> int:
    """For sources of so many examples."""
    train = setup.recipe.train
    updates_in_epoch = sum(updates_per_epoch(size, setup.task.objective.rows_per_update) for size in sizes)
    return train.steps or math.ceil((train.epochs or 0) * updates_in_epoch)


def check_warm_up(recipe: Recipe, steps: int) -> None:
    for index, reward in enumerate(recipe.reward):
        if reward.discriminator and steps <= reward.warmup_steps:
            raise BurnishError(
                f"The run would end at step {steps}, and the first {reward.warmup_steps} train the "
                f"discriminator alone, so the model would learn nothing. "
                f"Raise train.steps, or lower reward.{index}.warmup_steps."
            )


def _course(recipe: Recipe, steps: int, held_out: Dataset | None, calibrates: bool) -> Course:
    """The default evaluations are not stored with the recipe, so they follow a run that is extended."""
    train = recipe.train
    if held_out:
        train = train.with_unset(eval_every=usual_eval_every(recipe, steps, len(held_out)))
    scores_start = train.eval_every is not None and "at_start" not in recipe.eval.model_fields_set
    return Course(
        steps, train, recipe.checkpoint, recipe.eval.at_start, calibrates=calibrates, scores_start=scores_start
    )


def _changed_rows(source: DataSource) -> Metrics:
    """An endless source cannot report its shortened and dropped rows beforehand, so the log counts them."""
    if not isinstance(source.records, Stream):
        return {}
    return {f"rows/{what.replace(' ', '_')}": count for what, count in source.records.tally.items() if count}


def _weight_masks(recipe: Recipe, learner: Learner) -> dict[int, frozenset[str]]:
    return {
        index: frozenset(matching(source.mask, learner.trainable, f"data.source.{index}.mask"))
        for index, source in enumerate(recipe.data.source)
        if source.mask
    }


def _with_pinned_models(recipe: Recipe) -> Recipe:
    """Holds a Hub teacher or classifier at the commit that its name stands for now, so a resumed run gets the same."""
    if recipe.teacher.name is not None:
        recipe = recipe.with_keys(
            "teacher", revision=open_checkpoint(recipe.teacher.name, recipe.teacher.revision).commit
        )
    rewards = []
    for reward in recipe.reward:
        if reward.classifier:
            commit = open_checkpoint(reward.classifier, reward.revision).commit
            reward = reward.model_copy(update={"revision": commit})
        rewards.append(reward)
    return recipe.model_copy(update={"reward": rewards})
