"""A learner turns the gradient of one model into its next weights.

The stages, in order: the pruning mask, L2 and L1, the norm, the adjuster, noise, the verdict, clipping; the optimizer
and decay, weight noise, the hook; the average and pruning. A stage that is off adds nothing to the compiled program.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from burnish.errors import BurnishError, brief
from burnish.learner.gradients import (
    TrackerState,
    clip_factor,
    judge,
    noise,
    noised,
    penalties,
    regularised,
    square_sum,
)
from burnish.learner.hooks import Hook, checked_hook
from burnish.learner.optimizers import Rule, rule_for
from burnish.learner.patterns import is_embedding, matching
from burnish.learner.schedules import build_schedule
from burnish.learner.settings import OptimizerSettings
from burnish.learner.weights import Pruned, averaged, pruned, pruned_names, unpruned
from burnish.nn.weights import Weights


class LearnerState(NamedTuple):
    optimizer: Any
    """An Optax state for each weight, by name; or the one state of a user's optimizer."""
    tracker: TrackerState | None
    average: Weights
    pruning: dict[str, Pruned]


class _Verdict(NamedTuple):
    gradients: Weights
    scales: dict[str, Array]
    accepted: Array
    tracker: TrackerState | None
    stats: dict[str, Array]

    def clipped(self) -> Weights:
        """Called where the result is used, so that it fuses with its user and is never stored."""
        return {name: each * self.scales[name] for name, each in self.gradients.items()}


class Learner:
    def __init__(
        self,
        settings: OptimizerSettings,
        weights: Mapping[str, Any],
        *,
        steps: int,
        seed: int,
        hidden_size: int | None = None,
        optimizer: optax.GradientTransformation | None = None,
        adjuster: Hook | None = None,
        after_update: Hook | None = None,
    ) -> None:
        """Only the shapes of `weights` are read. `optimizer` replaces the name, the rate and the schedule."""
        if optimizer is not None and not isinstance(optimizer, optax.GradientTransformation):
            raise BurnishError(f"The optimizer should be built, as optax.adam(1e-3) is, but is {brief(optimizer)}.")
        self.settings = settings = settings.resolved(steps)
        frozen = set(matching(settings.freeze, weights, "optimizer.freeze"))
        self.trainable = tuple(name for name in weights if name not in frozen)
        if not self.trainable:
            cause = "optimizer.freeze matches every parameter" if frozen else "The model has no parameters"
            raise BurnishError(f"{cause}, so nothing is left to train.")
        shapes: Any = {name: jax.ShapeDtypeStruct(weights[name].shape, weights[name].dtype) for name in self.trainable}
        self._seed = seed
        self._unregularised = set(matching(settings.unregularised, shapes, "optimizer.unregularised"))
        self._pruned = pruned_names(settings.pruning, shapes) if settings.pruning else []
        self._adjuster = checked_hook("optimizer.adjuster", adjuster, settings.adjuster, shapes, shapes)
        self._after_update = checked_hook(
            "optimizer.after_update", after_update, settings.after_update, shapes, jax.ShapeDtypeStruct((), jnp.int32)
        )
        self._optimizer = optimizer
        self._rules: dict[str, Rule] = {}
        if optimizer is None:
            self._schedule = build_schedule(settings, steps, hidden_size=hidden_size)
            self._rules = _rules(settings, shapes)
        elif clash := [key for key in ("weight_decay", "weight_noise", "group") if getattr(settings, key)]:
            raise BurnishError(
                f"optimizer.{clash[0]} depends on the rate, which your own optimizer replaces. "
                "Remove it, and build it into that optimizer."
            )
        unforeseeable = optimizer or self._after_update or settings.weight_noise
        self._bounded = not unforeseeable and all(rule.bounded for rule in self._rules.values())

    def init(self, weights: Weights) -> LearnerState:
        """The first state. No two of its arrays, nor the weights, share a buffer, so all can be donated."""
        settings, weights = self.settings, {name: weights[name] for name in self.trainable}
        if self._optimizer is None:
            moments = {name: rule.direction.init(weights[name]) for name, rule in self._rules.items()}
        else:
            moments = jax.tree.map(jnp.array, self._optimizer.init(weights))
        return LearnerState(
            moments,
            TrackerState.initial() if settings.tracker else None,
            jax.tree.map(jnp.copy, weights) if settings.average_decay else {},
            {name: unpruned(settings.pruning, weights[name]) for name in self._pruned} if settings.pruning else {},
        )

    def update(
        self, gradients: Weights, state: LearnerState, weights: Weights, step: Array, only: frozenset[str] | None = None
    ) -> tuple[Weights, LearnerState, dict[str, Array]]:
        """The next weights and state. Weights outside `only`, and all state that is theirs, pass through untouched.

        JAX pairs donated arguments with results of equal shape in order. For an update in place, the compiled function
        must take the weights and the state in the order in which it returns them.
        """
        dense = _dense(state, weights)
        verdict = self._judge(gradients, state, dense, step, only)
        state, stats = state._replace(tracker=verdict.tracker), dict(verdict.stats)
        if self._optimizer is None:
            stats["learning_rate"] = self._schedule(step)
        propose = partial(self._propose, verdict, state.optimizer, dense, step, stats.get("learning_rate"))

        squares = {name: square_sum(weight) for name, weight in weights.items()}
        # Checking the new weights first costs a copy of them and their moments. Bounded steps need none.
        proposal = None if self._bounded else propose()
        outcome = {name: square_sum(proposal[0][name]) if proposal else squares[name] for name in verdict.gradients}
        first_bad = jnp.where(stats["first_bad"] >= 0, stats["first_bad"], self._first_bad(outcome))
        accepted = verdict.accepted & (first_bad < 0)
        stats |= {
            "weight_norm": jnp.sqrt(sum(squares.values())),
            "grad_scale": jnp.where(accepted, stats["grad_scale"], 0),
            "skipped": (~accepted).astype(jnp.int32),
            "first_bad": first_bad,
        }
        # A branch, since XLA copies both moments before a `where` between the old and the new.
        weights, state = jax.lax.cond(
            accepted, lambda: self._take(*(proposal or propose()), state, weights, step), lambda: (weights, state)
        )
        return weights, state, stats

    def final_gradients(
        self, gradients: Weights, state: LearnerState, weights: Weights, step: Array, only: frozenset[str] | None = None
    ) -> Weights:
        """The gradients as the optimizer would see them: zeros, if they are rejected."""
        verdict = self._judge(gradients, state, _dense(state, weights), step, only)
        return {name: jnp.where(verdict.accepted, gradient, 0) for name, gradient in verdict.clipped().items()}

    def evaluation_weights(self, state: LearnerState, weights: Weights) -> Weights | None:
        """`weights` with the average in their place, pruned as they are; None where no average is kept."""
        if not state.average:
            return None
        return (
            weights | state.average | {name: each.masked(state.average[name]) for name, each in state.pruning.items()}
        )

    def underpruned(self, weights: Weights) -> list[str]:
        """The weights that pruning has not brought to their sparsity, as when a mask or an early stop kept it away."""
        target = self.settings.pruning.sparsity if self.settings.pruning else 0
        return [
            name for name in self._pruned if jnp.count_nonzero(weights[name]) > weights[name].size * (1 - target) + 1
        ]

    def _judge(
        self, gradients: Weights, state: LearnerState, dense: Weights, step: Array, only: frozenset[str] | None
    ) -> _Verdict:
        settings = self.settings
        gradients = {
            name: state.pruning[name].masked(gradients[name]) if name in state.pruning else gradients[name]
            for name in self.trainable
            if only is None or name in only
        }
        terms = (settings.l1, settings.l2, self._unregularised)
        gradients = regularised(gradients, {name: dense[name] for name in gradients}, *terms)
        squares = {name: square_sum(gradient) for name, gradient in gradients.items()}
        size, first_bad = jnp.sqrt(sum(squares.values())), self._first_bad(squares)

        if self._adjuster:
            adjusted = self._adjuster(_padded(gradients, dense), dict(dense))
            gradients = {name: adjusted[name] for name in gradients}
        if settings.gradient_noise:
            gradients = noised(gradients, settings.gradient_noise, self._seed, step)
        if self._adjuster or settings.gradient_noise:
            # The clip must bound what the optimizer gets, so it measures again.
            squares = {name: square_sum(gradient) for name, gradient in gradients.items()}
            first_bad = jnp.where(first_bad >= 0, first_bad, self._first_bad(squares))
        accepted, tracker = judge(size, first_bad >= 0, settings.skip_norm, settings.tracker, state.tracker)

        scale = clip_factor(jnp.sqrt(sum(squares.values())), settings.clip_norm) if settings.clip_norm else jnp.ones(())
        scales = dict.fromkeys(gradients, scale)
        if settings.clip_tensor_norm:
            scales = {name: clip_factor(jnp.sqrt(each), settings.clip_tensor_norm) for name, each in squares.items()}
            scale = jnp.stack(list(scales.values())).min()
        stats = {"grad_norm": size, "grad_scale": scale, "first_bad": first_bad} | penalties(dense, *terms)
        if settings.tracker and tracker is not None:
            stats["tracker_rejections"] = tracker.total_rejections
        return _Verdict(gradients, scales, accepted, tracker, stats)

    def _propose(self, verdict: _Verdict, moments: Any, dense: Weights, step: Array, rate: Any) -> tuple[Weights, Any]:
        """New dense values for the weights that have a gradient, and the optimizer's next state."""
        if self._optimizer is None:
            moved, moments = self._move(verdict.clipped(), moments, dense, step, rate)
        else:
            moved, moments = _move_by(self._optimizer, verdict.clipped(), moments, dense)
        if self._after_update:
            hooked = self._after_update(dense | moved, step)
            moved = {name: hooked[name] for name in moved}
        return moved, moments

    def _move(self, gradients: Weights, moments: Any, dense: Weights, step: Array, rate: Array) -> tuple[Weights, Any]:
        moved, moments = {}, dict(moments)
        for name, gradient in gradients.items():
            rule, weight = self._rules[name], dense[name]
            direction, moments[name] = rule.direction.update(gradient, moments[name], weight)
            if rule.decay:
                direction += rule.decay * weight
            if self.settings.weight_noise and not is_embedding(name):
                direction += 0.001 * self.settings.weight_noise * noise(weight, self._seed, "weight noise", name, step)
            moved[name] = weight - rate * rule.relative_rate * direction
        return moved, moments

    def _take(
        self, moved: Weights, moments: Any, state: LearnerState, weights: Weights, step: Array
    ) -> tuple[Weights, LearnerState]:
        settings, weights, average, pruning = self.settings, weights | moved, dict(state.average), dict(state.pruning)
        for name, weight in moved.items():
            if name in average:
                average[name] = averaged(average[name], weight, settings.average_decay, step)
            if settings.pruning and name in pruning:
                pruning[name] = pruned(settings.pruning, pruning[name], weight, step)
                weights[name] = pruning[name].masked(weight)
        return weights, LearnerState(moments, state.tracker, average, pruning)

    def _first_bad(self, squares: Mapping[str, Array]) -> Array:
        """The index in `trainable` at which the sum of squares stops being finite, or -1."""
        bad = ~jnp.isfinite(jnp.cumsum(jnp.stack([squares.get(name, jnp.zeros(())) for name in self.trainable])))
        return jnp.where(bad.any(), jnp.argmax(bad), -1).astype(jnp.int32)


def _rules(settings: OptimizerSettings, shapes: Weights) -> dict[str, Rule]:
    groups: dict[str, Any] = {}
    for index, group in enumerate(settings.group):
        key = f"optimizer.group.{index}.pattern"
        if not (names := [name for name in matching(group.pattern, shapes, key) if name not in groups]):
            raise BurnishError(f"{key} matches only parameters of earlier groups. Put the narrower group first.")
        groups |= dict.fromkeys(names, group)
    return {name: rule_for(name, shape, settings, groups.get(name)) for name, shape in shapes.items()}


def _dense(state: LearnerState, weights: Weights) -> Weights:
    return weights | {name: each.dense for name, each in state.pruning.items()}


def _padded(gradients: Weights, weights: Weights) -> Weights:
    """Zeros for what a mask leaves out, so that a user's code always sees the same names."""
    return {name: gradients[name] if name in gradients else jnp.zeros_like(each) for name, each in weights.items()}


def _move_by(
    optimizer: optax.GradientTransformation, gradients: Weights, state: Any, dense: Weights
) -> tuple[Weights, Any]:
    changes, following = optimizer.update(_padded(gradients, dense), state, dense)
    masked = dense.keys() - gradients.keys()

    def kept(path: Any, new: Array, old: Array) -> Array:
        # An optimizer's state for a weight lies under that weight's name. What lies elsewhere belongs to all.
        return old if any(getattr(part, "key", None) in masked for part in path) else new

    moved = {name: optax.apply_updates(dense[name], changes[name]) for name in gradients}
    return moved, jax.tree.map_with_path(kept, following, state)
