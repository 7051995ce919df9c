"""What a recipe names outside itself: tables, local models and Python files, and the digests of their contents."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from burnish.data.readers import ReadSettings, read_table
from burnish.data.table import Table, Tally
from burnish.data.tokenizer import TOKENIZER_FILES
from burnish.errors import BurnishError
from burnish.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, WEIGHTS, WEIGHTS_INDEX, open_checkpoint
from burnish.models.sentence_files import EMBEDDER_FILES, dense_checkpoints
from burnish.models.tensors import weight_files
from burnish.recipe.keys import DATA_KEY, FROM_PYTHON, Keys, path_in, values_of

_ROWS_THAT_IDENTIFY_A_STREAM = 100


@dataclass(frozen=True)
class Inputs:
    """A recipe's tables, by the names that its keys give them."""

    objects: dict[str, Any] = field(default_factory=dict)
    """Rows from Python, by the name that stands for them in the recipe."""
    _opened: dict[str, Table] = field(default_factory=dict)

    def lift(self, value: Any, key: str = "") -> Any:
        """A recipe or overrides from Python, with each table in it taken out and a name left in its place."""
        if DATA_KEY.fullmatch(key) and not isinstance(value, str | os.PathLike | None):
            self.objects[FROM_PYTHON + key] = value
            return FROM_PYTHON + key
        if isinstance(value, Mapping):
            return {part: self.lift(item, f"{key}.{part}" if key else part) for part, item in value.items()}
        if key == "data.source" and isinstance(value, list | tuple):
            return [self.lift(item, f"{key}.{index}") for index, item in enumerate(value)]
        return value

    def table(self, name: str, options: ReadSettings) -> Table:
        """Each is opened once, since an iterator cannot be opened twice."""
        if name.startswith(FROM_PYTHON) and name not in self.objects:
            key = name.removeprefix(FROM_PYTHON)
            raise BurnishError(f"This run's {key} came from Python, and is not stored. Pass {key} again.")
        if name not in self._opened:
            self._opened[name] = read_table(self.objects.get(name, name), options)
        return self._opened[name]

    def table_digests(self, keys: Keys, options: ReadSettings, endless: bool) -> dict[str, str]:
        """The content of each table that the keys name. An endless one is known by its beginning."""
        digests = {}
        for key, name in keys.items():
            if not DATA_KEY.fullmatch(key):
                continue
            table = self.table(name, options)
            if endless and key != "data.eval":
                digests[key] = _digest_rows(table, _ROWS_THAT_IDENTIFY_A_STREAM)
            else:
                digests[key] = _digest_table(table)
        return digests

    def check_restartable(self) -> None:
        if not all(table.restartable for name, table in self._opened.items() if name != FROM_PYTHON + "data.eval"):
            raise BurnishError(
                "Cannot resume: an endless iterator cannot be taken back to where the run was. "
                "Pass a function that returns a fresh one, with the same rows each time."
            )


def _digest_table(table: Table) -> str:
    if digest := table.digest():
        return digest
    of_rows = _digest_rows(table, None)
    return table.digest() or of_rows  # An iterator has a digest of its own once it has been read through.


def _digest_rows(table: Table, most: int | None) -> str:
    digest = hashlib.sha256()
    for row in islice(table.rows(Tally()), most):
        digest.update(repr(dict(row.values)).encode())
    return digest.hexdigest()


def file_digests(keys: Keys) -> dict[str, str]:
    """A digest of each Python file and local model that the keys name."""
    digests = {}
    for key, value in keys.items():
        if key in ("out", "data.cache", "search.candidates") or DATA_KEY.fullmatch(key):
            continue
        contents = [_content_named_by(key, item) for item in values_of(value)]
        if any(contents):
            # An item of a list that is no file, such as a function of a package, is known by its name.
            whole = " ".join(content or item for content, item in zip(contents, values_of(value), strict=True))
            digests[key] = hashlib.sha256(whole.encode()).hexdigest()
    return digests


def _content_named_by(key: str, value: Any) -> str | None:
    path = path_in(key, value)
    if path is None or not path.exists():
        return None
    files = [path] if path.is_file() else _model_files(path)
    function_name = "" if str(path) == value else value.rpartition(":")[2]
    return function_name + "".join(map(file_digest, files))


def file_digest(path: Path) -> str:
    """A file's SHA-256. Weights can take a minute to read, so theirs is remembered until the file is touched."""
    if path.suffix != ".safetensors":
        return _sha256(path)
    status = path.stat()
    return _remembered_sha256(path.resolve(), (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@cache
def _remembered_sha256(path: Path, _version: tuple[int, ...]) -> str:
    return _sha256(path)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _model_files(folder: Path) -> list[Path]:
    checkpoint = open_checkpoint(str(folder))
    descriptions = [checkpoint.file(name) for name in (CONFIG, *TOKENIZER_FILES, *EMBEDDER_FILES)]
    descriptions += [checkpoint.file(name) for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)]
    has_weights = checkpoint.file(WEIGHTS) or checkpoint.file(WEIGHTS_INDEX)
    weights = weight_files(checkpoint) if has_weights else []
    for dense in dense_checkpoints(checkpoint).values():
        descriptions += [dense.file(CONFIG), dense.file(WEIGHTS)]
    return [file for file in descriptions if file] + weights
