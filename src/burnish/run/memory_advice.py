"""Fitting a run's micro-batch to the memory at hand, and naming the settings that make a run fit which does not."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from burnish.errors import BurnishError
from burnish.mesh.layout import Layout, active, on_cpu, using, ways
from burnish.models.settings import LoraSettings
from burnish.run.memory import Memory, Workload, count_memory, size_text
from burnish.run.setup import Setup
from burnish.tasks.table import kind_of
from burnish.tasks.task import TaskKind

logger = logging.getLogger(__name__)

_SMALLEST_BUDGET = 128
_BUDGET = "train.micro_batch_tokens"
_STORAGES_WIDEST_FIRST = ("float32", "bfloat16", "int8", "nf4")
# A run that was counted to fit and did not is advised as if it had this share of what was counted.
_SHARE_AFTER_RUNNING_OUT = 0.8
_EXHAUSTED = re.compile(r"RESOURCE_EXHAUSTED|out of memory", re.IGNORECASE)
_LAST_RESORTS = (
    "Take a smaller model, a lower data.max_length or train.batch_size, or more devices with mesh.shape=fsdp:N."
)

Overrides = Mapping[str, Any]

_fitted_runs: ContextVar[list[tuple[Workload, Layout | None]]] = ContextVar("fitted_runs")
"""Where `fit_to_memory` leaves its run, for the `advising_on_memory` around it."""


@dataclass(frozen=True)
class Remedy:
    """Settings with which a run fits, and none that it could do without."""

    overrides: Overrides
    peak: int

    def __str__(self) -> str:
        settings = " ".join(f"{key}={str(value).lower()}" for key, value in self.overrides.items())
        return f"It would need {size_text(self.peak)} with {settings}"


def fit_to_memory(workload: Workload, at_hand: int, budget_was_chosen: bool, resuming: bool) -> int:
    """The most tokens in a micro-batch, up to the recipe's, with which the run fits.

    A new run keeps a budget that its user chose, or is refused. A resumed one may be on a smaller machine, and shrinks.
    """
    may_shrink = resuming or not budget_was_chosen
    budget, needed = largest_budget(workload, at_hand, may_shrink)
    if needed.peak > at_hand:
        raise BurnishError(_refusal(needed, at_hand, advice(workload, at_hand, may_shrink, resuming)))
    if budget != workload.setup.recipe.train.micro_batch_tokens:
        logger.info("To fit in %s, a micro-batch has %d tokens.", size_text(at_hand), budget)
    fitted = replace(workload, setup=workload.setup.with_micro_batch(budget))
    _fitted_runs.get([]).append((fitted, active()))
    return budget


def largest_budget(workload: Workload, at_hand: int, may_shrink: bool) -> tuple[int, Memory]:
    """Halves the recipe's micro-batch until the run fits, or until it can be halved no more, and gives its count."""
    budget = workload.setup.recipe.train.micro_batch_tokens
    assert budget is not None
    while (needed := count_memory(workload, budget)).peak > at_hand and may_shrink and budget // 2 >= _SMALLEST_BUDGET:
        budget //= 2
    return budget, needed


def advice(workload: Workload, at_hand: int, may_shrink: bool, resuming: bool = False) -> str:
    """What to do about a run that does not fit."""
    remedy = find_remedy(workload, at_hand, may_shrink, resuming)
    text = f"{remedy}." if remedy else _LAST_RESORTS
    if ways("batch") > ways("embed"):
        text += ' An axis "fsdp" in mesh.shape, in place of "data", splits the weights and the optimizer too.'
    return text


def find_remedy(workload: Workload, at_hand: int, may_shrink: bool, resuming: bool = False) -> Remedy | None:
    """Adds settings, least harm first, until the run fits. It then drops those that the last has made needless.

    A micro-batch that may shrink does so by itself, and is not named.
    """
    overrides: dict[str, Any] = {}
    remedy = _remedy(workload, overrides, at_hand, may_shrink)
    for key, value in _savings(workload, resuming):
        if remedy:
            break
        with suppress(BurnishError):  # The recipe's patterns may match no adapter.
            remedy = _remedy(workload, overrides | {key: value}, at_hand, may_shrink)
            overrides[key] = value
    if remedy is None:
        return None

    for key in reversed(list(overrides)[:-1]):
        fewer = {other: value for other, value in overrides.items() if other != key}
        with suppress(BurnishError):
            if simpler := _remedy(workload, fewer, at_hand, may_shrink):
                overrides = fewer
                remedy = simpler
    return remedy


def _remedy(workload: Workload, overrides: Overrides, at_hand: int, may_shrink: bool) -> Remedy | None:
    """The overrides, with any smaller micro-batch that they need too. None if even the smallest does not fit."""
    if overrides:
        workload = workload.with_setup(_with_settings(workload.setup, overrides))
    budget, needed = largest_budget(workload, at_hand, may_shrink=True)
    if needed.peak > at_hand:
        return None
    if not may_shrink and budget != workload.setup.recipe.train.micro_batch_tokens:
        return Remedy({_BUDGET: budget, **overrides}, needed.peak)
    return Remedy(overrides, needed.peak)


def _savings(workload: Workload, resuming: bool) -> Iterator[tuple[str, Any]]:
    """The settings that may save memory, least harm first. Only the first leaves what is learnt as it is."""
    recipe = workload.setup.recipe
    pretrained = workload.setup.pretrained
    if not pretrained.remat:
        yield "train.remat", True
    if resuming:
        return
    if not pretrained.random:
        if pretrained.lora is None:
            yield "lora.rank", 16
        present = _STORAGES_WIDEST_FIRST.index(recipe.model.storage or "float32")
        for storage in _STORAGES_WIDEST_FIRST[present + 1 :]:
            yield "model.storage", storage
    if workload.optimizer is None and recipe.optimizer.name != "adafactor":
        yield "optimizer.name", "adafactor"


def _with_settings(setup: Setup, overrides: Overrides) -> Setup:
    """What `set_up` would give, without reading the tokenizer and the data again."""
    recipe = setup.recipe
    for dotted, value in overrides.items():
        section, key = dotted.split(".")
        if section == "lora":
            recipe = recipe.model_copy(update={"lora": LoraSettings(rank=value)})
        else:
            recipe = recipe.with_keys(section, **{key: value})
    pretrained = replace(setup.pretrained, remat=recipe.train.remat, storage=recipe.model.storage)
    if "lora.rank" in overrides:
        pretrained = replace(pretrained, lora=recipe.lora)

    # The task knows what else these change: a model with adapters is its own reference, and a reward has a storage.
    kind = kind_of(recipe.task)
    assert isinstance(kind, TaskKind)
    return replace(setup, recipe=recipe, pretrained=pretrained, task=kind.build(recipe, pretrained))


def _refusal(needed: Memory, at_hand: int, what_to_do: str) -> str:
    if on_cpu():
        what_to_do += " If there is more memory than that, say so with train.memory_gib."
    else:
        what_to_do += " JAX takes 75% of a GPU, unless XLA_CLIENT_MEM_FRACTION gives another share."
    large_parts = [f"{name} {size_text(size)}" for name, size in needed.parts.items() if size > needed.peak / 20]
    return (
        f"The run needs about {size_text(needed.peak)} on each device ({', '.join(large_parts)}), "
        f"and has {size_text(at_hand)}. {what_to_do}"
    )


@contextmanager
def advising_on_memory() -> Iterator[None]:
    """Turns running out of memory, which the count can miss, into advice."""
    runs: list[tuple[Workload, Layout | None]] = []
    token = _fitted_runs.set(runs)
    try:
        yield
    except BurnishError:
        raise
    except (MemoryError, RuntimeError, ValueError) as error:
        if not is_out_of_memory(error):
            raise
        if not runs:
            raise BurnishError(
                "Out of memory. Lower train.micro_batch_tokens or eval.batch_size, or hold the weights in fewer bits "
                "with model.storage=bfloat16, int8 or nf4."
            ) from error
        workload, layout = runs[-1]
        with using(layout):
            raise BurnishError(_after_running_out(workload)) from error
    finally:
        _fitted_runs.reset(token)


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or _EXHAUSTED.search(str(error)) is not None


def _after_running_out(workload: Workload) -> str:
    """Nothing says by how much the count was wrong, so this names the first settings that save a good part of it."""
    counted = count_memory(workload).peak
    remedy = find_remedy(workload, int(counted * _SHARE_AFTER_RUNNING_OUT), may_shrink=False)
    if remedy is None:
        what_to_do = _LAST_RESORTS
    elif set(remedy.overrides) <= {_BUDGET, "train.remat"}:
        what_to_do = f"{remedy}, and can be resumed so."
    else:
        what_to_do = f"{remedy}, as a new run."
    return (
        f"Out of memory, though the run was counted at {size_text(counted)} on each device. {what_to_do} "
        "If it was evaluating, lower eval.batch_size. `burnish plan` shows what takes the memory."
    )
