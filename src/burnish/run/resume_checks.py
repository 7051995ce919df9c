"""Whether a request continues the run that a folder holds, and from which checkpoint."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from burnish.errors import BurnishError, brief, listing
from burnish.recipe.keys import Keys, function_names, paths_in
from burnish.recipe.schema import Recipe
from burnish.recipe.validation import validate
from burnish.run.base_model import open_base
from burnish.training.folder import RunFolder

logger = logging.getLogger(__name__)

# These change what is logged, kept or waited for, or how the arithmetic is split or rounded, but not what is learnt.
_MAY_CHANGE = re.compile(
    r"mesh\..*|out|format|data\.cache|search\..*|(.*\.)?optimizer\.skip_norm|checkpoint\..*|lora\.merge"
    r"|eval\.(batch_size|at_start)|(reward\.\d+|env)\.timeout"
    r"|train\.(steps|epochs|env_steps|log_every|eval_every|histogram_every|patience|max_skipped"
    r"|micro_batch_tokens|memory_gib|remat|precision|trackers)"
)
# These say only where and on what a run trains, so another value is no reason to open a finished run again.
_CIRCUMSTANCES = ("out", "format", "mesh.shape", "mesh.layout", "train.precision")
# A resume that does not name these keeps them, whoever chose them. Runs of earlier releases had other defaults.
_ALWAYS_KEPT = ("train.precision", "train.steps", "train.epochs", "optimizer.learning_rate")
_PLACE_OF_MODEL = ("model.name", "model.revision")
_PLACE_OF_BASE = ("model.base", "model.base_revision")


def derived_keys(folder: RunFolder) -> Keys:
    """The settings that a resumed run keeps unless it is given others."""
    manifest = folder.manifest()
    kept = [*manifest["derived"], *_ALWAYS_KEPT]
    return {key: manifest["settings"][key] for key in kept if key in manifest["settings"]}


def changed_code(folder: RunFolder, stored: Keys, asked: Keys, digests: Mapping[str, str]) -> list[str]:
    """The keys that name the same function as they did, in a Python file that has changed since."""
    stored_digests = folder.manifest()["contents"]
    keys = []
    for key, digest in digests.items():
        names_code = any(path.suffix == ".py" for path in paths_in(key, asked.get(key)))
        if not names_code or stored_digests.get(key, digest) == digest:
            continue
        if function_names(stored[key]) == function_names(asked[key]):
            keys.append(key)
    return keys


def check_same_run(
    folder: RunFolder, stored: Keys, asked: Keys, digests: Mapping[str, str], allow_code_change: bool
) -> None:
    """A key that names a file is compared by the file's content, and any other by its value."""
    stored_digests = folder.manifest()["contents"]
    code_keys = changed_code(folder, stored, asked, digests)
    change_of = {}
    for key in dict.fromkeys([*stored, *asked]):
        if key in stored_digests and key in digests:
            if stored_digests[key] != digests[key]:
                change_of[key] = f"{key}: {asked[key]} does not have the content that the run began with"
        elif stored.get(key) != asked.get(key) and not _MAY_CHANGE.fullmatch(key):
            change_of[key] = f"{key}: was {_shown(stored, key)}, and is now {_shown(asked, key)}"

    base = folder.base()
    other_keys = change_of.keys() - code_keys
    under_adapter = "model.base" in stored
    if base is not None and other_keys and other_keys <= set(_PLACE_OF_BASE if under_adapter else _PLACE_OF_MODEL):
        open_base(base, validate(asked, Recipe), to_train=True)
        # Two folders have just been compared by all of their files. A Hub id and a folder can only be compared so.
        if under_adapter or "model.name" not in stored_digests or "model.name" not in digests:
            change_of = {key: change for key, change in change_of.items() if key in code_keys}

    changes = list(change_of.values())
    has_only_other_code = len(changes) == len(code_keys)
    if not changes or (has_only_other_code and allow_code_change):
        return
    if has_only_other_code:
        raise BurnishError(
            f"Cannot resume: the code of the run in {folder.path} has changed.\n  "
            + "\n  ".join(changes)
            + "\nTo go on with the new code, add --allow-code-change, or allow_code_change=True in Python."
        )
    if changes[0].startswith("task:"):  # Another task has other keys and defaults, which would bury the cause.
        changes = changes[:1]
    raise BurnishError(
        f"Cannot resume: {folder.path} holds a different run.\n  "
        + "\n  ".join(changes)
        + "\nPut that back, choose another folder with out=FOLDER, or replace the run with --overwrite."
    )


def code_changes(folder: RunFolder, saved_step: int, changed_keys: list[str]) -> list[dict[str, Any]]:
    """Each change of code that the run has had, with the last step before it. Any new one follows `saved_step`."""
    # A run that falls back to an earlier checkpoint makes the steps after it with the present code.
    earlier = folder.manifest().get("code_changes", [])
    changes = [change | {"after_step": min(change["after_step"], saved_step)} for change in earlier]
    if changed_keys:
        logger.warning(
            "The code of %s has changed. Steps after %d use the new code.", listing(changed_keys), saved_step
        )
        changes.append({"after_step": saved_step, "keys": changed_keys})
    return changes


def _shown(keys: Keys, key: str) -> str:
    return brief(keys[key], 200) if key in keys else "unset"


def asks_for_nothing_new(stored: Keys, asked: Keys, digests: Mapping[str, str]) -> bool:
    """For keys that have passed `check_same_run`. More steps, or another step to export, would be something new."""
    ignored = dict.fromkeys([*_CIRCUMSTANCES, *_PLACE_OF_MODEL, *_PLACE_OF_BASE, *digests])
    return stored | ignored == asked | ignored


def warn_of_other_precision(stored: Keys, asked: Keys) -> None:
    was = stored.get("train.precision")
    now = asked.get("train.precision")
    if was != now:
        logger.warning(
            "The run has trained in %s, and goes on in %s. Its bits will differ from those of an unbroken run.",
            was,
            now,
        )


def step_to_resume(folder: RunFolder, steps: int) -> int | None:
    """The newest whole checkpoint's step, for a run that is to have `steps`. None if it must start over."""
    manifest = folder.manifest()
    if steps < manifest["steps"]:
        raise BurnishError(
            f"Cannot resume: the run in {folder.path} has {manifest['steps']} steps, and the length in [train] now "
            f"gives {steps}. A run can be extended, but not shortened. "
            "To take an earlier step, use `burnish export --step`."
        )
    saved_step = folder.checkpoints.newest_whole()
    if saved_step is None and manifest["model_files"]:  # Starting over would replace a trained model.
        raise BurnishError(
            f"{folder.path} has no checkpoint to go on from. Start a new run with model.name={folder.path}."
        )
    return saved_step
