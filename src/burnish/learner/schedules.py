"""The learning rate as a product of named factors, after Tensor2Tensor and Trax. The first update is step 0."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import optax
from jaxtyping import Array

from burnish.errors import BurnishError

if TYPE_CHECKING:
    from burnish.learner.settings import OptimizerSettings


class _Run(NamedTuple):
    """What factors read: the resolved settings, the run's length and the model's width."""

    given: Any
    steps: int
    hidden_size: Any

    @property
    def knee(self) -> int:
        """The warm-up as a divisor: without one, the inverse roots would be infinite or zero."""
        return max(self.given.warmup_steps, 1)

    def past_warmup(self, step: Array) -> Array:
        return jnp.maximum(step - self.given.warmup_steps, 0)


class Factor(NamedTuple):
    value: Callable[[Array, _Run], Any]
    keys: tuple[str, ...] = ()
    """What it reads: keys of the settings, or `hidden_size`."""


def _fall(phase: Array) -> Array:
    return (1 + jnp.cos(jnp.pi * phase)) / 2


def _exponential(step: Array, run: _Run) -> Array:
    exponent = run.past_warmup(step) / run.given.decay_steps
    # Dividing by a constant compiles to a product, which can land just under a whole number.
    whole = run.past_warmup(step) // run.given.decay_steps
    return run.given.decay_rate ** (whole if run.given.staircase else exponent)


def _piecewise(step: Array, run: _Run) -> Array:
    return jnp.asarray([1.0, *run.given.multiples])[jnp.sum(step > jnp.asarray(run.given.boundaries, step.dtype))]


def _noam(step: Array, run: _Run) -> Array:
    return 5000 * run.hidden_size**-0.5 * jnp.minimum((step + 1) * run.knee**-1.5, (step + 1) ** -0.5)


def _legacy(step: Array, run: _Run) -> Array:
    value = SCHEMES[run.given.decay_scheme].value(step, run)
    if run.given.decay_scheme == "noam":
        return value
    return jnp.where(step < run.given.warmup_steps, 0.01 ** (1 - step / run.knee), value)


_WARMUP = ("warmup_steps",)
_DECAY = ("warmup_steps", "decay_steps")
_EXPONENTIAL = Factor(_exponential, (*_DECAY, "decay_rate", "staircase"))

SCHEMES = {
    "none": Factor(lambda t, run: 1.0),
    "noam": Factor(_noam, ("hidden_size",)),
    "exp": _EXPONENTIAL,
    "sqrt": Factor(lambda t, run: 500 * jnp.maximum(run.past_warmup(t), 1) ** -0.5),
    "cosine": Factor(lambda t, run: _fall(t / run.given.cycle_steps), ("cycle_steps",)),
    "piecewise": Factor(_piecewise, ("boundaries", "multiples")),
    "cyclelinear10x": Factor(lambda t, run: 3.3 - 3 * jnp.abs(t % (2 * run.knee) / run.knee - 1)),
}

FACTORS = {
    "constant": Factor(lambda t, run: 1.0),
    "linear_warmup": Factor(lambda t, run: jnp.where(t < run.given.warmup_steps, t / run.knee, 1), _WARMUP),
    "linear_decay": Factor(lambda t, run: jnp.clip((run.steps - t) / run.given.decay_steps, 0, 1), ("decay_steps",)),
    "cosdecay": Factor(
        lambda t, run: jnp.where(t <= run.given.warmup_steps, 1, _fall(t / run.given.decay_steps)), _DECAY
    ),
    "single_cycle_cos_decay": Factor(
        lambda t, run: _fall(jnp.minimum(run.past_warmup(t) / (run.steps - run.given.warmup_steps), 1)), _WARMUP
    ),
    "multi_cycle_cos_decay": Factor(lambda t, run: _fall(run.past_warmup(t) / run.given.decay_steps), _DECAY),
    "rsqrt_decay": Factor(lambda t, run: jnp.maximum(t, run.knee) ** -0.5, _WARMUP),
    "rsqrt_normalized_decay": Factor(lambda t, run: (run.knee / jnp.maximum(t, run.knee)) ** 0.5, _WARMUP),
    "exp_decay": _EXPONENTIAL,
    "rsqrt_hidden_size": Factor(lambda t, run: run.hidden_size**-0.5, ("hidden_size",)),
    "legacy": Factor(_legacy, ("warmup_steps", "decay_scheme")),
    "decay_every": Factor(
        lambda t, run: run.given.decay_rate ** (t // run.given.cycle_steps), ("decay_rate", "cycle_steps")
    ),
    "two_constants": Factor(
        lambda t, run: jnp.where(t < run.given.switch_step, 1, run.given.second_constant),
        ("switch_step", "second_constant"),
    ),
    "cosine_decay": Factor(
        lambda t, run: _fall(run.past_warmup(t) % run.given.cycle_steps / run.given.cycle_steps),
        ("warmup_steps", "cycle_steps"),
    ),
}


def factors_of(schedule: str) -> list[str]:
    return [name for term in schedule.split("*") if (name := term.strip())]


def keys_read(settings: "OptimizerSettings") -> set[str]:
    keys = {key for name in factors_of(settings.schedule) for key in FACTORS[name].keys}
    return keys | set(SCHEMES[settings.decay_scheme].keys) if "decay_scheme" in keys else keys


def build_schedule(
    settings: "OptimizerSettings", steps: int, *, hidden_size: int | None = None, calls_per_update: int = 1
) -> optax.Schedule:
    """The rate at each step of a run of `steps` updates: max(learning_rate * factors, minimum) / sqrt(replicas).

    `calls_per_update` is for a caller whose counter advances with each micro-batch.
    """
    if hidden_size is None and "hidden_size" in keys_read(settings):
        raise BurnishError(
            f'optimizer.schedule "{settings.schedule}" needs the hidden size, and this model states none. '
            "Choose other factors and scale optimizer.learning_rate yourself."
        )
    run = _Run(settings.resolved(steps), steps, hidden_size)

    def schedule(step: Any) -> Array:
        updates = jnp.asarray(step, jnp.float32) / calls_per_update
        rate = jnp.float32(settings.learning_rate)
        for name in factors_of(settings.schedule):
            rate *= FACTORS[name].value(updates, run)
        return jnp.maximum(rate, settings.min_learning_rate) * settings.replicas**-0.5

    return schedule
