"""The learner's stages as Optax transformations, for any pytree. A leaf's name is its path, joined with dots.

Those that change gradients go before the optimizer in a chain, and those that change weights go after it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from burnish.learner.gradients import (
    TrackerState,
    clip_factor,
    judge,
    noise,
    noised,
    norm,
    penalties,
    regularised,
)
from burnish.learner.patterns import by_name, is_embedding, map_named, matching
from burnish.learner.settings import PruningSettings, TrackerSettings
from burnish.learner.weights import Pruned, averaged, pruned, pruned_names, unpruned

Transformation: TypeAlias = optax.GradientTransformation


class StepState(NamedTuple):
    step: Array


class SkipState(NamedTuple):
    inner: Any
    tracker: TrackerState | None
    total_skipped: Array
    skipped_in_a_row: Array


class AverageState(NamedTuple):
    step: Array
    average: Any


class PruneState(NamedTuple):
    step: Array
    tensors: dict[str, Pruned]


def _zero() -> Array:
    return jnp.zeros((), jnp.int32)


def _counted(function: Callable[[Any, Any, Array], Any]) -> Transformation:
    return Transformation(
        lambda params: StepState(_zero()),
        lambda updates, state, params=None: (function(updates, params, state.step), StepState(state.step + 1)),
    )


def regularise(l1: float = 0.0, l2: float = 0.0, unregularised: Sequence[str] = ()) -> Transformation:
    """Adds l2 * weight + l1 * sign(weight). The state holds the terms, as `l1_loss` and `l2_loss`."""

    def init(params: Any) -> dict[str, Array]:
        return penalties(params, l1, l2, matching(unregularised, by_name(params), "unregularised"))

    def update(updates: Any, state: Any, params: Any) -> tuple[Any, Any]:
        return regularised(updates, params, l1, l2, matching(unregularised, by_name(params), "unregularised")), init(
            params
        )

    return Transformation(init, update)


def freeze(inner: Transformation, patterns: Sequence[str]) -> Transformation:
    """Hides the matching leaves from `inner`: they get no update and no state, and count in no norm."""

    def labels(tree: Any) -> Any:
        frozen = matching(patterns, by_name(tree), "freeze")
        return map_named(lambda name, _: "frozen" if name in frozen else "trained", tree)

    return optax.partition({"trained": inner, "frozen": optax.set_to_zero()}, labels)


def adjust_gradients(adjuster: Callable[[Any, Any], Any]) -> Transformation:
    """Replaces the gradients by `adjuster(gradients, weights)`."""
    return optax.stateless(adjuster)


def add_gradient_noise(scale: float, seed: int) -> Transformation:
    """Adds `scale` times a standard normal cut at two deviations."""
    return _counted(lambda updates, params, step: noised(updates, scale, seed, step))


def clip_by_tensor_norm(limit: float) -> Transformation:
    """Scales each leaf down to a norm of at most `limit`."""
    return optax.stateless_with_tree_map(lambda each, _: each * clip_factor(norm(each), limit).astype(each.dtype))


def skip_bad_updates(
    inner: Transformation, skip_norm: float = 0.0, tracker: TrackerSettings | None = None
) -> Transformation:
    """Gives zeros, and leaves the state of `inner` as it was, for a gradient or an update that is not finite.

    So it does for a norm of `skip_norm` or more, and for one that the tracker rejects. Unlike `optax.apply_if_finite`
    it never gives up and lets one through: stop your loop on `skipped_in_a_row`.
    """

    def init(params: Any) -> SkipState:
        return SkipState(inner.init(params), TrackerState.initial() if tracker else None, _zero(), _zero())

    def update(updates: Any, state: SkipState, params: Any = None) -> tuple[Any, SkipState]:
        size = norm(updates)
        accepted, tracked = judge(size, ~jnp.isfinite(size), skip_norm, tracker, state.tracker)
        updates, following = inner.update(updates, state.inner, params)
        accepted &= jnp.isfinite(norm(updates))
        counts = state.total_skipped + ~accepted, jnp.where(accepted, 0, state.skipped_in_a_row + 1)
        updates = optax.tree.where(accepted, updates, optax.tree.zeros_like(updates))
        return updates, SkipState(optax.tree.where(accepted, following, state.inner), tracked, *counts)

    return Transformation(init, update)


def add_weight_noise(scale: float, learning_rate: optax.ScalarOrSchedule, seed: int) -> Transformation:
    """Moves all weights but the embeddings by 0.001 * scale * rate times a standard normal cut at two deviations."""

    def shake(updates: Any, params: Any, step: Array) -> Any:
        size = 0.001 * scale * (learning_rate(step) if callable(learning_rate) else learning_rate)
        return map_named(
            lambda name, each: (
                each if is_embedding(name) else each - size * noise(each, seed, "weight noise", name, step)
            ),
            updates,
        )

    return _counted(shake)


def after_update(hook: Callable[[Any, Array], Any]) -> Transformation:
    """Changes the update so that it leads to `hook(new weights, step)`."""
    return _counted(
        lambda updates, params, step: optax.tree.sub(hook(optax.apply_updates(params, updates), step), params)
    )


def average_weights(decay: float) -> Transformation:
    """Keeps a moving average of the updated weights in the state, as `average`."""

    def update(updates: Any, state: AverageState, params: Any) -> tuple[Any, AverageState]:
        weights = optax.apply_updates(params, updates)
        average = jax.tree.map(lambda old, new: averaged(old, new, decay, state.step), state.average, weights)
        return updates, AverageState(state.step + 1, average)

    return Transformation(
        lambda params: AverageState(_zero(), jax.tree.map(lambda each: jnp.array(each, jnp.float32), params)), update
    )


def prune(settings: PruningSettings, steps: int) -> Transformation:
    """Changes the update so that it leads to pruned weights. The dense ones are in the state. It goes last."""
    settings = settings.resolved(steps)

    def init(params: Any) -> PruneState:
        named = by_name(params)
        return PruneState(_zero(), {name: unpruned(settings, named[name]) for name in pruned_names(settings, named)})

    def update(updates: Any, state: PruneState, params: Any) -> tuple[Any, PruneState]:
        changes = by_name(updates)
        # The gradient of mask * weight: a pruned weight stays where it was.
        tensors = {
            name: pruned(settings, each, optax.apply_updates(each.dense, each.masked(changes[name])), state.step)
            for name, each in state.tensors.items()
        }

        def change(name: str, update: Array, weight: Array) -> Array:
            return tensors[name].masked(tensors[name].dense) - weight if name in tensors else update

        return map_named(change, updates, params), PruneState(state.step + 1, tensors)

    return Transformation(init, update)
