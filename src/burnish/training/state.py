"""The state of a run, and what a job hands to the loop.

A run is a sequence of steps. For each step, a `Job` prepares a `Round` of one or more `Update`s. Supervised training
has one update in a round, and PPO has many. An update is one gradient, summed over micro-batches.

`State` holds everything that decides the future of a run, so a checkpoint is a `State` on disk, less its frozen
weights.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from pydantic import BaseModel

from burnish.losses import Weighted
from burnish.metrics.mistakes import Mistakes
from burnish.weights import Weights

Models = Mapping[str, Any]
"""Models by name, such as MODEL and REFERENCE."""
Metrics = dict[str, float]
Sample = dict[str, Any]
"""A line of samples.jsonl, such as a prompt with its completion and reward."""
Calibration = Mapping[str, Any]
"""What is chosen on the held-out data for one step's weights and exported with them, such as thresholds. It is JSON."""

MODEL = "model"
"""The name of the model that a run exports, and of its learner."""
REFERENCE = "reference"
"""The name of the frozen copy of the starting model, where a task has one."""
CALIBRATION = "calibration"
"""The entry of the carry that has the step's calibration, or None while that is owed. Most runs have no such entry."""


@dataclass(frozen=True)
class Progress:
    """The loop's own running values. A checkpoint stores them under these names, so a new name is a new format."""

    seconds: float = 0.0
    """The time spent training, over all the processes that the run has had."""
    totals: Mapping[str, int] = field(default_factory=dict)
    """Counts since the start of the run: of examples, tokens, skipped updates, and the steps of each data source."""
    skipped_in_row: int = 0
    """How many of the latest steps in a row lost an update. A stack counts as lost only if all of it was skipped."""
    empty: int = 0
    """How many steps had no targets."""
    best: float | None = None
    """The best value so far of the metric that `checkpoint.best` names."""
    goal: str | None = None
    """What `best` is the best at, such as "lowest loss"."""
    best_step: int | None = None
    stale: int = 0
    """How many evaluations have followed the best one."""
    unreported: tuple[Metrics, list[Sample]] | None = None
    """The last step's metrics and samples, while they wait for its evaluation. A resumed run logs them."""


class Base(BaseModel, frozen=True):
    """The model that a run's frozen weights come from. A checkpoint names it in place of holding them."""

    name: str
    """The folder or Hub id that it was read from."""
    revision: str | None
    """The commit of a Hub id."""
    weights: dict[str, str]
    """The SHA-256 of each of its files of weights, by the file's name."""
    description: dict[str, str]
    """The same for its config and the files of its tokenizer."""


@dataclass(frozen=True)
class State:
    """All that a run needs in order to go on.

    It holds no random generator and no position in the data, because both follow from `step` and the seed.
    """

    step: int
    """How many steps are done."""
    models: Models
    """The models that are trained."""
    learners: Mapping[str, Any]
    """The optimizer state of each learner, by the learner's name."""
    carry: Mapping[str, Any] = field(default_factory=dict)
    """The job's own running values, such as a baseline, as JSON can hold them. A skipped update leaves them alone."""
    progress: Progress = Progress()


class Measured(NamedTuple):
    """What a loss returns if its forward pass also changes weights, as batch normalisation does."""

    terms: Mapping[str, Weighted]
    statistics: Weights
    """The new values of those weights, which no gradient trains."""


Loss = Callable[[Models, Any], Mapping[str, Weighted] | Measured]
"""A function from the models and a micro-batch to named terms. It is part of a compilation's key, so it must hash."""


@dataclass(frozen=True)
class Update:
    """One gradient, summed over micro-batches, and its application by one learner."""

    batches: Sequence[tuple[Loss, Any]]
    """The micro-batches, each with the loss that is computed on it."""
    coefficients: Mapping[str, float]
    """The terms that are minimised, each with its factor. Other terms are only reported."""
    learner: str = MODEL
    only: frozenset[str] | None = None
    """If given, the only weights that may change."""
    prefix: str | None = None
    """If given, the update's metrics are logged under this name, apart from those of the round's other updates."""
    minibatches: Any = None
    """If given, this is a stack of updates, made in one compiled call, as PPO's many small updates are.

    It is an integer array of shape [update, row], which picks each update's rows from the one batch. The learner counts
    a step for each update, so every round must give it one stack, of the same height, and nothing else.
    """
    auxiliary: frozenset[str] = frozenset()
    """The minimised terms that need no targets. If the others have none, the update changes nothing."""


@dataclass(frozen=True)
class Round:
    """What a job has prepared for one step. It holds plain arrays, through which no gradient flows."""

    updates: Sequence[Update]
    carry: Mapping[str, Any] = field(default_factory=dict)
    """The entries of the state's carry that change."""
    metrics: Metrics = field(default_factory=dict)
    samples: Sequence[Sample] = ()
    counts: Mapping[str, int] = field(default_factory=dict)
    """What to add to the run's totals: "examples", and "tokens" where there are any."""
    source: str | None = None
    """The data source that was drawn from, if there are several."""
    statistics: Weights = field(default_factory=dict)
    """New values for untrained weights of the exported model. They are set after the updates, skipped or not."""
    meanwhile: Callable[[], None] | None = None
    """Work for the host while the device computes, such as packing the next round. It must not fail."""


@dataclass(frozen=True)
class Evaluation:
    metrics: Metrics
    samples: Sequence[Sample] = ()
    mistakes: Mistakes | None = None
    """Of a classifier or a tagger."""
    calibration: Calibration | None = None
    """What these weights should be exported with."""


class Job(Protocol):
    """All that the loop knows of what it trains."""

    def prepare(self, state: State) -> Round:
        """Draws the next step's data, and samples and scores where the task does. A signal may cut it short."""

    def evaluate(self, models: Models) -> Evaluation | None:
        """Scores the models on held-out data, or returns None if there is none. A signal may cut it short."""

    def preview(self, model: Any) -> Sequence[Sample]:
        """A few texts that the model writes for held-out prompts, if it writes any. A signal may cut it short."""

    def describe(self, folder: Path) -> None:
        """Makes the folder, and writes all that an export needs but the weights, such as a config and a tokenizer."""

    def export(self, model: Any, folder: Path, calibration: Calibration | None = None) -> None:
        """Writes the trained model into an empty folder, with any calibration that its evaluation gave."""
