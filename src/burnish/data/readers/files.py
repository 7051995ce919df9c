"""A path or a glob as one table."""

import glob
import hashlib
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from burnish.data.readers.binary import read_parquet, read_workbook
from burnish.data.readers.delimited import read_delimited
from burnish.data.readers.json_files import read_json, read_json_lines
from burnish.data.readers.settings import ReadSettings
from burnish.data.readers.source import File, Records, survey
from burnish.data.readers.text import read_conll, read_text
from burnish.data.table import Row, Table, Tally
from burnish.errors import BurnishError, listing

_Reader = Callable[[File, Tally], Records]
_FORMATS: dict[str, tuple[_Reader, tuple[str, ...]]] = {
    "csv": (partial(read_delimited, usual=","), (".csv",)),
    "tsv": (partial(read_delimited, usual="\t"), (".tsv", ".tab")),
    "jsonl": (read_json_lines, (".jsonl", ".ndjson")),
    "json": (read_json, (".json",)),
    "parquet": (read_parquet, (".parquet", ".pq")),
    "excel": (read_workbook, (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")),
    "text": (read_text, (".txt", ".text")),
    "conll": (read_conll, (".conll", ".conllu", ".iob", ".bio")),
}


def files_of(source: str | os.PathLike[str]) -> list[Path]:
    """The file of that name, or else the files that match it as a glob, sorted."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's raises on a name such as ~$book.xlsx)
    if os.path.isfile(path):  # noqa: PTH113 (Path's raises on a name that is too long)
        return [path]
    if os.path.isdir(path):  # noqa: PTH112
        raise BurnishError(f"{path} is a folder. Name a file, or several with a pattern such as {path / '*.csv'}.")
    if os.path.exists(path):  # noqa: PTH110
        raise BurnishError(f"{path} is a pipe or a device, and data is read more than once. Save it to a file.")
    if not glob.has_magic(str(path)):
        raise BurnishError(f"The data file {path} does not exist.")
    # A folder that exists is no pattern, though its name may hold brackets.
    root = next((parent for parent in path.parents if os.path.isdir(parent)), Path())  # noqa: PTH112
    matches = (root / name for name in glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True))  # noqa: PTH207
    # Excel keeps a lock file, ~$name, beside an open workbook.
    if not (found := sorted(match for match in matches if match.is_file() and not match.name.startswith("~$"))):
        raise BurnishError(f"No file matches {path}.")
    return found


def _reader(file: File) -> _Reader:
    if file.options.format:
        return _FORMATS[file.options.format][0]
    path = Path(file.path.name.lower())
    ending = Path(path.stem).suffix if path.suffix in (".gz", ".bz2", ".xz") else path.suffix
    for reader, endings in _FORMATS.values():
        if ending in endings:
            return reader
    raise BurnishError(
        f"{file.name}: cannot tell the format from its name. Set data.format to one of {listing(_FORMATS)}."
    )


def _survey(file: File, like: tuple[str, ...] = ()) -> tuple[tuple[str, ...], Callable[[Tally], Iterator[Row]]]:
    """Columns that differ from those of `like` only in letter case take its spelling."""
    records = partial(_reader(file), file)
    columns, rows = survey(file.name, records, file.options, lambda: file.semicolons)
    spelling = {name.casefold(): name for name in like if name not in columns}
    renamed = {name: spelling.pop(name.casefold(), name) for name in columns if name not in like}
    if set(renamed.values()).isdisjoint(like):
        return columns, rows

    def respelt(tally: Tally) -> Records:
        for values, where in records(tally):
            yield {renamed.get(name, name): value for name, value in values.items()}, where

    return survey(file.name, respelt, file.options, lambda: file.semicolons)


def read_files(source: str, options: ReadSettings) -> Table:
    paths = files_of(source)
    root = os.path.commonpath([path.absolute().parent for path in paths])
    files = [File(path, str(path.absolute().relative_to(root)), options) for path in paths]
    parts = [_survey(files[0])]
    columns = parts[0][0]
    parts += [_survey(file, columns) for file in files[1:]]
    for file, (own, _) in zip(files, parts, strict=True):
        if set(own) != set(columns):
            raise BurnishError(
                f"{file.name} has the columns {listing(own)}, but {files[0].name} has {listing(columns)}. "
                "Files that are read together need the same columns."
            )
    sizes = [path.stat().st_size for path in paths]
    current: int | None = None

    def rows(tally: Tally) -> Iterator[Row]:
        nonlocal current
        for index, (_, part) in enumerate(parts):
            current = index
            yield from part(tally)
        current = len(parts)

    def fraction_read() -> float:
        if current is None or current == len(files):
            return float(current is not None)
        return (sum(sizes[:current]) + sizes[current] * files[current].fraction_read()) / sum(sizes)

    def digest() -> str:
        each = [_digest(path) for path in paths]
        return each[0] if len(each) == 1 else hashlib.sha256(" ".join(each).encode()).hexdigest()

    name = files[0].name if len(files) == 1 else Path(source).name
    grid = _reader(files[0]) in [_FORMATS[kind][0] for kind in ("csv", "tsv", "excel")]
    return Table(name, columns, rows, digest, fraction_read, has_nulls=not grid)


def _digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
