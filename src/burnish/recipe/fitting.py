"""Making a run fit its memory, or saying what would."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from burnish.errors import BurnishError
from burnish.learner.settings import OptimizerSettings
from burnish.mesh.layout import ways
from burnish.models.settings import LoraSettings
from burnish.recipe.assembly import Setup
from burnish.recipe.memory import Memory, size_text

logger = logging.getLogger(__name__)

Count = Callable[[Setup], Memory]

_SMALLEST = 128
_EXHAUSTED = re.compile(r"RESOURCE_EXHAUSTED|out of memory", re.IGNORECASE)


def fitting_budget(setup: Setup, count: Count, at_hand: int, chosen: bool, resuming: bool) -> int:
    """The largest micro-batch, up to the recipe's, that fits. A new run keeps one that the user has `chosen`."""
    assert setup.recipe.train.micro_batch_tokens is not None
    asked = budget = setup.recipe.train.micro_batch_tokens
    while (needed := count(_trained_with(setup, micro_batch_tokens=budget))).peak > at_hand:
        if (chosen and not resuming) or budget // 2 < _SMALLEST:
            raise BurnishError(_refusal(_remedies(setup, budget, resuming), count, needed, at_hand))
        budget //= 2
    if budget < asked:
        logger.info("To fit in %s, a micro-batch has %d tokens.", size_text(at_hand), budget)
    return budget


def _trained_with(setup: Setup, **keys: Any) -> Setup:
    """For counting only: its task is the old one."""
    return replace(setup, recipe=setup.recipe.model_copy(update={"train": setup.recipe.train.model_copy(update=keys)}))


def _remedies(setup: Setup, budget: int, resuming: bool) -> Iterator[tuple[str, Setup]]:
    """Each builds on those before it. They start with those that do not change what is learnt."""
    setup = _trained_with(setup, micro_batch_tokens=min(budget, _SMALLEST))
    if budget > _SMALLEST:
        yield f"train.micro_batch_tokens={_SMALLEST}", setup
    if not setup.pretrained.remat:
        setup = replace(setup, pretrained=replace(setup.pretrained, remat=True))
        yield "train.remat=true", setup
    if resuming:
        return
    if setup.recipe.lora is None and setup.recipe.model.weights == "pretrained":
        yield "lora.rank=16", replace(setup, pretrained=replace(setup.pretrained, lora=LoraSettings(rank=16)))
    elif setup.optimizer is None and setup.recipe.optimizer.name != "adafactor":
        optimizer = OptimizerSettings(name="adafactor")
        yield (
            "optimizer.name=adafactor",
            replace(setup, recipe=setup.recipe.model_copy(update={"optimizer": optimizer})),
        )


def _refusal(remedies: Iterator[tuple[str, Setup]], count: Count, needed: Memory, at_hand: int) -> str:
    parts = ", ".join(f"{name} {size_text(size)}" for name, size in needed.parts.items() if size > needed.peak / 20)
    keys: list[str] = []
    advice = (
        "Take a smaller model, a lower data.max_length or train.batch_size, or more devices with mesh.shape=fsdp:N."
    )
    with suppress(BurnishError):  # The recipe's patterns may match no adapter.
        for key, lighter in remedies:
            keys.append(key)
            if (peak := count(lighter).peak) <= at_hand:
                advice = f"It would need {size_text(peak)} with {' '.join(keys)}."
                break
    if ways("batch") > ways("embed"):
        advice += ' An axis "fsdp" in mesh.shape, in place of "data", splits the weights and the optimizer too.'
    return (
        f"The run needs about {size_text(needed.peak)} on each device ({parts}), and has {size_text(at_hand)}. "
        f"{advice} If there is more memory than that, say so with train.memory_gib."
    )


@contextmanager
def advising_on_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError, ValueError) as error:
        if isinstance(error, BurnishError) or not (isinstance(error, MemoryError) or _EXHAUSTED.search(str(error))):
            raise
        raise BurnishError(
            "Out of memory. Lower train.micro_batch_tokens or eval.batch_size, or set train.remat=true: a run can be "
            "resumed with those, or on a mesh with an fsdp axis. "
            "A new run can also set lora.rank=16, or lower data.max_length or train.batch_size. "
            "`burnish plan` shows what takes the memory."
        ) from error
