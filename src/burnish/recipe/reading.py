"""Reads a recipe from a file, a run folder or a mapping.

The recipe is flattened to dotted keys. Overrides go over those, and the task's defaults under them. The result is
checked against `Recipe`, and a key that would have no effect is refused.
"""

import os
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from burnish.decoding.settings import STRATEGY_OF
from burnish.errors import BurnishError, brief, listing
from burnish.recipe.inputs import Inputs
from burnish.recipe.keys import Keys, flatten, locate, parse_override, paths_in, warn_of_bare_escape, within
from burnish.recipe.schema import Recipe, effective_keys, idle_keys, refuse_idle
from burnish.recipe.validation import validate
from burnish.rl.settings import PolicySettings
from burnish.tasks.table import TASKS, kind_of
from burnish.tasks.task import task_name
from burnish.training.folder import FORMAT, RECIPE, RunFolder

Source = str | os.PathLike[str] | Mapping[str, Any] | None
Overrides = Mapping[str, Any] | Sequence[str]

# Overriding the key on the left drops the one beside it on the right, which belonged with its old value.
_DISPLACED_SIBLING = {
    "eval": "eval_share",
    "eval_share": "eval",
    "steps": "epochs",
    "epochs": "steps",
    "classifier": "revision",
}


def read_recipe(source: Source, overrides: Overrides = ()) -> Recipe:
    """An override of None unsets its key."""
    folder = run_folder_of(source)
    if folder is None:
        written = _read_keys(source)
    else:
        written = _read_keys(folder.path / RECIPE, former_folder=Path(folder.manifest().get("folder", folder.path)))

    kept, overridden = _apply_overrides(written, overrides, from_run=is_stored_recipe(source))
    keys = kept | overridden
    if isinstance(keys.get("format"), int) and keys["format"] > FORMAT:
        raise BurnishError(
            f"This recipe has format {keys['format']}, and this Burnish reads up to {FORMAT}. Upgrade it."
        )
    recipe = validate(_with_defaults(keys), Recipe)

    # A written key is forgiven if an override made it idle, as decode.strategy=greedy makes a temperature.
    # A run's recipe spells out keys that nobody wrote, so another task forgives those of its own.
    task = written["task"] if is_stored_recipe(source) else recipe.task
    idle_as_written = _idle_without_overrides(written | {"task": task}, recipe)
    written_idle = [key for key in kept if any(within(key, idle) for idle in idle_as_written)]
    refuse_idle(recipe, [*overridden, *written_idle])
    # A recipe of an earlier format means the same today, and a run stores it with today's keys.
    return recipe.model_copy(update={"format": FORMAT})


def read_with_inputs(source: Source, overrides: Overrides = ()) -> tuple[Recipe, Inputs]:
    """A recipe holds only names, so rows that were given from Python are taken out of it and kept beside it."""
    if not isinstance(overrides, Mapping):
        for override in _words(overrides):
            warn_of_bare_escape(override)
    inputs = Inputs()
    return read_recipe(inputs.lift(source), inputs.lift(overrides)), inputs


def is_stored_recipe(source: Source) -> bool:
    """Whether a source is a run folder or its recipe, which spells out defaults that nobody asked for."""
    if isinstance(source, Mapping | None):
        return False
    path = Path(source)
    return path.is_dir() or (path.name == RECIPE and RunFolder(path.parent).holds_run)


def run_folder_of(source: Source) -> RunFolder | None:
    """The run folder that a source is, or None if it is a file or a mapping."""
    if source is None or isinstance(source, Mapping) or not Path(source).is_dir():
        return None
    folder = RunFolder(Path(source).absolute())
    if not folder.holds_run:
        raise BurnishError(f"{source} is a folder, but not a run folder. For a model folder, pass model.name={source}.")
    if "task" not in folder.manifest()["settings"]:
        raise BurnishError(f"{source} was trained by a Trainer, so open it with burnish.load_weights(model, run).")
    return folder


def as_keys(overrides: Overrides) -> Keys:
    """The same overrides as a mapping, to which a caller can add its own."""
    if not isinstance(overrides, Mapping):
        for override in _words(overrides):
            warn_of_bare_escape(override)
    return dict(_pairs(overrides))


def keys_set_by(overrides: Overrides) -> set[str]:
    keys: set[str] = set()
    for key, value in _pairs(overrides):
        keys.update(_without_unset(flatten(value, key)))
    return keys


def named_paths(source: Source, overrides: Overrides = ()) -> Iterator[Path]:
    """Every file and folder that a recipe names."""
    inputs = Inputs()
    recipe = read_recipe(inputs.lift(source), inputs.lift(overrides))
    for key, value in effective_keys(recipe).items():
        yield from paths_in(key, value)


def _read_keys(source: Source, former_folder: Path | None = None) -> Keys:
    """A path in a file is relative to that file, and one in a mapping to the working folder."""
    if source is None or isinstance(source, Mapping):
        return _without_unset(locate(flatten(source or {}), Path.cwd()))
    path = Path(source)
    if not path.is_file():
        raise BurnishError(f"There is no recipe file or run folder at {path}.")
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise BurnishError(f"{path} is not a TOML recipe: {error}.") from None
    return locate(flatten(tables), path.parent, former_folder)


def _apply_overrides(written: Keys, overrides: Overrides, from_run: bool) -> tuple[Keys, Keys]:
    """Gives the written keys that still stand, and the keys that the overrides set."""
    kept = dict(written)
    overridden: Keys = {}
    for key, value in _pairs(overrides):
        displaced = _displaced_by(key)
        if displaced and value is not None:
            kept.pop(displaced, None)
        if from_run and key == "policy.method" and key in written and value != written[key]:
            kept = _without_method_defaults(kept, written[key])
        if not isinstance(value, Mapping):  # A table is merged. Any other value replaces all that is under its key.
            kept = _without(kept, key)
            overridden = _without(overridden, key)
        overridden |= _without_unset(locate(flatten(value, key), Path.cwd()))
    for key, strategy in _strategies_chosen_by(overridden).items():
        if from_run or key not in kept:  # A strategy that the user wrote stands, and the override is then refused.
            kept[key] = strategy
    return kept, overridden


def _strategies_chosen_by(overridden: Keys) -> Keys:
    """Setting a key that only one strategy reads, such as a temperature, chooses that strategy."""
    chosen = {}
    for key in overridden:
        table, _, name = key.rpartition(".")
        if table in ("decode", "eval.decode") and name in STRATEGY_OF:
            chosen[f"{table}.strategy"] = STRATEGY_OF[name]
    return chosen


def _pairs(overrides: Overrides) -> Iterable[tuple[str, Any]]:
    if isinstance(overrides, Mapping):
        return overrides.items()
    return map(parse_override, _words(overrides))


def _words(overrides: Sequence[str]) -> Sequence[str]:
    return [overrides] if isinstance(overrides, str) else overrides


def _displaced_by(key: str) -> str | None:
    if key in ("model.name", "teacher.name"):
        return key.replace(".name", ".revision")
    table, _, name = key.rpartition(".")
    if name in _DISPLACED_SIBLING:
        return f"{table}.{_DISPLACED_SIBLING[name]}"
    return None


def _without_method_defaults(keys: Keys, method: Any) -> Keys:
    """A run's recipe spells out the defaults of its own policy method, and another method must not inherit them."""
    defaults = flatten(PolicySettings(method=method).model_dump(), "policy")
    return {key: value for key, value in keys.items() if key not in defaults or defaults[key] != value}


def _without(keys: Keys, parent: str) -> Keys:
    return {key: value for key, value in keys.items() if not within(key, parent)}


def _without_unset(keys: Keys) -> Keys:
    return {key: value for key, value in keys.items() if value is not None}


def _idle_without_overrides(written: Keys, recipe: Recipe) -> dict[str, str]:
    keys = {"model.name": recipe.model.name} | written
    try:
        as_written = validate(_with_defaults(keys), Recipe)
    except BurnishError:
        as_written = recipe  # It is whole only with its overrides.
    return dict(idle_keys(as_written))


def _with_defaults(keys: Keys) -> Keys:
    """Adds the defaults that depend on the task or on other keys. The rest are those of the settings classes."""
    task = _task_of(keys)
    kind = kind_of(task)
    if "train.steps" in keys and "train.epochs" in keys:
        raise BurnishError("Give train.steps or train.epochs, not both.")

    defaults = {key: default(keys) if callable(default) else default for key, default in kind.defaults.items()}
    defaults["out"] = str(Path.cwd() / "runs" / task_name(task))
    if "train.patience" in keys or keys.get("checkpoint.export") == "best":
        defaults["checkpoint.best"] = kind.metric
    for key, strategy in STRATEGY_OF.items():
        if f"decode.{key}" in keys:
            defaults["decode.strategy"] = strategy

    # A table that was given as a plain value gets no defaults, so that validation can say what is wrong with it.
    merged = {key: value for key, value in defaults.items() if key.partition(".")[0] not in keys} | keys
    if "eval" not in merged:
        for key in [key for key in merged if key.startswith("decode.")]:
            merged.setdefault(f"eval.{key}", merged[key])
    return merged


def _task_of(keys: Keys) -> str:
    task = keys.get("task")
    if task is None:
        validate({"task": "", "model.name": ""} | keys, Recipe)  # A misspelt key is the better message.
        raise BurnishError(f"The recipe needs a task. Pass task=NAME, with one of {listing(TASKS)}.")
    if not isinstance(task, str):
        raise BurnishError(f'task is {brief(task)}, but should be a name, or "file.py:name" for a task of your own.')
    return task
