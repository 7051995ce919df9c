"""The learning rate as a product of named factors, after Tensor2Tensor and Trax. The first update is step 0.

A factor is one function and one line in `FACTORS`. docs/reference/optimisation.md gives the formulas side by side.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import optax
from jaxtyping import Array

from burnish.errors import BurnishError

if TYPE_CHECKING:
    from burnish.learner.settings import OptimizerSettings


class _Run(NamedTuple):
    """What factors read besides the step."""

    settings: Any
    """`OptimizerSettings` that have been resolved, so that no key which the schedule reads is None."""
    steps: int
    hidden_size: Any

    @property
    def nonzero_warmup(self) -> int:
        """The warm-up as a divisor. With zero, the inverse roots would be infinite or zero."""
        return max(self.settings.warmup_steps, 1)

    def past_warmup(self, step: Array) -> Array:
        return jnp.maximum(step - self.settings.warmup_steps, 0)


class Factor(NamedTuple):
    value: Callable[[Array, _Run], Any]
    keys: tuple[str, ...] = ()
    """What it reads: keys of the settings, or `hidden_size`."""


def _half_cosine(phase: Array) -> Array:
    """Falls from 1 at phase 0 to 0 at phase 1, and then rises again."""
    return (1 + jnp.cos(jnp.pi * phase)) / 2


def _constant(step: Array, run: _Run) -> float:
    return 1.0


def _linear_warmup(step: Array, run: _Run) -> Array:
    return jnp.where(step < run.settings.warmup_steps, step / run.nonzero_warmup, 1)


def _linear_decay(step: Array, run: _Run) -> Array:
    return jnp.clip((run.steps - step) / run.settings.decay_steps, 0, 1)


def _cosdecay(step: Array, run: _Run) -> Array:
    return jnp.where(step <= run.settings.warmup_steps, 1, _half_cosine(step / run.settings.decay_steps))


def _single_cycle_cos_decay(step: Array, run: _Run) -> Array:
    phase = run.past_warmup(step) / (run.steps - run.settings.warmup_steps)
    return _half_cosine(jnp.minimum(phase, 1))


def _multi_cycle_cos_decay(step: Array, run: _Run) -> Array:
    return _half_cosine(run.past_warmup(step) / run.settings.decay_steps)


def _cosine_with_restarts(step: Array, run: _Run) -> Array:
    step_in_cycle = run.past_warmup(step) % run.settings.cycle_steps
    return _half_cosine(step_in_cycle / run.settings.cycle_steps)


def _rsqrt_decay(step: Array, run: _Run) -> Array:
    return jnp.maximum(step, run.nonzero_warmup) ** -0.5


def _rsqrt_normalized_decay(step: Array, run: _Run) -> Array:
    return (run.nonzero_warmup / jnp.maximum(step, run.nonzero_warmup)) ** 0.5


def _rsqrt_hidden_size(step: Array, run: _Run) -> float:
    return run.hidden_size**-0.5


def _exponential_decay(step: Array, run: _Run) -> Array:
    if run.settings.staircase:
        # Dividing by a constant compiles to a product, which can land just under a whole number.
        exponent = run.past_warmup(step) // run.settings.decay_steps
    else:
        exponent = run.past_warmup(step) / run.settings.decay_steps
    return run.settings.decay_rate**exponent


def _decay_every(step: Array, run: _Run) -> Array:
    return run.settings.decay_rate ** (step // run.settings.cycle_steps)


def _two_constants(step: Array, run: _Run) -> Array:
    return jnp.where(step < run.settings.switch_step, 1, run.settings.second_constant)


def _legacy(step: Array, run: _Run) -> Array:
    """An exponential warm-up from a hundredth, and then one of `SCHEMES`. Noam has a warm-up of its own."""
    value = SCHEMES[run.settings.decay_scheme].value(step, run)
    if run.settings.decay_scheme == "noam":
        return value
    warming_up = 0.01 ** (1 - step / run.nonzero_warmup)
    return jnp.where(step < run.settings.warmup_steps, warming_up, value)


# The schemes of the factor "legacy". Their constants are those of Tensor2Tensor.


def _noam(step: Array, run: _Run) -> Array:
    """The Transformer's schedule (Vaswani et al. 2017)."""
    rising = (step + 1) * run.nonzero_warmup**-1.5
    falling = (step + 1) ** -0.5
    return 5000 * run.hidden_size**-0.5 * jnp.minimum(rising, falling)


def _sqrt(step: Array, run: _Run) -> Array:
    return 500 * jnp.maximum(run.past_warmup(step), 1) ** -0.5


def _cosine(step: Array, run: _Run) -> Array:
    return _half_cosine(step / run.settings.cycle_steps)


def _piecewise(step: Array, run: _Run) -> Array:
    values = jnp.asarray([1.0, *run.settings.multiples])
    boundaries_passed = jnp.sum(step > jnp.asarray(run.settings.boundaries, step.dtype))
    return values[boundaries_passed]


def _cyclelinear10x(step: Array, run: _Run) -> Array:
    """A triangle wave between 0.3 and 3.3, whose period is twice the warm-up."""
    phase = step % (2 * run.nonzero_warmup) / run.nonzero_warmup
    return 3.3 - 3 * jnp.abs(phase - 1)


_EXPONENTIAL = Factor(_exponential_decay, ("warmup_steps", "decay_steps", "decay_rate", "staircase"))

FACTORS = {
    "constant": Factor(_constant),
    "linear_warmup": Factor(_linear_warmup, ("warmup_steps",)),
    "linear_decay": Factor(_linear_decay, ("decay_steps",)),
    "cosdecay": Factor(_cosdecay, ("warmup_steps", "decay_steps")),
    "single_cycle_cos_decay": Factor(_single_cycle_cos_decay, ("warmup_steps",)),
    "multi_cycle_cos_decay": Factor(_multi_cycle_cos_decay, ("warmup_steps", "decay_steps")),
    "rsqrt_decay": Factor(_rsqrt_decay, ("warmup_steps",)),
    "rsqrt_normalized_decay": Factor(_rsqrt_normalized_decay, ("warmup_steps",)),
    "exp_decay": _EXPONENTIAL,
    "rsqrt_hidden_size": Factor(_rsqrt_hidden_size, ("hidden_size",)),
    "legacy": Factor(_legacy, ("warmup_steps", "decay_scheme")),
    "decay_every": Factor(_decay_every, ("decay_rate", "cycle_steps")),
    "two_constants": Factor(_two_constants, ("switch_step", "second_constant")),
    "cosine_decay": Factor(_cosine_with_restarts, ("warmup_steps", "cycle_steps")),
}

SCHEMES = {
    "none": Factor(_constant),
    "noam": Factor(_noam, ("hidden_size",)),
    "exp": _EXPONENTIAL,
    "sqrt": Factor(_sqrt),
    "cosine": Factor(_cosine, ("cycle_steps",)),
    "piecewise": Factor(_piecewise, ("boundaries", "multiples")),
    "cyclelinear10x": Factor(_cyclelinear10x),
}


def factor_names(schedule: str) -> list[str]:
    """The names in a schedule such as "linear_warmup*linear_decay"."""
    terms = [term.strip() for term in schedule.split("*")]
    return [term for term in terms if term]


def keys_read(settings: "OptimizerSettings") -> set[str]:
    """The keys that the settings' schedule depends on."""
    keys = {key for name in factor_names(settings.schedule) for key in FACTORS[name].keys}
    if "decay_scheme" in keys:
        keys.update(SCHEMES[settings.decay_scheme].keys)
    return keys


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
        for name in factor_names(settings.schedule):
            rate *= FACTORS[name].value(updates, run)
        return jnp.maximum(rate, settings.min_learning_rate) * settings.replicas**-0.5

    return schedule
