"""Python's sources of rows. pandas and `datasets` are never imported to tell: who holds their objects has them."""

import hashlib
import io
import json
import os
import pickle
import re
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

from burnish.data.readers.binary import BATCH_ROWS, check_distinct
from burnish.data.readers.settings import ReadSettings
from burnish.data.readers.source import Records, survey
from burnish.data.table import Table, Tally
from burnish.errors import BurnishError, brief, listing

HUB_PREFIX = "hf://"
_HUB_ID = re.compile(r"hf://datasets/(?P<id>[\w.-]+/[\w.-]+)(?:/(?P<config>[^/:]+))?(?::(?P<split>.+))?")
_SCALARS = frozenset({str, int, float, bool, type(None)})


def read_hub(source: str, options: ReadSettings) -> Table:
    if not (match := _HUB_ID.fullmatch(source)):
        raise BurnishError(f"{source} should have the form hf://datasets/OWNER/NAME[/CONFIG][:SPLIT].")
    try:
        import datasets
    except ImportError:
        raise BurnishError(f'{source} needs the datasets library: pip install "burnish[hub-data]"') from None
    try:
        dataset = datasets.load_dataset(match["id"], match["config"], split=match["split"] or "train")
    except Exception as error:  # Its errors share no base: the network's, the file formats' and its own.
        raise BurnishError(f"{source} cannot be loaded: {error}") from error
    return _table(source, lambda: _dataset_rows(dataset), options, len(dataset))


def read_object(source: Any, options: ReadSettings) -> Table:
    if _is(source, "datasets", "DatasetDict", "IterableDatasetDict"):
        raise BurnishError(f'The data set has the splits {listing(source)}. Pass one, as in dataset["train"].')
    if _is(source, "datasets", "Dataset", "IterableDataset"):
        size = len(source) if isinstance(source, Sized) else None
        return _table("the data set", lambda: _dataset_rows(source), options, size)
    if _is(source, "pandas", "DataFrame"):
        check_distinct("the data frame", source.columns)
        return _table("the data frame", lambda: _frame_rows(source), options, len(source))
    if _is(source, "pyarrow", "Table", "RecordBatch"):
        check_distinct("the Arrow table", source.schema.names)
        return _table("the Arrow table", lambda: _arrow_rows(source), options, len(source))
    if isinstance(source, io.IOBase):
        raise BurnishError("The data is an open file, whose raw lines would each pass for a text. Give its path.")
    if isinstance(source, list | tuple) and source and all(map(_is_file_name, source)):
        raise BurnishError(
            f"The data is a list of files, {brief(source)}, whose names would pass for texts. "
            'Give a pattern, such as "parts/*.csv".'
        )
    if isinstance(source, Mapping):
        return _table("the columns", lambda: _column_rows(source), options, _common_length(source))
    if isinstance(source, Iterable) and not isinstance(source, bytes):
        if isinstance(source, Sized) and not isinstance(source, Iterator):
            return _table("the list", lambda: source, options, len(source))
        spool = _Spool(iter(source))
        return _table("the iterator", spool.replay, options, None, spool)
    if callable(source):
        return _table("the factory", _fresh(source), options, None)
    raise BurnishError(f"Data should be a path, a list, a table, an iterable or a function, but is {brief(source)}.")


def _is_file_name(item: Any) -> bool:
    return isinstance(item, os.PathLike) or (isinstance(item, str) and "." in item and os.path.isfile(item))  # noqa: PTH113 (Path's raises on a long text)


def _is(source: Any, library: str, *classes: str) -> bool:
    module = sys.modules.get(library)
    return module is not None and isinstance(source, tuple(getattr(module, name) for name in classes))


def _table(
    name: str,
    items: Callable[[], Iterable[Any]],
    options: ReadSettings,
    size: int | None,
    spool: "_Spool | None" = None,
) -> Table:
    reached = 0

    def records(tally: Tally) -> Records:
        nonlocal reached
        for number, item in enumerate(items(), 1):
            reached, where = number, f"{name}, row {number}"
            yield _values(item, where), where

    def digest() -> str | None:
        if size is None and not (spool and spool.ended):
            return None
        content = hashlib.sha256()
        for item in items():
            content.update(json.dumps(_values(item, name), default=repr).encode())
        return content.hexdigest()

    columns, rows = survey(name, records, options)
    reached = 0
    return Table(name, columns, rows, digest, lambda: reached / size if size else None, restartable=spool is None)


def _values(item: Any, where: str) -> dict[str, Any]:
    if isinstance(item, str):
        return {"text": str(item)}
    if not isinstance(item, Mapping):
        raise BurnishError(f"{where}: should be a dict of columns or a string, but is {brief(item)}.")
    return _plain(item)


def _plain(value: Any) -> Any:
    """Arrays and their scalars as lists and numbers, as a file would give them."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return _plain(value.tolist()) if hasattr(value, "tolist") else value


def _common_length(columns: Mapping[Any, Any]) -> int:
    for name, values in columns.items():
        if isinstance(values, str | Mapping) or not isinstance(values, Sized):
            raise BurnishError(f'In a dict of columns, "{name}" should be a list, but is {brief(values)}.')
    if len(lengths := {len(values) for values in columns.values()}) > 1:
        sizes = listing(f'"{name}" has {len(values)}' for name, values in columns.items())
        raise BurnishError(f"The columns should have the same number of values, but {sizes}.")
    return max(lengths, default=0)


def _column_rows(columns: Mapping[Any, Any]) -> Iterator[dict[Any, Any]]:
    return (dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True))


def _frame_rows(frame: Any) -> Iterator[dict[Any, Any]]:
    # Not through Arrow, which refuses a column of mixed types even where nobody uses it.
    for start in range(0, len(frame), BATCH_ROWS):
        part = frame.iloc[start : start + BATCH_ROWS]
        yield from part.astype(object).where(part.notna(), None).to_dict("records")


def _arrow_rows(table: Any) -> Iterator[dict[str, Any]]:
    for start in range(0, len(table), BATCH_ROWS):
        yield from table.slice(start, BATCH_ROWS).to_pylist()


def _dataset_rows(dataset: Any) -> Iterator[dict[str, Any]]:
    """Class labels come as their names, which is how a checkpoint's labels are matched."""
    features = (dataset.features or {}).items()
    classes = {
        key: names for key, kind in features if (names := getattr(getattr(kind, "feature", kind), "names", None))
    }
    for batch in dataset.with_format(None).iter(BATCH_ROWS):
        yield from _column_rows(batch | {key: _named(batch[key], names) for key, names in classes.items()})


def _named(label: Any, names: list[str]) -> Any:
    if isinstance(label, list):
        return [_named(item, names) for item in label]
    return None if label is None or label < 0 else names[label]  # A test split hides its labels as -1.


def _fresh(factory: Callable[[], Any]) -> Callable[[], Iterable[Any]]:
    last = None

    def items() -> Iterable[Any]:
        nonlocal last
        made = factory()
        if isinstance(made, str | Mapping) or not isinstance(made, Iterable):
            raise BurnishError(f"The data function should return an iterable of rows, but returned {brief(made)}.")
        if made is last and isinstance(made, Iterator):
            raise BurnishError("The data function returned the same iterator twice. Make a new one on each call.")
        last = made
        return made

    return items


class _Spool:
    """An iterator that can be read many times: each item goes to a private temporary file as it is first read."""

    def __init__(self, items: Iterator[Any]) -> None:
        self.items, self.ended, self.count, self.end = items, False, 0, 0
        self.failure: BaseException | None = None
        self.file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the table)
        weakref.finalize(self, self.file.close)

    def replay(self) -> Iterator[dict[str, Any]]:
        offset = done = 0
        while done < self.count or not self.ended:
            if done < self.count:
                self.file.seek(offset)
                values = pickle.load(self.file)
                offset = self.file.tell()
            elif (values := self._next()) is None:
                return
            else:
                offset = self.end
            done += 1
            yield values

    def _next(self) -> dict[str, Any] | None:
        # A generator that has raised looks finished, and the rows so far would pass for all of them.
        if self.failure:
            raise BurnishError(f"The iterator failed at row {self.count + 1} ({self.failure!r}). Make a new one.")
        where = f"the iterator, row {self.count + 1}"
        try:
            values = _values(next(self.items), where)
            try:
                data = pickle.dumps(values)
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                raise BurnishError(
                    f"{where}: cannot be cached ({error}). Yield only text, numbers and lists."
                ) from None
            self.file.seek(self.end)
            self.end += self.file.write(data)
        except StopIteration:
            self.ended = True
            return None
        except BaseException as error:
            self.failure = error
            raise
        self.count += 1
        return values
