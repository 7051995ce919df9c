"""The [train] and [checkpoint] tables of a recipe. The docstring of each key is its entry in the manual."""

import math
import re
from typing import Annotated, Literal

from pydantic import AfterValidator, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from burnish.settings import ONE_OR_SEVERAL, Settings, Text

_LOWER_IS_BETTER = re.compile(r"(^|[_/])(loss|perplexity|kl|mse|mae|error)$")

TrackerName = Literal["wandb", "mlflow", "trackio"]


def _each_once(names: list[TrackerName]) -> list[TrackerName]:
    return list(dict.fromkeys(names))


def is_better_lower(metric: str, best_is: str | None = None) -> bool:
    """`best_is` is what the recipe says of the metric, if anything."""
    if best_is is not None:
        return best_is == "lowest"
    return bool(_LOWER_IS_BETTER.search(metric))


class TrainSettings(Settings):
    """How long to train, and in what portions. For PPO, "every so many updates" counts rollouts."""

    steps: PositiveInt | None = None
    """The number of updates. Give this or epochs."""
    epochs: PositiveFloat | None = None
    """The number of passes over the training data. Default: by the task and the number of examples."""
    batch_size: PositiveInt = 8
    """Examples in one update, whatever their lengths; for reward tuning, samples."""
    micro_batch_tokens: PositiveInt | None = None
    """Tokens that a device computes at once. Default: 2048 on a CPU and 8192 elsewhere, or less if that must be."""
    precision: Literal["float32", "bfloat16"] | None = None
    """Of the operands of matrix products; all else is float32. Default: bfloat16 where the hardware has it."""
    remat: bool = False
    """Compute each layer's products again for the gradient: a third more arithmetic, and far less memory."""
    log_every: PositiveInt = 1
    """Write a line of metrics.jsonl every so many updates."""
    eval_every: PositiveInt | None = None
    """Evaluate every so many updates, as well as at the end. A recipe without rewards may do so unasked."""
    histogram_every: PositiveInt | None = None
    """Write histograms of weights and gradients to TensorBoard every so many updates."""
    trackers: Annotated[list[TrackerName], ONE_OR_SEVERAL, AfterValidator(_each_once)] = []
    """Send the settings and each line of metrics.jsonl to these too. Each needs the extra of its name."""
    patience: PositiveInt | None = None
    """Stop after this many evaluations in a row that do not better checkpoint.best."""
    max_skipped: PositiveInt = 10
    """Stop after this many updates in a row were skipped for a bad gradient."""


class CheckpointSettings(Settings):
    """When to save, and what to keep. A run also saves at its end, and when it is told to stop."""

    every: PositiveInt | None = None
    """Save every so many updates."""
    every_minutes: NonNegativeFloat = 10.0
    """Save when the last save is this old; 0 is off."""
    keep: NonNegativeInt = 3
    """Keep this many of the newest; 0 keeps all."""
    keep_every_hours: PositiveFloat | None = None
    """Also keep one for good, for each so many hours of training."""
    best: Text | None = None
    """Also keep the best by this evaluation metric, such as "loss". With train.patience, the task's main metric."""
    best_is: Literal["lowest", "highest"] | None = None
    """Default: lowest for a metric named like loss, perplexity, kl, mse or error, and highest for others."""
    export: Literal["last", "best"] = "last"
    """Whose weights go into model/."""

    @property
    def metric(self) -> str | None:
        """The metric that `best` names, as an evaluation gives it."""
        if self.best is None:
            return None
        return self.best.removeprefix("eval/")

    @property
    def goal(self) -> str | None:
        """What the best step is the best at, such as "lowest loss"."""
        if self.metric is None:
            return None
        return f"{self._direction()} {self.metric}"

    def improves(self, value: float, best: float | None) -> bool:
        """Whether a value of the metric is better than the best so far."""
        if not math.isfinite(value):
            return False
        if best is None:
            return True
        if self._direction() == "lowest":
            return value < best
        return value > best

    def _direction(self) -> str:
        return "lowest" if is_better_lower(self.metric or "", self.best_is) else "highest"

    def idle_keys(self) -> dict[str, str]:
        return {} if self.best else {"best_is": "it needs checkpoint.best"}
