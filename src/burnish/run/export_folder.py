"""The folder that `export` writes into. Its files arrive together or not at all, and replace nothing."""

import filecmp
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from burnish.disk import PARTIAL_NAME, partial_path
from burnish.errors import BurnishError
from burnish.hub import CONFIG
from burnish.run.output_files import check_output_folder

CARD = "README.md"
_TAG_IN_CARD = b"\ntags: [burnish"


def check_export_folder(folder: str | os.PathLike[str], may_hold_it: bool) -> Path:
    """Refuses a folder that is not empty. With `may_hold_it`, one that holds an export passes, to be compared later."""
    target = check_output_folder(folder, "The folder to export into").absolute()
    is_free = not target.exists() or _is_empty_folder(target)
    if not is_free and not (may_hold_it and _holds_an_export(target)):
        raise BurnishError(f"{folder} is not empty. Export into a new folder.")
    return target


def fill_export_folder(target: Path, write: Callable[[Path], None], may_hold_it: bool) -> list[str]:
    """`write` fills an empty folder. Gives the names of the files that it wrote, which `target` then holds.

    A folder that holds an export already is left as it is, and must have each of those files byte for byte.
    """
    # A folder that is there already may be a mount point or the working folder, so it is filled and not replaced.
    is_new = not target.exists()
    is_filled = may_hold_it and _holds_an_export(target)
    staging = partial_path(target.parent if is_new else target)
    staging.mkdir(parents=True)
    try:
        write(staging)
        names = sorted(file.relative_to(staging).as_posix() for file in staging.rglob("*") if file.is_file())
        if is_new:
            staging.rename(target)
        elif is_filled:
            _check_holds_the_same(target, staging, names)
        else:
            # The config comes last, since it is what marks a folder as a model.
            for file in sorted(staging.iterdir(), key=lambda file: file.name == CONFIG):
                file.rename(target / file.name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return names


def _is_empty_folder(path: Path) -> bool:
    """What a killed export left behind does not count."""
    return path.is_dir() and all(PARTIAL_NAME.fullmatch(entry.name) for entry in path.iterdir())


def _holds_an_export(path: Path) -> bool:
    card = path / CARD
    return card.is_file() and _TAG_IN_CARD in card.read_bytes()


def _check_holds_the_same(target: Path, staging: Path, names: list[str]) -> None:
    for name in names:
        is_there = (target / name).is_file()
        if not is_there or not filecmp.cmp(target / name, staging / name, shallow=False):
            difference = f"its {name} differs" if is_there else f"it lacks {name}"
            raise BurnishError(
                f"{target} holds another export than this one: {difference}. Nothing was uploaded. "
                "Export into a new folder."
            )
