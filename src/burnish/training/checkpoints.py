"""Saving a run's `State`, restoring it, and deciding which checkpoints to keep. No other module knows Orbax.

A checkpoint is a folder that is named for its step:

    checkpoints/STEP/
        state/                  the arrays, as Orbax writes them, under these keys:
            models/MODEL/WEIGHT     each weight of each trained model, but for the frozen ones
            learners/LEARNER/...    each learner's optimizer state
            averaged/WEIGHT         the moving average of the exported model's weights, if one is kept
        description/            the model's config and tokenizer, as they were trained
        checkpoint.json         the metadata:
            step, carry, progress   the rest of the `State`, which `state.py` describes
            base                    the `Base` that has the frozen weights, if there are any
            arrays                  the type and shape of each array
            files                   the size and CRC-32 of each other file
            checksum                the CRC-32 of all the above, which the first release did not write

It holds no fixed model, such as a reference, for those are loaded again. Nor does it hold a random generator or a
position in the data, which follow from the seed and the step.

A checkpoint of format 1 names no base, and holds the frozen weights too, in float32. A resumed run may have both kinds.

A checkpoint is written in the background as `.partial-STEP`, and is renamed when it is whole. Older ones are deleted
only after that, so a kill at any moment leaves a checkpoint to resume from.
"""

import json
import logging
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
from pydantic import BaseModel, ConfigDict

from burnish.disk import checksum
from burnish.errors import BurnishError, differences
from burnish.mesh import hosts
from burnish.training.settings import CheckpointSettings
from burnish.training.state import CALIBRATION, MODEL, Base, Calibration, Models, Progress, State
from burnish.transformer.splitting import placed
from burnish.weights import Weights, changing_weights, weights_in_role, weights_of, with_weights

logger = logging.getLogger(__name__)

DESCRIPTION = "description"
_ARRAYS = "state"
_METADATA = "checkpoint.json"
_AVERAGED = "averaged/"

SAVING_THREAD = "burnish-save"
_PLAIN_PATH = re.compile(r"[\w/.,=+@ -]*", re.ASCII)
_LEFTOVER_FOLDERS = re.compile(r"\.(partial|removed)-\d+")
_ALL_OUR_FOLDERS = re.compile(r"\d+|\.(partial|removed)-\d+|damaged-\d+")


class _Metadata(BaseModel):
    """What checkpoint.json must hold. It finds damage in a file that has no checksum of its own."""

    model_config = ConfigDict(extra="forbid")

    step: int
    carry: dict[str, Any]
    progress: Progress
    base: Base | None = None
    arrays: dict[str, str]
    files: dict[str, tuple[int, int]]


class Checkpoints:
    """The checkpoints of one run. Orbax is slow to import, so it is imported when arrays are first written or read."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._save_in_flight: Future[None] | None = None

    def steps(self) -> list[int]:
        """Returns the steps that have a checkpoint, oldest first."""
        return sorted(int(folder.name) for folder in self._subfolders() if folder.name.isdecimal())

    def folder(self, step: int) -> Path:
        return self.path / str(step)

    # Saving

    def save(
        self,
        state: State,
        averaged: Weights,
        describe: Callable[[Path], None],
        settings: CheckpointSettings,
        base: Base | None = None,
    ) -> None:
        """Starts a save, and returns once the arrays may change. `describe` writes the folder `description`."""
        from orbax.checkpoint import args

        self.wait()
        partial = self.path / f".partial-{state.step}"
        arrays = _arrays_of(state) | {_AVERAGED + name: weight for name, weight in averaged.items()}
        metadata = {
            "step": state.step,
            "carry": dict(state.carry),
            "progress": asdict(state.progress),
            "base": None if base is None else base.model_dump(),
            "arrays": _types_and_shapes(arrays),
        }
        is_first_host = hosts.index() == 0
        with self._explaining_failure(partial), _orbax_silenced(), ExitStack() as link:
            describe(partial / DESCRIPTION)
            for_orbax = link.enter_context(_under_plain_name(partial))
            self._orbax.save(for_orbax / _ARRAYS, args=args.PyTreeSave(arrays))
            worker = ThreadPoolExecutor(max_workers=1, thread_name_prefix=SAVING_THREAD)
            self._save_in_flight = worker.submit(
                self._finish, partial, link.pop_all(), metadata, settings, is_first_host
            )
            worker.shutdown(wait=False)

    def wait(self) -> None:
        """Returns when the last save is whole, and raises if it failed."""
        save = self._save_in_flight
        self._save_in_flight = None
        with hosts.each_alone():
            if save is not None:
                save.result()

    def raise_if_failed(self) -> None:
        """Raises if a save has failed, without waiting for one. It must be called within `hosts.each_alone`."""
        if self._save_in_flight is not None and self._save_in_flight.done():
            self.wait()

    def _finish(
        self,
        partial: Path,
        link: ExitStack,
        metadata: dict[str, Any],
        settings: CheckpointSettings,
        is_first_host: bool,
    ) -> None:
        """Completes a save, in the background. Orbax returns when every host has written its shards."""
        with self._explaining_failure(partial), _orbax_silenced():
            with link:
                self._orbax.wait_until_finished()
            if not is_first_host:
                return
            self._commit(partial, metadata)
        self._delete_old(settings, metadata["progress"]["best_step"])

    def _commit(self, partial: Path, metadata: dict[str, Any]) -> None:
        """Writes the metadata, and makes the checkpoint visible with one rename."""
        step = metadata["step"]
        if self.folder(step).exists():
            # The step has been saved before. Its arrays are the same, but it may have been evaluated since.
            earlier = self._metadata(step)
            moved_on = {"carry": metadata["carry"], "progress": metadata["progress"]}
            _write_metadata(partial, earlier | moved_on, earlier["files"])
            (partial / _METADATA).replace(self.folder(step) / _METADATA)
        else:
            files = {}
            for file in partial.rglob("*"):
                if file.is_file():
                    files[file.relative_to(partial).as_posix()] = [file.stat().st_size, checksum(file)]
                    _sync(file)
            _write_metadata(partial, metadata, files)
            _sync(partial)
            partial.rename(self.folder(step))
        _sync(self.path)

    @contextmanager
    def _explaining_failure(self, partial: Path) -> Iterator[None]:
        """Deletes a save that has failed, and says what can still be resumed."""
        try:
            yield
        except (OSError, ValueError) as error:  # Orbax's storage reports a failed write as a ValueError.
            shutil.rmtree(partial, ignore_errors=True)
            if re.search("No space left|ENOSPC|quota", str(error)):
                cause = "the disk is full"
            else:
                cause = str(error).split(" [")[0]  # The storage appends its own source locations in brackets.
            steps = self.steps()
            remains = f"The one of step {steps[-1]} is whole" if steps else "There is no earlier one"
            raise BurnishError(
                f"Cannot write a checkpoint in {self.path}: {cause}. {remains}. Mend that, then use --resume."
            ) from error

    # Restoring

    def newest_whole(self) -> int | None:
        """Returns the step to go on from, or None if nothing was ever saved."""
        steps = self.steps()
        if not steps:
            return None
        for step in reversed(steps):
            fault = self.fault(step)
            if fault is None:
                return step
            logger.warning("The checkpoint of step %d is damaged: %s. Trying the one before it.", step, fault)
        raise BurnishError(
            f"Every checkpoint in {self.path} is damaged. Restore one from a copy, or start again with --overwrite."
        )

    def fault(self, step: int) -> str | None:
        """Says what is wrong with a checkpoint's files, or returns None if they are as they were written."""
        try:
            for name, (size, written_checksum) in self._metadata(step)["files"].items():
                file = self.folder(step) / name
                if file.stat().st_size != size:
                    return f"{name} has {file.stat().st_size} bytes, and should have {size}"
                if checksum(file) != written_checksum:
                    return f"{name} has changed since it was written"
        except FileNotFoundError as error:
            return f"{Path(error.filename).name} is missing"
        except OSError as error:
            raise BurnishError(f"Cannot read {error.filename or self.folder(step)}: {error.strerror}.") from error
        except ValueError:
            return f"{_METADATA} cannot be read"
        return None

    def base(self, step: int) -> Base | None:
        """Returns the model that has the weights that a checkpoint lacks, or None if it lacks none."""
        return _Metadata.model_validate(self._metadata(step)).base

    def calibration(self, step: int) -> Calibration | None:
        """Returns what a step's weights are exported with. It is empty for most runs, and None if it is still owed."""
        return self._metadata(step)["carry"].get(CALIBRATION, {})

    def restore(self, step: int, like: State) -> State:
        """Returns the saved state. `like` gives its structure, sharding and frozen weights. The rest may be shapes."""
        metadata = self._metadata(step)
        frozen = _frozen_keys(like.models)
        stored = {key: shape for key, shape in metadata["arrays"].items() if not key.startswith(_AVERAGED)}
        wanted = _arrays_of(like)
        self._check_same_arrays(step, {key: shape for key, shape in stored.items() if key not in frozen}, wanted)
        arrays = self._read_arrays(step, wanted)

        models = {}
        for model_name, model in like.models.items():
            weights = {name: arrays[_model_prefix(model_name) + name] for name in changing_weights(model)}
            models[model_name] = with_weights(model, weights)
        return State(
            step=step,
            models=models,
            learners=jax.tree.map_with_path(lambda path, _: arrays[_learner_key(path)], dict(like.learners)),
            carry=metadata["carry"],
            progress=Progress(**metadata["progress"]),
        )

    def exported_model(self, step: int, like: Any, model: str = MODEL) -> Any:
        """Returns one model of a checkpoint as it would be exported: with its averaged weights, where it has any.

        A frozen weight stays as `like` has it, unless that is only a shape and the checkpoint, of format 1, holds it.
        """
        stored = self._metadata(step)["arrays"]
        prefix = _model_prefix(model)
        frozen = weights_in_role(like, "frozen")
        unread = {name for name, weight in frozen.items() if prefix + name not in stored or not _is_shape(weight)}
        weights = {name: weight for name, weight in weights_of(placed(like)).items() if name not in unread}
        stored_of_model = {
            key: shape
            for key, shape in stored.items()
            if key.startswith(prefix) and key.removeprefix(prefix) not in unread
        }
        self._check_same_arrays(step, stored_of_model, {prefix + name: weight for name, weight in weights.items()})

        keys = {}
        for name in weights:
            has_average = model == MODEL and _AVERAGED + name in stored
            keys[name] = _AVERAGED + name if has_average else prefix + name
        arrays = self._read_arrays(step, {keys[name]: weight for name, weight in weights.items()})
        return with_weights(like, {name: arrays[key] for name, key in keys.items()})

    def _check_same_arrays(self, step: int, stored: Mapping[str, str], wanted: Mapping[str, Any]) -> None:
        if differing := differences(stored, _types_and_shapes(wanted)):
            raise BurnishError(f"{self.folder(step)} belongs to another model or optimizer: {differing}.")

    def _read_arrays(self, step: int, wanted: Mapping[str, Any]) -> dict[str, jax.Array]:
        """Reads each array into the sharding that is wanted, whatever mesh it was saved from."""
        from orbax.checkpoint import args, checkpoint_utils

        on_first_device = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
        targets = {}
        for key, array in wanted.items():
            sharding = getattr(array, "sharding", None) or on_first_device
            targets[key] = jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)
        with _orbax_silenced(), _readable(self.folder(step) / _ARRAYS) as folder:
            restore_args = checkpoint_utils.construct_restore_args(targets)
            request = args.PyTreeRestore(targets, restore_args, partial_restore=True)
            return self._orbax.restore(folder, args=request)

    def _metadata(self, step: int) -> dict[str, Any]:
        """Raises a ValueError if the file is not as it was written."""
        metadata = json.loads((self.folder(step) / _METADATA).read_text(encoding="utf-8"))
        if not isinstance(metadata, dict):
            raise ValueError("It holds no object.")
        written_checksum = metadata.pop("checksum", None)
        if written_checksum not in (None, _checksum_of(metadata)):
            raise ValueError("It has changed.")
        if _Metadata.model_validate(metadata).step != step:
            raise ValueError("It belongs to another step.")
        return metadata

    @cached_property
    def _orbax(self) -> Any:
        from orbax.checkpoint import AsyncCheckpointer, PyTreeCheckpointHandler

        # Weights hardly compress, and trying takes a core from training.
        return AsyncCheckpointer(PyTreeCheckpointHandler(use_compression=False))

    # Deleting

    def rewind(self, step: int) -> None:
        """Sets aside the checkpoints after `step`, which are damaged, and clears what a kill left half done."""
        for later_step in self.steps():
            if later_step > step:
                set_aside = self.path / f"damaged-{later_step}"
                shutil.rmtree(set_aside, ignore_errors=True)
                self.folder(later_step).rename(set_aside)
        self._delete_matching(_LEFTOVER_FOLDERS)

    def clear(self) -> None:
        """Deletes every checkpoint, and nothing that a user has put beside them."""
        self._delete_matching(_ALL_OUR_FOLDERS)

    def _delete_old(self, settings: CheckpointSettings, best_step: int | None) -> None:
        seconds_by_step = {step: self._training_seconds(step) for step in self.steps()}
        for step in set(seconds_by_step) - kept_steps(seconds_by_step, settings, best_step):
            # The rename comes first, so that a kill cannot leave half a checkpoint under the name of a step.
            self.folder(step).rename(self.path / f".removed-{step}")
        self._delete_matching(_LEFTOVER_FOLDERS)

    def _training_seconds(self, step: int) -> float:
        try:
            return self._metadata(step)["progress"]["seconds"]
        except (OSError, ValueError):
            return 0.0

    def _delete_matching(self, names: re.Pattern[str]) -> None:
        for folder in self._subfolders():
            if names.fullmatch(folder.name):
                shutil.rmtree(folder)

    def _subfolders(self) -> list[Path]:
        if not self.path.is_dir():
            return []
        return [entry for entry in self.path.iterdir() if entry.is_dir()]


def kept_steps(seconds_by_step: Mapping[int, float], settings: CheckpointSettings, best_step: int | None) -> set[int]:
    """Chooses the checkpoints to keep, given the training time at which each was saved.

    The choice depends only on the checkpoints that exist, so a restart cannot disturb it.
    """
    steps = sorted(seconds_by_step)
    if settings.keep == 0:
        return set(steps)
    kept = set(steps[-settings.keep :])
    if best_step is not None and best_step in steps:
        kept.add(best_step)
    if settings.keep_every_hours:
        period = settings.keep_every_hours * 3600
        deadline = period
        for step in steps:
            if seconds_by_step[step] > deadline:
                kept.add(step)
                deadline += period
    return kept


def _arrays_of(state: State) -> dict[str, Any]:
    """Returns each array of a state that a checkpoint holds, under its key there."""
    arrays = {}
    for model_name, model in state.models.items():
        for name, weight in changing_weights(model).items():
            arrays[_model_prefix(model_name) + name] = weight
    for path, leaf in jax.tree.leaves_with_path(dict(state.learners)):
        arrays[_learner_key(path)] = leaf
    return arrays


def _frozen_keys(models: Models) -> set[str]:
    """The keys under which a checkpoint of format 1 holds frozen weights."""
    return {
        _model_prefix(model_name) + name
        for model_name, model in models.items()
        for name in weights_in_role(model, "frozen")
    }


def _is_shape(weight: Any) -> bool:
    return isinstance(weight, jax.ShapeDtypeStruct)


def _model_prefix(model_name: str) -> str:
    return f"models/{model_name}/"


def _learner_key(path: Any) -> str:
    return "learners/" + jax.tree_util.keystr(path, simple=True, separator="/")


def _types_and_shapes(arrays: Mapping[str, Any]) -> dict[str, str]:
    return {key: f"{array.dtype}{list(array.shape)}" for key, array in arrays.items()}


def _write_metadata(folder: Path, metadata: dict[str, Any], files: Mapping[str, list[int]]) -> None:
    # It is summed as it will be read, with lists for tuples and text for keys.
    content = json.loads(json.dumps(metadata | {"files": files}))
    content["checksum"] = _checksum_of(content)
    (folder / _METADATA).write_text(json.dumps(content), encoding="utf-8")
    _sync(folder / _METADATA)


def _checksum_of(metadata: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(metadata, sort_keys=True).encode())


def _sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _under_plain_name(folder: Path) -> Iterator[Path]:
    """The folder, or a link to it if its path might be misread.

    Orbax puts the path into globs unescaped, so in run[1] it finds none of its own files and still reports success. Its
    storage refuses some other paths, such as those that are not UTF-8.
    """
    if _PLAIN_PATH.fullmatch(str(folder)):
        yield folder
        return
    with tempfile.TemporaryDirectory() as home:
        link = Path(home, folder.name)
        link.symlink_to(folder)
        yield link


@contextmanager
def _readable(arrays: Path) -> Iterator[Path]:
    """The folder from which Orbax can read these arrays.

    In a folder such as run[1], the first release left one database for each host, and never merged them. That of a
    single host is whole, so Orbax is shown a folder of links in which it stands at the top.
    """
    databases = list(arrays.glob("ocdbt.process_*"))
    is_unmerged = len(databases) == 1 and not (arrays / "manifest.ocdbt").exists()
    if is_unmerged:
        with tempfile.TemporaryDirectory() as links:
            for entry in [*arrays.iterdir(), *databases[0].iterdir()]:
                Path(links, entry.name).symlink_to(entry)
            yield Path(links)
    else:
        with _under_plain_name(arrays) as folder:
            yield folder


@contextmanager
def _orbax_silenced() -> Iterator[None]:
    """Orbax logs a failure through absl, with its traceback, and then raises it. The user should see it once.

    Each block has a filter of its own, so blocks may overlap in two threads, and absl is left as it was found.
    """

    def is_critical(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.CRITICAL

    absl_logger = logging.getLogger("absl")
    absl_logger.addFilter(is_critical)
    try:
        yield
    finally:
        absl_logger.removeFilter(is_critical)
