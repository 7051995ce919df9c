"""The four parts that a task is composed of, and the entry that a task has in the table of tasks.

A task's file has a function that builds the parts from a recipe and a checkpoint. A part shares code with another
task's by calling it or holding it, and never by inheriting it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from burnish.data.columns import Columns, Form
from burnish.data.dataset import Dataset, Record, Stream
from burnish.data.packing import LengthBuckets
from burnish.data.table import Row, Tally
from burnish.models.loading import Pretrained
from burnish.models.model import HeadKind, Model
from burnish.tasks.settings import TaskSettings
from burnish.training.events import Callback
from burnish.training.state import Evaluation, Models, Round, Sample, State, Update

Prediction = dict[str, Any]


@dataclass(frozen=True)
class SpeltExample:
    """A training example as text: a line of `burnish plan --examples`."""

    input: str
    """All that the model reads, with its special tokens. Of a pair, it is the preferred side."""
    targets: Sequence[str]
    """The spans that are trained, the labels, the tag of each word, or the right replies."""
    rejected: Sequence[str] = ()
    """What is trained against: rejected spans, or given negatives."""


class Reader(Protocol):
    """What a task reads: the columns that it needs, and how their rows become records of token ids."""

    @property
    def forms(self) -> Sequence[Form]:
        """The sets of roles that training data may have."""

    @property
    def eval_forms(self) -> Sequence[Form]:
        """The sets of roles that evaluation data may have."""

    @property
    def needed(self) -> Sequence[str]:
        """The roles in which an empty cell is a missing value, and not an empty text or list."""

    @property
    def token_fields(self) -> Sequence[str]:
        """The entries of a record that hold the ids of its texts, among which unknown tokens are counted."""

    @property
    def cache_key(self) -> Any:
        """As JSON, what `encode` depends on besides the tokenizer, the columns and the limit on length."""

    def encode(self, rows: Sequence[Row], columns: Columns, tally: Tally) -> list[Record]:
        """A record for each row that is kept. The tally counts the rows that were shortened or dropped."""

    def show(self, record: Record) -> str:
        """A record as the model sees it, with what it is trained to give in ⟦brackets⟧."""

    def spell(self, record: Record) -> list[SpeltExample]:
        """The examples that a record is trained as."""


@dataclass(frozen=True)
class Draw:
    """The records that were drawn for one step."""

    records: Sequence[Record]
    buckets: LengthBuckets
    """The shapes to pack into. Their budget of tokens is the one that fits in memory, which the recipe's may not."""
    key: Any
    """The root of the step's randomness, from the seed and the step."""
    data: Dataset | Stream | None = None
    """All the records that these were drawn from."""
    steps: int = 1
    """The length of the run."""


@dataclass(frozen=True)
class Companion:
    """A further model that a task trains, by a learner of the same name. Checkpoints hold it, and exports do not."""

    build: Callable[[Model], Model]
    """Makes it from a copy of the starting model. Weights that it leaves as shapes are drawn at random."""
    learning_rate: float


@dataclass(frozen=True, kw_only=True)
class TaskObjective:
    """What a task minimises: how records become updates, and what else those updates need."""

    rows_per_update: int
    pack: Callable[[Draw], list[Update]]
    """Packs records into micro-batches and pairs each with its loss, without running a model.

    With `prepare`, only the shapes count. Buckets are chosen and plans are made from them.
    """
    prepare: Callable[[State, Draw], Round] | None = None
    """Takes the place of `pack` in training where the updates depend on the model, as sampled completions do."""
    packed_lengths: Callable[[np.ndarray], np.ndarray] = np.asarray
    """The most tokens in a packed example, from the "length" of its record."""
    trains_with_reference: bool = False
    """Whether the losses read a frozen copy of the starting model, under the name `REFERENCE`."""
    evaluates_with_reference: bool = False
    """Whether evaluation reads that copy."""
    fixed: Mapping[str, Callable[[], Pretrained]] = field(default_factory=dict)
    """By name, what opens each other checkpoint that training and evaluation read, such as a teacher."""
    start: Callable[[Model], Model] | None = None
    """Gives the loaded model better first values of weights that it will train. A reference does not get them."""
    companions: Mapping[str, Companion] = field(default_factory=dict)
    callbacks: Sequence[Callback] = ()
    decoded_rows: int = 0
    """The rows that `prepare` decodes at once, for the count of memory."""
    reward_bytes: Callable[[], int] = lambda: 0
    """The size of the reward models that `prepare` keeps, for the count of memory."""


Evaluate = Callable[[Models, Dataset, LengthBuckets], Evaluation]
"""Scores the models on every record of a data set once."""


@dataclass(frozen=True, kw_only=True)
class Predictor:
    """How a task's model is used on new rows."""

    forms: Sequence[Form]
    """The sets of roles that its input may have."""
    predict: Callable[[Model, Iterable[Sequence[Row]], Columns, Tally], Iterator[Prediction]]
    """Gives one prediction for each row, in order. The rows come in batches of `eval.batch_size`."""
    usage: Callable[[], str]
    """Gives the part of the model card that says how to feed the model."""


@dataclass(frozen=True)
class Task:
    reader: Reader
    objective: TaskObjective
    evaluate: Evaluate
    predictor: Predictor
    preview: Callable[[Model, Dataset], list[Sample]] | None = None
    """For a task whose evaluation writes no texts: a few of them, which the report shows from before and after."""
    calibrate: Evaluate | None = None
    """Takes the place of `evaluate` in training, and also gives a calibration: entries for the model's config."""


TrainingColumns = Callable[[Sequence[Form]], list[Columns]]
"""Finds one of these forms in each source of training data. A recipe with no training data gives an empty list."""


@dataclass(frozen=True, kw_only=True)
class Kind:
    """A task as a recipe sees it."""

    summary: str
    metric: str
    """The evaluation metric that early stopping watches by default."""
    required: Mapping[str, Any]
    """The keys that the task cannot do without, with the values that `burnish init` prints."""
    keys: tuple[str, ...] = ()
    """The recipe keys that it reads, of those that only some tasks do."""
    unused: tuple[str, ...] = ()
    """The keys that it does not read, of those that most tasks do and within `keys`."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """By dotted key. A function gives the default from the keys that were set."""


@dataclass(frozen=True, kw_only=True)
class TaskKind(Kind):
    """A task that starts from a checkpoint, and learns from tables. None of its functions changes anything."""

    head: HeadKind | Callable[[TaskSettings], HeadKind]
    roles: tuple[str, ...]
    """The roles whose columns `burnish init` lists."""
    build: Callable[[TaskSettings, Pretrained], Task]
    """It must not load rewards or read data: prediction and export work without them."""
    configure: Callable[[TaskSettings, Pretrained, TrainingColumns], Pretrained]
    """Gives the starting model as the training data needs it, such as with its labels. It comes before `build`."""
    interpret: Callable[[Columns, TaskSettings, Pretrained], Columns] | None = None
    """Settles what the columns' names cannot, from a table's first rows. It may change the roles, or the table."""
    check_training: Callable[[TaskSettings, Pretrained], None] | None = None
    """Refuses settings that would do for evaluation or prediction, but not for training."""
    learning_rate: float | Callable[[TaskSettings], float] = 5e-5
    """For all the weights of a model of width 768. `run/defaults.py` derives the rates of other models and of LoRA."""
    most_epochs: int = 3
    """The default length of training for a small file. A larger one gets fewer."""

    def interpreted(self, columns: Columns, settings: TaskSettings, pretrained: Pretrained) -> Columns:
        return columns if self.interpret is None else self.interpret(columns, settings, pretrained)

    def head_for(self, settings: TaskSettings) -> HeadKind:
        return self.head(settings) if callable(self.head) else self.head

    def learning_rate_for(self, settings: TaskSettings) -> float:
        return self.learning_rate(settings) if callable(self.learning_rate) else self.learning_rate


@dataclass(frozen=True, kw_only=True)
class EnvironmentKind(Kind):
    """A task that needs neither a checkpoint nor tables. Its code is in `control/`."""


def task_name(task: str) -> str:
    """A task's name without the place of a user's file, which may move."""
    return task.rpartition(":")[2]
