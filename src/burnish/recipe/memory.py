"""A run's peak memory on one device, from its arrays' sizes and from what its programs work in."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jax
import psutil

from burnish.data.dataset import Record
from burnish.learner.learner import Learner
from burnish.mesh import hosts
from burnish.mesh.layout import active
from burnish.models.footprint import decoding_bytes, training_bytes
from burnish.nn.splitting import bytes_a_device
from burnish.nn.tokens import tokens_in
from burnish.nn.weights import weights_of
from burnish.recipe.assembly import Setup
from burnish.training.state import MODEL, Update


@dataclass(frozen=True)
class Memory:
    parts: dict[str, int]
    """Bytes on each device, by what holds them. They add up to the peak."""
    save: int
    """What a save in the background can add for a moment: training goes on beside the state being written."""
    at_hand: int | None
    """None for a mesh that this machine does not have."""
    device: str
    compiled: bool
    """Whether the working memory is by the compiler's analysis. Otherwise it is counted from the model's shape."""

    @property
    def peak(self) -> int:
        return sum(self.parts.values())


def estimate(setup: Setup, learner: Learner, updates: Sequence[Update], longest: Record, evaluates: bool) -> Memory:
    shapes, layout = setup.pretrained.shapes, active()
    step = setup.step(learner, 1, lambda: shapes, evaluates)
    state, weights = step.initial_state(setup.shapes), weights_of(shapes)
    others = [model for name, model in {**step.fixed, **state.models}.items() if name != MODEL]
    rewards, decoded = setup.task.preparation(longest)
    if layout is None:
        working = step.working_memory(state, updates)
    else:
        fed = tokens_in([batch for update in updates for _, batch in update.batches])
        rows, width = max((each.ids.shape for each in fed), key=lambda shape: shape[0] * shape[1])
        working = training_bytes(shapes, rows, width, learner.trainable)
    parts = {
        "weights": bytes_a_device(weights, shapes),
        "optimizer": sum(bytes_a_device(own, state.models[name]) for name, own in state.learners.items()),
        "gradient": bytes_a_device({name: weights[name] for name in learner.trainable}, shapes),
        "other models": sum(bytes_a_device(weights_of(model), model) for model in others) + rewards,
        "working memory": max(working, decoding_bytes(shapes, *decoded)),
    }
    device = jax.local_devices()[0]
    if layout is not None and layout.devices != len(hosts.devices()):
        return Memory(parts, 0, None, "device", False)
    if device.platform != "cpu":
        return Memory(parts, 0, device.memory_stats()["bytes_limit"], device.device_kind, layout is None)
    # This process has now imported, tokenised and compiled much as a run would.
    own, sharing = psutil.Process().memory_info().rss, layout.devices if layout else 1
    parts["Python and the compiler"] = own // sharing
    return Memory(parts, parts["weights"] + parts["optimizer"], _host_memory(own) // sharing, "CPU", layout is None)


def _host_memory(own: int) -> int:
    available = psutil.virtual_memory().available + own
    for limit in (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")):
        if limit.is_file() and (text := limit.read_text().strip()).isdecimal():
            available = min(available, int(text))  # A container's limit.
    return available
