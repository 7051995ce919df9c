"""The run folder: claiming it, starting or resuming a run in it, and putting the trained model there.

Its manifest, run.json, holds the settings of the run, says whether it has finished, and lists the model's files. Only
what Burnish wrote is ever deleted. On several hosts, all read the folder and the first host alone changes it.
"""

import json
import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import filelock
from pydantic import BaseModel, Field, ValidationError, model_validator

from burnish.data.held_out import HeldOut
from burnish.errors import BurnishError, listing
from burnish.hub import CONFIG
from burnish.mesh import hosts
from burnish.training.checkpoints import Checkpoints
from burnish.training.files import (
    ALL_ENTRIES,
    CHECKPOINTS,
    HELD_OUT,
    MANIFEST,
    MODEL_FOLDER,
    RECIPE,
    REPORT,
    write_atomically,
)
from burnish.training.logs import Log
from burnish.training.state import Base

logger = logging.getLogger(__name__)

FORMAT = 2
"""The version of the run folder's layout, checkpoints and recipe."""
_LOCK = ".lock"
_PARTIAL_MODEL = ".model.partial"


class _Tracked(BaseModel, strict=True):
    """What the run's trackers know it by."""

    id: str = Field(pattern=r"^\w+$")
    name: str


class _Manifest(BaseModel, strict=True):
    """The entries of run.json that are read without a default. Any other is optional."""

    settings: dict[str, Any]
    derived: list[str]
    steps: int
    contents: dict[str, str]
    model_files: list[str]
    finished: int | None
    exported: int | None = None
    base: Base | None = None
    tracked: _Tracked | None = None

    @model_validator(mode="after")
    def _a_finished_run_has_an_export(self) -> Self:
        if self.finished is not None and self.exported is None:
            raise ValueError("it does not say which step was exported")
        return self


class RunFolder:
    """A folder that holds a run, or will. Making this object reads and writes nothing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.log = Log(path)
        self.checkpoints = Checkpoints(path / CHECKPOINTS)
        self._claim: ExitStack | None = None
        """Releases the lock when `claimed` ends. A new folder is locked only once `start` has made it."""
        self._held_run_when_claimed = False

    @property
    def holds_run(self) -> bool:
        return (self.path / MANIFEST).is_file()

    @property
    def has_model(self) -> bool:
        """Whether the run has finished, and its model is still there."""
        manifest = self.manifest()
        if manifest["finished"] is None:
            return False
        return all((self.path / MODEL_FOLDER / name).is_file() for name in manifest["model_files"])

    def owns(self, path: Path) -> bool:
        """Whether a path is this folder, or among what a run writes in it."""
        # An entry may be a link, as to checkpoints on a larger disk.
        entries = [(self.path / name).resolve() for name in (*ALL_ENTRIES, _LOCK)]
        # So may a file in it, which belongs to the run wherever it leads.
        places = (path.resolve(), path.parent.resolve() / path.name)
        is_in_entry = any(place.is_relative_to(entry) for place in places for entry in entries)
        return is_in_entry or path.resolve() == self.path.resolve()

    # The manifest

    def manifest(self) -> dict[str, Any]:
        """Reads run.json, and refuses one that is damaged or that a later version of Burnish wrote."""
        damaged = f"{self.path / MANIFEST} is damaged, or is not Burnish's, so the folder is left alone."
        try:
            manifest = json.loads((self.path / MANIFEST).read_text(encoding="utf-8"))
            version = int(manifest["burnish_format"])
        except (ValueError, KeyError, TypeError):
            raise BurnishError(damaged) from None
        if version > FORMAT:
            raise BurnishError(
                f"{self.path} has run folder format {version}, and this Burnish reads up to {FORMAT}. Upgrade Burnish."
            )
        try:
            _Manifest.model_validate(manifest)
        except ValidationError:
            raise BurnishError(damaged) from None
        return manifest

    def base(self) -> Base | None:
        """The model that the run's frozen weights come from. None if it has none, or if it is of format 1."""
        return _Manifest.model_validate(self.manifest()).base

    def held_out(self) -> HeldOut | None:
        """The examples that `data.eval_share` held out. None if there are none, or the run is too old to say."""
        path = self.path / HELD_OUT
        if not path.exists():
            return None
        try:
            return HeldOut.model_validate_json(path.read_bytes())
        except ValidationError:
            raise BurnishError(
                f"{path} is damaged. Delete it, and the share is drawn again if the data is unchanged."
            ) from None

    @hosts.on_first
    def update(self, **changes: Any) -> None:
        """Changes entries of the manifest."""
        self._write_manifest(self.manifest() | changes)

    def _write_manifest(self, manifest: dict[str, Any]) -> None:
        write_atomically(self.path / MANIFEST, json.dumps(manifest, indent=1))

    # Starting and resuming

    @contextmanager
    def claimed(self, resume: bool, overwrite: bool) -> Iterator[bool]:
        """Holds the folder for training, and tells whether there is a run to continue. Changes nothing in it."""
        if resume and overwrite:
            raise BurnishError("Give --resume or --overwrite, not both.")
        if self.path.exists() and not self.path.is_dir():
            raise BurnishError(f"The output folder {self.path} is a file. Choose another with out=FOLDER.")
        with ExitStack() as claim:
            self._claim = claim
            self._check_and_lock(may_hold_run=resume or overwrite)
            holds_run = hosts.gather(self._held_run_when_claimed)[0]
            yield holds_run and resume

    @hosts.on_first
    def _check_and_lock(self, may_hold_run: bool) -> None:
        self._held_run_when_claimed = self.holds_run
        if not self._held_run_when_claimed:
            self._refuse_foreign_files()
            return
        task = self.manifest()["settings"].get("task", "a model from Python")
        self._lock()
        if not may_hold_run:
            raise BurnishError(
                f"{self.path} holds another run, of {task}. Continue it with --resume, replace it with "
                "--overwrite, or choose another folder with out=FOLDER."
            )

    def _refuse_foreign_files(self) -> None:
        if foreign := [name for name in ALL_ENTRIES if (self.path / name).exists()]:
            raise BurnishError(
                f"{self.path} holds {listing(foreign)} but no {MANIFEST}, so it is not a Burnish run, and nothing "
                "in it will be replaced. Choose another folder with out=FOLDER."
            )

    def _lock(self) -> None:
        assert self._claim is not None, "The folder must be claimed first."
        self._claim.enter_context(locked(self.path))

    @hosts.on_first
    def start(self, recipe: str, record: dict[str, Any], held_out: HeldOut | None = None) -> None:
        """Begins a new run, in place of any earlier one. `record` is what a resumed run is compared with."""
        if self._held_run_when_claimed:
            # Deleting comes before any writing, so that this can free a full disk.
            self._remove_model()
            self.checkpoints.clear()
            self.log.clear()
            (self.path / REPORT).unlink(missing_ok=True)
            (self.path / HELD_OUT).unlink(missing_ok=True)
        else:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock()
            if self.holds_run:
                raise BurnishError(f"Another process has just started a run in {self.path}.")
        self._write_manifest({"burnish_format": FORMAT, "model_files": [], "finished": None, **record})
        write_atomically(self.path / RECIPE, recipe)
        if held_out is not None:
            write_atomically(self.path / HELD_OUT, held_out.model_dump_json())

    def check_shared(self) -> None:
        """Refuses hosts that do not all see the run that the first has started."""
        with hosts.each_alone():
            if not self.holds_run:
                raise BurnishError(f"This host cannot see the run in {self.path}. All hosts must share that folder.")

    @hosts.on_first
    def go_on(self, recipe: str, record: dict[str, Any], step: int, logged: bool) -> None:
        """Takes the run back to the checkpoint of `step`, whose own line may not have been `logged` yet."""
        self.checkpoints.rewind(step)
        # The stored recipe spells out the derived keys. They stay derived when the run is resumed from that recipe, so
        # that the recipe that started the run can still resume it.
        ever_derived = {*record["derived"], *self.manifest()["derived"]}
        derived = sorted(ever_derived & set(record["settings"]))
        self.update(**record | {"burnish_format": FORMAT, "derived": derived, "finished": None, "exported": None})
        write_atomically(self.path / RECIPE, recipe)
        self.log.rewind(step if logged else step - 1)

    # The trained model

    def install_model(self, export: Callable[[Path], None]) -> None:
        """Has `export` write into an empty folder, and moves its files into model/ only once that has succeeded."""
        partial = self.path / _PARTIAL_MODEL
        is_first_host = hosts.index() == 0
        hosts.on_first(shutil.rmtree)(partial, ignore_errors=True)
        try:
            hosts.on_first(partial.mkdir)()
            export(partial)
            self._replace_model(partial)
        except OSError as error:
            raise BurnishError(
                f"Cannot write {self.path / MODEL_FOLDER}: {error.strerror or error}. Mend that, then use --resume."
            ) from error
        finally:
            if is_first_host:
                shutil.rmtree(partial, ignore_errors=True)

    @hosts.on_first
    def _replace_model(self, source: Path) -> None:
        self._remove_model()
        names = [str(file.relative_to(source)) for file in source.rglob("*") if file.is_file()]
        # The config comes last, since it is what marks a folder as a model.
        names.sort(key=lambda name: name == CONFIG)
        self.update(model_files=names)
        for name in names:
            target = self.path / MODEL_FOLDER / name
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(source / name, target)

    def _remove_model(self) -> None:
        """Deletes the files that the manifest lists, the config first, and leaves any that a user has added."""
        model_folder = self.path / MODEL_FOLDER
        if model_folder.is_symlink():
            model_folder.unlink()  # What it points to was moved away to be kept.
        for name in reversed(self.manifest()["model_files"]):
            file = model_folder / name
            if not file.parent.resolve().is_relative_to(model_folder.resolve()):
                continue  # A link or an edited manifest must not lead to a deletion elsewhere.
            file.unlink(missing_ok=True)
            if "/" in name:
                with suppress(OSError):  # Other files are still in it.
                    file.parent.rmdir()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps every other run out of a folder, in this process too. The kernel ends the lock when the process dies."""
    # The soft fallback is a marker file, which would outlive a kill and could block a resume on another machine.
    lock = filelock.FileLock(folder / _LOCK, blocking=False, fallback_to_soft=False)
    with ExitStack() as held:
        try:
            held.enter_context(lock)
        except filelock.Timeout:
            raise BurnishError(
                f"Another process is training in {folder}. "
                "Wait for it, stop it, or choose another folder with out=FOLDER."
            ) from None
        except OSError as error:
            if error.filename is not None:  # The file cannot even be opened, as in a folder that is read-only.
                raise
            logger.warning("%s cannot be locked (%s), so nothing keeps a second process out.", folder, error.strerror)
        yield
