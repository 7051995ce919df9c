"""The one rule for writing: no command replaces a file that it reads, or one that belongs to a run or a model.

Every command passes each path that a user gave it to write to through `check_output` or `check_output_folder`, before
it does any work.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from burnish.data.readers import files_of
from burnish.data.tokenizer import TOKENIZER_FILES
from burnish.disk import local_path
from burnish.errors import BurnishError
from burnish.hub import CONFIG, is_in_hub_cache
from burnish.recipe.keys import Keys, paths_in
from burnish.recipe.reading import Overrides, Source, named_paths
from burnish.training.files import MANIFEST
from burnish.training.folder import RunFolder

_WEIGHT_FILES = ("*.safetensors", "*_model*.bin")
# What Burnish, Transformers, PEFT and sentence-transformers keep in a model's folder. Adding one changes the model too.
_MODEL_FILES = (
    *_WEIGHT_FILES,
    *TOKENIZER_FILES,
    "*config*.json",
    "*.index.json",
    "modules.json",
    "chat_template.*",
    "*.jinja",
    "readme.md",
)


def check_output(
    output: str | os.PathLike[str],
    flag: str,
    source: Source = None,
    overrides: Overrides = (),
    inputs: Iterable[Path] = (),
) -> Path:
    """Refuses a file that the command may not write. `flag` is the option that named it.

    `inputs` are the files, globs, models and runs that the command reads beyond those of its recipe.
    """
    path = local_path(output, flag)
    if path.is_dir():
        raise BurnishError(f"{flag} is {path}, a folder. Name a file.")
    read = list(inputs)
    if source is not None or overrides:
        read += named_paths(source, overrides)
    if not isinstance(source, Mapping | None):
        read.append(Path(source))

    if owner := _owner_of(path) or _use_of(path, read):
        raise BurnishError(f"{flag} would replace {path}, which is {owner}. Choose another.")
    return path


def check_output_folder(folder: str | os.PathLike[str], what: str) -> Path:
    """Refuses a folder that lies among the files of a run or of the Hub's cache. `what` is the key that named it."""
    path = local_path(folder, what)
    if owner := _owner_of(path):
        raise BurnishError(f"{what} is {path}, which is {owner}. Choose another folder.")
    return path


def paths_read(keys: Keys) -> list[Path]:
    """The files, globs and folders that a run with these settings reads."""
    return [path for key, value in keys.items() if key != "out" for path in paths_in(key, value)]


def files_named_by(path: Path) -> Iterator[Path]:
    """A path itself, and the files that it stands for as a model folder or as a glob."""
    yield path
    if path.is_dir():
        # Each may be a link to a file that lies elsewhere.
        nearby = [*path.glob("*"), *path.glob("*/*")]
        yield from (file for file in nearby if _matches(file, _MODEL_FILES))
        return
    with suppress(BurnishError):  # It names no file, which is said when it is read.
        yield from files_of(path)


def _use_of(path: Path, read: Iterable[Path]) -> str | None:
    """Says how a command depends on a file, if it does."""
    for named in read:
        if any(_is_same_file(path, file) for file in files_named_by(named)):
            return "an input"
        run = RunFolder(named)
        if run.holds_run and run.owns(path):
            return "part of a run"  # It lies outside the run's folder, behind a link.
    if path.resolve().suffix == ".py" and path.exists():
        return "Python code, and so may be an input"  # What a user's code imports is not known beforehand.
    return None


def _is_same_file(one: Path, other: Path) -> bool:
    """Sees through links of both kinds, and through letter case where the file system ignores it."""
    try:
        return one.samefile(other)
    except OSError:
        return os.path.realpath(one) == os.path.realpath(other)


def _owner_of(path: Path) -> str | None:
    """Says what a path belongs to, if anything. A link belongs both where it lies and where it leads."""
    for place in (Path(os.path.abspath(path)), path.resolve()):  # noqa: PTH100  (it must not follow links)
        runs = [RunFolder(parent) for parent in place.parents]
        if any(_is_our_run(run) and run.owns(place) for run in runs):
            return "part of a run"
        if is_in_hub_cache(place):
            return "part of the Hub's cache"
        # A model has files in its subfolders too, such as 1_Pooling/config.json.
        if _matches(place, _MODEL_FILES) and any(map(_holds_model, place.parents[:2])):
            return "part of a model"
    return None


def _is_our_run(folder: RunFolder) -> bool:
    """Other tools write a run.json too."""
    return folder.holds_run and b'"burnish_format"' in (folder.path / MANIFEST).read_bytes()


def _holds_model(folder: Path) -> bool:
    config = folder / CONFIG
    if config.is_file() and b'"model_type"' in config.read_bytes():
        return True
    return any(_matches(file, _WEIGHT_FILES) for file in folder.glob("*"))


def _matches(file: Path, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(file.name.lower(), pattern) for pattern in patterns)
