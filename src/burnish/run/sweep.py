"""`burnish sweep`: a run for each combination of some keys' values, one after another in one process.

Each is an ordinary run, started as `--resume` starts it, so a sweep keeps no state of its own and can be repeated
after a kill. The runs share tokenised data through the cache on disk, and compiled programs through the process.
"""

import gc
import hashlib
import logging
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import product
from numbers import Real
from os import PathLike
from pathlib import Path
from types import NoneType
from typing import Any

from burnish.errors import BurnishError, HostLost, brief
from burnish.mesh import hosts
from burnish.recipe.keys import Keys, flatten
from burnish.recipe.reading import Overrides, Source, as_keys, read_with_inputs
from burnish.recipe.schema import Recipe
from burnish.reporting import is_report, write_report
from burnish.run.output_files import check_output_folder
from burnish.run.verbs import train
from burnish.tasks.table import kind_of
from burnish.training.events import Callback
from burnish.training.folder import REPORT, RunFolder
from burnish.training.settings import CheckpointSettings
from burnish.training.state import Metrics

logger = logging.getLogger(__name__)

_SPELT_WHOLE = (str, Real, PathLike, list, tuple, Mapping, NoneType)
_LONGEST_NAME = 100
_NOT_IN_A_NAME = re.compile(r"[^a-z0-9_.,=+-]+")


@dataclass(frozen=True)
class Trial:
    """One run of a sweep."""

    keys: Mapping[str, Any]
    """Its value of each key that is swept."""
    folder: Path
    score: float | None = None
    """The sweep's metric, for the model that the run exported."""
    error: str | None = None
    """Why it failed, if it did."""


@dataclass(frozen=True)
class Sweep:
    """What `sweep` gives."""

    trials: Sequence[Trial]
    metric: str
    """As the log names it."""
    best: Trial | None
    report: Path | None
    """The page that compares the runs. It is None if none has finished."""


def sweep(
    recipe: Source = None,
    overrides: Overrides = (),
    *,
    over: Mapping[str, Sequence[Any]],
    callbacks: Sequence[Callback] = (),
) -> Sweep:
    """Trains a run for each combination of the values in `over`, each in a folder under `out`.

    A run that has finished is left alone, one that was stopped goes on, and one that fails does not end the sweep.
    """
    return run_sweep(recipe, overrides, over, lambda: nullcontext(callbacks))


def run_sweep(
    source: Source,
    overrides: Overrides,
    over: Mapping[str, Sequence[Any]],
    callbacks_of_a_run: Callable[[], AbstractContextManager[Sequence[Callback]]],
) -> Sweep:
    common = as_keys(overrides)
    grid = _grid(over)
    recipe = _first_valid(source, common, grid)
    from_caller = flatten(source if isinstance(source, Mapping) else {}) | flatten(common)
    if spent := [key for key, value in from_caller.items() if isinstance(value, Iterator)]:
        raise BurnishError(f"{spent[0]} is an iterator, which only the first run could read. Give a list or a file.")
    folder = _sweep_folder(recipe, is_named_by_caller="out" in from_caller)

    trials = []
    for number, keys in enumerate(grid, 1):
        trial = Trial(keys, folder / _folder_name(keys))
        logger.info("Run %d of %d: %s", number, len(grid), describe(keys))
        try:
            with callbacks_of_a_run() as callbacks:
                train(source, _after(common, keys | {"out": trial.folder}), resume=True, callbacks=callbacks)
        except HostLost:
            raise
        except Exception as error:
            reason = str(error) if isinstance(error, BurnishError) else f"{type(error).__name__}: {error}"
            logger.warning("That run failed: %s", reason)
            trial = replace(trial, error=reason)
        trials.append(trial)
        gc.collect()  # The next model needs the memory of this one.
    return _compared(trials, recipe, folder)


def describe(keys: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={spelt(value)}" for key, value in keys.items())


def spelt(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else str(value)


def _grid(over: Mapping[str, Sequence[Any]]) -> list[Keys]:
    if not over:
        raise BurnishError("A sweep needs a key to vary, as in --over optimizer.learning_rate=1e-4,3e-4,1e-3.")
    if "out" in over:
        raise BurnishError("A sweep names the folders of its runs itself. Give their common folder as out=FOLDER.")
    for key, values in over.items():
        if isinstance(values, str) or not isinstance(values, Sequence) or not values:
            raise BurnishError(f"The values to try for {key} should be a list, but are {brief(values)}.")
        if not all(isinstance(value, _SPELT_WHOLE) for value in values):
            raise BurnishError(f"The values to try for {key} name the runs, so they must be as a recipe has them.")
    combinations = [dict(zip(over, values, strict=True)) for values in product(*over.values())]
    return list({_folder_name(keys): keys for keys in combinations}.values())


def _after(common: Keys, own: Keys) -> Keys:
    """Overrides apply in their order, so a run's own must come last."""
    return {key: value for key, value in common.items() if key not in own} | own


def _first_valid(source: Source, common: Keys, grid: Sequence[Keys]) -> Recipe:
    """A mistake that every run would meet, such as a misspelt key, is the sweep's own."""
    errors = []
    for keys in grid:
        try:
            recipe, _ = read_with_inputs(source, _after(common, keys))
            return recipe
        except BurnishError as error:
            errors.append(error)
    raise errors[0]


def _sweep_folder(recipe: Recipe, is_named_by_caller: bool) -> Path:
    """A recipe file's `out`, or the default one, is for a single run, so the sweep lies beside it."""
    folder = Path(recipe.out or ".").absolute()
    if not is_named_by_caller:
        folder = folder.with_name(f"{folder.name}-sweep")
    if RunFolder(folder).holds_run:
        raise BurnishError(
            f"{folder} holds a run, but a sweep needs a folder for several. Choose another with out=FOLDER."
        )
    if (folder / REPORT).exists() and not is_report(folder / REPORT):
        raise BurnishError(f"{folder / REPORT} is not Burnish's, and would be replaced. Choose another out=FOLDER.")
    return check_output_folder(folder, "out")


def _folder_name(keys: Keys) -> str:
    """The keys and values themselves where a name can hold them, and otherwise a part of them with a digest."""
    whole = ",".join(f"{key}={spelt(value)}" for key, value in sorted(keys.items()))
    safe = _NOT_IN_A_NAME.sub("-", whole.lower())
    if safe == whole and len(whole) <= _LONGEST_NAME:
        return whole
    digest = hashlib.sha256(whole.encode(errors="replace")).hexdigest()[:8]
    return f"{safe[:_LONGEST_NAME]}-{digest}"


def _compared(trials: Sequence[Trial], recipe: Recipe, folder: Path) -> Sweep:
    results = {trial.folder: _result_of(trial.folder) for trial in trials if trial.error is None}
    goal = recipe.checkpoint if recipe.checkpoint.best else CheckpointSettings(best=kind_of(recipe.task).metric)
    metric = f"eval/{goal.metric}"
    if results and not any(metric in result for result in results.values()):
        goal = CheckpointSettings(best="reward" if any("reward" in result for result in results.values()) else "loss")
        metric = str(goal.metric)
        logger.warning("With nothing held out, the runs are ranked by their last update's %s. Set data.eval.", metric)

    if len({repr(RunFolder(path).held_out()) for path in results}) > 1:
        logger.warning(
            "The runs have held out different rows, since data.eval_share draws them by the seed and the data. So "
            "their scores are of different rows too. To compare on the same, set data.eval."
        )

    scored = [replace(trial, score=results.get(trial.folder, {}).get(metric)) for trial in trials]
    best = None
    for trial in scored:
        if goal.improves(math.nan if trial.score is None else trial.score, None if best is None else best.score):
            best = trial
    if not results:
        return Sweep(scored, metric, best, report=None)
    hosts.on_first(write_report)(list(results), folder / REPORT)
    return Sweep(scored, metric, best, folder / REPORT)


def _result_of(path: Path) -> Metrics:
    folder = RunFolder(path)
    return folder.log.last_metrics(until_step=folder.manifest()["exported"])
