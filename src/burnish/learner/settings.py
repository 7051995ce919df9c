"""The [optimizer] table of a recipe. The docstrings of its classes and keys are also the text of docs/keys.md."""

import math
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from burnish.errors import BurnishError, suggest
from burnish.learner.optimizers import OPTIMIZERS, OPTIONS
from burnish.learner.schedules import FACTORS, SCHEMES, factor_names, keys_read
from burnish.settings import Decay, Settings, Text, Texts

OptimizerName = Literal["sgd", "momentum", "adagrad", "rmsprop", "adam", "adamw", "adafactor", "lion", "muon"]

# In a shorter run, the warm-up would be one step. That would only waste the first update, whose rate is zero.
_SHORTEST_RUN_WITH_WARMUP = 20
_MASKS_IN_THE_RISE = 20
_MOST_UPDATES_BETWEEN_MASKS = 100


def _idle_options(name: str, prefix: str = "") -> dict[str, str]:
    """The options that the optimizer of this name does not take, each with that as its reason."""
    return {prefix + key: f"{name} does not use it" for key in OPTIONS if key not in OPTIMIZERS[name].defaults}


class TrackerSettings(Settings):
    """Skips an update whose gradient norm stands far above the recent ones. The table turns it on."""

    threshold: PositiveFloat = 4.0
    """How many deviations above the running mean of log(1 + norm) is too far."""
    decay: Decay = 0.995
    """How slowly the statistics move. Nothing is rejected until decay ** updates is under a quarter."""
    min_norm: NonNegativeFloat = 0.01
    """Smaller norms count as this one."""
    safe_norm: NonNegativeFloat = 0.0
    """Norms up to this one are never rejected."""
    dry_run: bool = False
    """Count the rejections, but skip nothing."""


class PruningSettings(Settings):
    """Gradual magnitude pruning (Zhu and Gupta 2017). The table turns it on."""

    sparsity: Decay = 0.5
    """The share of each pruned tensor that ends as zeros."""
    initial_sparsity: Decay = 0.0
    """The share at start_step."""
    start_step: NonNegativeInt | None = None
    """When the share starts to rise. Default: a tenth of the way through the run."""
    end_step: NonNegativeInt | None = None
    """When it reaches the target, and the masks stop changing. Default: six tenths of the way."""
    every: PositiveInt | None = None
    """Updates between new masks. Default: a twentieth of the rise, and at most 100."""
    exponent: PositiveFloat = 3.0
    """The power of the rise. Above 1, most is pruned early."""
    pattern: Texts = []
    """Patterns of the weights to prune. Default: every matrix but the embedding tables."""

    @model_validator(mode="after")
    def _check_order(self) -> "PruningSettings":
        if self.initial_sparsity > self.sparsity:
            raise ValueError(f"initial_sparsity {self.initial_sparsity} is above sparsity {self.sparsity}")
        if self.start_step is not None and self.end_step is not None and self.start_step > self.end_step:
            raise ValueError(f"start_step {self.start_step} comes after end_step {self.end_step}")
        return self

    def resolved(self, steps: int) -> "PruningSettings":
        """A copy with the defaults for a run of `steps` updates filled in."""
        for key in ("start_step", "end_step"):
            step = getattr(self, key)
            if step is not None and step >= max(steps, 1):
                raise BurnishError(
                    f"optimizer.pruning.{key} is {step}, but the run's last step is {steps - 1}, "
                    "so the sparsity would not be reached. Lower it, or train for longer."
                )
        start = self.start_step
        end = self.end_step
        if end is None:
            end = steps * 6 // 10
            if start is not None:  # A late start gets half of what is left of the run.
                end = max(end, (start + steps) // 2)
        if start is None:
            start = min(steps // 10, end // 2)
        every = self.every
        if every is None:
            every = max((end - start) // _MASKS_IN_THE_RISE, 1)
            every = min(every, _MOST_UPDATES_BETWEEN_MASKS)
        return self.model_copy(update={"start_step": start, "end_step": end, "every": every})


class GroupSettings(Settings):
    """Weights with an optimizer, rate or decay of their own. A weight belongs to the first group that matches it."""

    pattern: Annotated[Texts, Field(min_length=1)]
    """Patterns of the weights in the group."""
    name: OptimizerName | None = None
    """Its optimizer. Default: optimizer.name."""
    learning_rate: PositiveFloat | None = None
    """Its rate, which the same schedule multiplies. Default: optimizer.learning_rate."""
    weight_decay: NonNegativeFloat | None = None
    """Its decay. Default: optimizer.weight_decay."""
    beta1: Decay | None = None
    """As optimizer.beta1. This key and the next three are inherited only where the optimizer is the same."""
    beta2: Decay | None = None
    """As optimizer.beta2."""
    epsilon: PositiveFloat | None = None
    """As optimizer.epsilon."""
    nesterov: bool | None = None
    """As optimizer.nesterov."""

    def idle_keys(self) -> dict[str, str]:
        return _idle_options(self.name) if self.name else {}


class OptimizerSettings(Settings):
    """From gradient to update. A pattern is a regular expression, searched for in a weight's name."""

    name: OptimizerName = "adamw"
    """The optimizer."""
    learning_rate: PositiveFloat = 5e-5
    """The step size, before the schedule. In a recipe, the default depends on the task, the model's width and LoRA."""
    beta1: Decay | None = None
    """The momentum. Default: 0.9, but 0.95 for muon and 0 for adafactor."""
    beta2: Decay | None = None
    """The decay of the second moment. Default: 0.999, but 0.99 for lion and 0.9 for rmsprop."""
    epsilon: PositiveFloat | None = None
    """What keeps the divisor above zero. Default: 1e-8, but 1e-7 for adagrad, 1e-10 for rmsprop and 1e-30 for
    adafactor."""
    nesterov: bool | None = None
    """Whether momentum looks ahead. Default: only for muon."""

    schedule: str = "linear_warmup*linear_decay"
    """Factors that multiply the rate, joined by *."""
    warmup_steps: NonNegativeInt | None = None
    """The length of the warm-up. Default: a tenth of the run, and none under 20 steps."""
    decay_steps: PositiveInt | None = None
    """The length of the decay. Default: the run after its warm-up."""
    decay_rate: Annotated[float, Field(gt=0, le=1)] = 0.5
    """What exp_decay multiplies by over decay_steps, and decay_every after each cycle."""
    staircase: bool = False
    """Whether exp_decay falls in whole steps."""
    cycle_steps: PositiveInt | None = None
    """The period of decay_every (default: a third of the run) and of the cosines that take one (default: one fall)."""
    switch_step: NonNegativeInt | None = None
    """When two_constants switches. Default: half way."""
    second_constant: NonNegativeFloat = 0.1
    """The value of two_constants from then on."""
    decay_scheme: Literal["none", "noam", "exp", "sqrt", "cosine", "piecewise", "cyclelinear10x"] = "none"
    """The shape of the factor legacy."""
    boundaries: list[NonNegativeInt] = []
    """The steps after which the scheme piecewise changes."""
    multiples: list[NonNegativeFloat] = []
    """Its value after each boundary."""
    min_learning_rate: NonNegativeFloat = 0.0
    """A floor under the scheduled rate, in the warm-up too."""
    replicas: PositiveInt = 1
    """The rate is divided by the root of this, as for asynchronous replicas."""

    freeze: Texts = []
    """Patterns of weights that get no gradient and no optimizer state."""
    l1: NonNegativeFloat = 0.0
    """Adds l1 * sign(weight) to the gradient."""
    l2: NonNegativeFloat = 0.0
    """Adds l2 * weight to the gradient."""
    unregularised: Texts = []
    """Patterns of weights that l1 and l2 leave alone."""
    adjuster: Text | None = None
    """A pure JAX function f(gradients, weights) that returns new gradients, as "file.py:name"."""
    gradient_noise: NonNegativeFloat = 0.0
    """The scale of truncated normal noise that is added to the gradient before clipping."""
    clip_norm: NonNegativeFloat = 1.0
    """Clip the gradient to this global norm; 0 is off."""
    clip_tensor_norm: NonNegativeFloat = 0.0
    """Clip each tensor's gradient to this norm instead; 0 is off."""
    skip_norm: NonNegativeFloat = 0.0
    """Skip an update whose unclipped gradient norm is at least this; 0 is off."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled decay, scaled by the rate, for every optimizer."""
    decay_vectors: bool = False
    """Whether biases and norms decay too."""
    weight_noise: NonNegativeFloat = 0.0
    """Each update adds 0.001 * this * the rate * truncated normal noise to all weights but the embeddings."""
    after_update: Text | None = None
    """A pure JAX function f(weights, step) that returns new weights, as "file.py:name"."""
    average_decay: Decay = 0.0
    """Keep a moving average of the weights with this decay, for evaluation and export; 0 is off."""
    tracker: TrackerSettings | None = None
    pruning: PruningSettings | None = None
    group: list[GroupSettings] = []

    @model_validator(mode="before")
    @classmethod
    def _one_clip_by_default(cls, given: object) -> object:
        if isinstance(given, dict) and given.get("clip_tensor_norm"):
            return {"clip_norm": 0.0} | given
        return given

    @field_validator("schedule")
    @classmethod
    def _check_factors(cls, schedule: str) -> str:
        for name in factor_names(schedule):
            if name not in FACTORS:
                hint = suggest(name, FACTORS)
                raise ValueError(f'unknown factor "{name}".{hint} Factors are names joined by *')
        return schedule

    @model_validator(mode="after")
    def _check_together(self) -> "OptimizerSettings":
        if self.clip_norm and self.clip_tensor_norm:
            raise ValueError("give clip_norm or clip_tensor_norm, not both")
        if len(self.boundaries) != len(self.multiples) or self.boundaries != sorted(set(self.boundaries)):
            raise ValueError("boundaries must rise, and multiples must hold one number for each of them")
        return self

    def idle_keys(self) -> dict[str, str]:
        schedule_keys = {key for factor in [*FACTORS.values(), *SCHEMES.values()] for key in factor.keys}
        unread = sorted(schedule_keys - keys_read(self) - {"hidden_size"})
        idle = dict.fromkeys(unread, f'the schedule "{self.schedule}" does not use it')
        idle |= _idle_options(self.name)
        for index, group in enumerate(self.group):
            if group.name is None:
                idle |= _idle_options(self.name, f"group.{index}.")
        if not (self.l1 or self.l2):
            idle["unregularised"] = "it needs l1 or l2"
        if not (self.weight_decay or any(group.weight_decay for group in self.group)):
            idle["decay_vectors"] = "it needs weight_decay"
        return idle

    def pinned(self, steps: int) -> "OptimizerSettings":
        """The settings as a run stores them, with the defaults that must stay as they are if it is extended.

        The defaults of the decay are left open, so that the decay stretches with the run.
        """
        left_open = {"decay_steps": self.decay_steps, "cycle_steps": self.cycle_steps}
        return self.resolved(steps).model_copy(update=left_open)

    def resolved(self, steps: int) -> "OptimizerSettings":
        """A copy with the defaults for a run of `steps` updates filled in."""
        read = keys_read(self)
        filled: dict[str, Any] = {}
        for key, default in self._schedule_defaults(steps).items():
            if key in read and getattr(self, key) is None:
                filled[key] = default
        filled["pruning"] = None if self.pruning is None else self.pruning.resolved(steps)
        return self.model_copy(update=filled)

    def _schedule_defaults(self, steps: int) -> dict[str, int]:
        factors = factor_names(self.schedule)
        if self.warmup_steps is not None:
            warmup_steps = self.warmup_steps
        elif steps >= _SHORTEST_RUN_WITH_WARMUP and "warmup_steps" in keys_read(self):
            warmup_steps = steps // 10
        else:
            warmup_steps = 0
        if "single_cycle_cos_decay" in factors and warmup_steps >= steps:
            raise BurnishError(
                f"optimizer.warmup_steps is {warmup_steps} in a run of {steps} steps, which leaves no room for "
                "single_cycle_cos_decay. Shorten the warm-up."
            )

        # cosdecay and the legacy scheme cosine count from step 0, and the others from the end of the warm-up.
        after_warmup = steps - warmup_steps
        decay_steps = steps if "cosdecay" in factors else after_warmup
        if "decay_every" in factors:
            cycle_steps = math.ceil(steps / 3)
        elif "legacy" in factors:
            cycle_steps = steps
        else:
            cycle_steps = after_warmup
        return {
            "warmup_steps": warmup_steps,
            "decay_steps": max(decay_steps, 1),
            "cycle_steps": max(cycle_steps, 1),
            "switch_step": steps // 2,
        }
