"""Writes predictions as a table, beside the columns of their input: CSV for a spreadsheet, or Parquet."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from burnish.data.table import Row, Unreadable
from burnish.disk import replacing

Cells = Mapping[str, Sequence[Any]]
"""By column."""

# A spreadsheet runs a cell that begins so, unless it is a plain number.
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_PLAIN_NUMBER = re.compile(r"\s*[+-]?(\d+([.,]\d+)*|\.\d+)([eE][+-]?\d+)?\s*")


def write_table(path: Path, columns: Sequence[str], predicted: Iterable[tuple[Row, Mapping[str, Any]]]) -> None:
    """The whole table is held in memory, since a later row may bring another column."""
    pairs = list(predicted)
    columns = list(dict.fromkeys([*columns, *(name for row, _ in pairs for name in row.values)]))
    rows = [dict(row.values) | _cells_of(prediction, columns) for row, prediction in pairs]
    names = dict.fromkeys([*columns, *(name for row in rows for name in row)])
    content = TABLE_FORMATS[path.suffix.lower()]({name: [row.get(name) for row in rows] for name in names})
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path.resolve()) as file:
        file.write(content)


def _cells_of(prediction: Mapping[str, Any], taken: Sequence[str]) -> dict[str, Any]:
    """Each entry of an object, such as a class's score, gets a column. The input keeps its own names."""
    cells = {}
    for key, value in prediction.items():
        entries = {f"{key}.{name}": each for name, each in value.items()} if isinstance(value, dict) else {key: value}
        for name, each in entries.items():
            while name in taken:
                name = f"predicted_{name}"
            cells[name] = each
    return cells


def _as_text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, Unreadable):
        return value.cause
    if isinstance(value, list | tuple | Mapping):
        value = json.dumps(value, ensure_ascii=False, default=str)
    return str(value).encode(errors="backslashreplace").decode()


def _as_csv(cells: Cells) -> bytes:
    text = io.StringIO()
    rows = [list(cells), *zip(*cells.values(), strict=True)]
    csv.writer(text).writerows([_inert(_as_text(value)) for value in row] for row in rows)
    content = text.getvalue()
    # Without the mark, Excel reads other letters in the wrong encoding.
    return content.encode("utf-8" if content.isascii() else "utf-8-sig")


def _inert(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) and not _PLAIN_NUMBER.fullmatch(text) else text


def _as_parquet(cells: Cells) -> bytes:
    # Its import starts a thread, which must not come before training has set up malloc.
    import pyarrow as pa
    import pyarrow.parquet as pq

    file = io.BytesIO()
    pq.write_table(pa.table({_as_text(name): _array_of(values) for name, values in cells.items()}), file)
    return file.getvalue()


def _array_of(values: Sequence[Any]) -> Any:
    """A column whose cells have no one type in Parquet, as the arguments of calls have not, becomes text."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    with suppress(pa.ArrowException, OverflowError, UnicodeError):
        array = pa.array(values)
        pq.write_table(pa.table({"trial": array[:1]}), io.BytesIO())
        # Arrow takes the type from the first cell, and so would cut a time of day to its date. NaN equals nothing.
        if all(kept == value or value != value for kept, value in zip(array.to_pylist(), values, strict=True)):
            return array
    return pa.array([None if value is None else _as_text(value) for value in values])


TABLE_FORMATS: dict[str, Callable[[Cells], bytes]] = {".csv": _as_csv, ".parquet": _as_parquet}
"""By the ending of a file's name. Any other file gets JSON Lines."""
