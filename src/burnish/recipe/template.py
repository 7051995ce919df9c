"""A commented recipe to start from, written from the settings classes so that it cannot fall behind them."""

import textwrap
from typing import Any

import tomli_w

from burnish.recipe.keys import Keys, within
from burnish.recipe.reading import read_recipe
from burnish.recipe.schema import effective_keys
from burnish.settings import Settings
from burnish.tasks.table import kind_of
from burnish.tasks.task import TaskKind, task_name

# These lead their tables.
_FIRST = ("task", "out", "model.name", "data.train", "env.name")
# The keys that a first run is likely to want, with a value to show where the default is to leave them unset.
_OFFERED: dict[str, Any] = {
    "data.eval": "dev.csv",
    "data.eval_share": 0.1,
    "data.label_names": "labels.txt",
    "data.label_separator": ",",
    "data.max_length": 256,
    "data.too_long": None,
    "env.count": None,
    "env.rollout_steps": None,
    "agent.network": "network.py:network",
    "train.epochs": None,
    "train.batch_size": None,
    "train.eval_every": 100,
    "optimizer.learning_rate": None,
    "optimizer.schedule": None,
    "decode.strategy": None,
    "decode.max_new_tokens": 64,
    "policy.method": None,
    "policy.kl_weight": None,
    "policy.discount": None,
    "ppo.epochs": None,
    "ppo.minibatch_size": None,
    "checkpoint.every": 500,
}


def recipe_template(task: str) -> str:
    """The text that `burnish init` prints. Keys that the task needs are set, and the offered ones are comments."""
    kind = kind_of(task)
    roles = kind.roles if isinstance(kind, TaskKind) else ()
    needed: Keys = {"task": task, "out": f"runs/{task_name(task)}"}
    if roles:
        needed["data.train"] = "train.csv"
    needed |= kind.required
    recipe = read_recipe(needed)

    defaults = effective_keys(recipe)
    offered = {key: defaults.get(key, example) for key, example in _OFFERED.items()}
    if recipe.is_control:  # These then count rounds, of which a run has few.
        offered |= {"train.eval_every": 10, "checkpoint.every": 10}
    if isinstance(kind, TaskKind):  # Their defaults need the model and the data.
        offered |= {"optimizer.learning_rate": kind.learning_rate_for(recipe), "train.epochs": min(kind.most_epochs, 3)}
    offered["data.columns"] = {role: role for role in roles}

    idle = recipe.idle_keys()
    entries_by_table: dict[str, list[str]] = {}
    for key, value in (dict.fromkeys(_FIRST) | offered | needed).items():
        if value is None or any(within(key, idle_key) for idle_key in idle):
            continue
        table, _, name = key.rpartition(".")
        description = textwrap.wrap(_description(recipe, key), 110, initial_indent="# ", subsequent_indent="# ")
        setting = f"{name} = {toml_value(value)}"
        lines = [*description, setting if key in needed else f"# {setting}"]
        entries_by_table.setdefault(table, []).append("\n".join(lines))

    opening = f"# {kind.summary}\n# Check it with `burnish plan FILE`, and run it with `burnish train FILE`."
    tables = [_heading(table) + "\n\n".join(entries) for table, entries in entries_by_table.items()]
    return "\n\n".join([opening, *tables]) + "\n"


def _heading(table: str) -> str:
    if not table:
        return ""
    if table.endswith(".0"):
        return f"[[{table.removesuffix('.0')}]]\n"
    return f"[{table}]\n"


def _description(recipe: Settings, key: str) -> str:
    """The docstring under the key in its settings class."""
    *parents, name = key.split(".")
    section: Any = recipe
    for part in parents:
        section = section[0] if part == "0" else getattr(section, part)
    return type(section).model_fields[name].description


def toml_value(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {toml_value(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list | tuple):  # tomli_w would give each item a line.
        return "[" + ", ".join(map(toml_value, value)) + "]"
    return tomli_w.dumps({"value": value}).removeprefix("value = ").strip()
