"""The part of a recipe that a task reads.

`TaskSettings` gathers the tables that other folders define, and those here, which only tasks read.
"""

import math
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from burnish.data.settings import DataSettings
from burnish.decoding.settings import DecodeSettings
from burnish.errors import brief
from burnish.models.settings import LoraSettings, ModelSettings
from burnish.rl.env_settings import EnvSettings
from burnish.rl.ppo_settings import PpoSettings
from burnish.rl.settings import PolicySettings, PreferenceSettings, RewardSettings
from burnish.settings import Decay, Settings, Share, Text, Texts
from burnish.tasks.retrieval.settings import RetrievalSettings, SearchSettings
from burnish.training.settings import TrainSettings


class TaskTrainSettings(TrainSettings):
    """How long to train, and in what portions."""

    env_steps: PositiveInt = 100_000
    """The steps to take in the environment, over all its copies. They are rounded up to whole rollouts."""
    memory_gib: PositiveFloat | None = None
    """Each device's memory. Of a GPU, JAX takes 75%. Default: what is free when the run starts."""


class EvalSettings(Settings):
    """Evaluation, which scores every row once."""

    batch_size: PositiveInt = 32
    """Examples scored or generated at once. It changes speed and memory, never the result."""
    at_start: bool = False
    """Evaluate before the first update too, as step 0."""
    samples: PositiveInt = 1
    """Completions sampled for each prompt."""
    metrics: Texts = []
    """Scores of generated text against the completions, such as "bleu", "chrf", "rougeL" and "exact_match"."""
    one_in: Annotated[int, Field(ge=2)] | None = None
    """Rank each query's reply among so many, itself included. Default: among all replies of the file."""
    episodes: PositiveInt = 20
    """Whole episodes to play, with the likeliest action at each step."""
    decode: DecodeSettings = DecodeSettings()
    """Overrides [decode] for evaluation."""


def _checked_class_weights(value: Any) -> Any:
    """Pydantic would complain of each type of the union in turn, under a key that no user wrote."""
    if value is None or value == "balanced":
        return value
    if not isinstance(value, dict):
        raise ValueError(f'got {brief(value)}, but wanted "balanced" or a table of labels, as in {{spam = 5}}')
    for label, weight in value.items():
        if type(weight) not in (int, float) or not 0 < weight < math.inf:
            raise ValueError(f'the weight of "{label}" is {brief(weight)}, but should be a number above 0')
    return value


_CLASS_WEIGHTS = BeforeValidator(_checked_class_weights)


class LossSettings(Settings):
    """Changes to the task's loss. Evaluation reports the loss without them."""

    label_smoothing: Decay = 0.0
    """The share of each target's probability that is spread evenly over all classes."""
    class_weights: Annotated[Literal["balanced"] | dict[str, float] | None, _CLASS_WEIGHTS] = None
    """Weights for rare classes: "balanced", or a table such as {spam = 5}, in which other labels have 1."""


class WindowSettings(Settings):
    """How a row longer than data.max_length is read."""

    overlap: NonNegativeInt | None = None
    """The tokens that each window shares with the next. Default: a third of data.max_length."""


class AnswerSettings(Settings):
    """Which spans of a context can be given as an answer."""

    max_length: PositiveInt = 30
    """The longest answer."""
    allow_empty: bool | None = None
    """Answer "" where no span beats having none. Default: if the model was trained on questions with no answer."""


class MaskingSettings(Settings):
    """What a masked language model must guess."""

    rate: Annotated[float, Field(gt=0, le=1)] = 0.15
    """The share of a text's tokens that are targets."""
    sentences: Literal["next", "order"] | None = None
    """Also guess whether a text's second half is its own ("next"), or whether its halves were swapped ("order")."""


class TeacherSettings(Settings):
    """The model that a student learns from, and on which tokens."""

    name: Text | None = None
    """A Hub id or a folder. It must have the student's vocabulary."""
    revision: Text | None = None
    """Its branch, tag or commit."""
    sampled_share: Share = 0.0
    """Of the examples, those that the student writes itself. A row with no completion is always one."""
    divergence: Literal["forward", "reverse"] = "forward"
    """Forward covers all that the teacher might write. Reverse keeps the student to what the teacher finds likely."""
    temperature: PositiveFloat = 1.0
    """Divides both models' logits in the loss."""


class AgentSettings(Settings):
    """What acts in the environment."""

    network: Text | None = None
    """A Python function that returns a burnish.nn model, as "file.py:name". Default: two tanh layers of 64."""
    normalise_observations: bool = True
    """Give each number of an observation zero mean and unit deviation, by running statistics."""
    normalise_rewards: bool = True
    """Divide rewards by the running root mean square of discounted returns. Logged returns stay as they came."""


class TaskSettings(Settings):
    seed: NonNegativeInt = 0
    """Decides data order, dropout and sampling."""
    model: ModelSettings
    lora: LoraSettings | None = None
    data: DataSettings = DataSettings()
    env: EnvSettings = EnvSettings()
    agent: AgentSettings = AgentSettings()
    train: TaskTrainSettings = TaskTrainSettings()
    loss: LossSettings = LossSettings()
    window: WindowSettings = WindowSettings()
    answer: AnswerSettings = AnswerSettings()
    masking: MaskingSettings = MaskingSettings()
    retrieval: RetrievalSettings = RetrievalSettings()
    search: SearchSettings = SearchSettings()
    decode: DecodeSettings = DecodeSettings()
    eval: EvalSettings = EvalSettings()
    policy: PolicySettings = PolicySettings()
    ppo: PpoSettings = PpoSettings()
    preference: PreferenceSettings = PreferenceSettings()
    teacher: TeacherSettings = TeacherSettings()
    reward: list[RewardSettings] = []

    @property
    def critic_outputs(self) -> int:
        """The outputs of the value head that the model carries while it trains. 0 if it has none."""
        return self.ppo.value_buckets if self.policy.entry.has_value_head else 0
