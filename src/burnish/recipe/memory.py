"""A run's peak memory, from its arrays' sizes and the compiler's analysis of its programs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jax
import psutil

from burnish.data.dataset import Record
from burnish.learner.learner import Learner
from burnish.nn.weights import bytes_in, weights_of
from burnish.recipe.assembly import Setup
from burnish.training.state import Update


@dataclass(frozen=True)
class Memory:
    parts: dict[str, int]
    """Bytes, by what holds them. They add up to the peak."""
    save: int
    """What a save in the background can add for a moment: training goes on beside the state being written."""
    at_hand: int
    device: str

    @property
    def peak(self) -> int:
        return sum(self.parts.values())


def estimate(setup: Setup, learner: Learner, updates: Sequence[Update], longest: Record, evaluates: bool) -> Memory:
    shapes = setup.pretrained.shapes
    step = setup.step(learner, 1, lambda: shapes, evaluates)
    state, weights = step.initial_state(setup.shapes), weights_of(shapes)
    other_models, preparing = setup.task.preparation_memory(shapes, longest)
    parts = {
        "weights": bytes_in(weights),
        "optimizer": bytes_in(dict(state.learners)),
        "gradient": bytes_in([weights[name] for name in learner.trainable]),
        "other models": bytes_in([step.fixed, dict(state.models)]) - bytes_in(weights) + other_models,
        "working memory": max(step.working_memory(state, updates), preparing),
    }
    device = jax.local_devices()[0]
    if device.platform != "cpu":
        return Memory(parts, 0, device.memory_stats()["bytes_limit"], device.device_kind)
    # This process has now imported, tokenised and compiled much as a run would.
    parts["Python and the compiler"] = own = psutil.Process().memory_info().rss
    return Memory(parts, parts["weights"] + parts["optimizer"], _host_memory(own), "CPU")


def _host_memory(own: int) -> int:
    available = psutil.virtual_memory().available + own
    for limit in (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")):
        if limit.is_file() and (text := limit.read_text().strip()).isdecimal():
            available = min(available, int(text))  # A container's limit.
    return available
