"""The class of a whole recipe, and which of its keys have an effect.

Each folder defines its own section of the recipe. A key that would have no effect is *idle*: a recipe that sets one is
refused, and a run folder does not keep it.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import tomli_w
from pydantic import PositiveInt, model_validator

from burnish.errors import BurnishError
from burnish.learner.settings import OptimizerSettings
from burnish.mesh.settings import HOST_KEYS, MeshSettings
from burnish.recipe.keys import Keys, flatten, within
from burnish.rl.settings import methods_that_read
from burnish.settings import Settings, Text
from burnish.tasks.prompting import PROMPT_KEYS
from burnish.tasks.settings import TaskSettings
from burnish.tasks.table import TASKS, kind_of
from burnish.tasks.task import EnvironmentKind
from burnish.training.folder import FORMAT
from burnish.training.settings import CheckpointSettings

_LEADING_KEYS = ("format", "task", "out")


class Recipe(TaskSettings):
    format: PositiveInt = FORMAT
    """The version of the recipe's and the run folder's format."""
    task: str
    """What to learn: the name of a task, or "file.py:name" for a TextTask of your own."""
    out: Text | None = None
    """The run folder. Default: runs/TASK."""
    optimizer: OptimizerSettings = OptimizerSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    mesh: MeshSettings = MeshSettings()

    @model_validator(mode="before")
    @classmethod
    def _an_agent_needs_no_model(cls, given: Any) -> Any:
        is_control = isinstance(TASKS.get(str(given.get("task"))), EnvironmentKind)
        model = given.get("model", {})
        if is_control and isinstance(model, dict):
            return given | {"model": {"name": ""} | model}
        return given

    @property
    def is_control(self) -> bool:
        """Whether it trains an agent in an environment, and not a checkpoint on tables."""
        return isinstance(TASKS.get(self.task), EnvironmentKind)

    @property
    def evaluates(self) -> bool:
        return self.is_control or self.data.evaluates

    def with_keys(self, section: str, **keys: Any) -> "Recipe":
        """A copy with other values for some keys of one section. They are not checked."""
        changed = getattr(self, section).model_copy(update=keys)
        return self.model_copy(update={section: changed})

    def idle_keys(self) -> dict[str, str]:
        kind = kind_of(self.task)
        of_other_tasks = {key for other in TASKS.values() for key in other.keys} - set(kind.keys)
        idle = dict.fromkeys([*kind.unused, *of_other_tasks], f"the task {self.task} does not use it")

        if "policy.method" not in idle and "ppo" not in self.policy.entry.keys:
            idle.setdefault("ppo", f"it needs policy.method = {methods_that_read('ppo')}")
        if "preference" not in idle and not self.preference.entry.generates:
            idle |= dict.fromkeys((*PROMPT_KEYS, "decode"), "a reward model only scores plain text")
        if self.eval.decode.strategy != "sample":
            idle.setdefault("eval.samples", "evaluation gives one completion unless it samples")
        if "eval.metrics" not in idle and not self.eval.metrics:
            idle["eval.decode"] = "evaluation generates nothing without eval.metrics"
        if self.model.weights == "random":
            idle["lora"] = "random weights must all be trained"
        if self.model.base is not None:
            idle |= dict.fromkeys(("lora.rank", "lora.alpha", "lora.targets"), "the adapter has its own")
        return idle

    def toml(self) -> str:
        """The recipe as its run folder keeps it."""
        tables = effective_tables(self)
        tables["out"] = "."
        # Only what differs is kept, so that an override of [decode] goes on reaching evaluation.
        eval_decode = tables["eval"].pop("decode", {})
        differing = {key: value for key, value in eval_decode.items() if tables["decode"].get(key) != value}
        if differing:
            tables["eval"]["decode"] = differing
        return tomli_w.dumps(tables)


def idle_keys(settings: Settings, prefix: str = "") -> Iterator[tuple[str, str]]:
    """The dotted keys that have no effect, each with the reason."""
    idle = settings.idle_keys()
    for key, reason in idle.items():
        yield prefix + key, reason
    for name, value in settings:
        if name in idle:
            continue
        if isinstance(value, Settings):
            yield from idle_keys(value, f"{prefix}{name}.")
        elif isinstance(value, list):
            for index, item in enumerate(value):
                if isinstance(item, Settings):
                    yield from idle_keys(item, f"{prefix}{name}.{index}.")


def refuse_idle(settings: Settings, keys: Iterable[str]) -> None:
    idle = dict(idle_keys(settings))
    for key in keys:
        for parent, reason in idle.items():
            if within(key, parent):
                raise BurnishError(f"The recipe key {key} would be ignored, because {reason}. Remove it.")


def effective_tables(settings: Settings) -> dict[str, Any]:
    """Every setting that has an effect and outlasts one launch, as nested tables."""
    tables = settings.model_dump(exclude_none=True)
    for key in (*dict(idle_keys(settings)), *HOST_KEYS):
        _remove(tables, key)
    for name in ("mesh", "env"):
        if tables.get(name) == {}:
            del tables[name]
    if tables.get("model") == {"name": ""}:  # An agent that starts from random weights.
        del tables["model"]
    leading = {key: tables[key] for key in _LEADING_KEYS if key in tables}
    return leading | tables


def effective_keys(settings: Settings) -> Keys:
    """The same settings as `effective_tables` gives, by dotted key."""
    return flatten(effective_tables(settings))


def _remove(tables: dict[str, Any], key: str) -> None:
    *parents, name = key.split(".")
    table: Any = tables
    for part in parents:
        table = table[int(part)] if isinstance(table, list) else table.get(part, {})
    table.pop(name, None)
