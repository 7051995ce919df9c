"""A task with its data: the job that a recipe gives the loop."""

import logging
import math
from dataclasses import dataclass, replace

import numpy as np

from burnish.data import mixing
from burnish.data.dataset import Dataset, Stream
from burnish.data.order import updates_per_epoch
from burnish.data.packing import Ladder
from burnish.errors import BurnishError
from burnish.learner.learner import Learner
from burnish.learner.patterns import matching
from burnish.nn.noise import fold
from burnish.nn.tokens import tokens_in
from burnish.recipe.assembly import Setup, sources_of
from burnish.tasks.task import Draw
from burnish.training.settings import TrainSettings
from burnish.training.state import MODEL, Evaluation, Models, Round, State

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Feed:
    name: str | None
    """None for the one source of a run that has no others."""
    records: Dataset | Stream
    ladder: Ladder


class TaskJob:
    def __init__(self, setup: Setup) -> None:
        self.setup, self.export, self.describe = setup, setup.export, setup.describe
        data, train, size = setup.recipe.data, setup.recipe.train, setup.task.rows_per_update
        if data.endless and not train.steps:
            raise BurnishError("Data that has no end has no epochs. Give the length of the run with train.steps.")
        self.feeds, epoch = [], 0
        for name, settings in sources_of(data).items():
            records = setup.training_data(settings)
            self.feeds.append(Feed(name, records, setup.training_ladder(records.lengths)))
            if isinstance(records, Dataset):
                epoch += updates_per_epoch(len(records), size)
                if len(records) < size:
                    logger.warning("With only %d rows, updates are smaller than train.batch_size.", len(records))
        self.steps = steps_of(train, epoch)
        self.held_out = setup.evaluation_data()
        self.masks: dict[int, frozenset[str]] = {}

    def shrink(self, micro_batch_tokens: int) -> None:
        self.setup = self.setup.with_micro_batch(micro_batch_tokens)
        self.feeds = [replace(each, ladder=self.setup.training_ladder(each.records.lengths)) for each in self.feeds]

    def resolve_masks(self, learner: Learner) -> None:
        for at, source in enumerate(self.setup.recipe.data.source):
            if source.mask:
                self.masks[at] = frozenset(matching(source.mask, learner.trainable, f"data.source.{at}.mask"))

    def prepare(self, state: State) -> Round:
        recipe, task = self.setup.recipe, self.setup.task
        data, seed = recipe.data, recipe.seed
        at = mixing.choose(data, data.source, seed, state.step) if data.source else 0
        feed = self.feeds[at]
        drawn = state.progress.totals.get(f"source/{feed.name}/steps", 0) if data.source else state.step
        records = feed.records.draw(drawn, task.rows_per_update, int(fold(seed, at)) if at else seed, data.shuffle)
        prepared = task.prepare(state, Draw(records, feed.ladder, fold(seed, "update", state.step), feed.records))
        batches = [batch for update in prepared.updates for _, batch in update.batches]
        # An endless source cannot report its shortened and dropped rows beforehand, so the log counts them.
        changes = +feed.records.tally if isinstance(feed.records, Stream) else {}
        return replace(
            prepared,
            updates=[
                replace(each, only=self.masks.get(at)) if each.learner == MODEL else each for each in prepared.updates
            ],
            metrics=prepared.metrics | {f"rows/{what.replace(' ', '_')}": count for what, count in changes.items()},
            counts={
                "examples": len(records) * recipe.train.batch_size // task.rows_per_update,
                "tokens": sum(int(np.count_nonzero(side.segments)) for side in tokens_in(batches)),
            },
            source=feed.name,
        )

    def evaluate(self, models: Models) -> Evaluation | None:
        return None if self.held_out is None else self.setup.evaluate(models, self.held_out)


def steps_of(train: TrainSettings, updates_in_epoch: int) -> int:
    return train.steps or math.ceil((train.epochs or 0) * updates_in_epoch)
