"""What a task provides."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from burnish.data.columns import Columns, Form
from burnish.data.dataset import Dataset, Record, Stream
from burnish.data.packing import Ladder
from burnish.data.table import Row, Tally
from burnish.models.loading import Pretrained
from burnish.models.model import HeadKind, Model
from burnish.tasks.settings import TaskSettings
from burnish.training.events import Callback
from burnish.training.state import Evaluation, Models, Round, State, Update


@dataclass(frozen=True)
class Draw:
    """The records of one update."""

    records: Sequence[Record]
    ladder: Ladder
    key: Any
    """The root of the update's randomness, from the seed and the step."""
    data: Dataset | Stream | None = None
    """All that they were drawn from."""


@dataclass(frozen=True)
class Companion:
    """A further model that a task trains, by a learner of the same name. Checkpoints hold it, and exports do not."""

    build: Callable[[Model], Model]
    """From a copy of the starting model. Weights that it leaves as shapes are drawn."""
    learning_rate: float


class Task(Protocol):
    forms: Sequence[Form]
    """The roles that it trains on."""
    eval_forms: Sequence[Form]
    input_forms: Sequence[Form]
    """The roles that it predicts from."""
    needed: Sequence[str] = ()
    """The roles in which an empty cell is a missing value, and not an empty text or list."""
    rows_per_update: int

    def configure(self, pretrained: Pretrained, training: Iterable[Columns]) -> Pretrained:
        """The starting model as the training data needs it, such as with its labels. The task is then built anew."""
        return pretrained

    def check_training(self) -> None:
        """Refuses settings that would do for evaluation or prediction, but not for training."""
        return

    def fixed_models(self, start: Callable[[], Model], evaluating: bool) -> Models:
        """Models that its losses read and nothing trains. `start` loads a copy of the starting model."""
        return {}

    def companions(self) -> Mapping[str, Companion]:
        return {}

    def callbacks(self) -> Sequence[Callback]:
        return ()

    def encode(self, rows: Sequence[Row], columns: Columns, tally: Tally) -> list[Record]: ...

    def encoding_settings(self) -> Any:
        """As JSON, what `encode` depends on besides the tokenizer, the columns and the limit on length."""
        return None

    def show(self, record: Record) -> str:
        """A record as the model sees it, with what it is trained to give in ⟦brackets⟧."""

    def packed_lengths(self, lengths: np.ndarray) -> np.ndarray:
        """The most tokens in an example for training, from the "length" of its record."""
        return lengths

    def sketch(self, draw: Draw) -> list[Update]:
        """The updates of a round, as far as they can be known without running a model."""

    def prepare(self, state: State, draw: Draw) -> Round:
        return Round(self.sketch(draw))

    def preparation(self) -> tuple[int, int]:
        """The bytes of the further models that `prepare` keeps, and the rows that it decodes at once."""
        return 0, 0

    def evaluate(self, models: Models, dataset: Dataset, ladder: Ladder) -> Evaluation: ...

    def predict(
        self, model: Model, rows: Sequence[Row], columns: Columns, start: int, tally: Tally
    ) -> list[dict[str, Any]]:
        """One object for each row. `start` is the number of rows before these."""

    def usage(self) -> str:
        """The part of the model card that says how to feed the model."""


@dataclass(frozen=True, kw_only=True)
class Kind:
    """How a task reads a recipe."""

    keys: tuple[str, ...] = ()
    """The recipe keys that it reads, of those that only some tasks do."""
    unused: tuple[str, ...] = ()
    """Those that it does not read, of the rest and within `keys`."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """By dotted key. A function gives the default from the keys that were set."""


@dataclass(frozen=True)
class TaskKind(Kind):
    """A task that starts from a checkpoint, and learns from tables."""

    build: Callable[[TaskSettings, Pretrained], Task]
    """Must not load rewards or read data: prediction and export work without them."""
    head: HeadKind | Callable[[TaskSettings], HeadKind]
    metric: str
    """The evaluation metric that early stopping watches by default."""
    summary: str
    roles: tuple[str, ...]
    starter: Mapping[str, Any]
    """With `summary` and `roles`, what `burnish init` prints: the keys that the task cannot do without."""

    def head_for(self, settings: TaskSettings) -> HeadKind:
        return self.head(settings) if callable(self.head) else self.head


@dataclass(frozen=True)
class EnvironmentKind(Kind):
    """A task that needs neither. The fields mean what they do for a `TaskKind`."""

    metric: str
    summary: str
    starter: Mapping[str, Any]


def task_name(task: str) -> str:
    """Without the place of a user's file, which may move."""
    return task.rpartition(":")[2]
