"""The records that a task trains on, and which of them each update gets.

A task's encoder turns rows into records. Those of a file lie in a memory-mapped `Dataset`, which `cache.prepare`
makes. Those of a source without end come from a `Stream`. Either way an update's records are a function of the seed
and of the update's number, so a checkpoint needs no cursor into the data.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from burnish.data import arrow as pa
from burnish.data.columns import Columns
from burnish.data.settings import DataSettings
from burnish.data.table import Row, Tally
from burnish.errors import BurnishError
from burnish.noise import fold

logger = logging.getLogger(__name__)

# An endless source is given up when so many rows in succession yield nothing.
_MOST_DROPPED = 100_000
_STREAM_ROWS_AT_ONCE = 16
# The held-out share is cut from the order of an epoch that no run reaches.
_HELD_OUT_EPOCH = -1

Item = TypeVar("Item")

Record = dict[str, Any]
"""Flat arrays, numbers and strings by name.

"row" is the number of the row that it came from. "length" is the most tokens that it can put in a row of a micro-batch.
"""

Encoder = Callable[[Sequence[Row], Columns, Tally], list[Record]]
"""Turns rows into records, and counts in the tally those that it drops or changes."""


def keep_long_row(row: Row, length: int, limit: int, settings: DataSettings, tally: Tally) -> bool:
    """Applies `data.too_long` for an encoder. If the row is kept, the caller cuts its `length` tokens to `limit`."""
    if length <= limit:
        return True
    if settings.too_long == "cut":
        tally["shortened"] += 1
        return True
    if settings.too_long == "drop":
        tally["dropped as too long"] += 1
        return False
    raise BurnishError(
        f"{row.where}: has {length} tokens, and there is room for {limit}. "
        'Raise data.max_length, or set data.too_long to "cut" or "drop".'
    )


def describe_tally(tally: Tally) -> str:
    """The counts as the tail of a sentence, such as "; 3 shortened". It is empty if there are none."""
    return "".join(f"; {count:,} {what}" for what, count in tally.items() if count > 0)


@dataclass(frozen=True)
class Dataset:
    """A finite number of records, which can be read in any order."""

    parts: Sequence[pa.RecordBatch]
    chosen: np.ndarray | None = None
    """If this is a share of the parts' records, their indices."""

    def __len__(self) -> int:
        if self.chosen is not None:
            return len(self.chosen)
        return sum(len(part) for part in self.parts)

    def draw(self, number: int, size: int, seed: int, shuffle: bool) -> list[Record]:
        """The records of the update with that number."""
        return self.take(batch_indices(len(self), size, seed, number, shuffle))

    def batches(self, size: int) -> Iterator[list[Record]]:
        """Gives every record once, in order. The last batch may be short."""
        return map(self.take, chunks(range(len(self)), size))

    def take(self, indices: Iterable[int]) -> list[Record]:
        part_starts = np.cumsum([0, *(len(part) for part in self.parts)])
        records = []
        for index in indices:
            if self.chosen is not None:
                index = self.chosen[index]
            part_index = int(np.searchsorted(part_starts, index, side="right")) - 1
            row = int(index - part_starts[part_index])
            records.append(_read_record(self.parts[part_index], row))
        return records

    @property
    def lengths(self) -> np.ndarray:
        return self.column("length")

    def column(self, name: str) -> np.ndarray:
        """The number that each record has under that name."""
        numbers = np.concatenate([part.column(name).to_numpy() for part in self.parts])
        return numbers if self.chosen is None else numbers[self.chosen]

    def concatenated(self, name: str) -> np.ndarray:
        """The arrays of whole numbers that the records have under that name, as one."""
        columns = [part.column(name) for part in self.parts if len(part)]
        numbers = np.concatenate([column.flatten().to_numpy(zero_copy_only=False) for column in columns]).astype(int)
        if self.chosen is None:
            return numbers
        lengths = np.concatenate([np.diff(column.offsets.to_numpy()) for column in columns])
        is_chosen = np.isin(np.arange(len(lengths)), self.chosen)
        return numbers[np.repeat(is_chosen, lengths)]

    def split(self, share: float, seed: int, most: int | None) -> tuple["Dataset", "Dataset"]:
        """The records to train on, and a seeded share of them to hold out. Both keep the file's order."""
        order = permutation(len(self), seed, _HELD_OUT_EPOCH)
        count = held_out_count(len(self), share, most)
        training = replace(self, chosen=np.sort(order[count:]))
        held_out = replace(self, chosen=np.sort(order[:count]))
        return training, held_out


def _read_record(part: pa.RecordBatch, row: int) -> Record:
    record = {}
    for name in part.schema.names:
        cell = part.column(name)[row]
        if isinstance(cell, pa.ListScalar):
            record[name] = cell.values.to_numpy(zero_copy_only=False)
        else:
            record[name] = cell.as_py()
    return record


def held_out_count(size: int, share: float, most: int | None) -> int:
    """How many of `size` examples a share holds out: at least one, never all, and no more than `most`."""
    if size < 2:
        raise BurnishError("data.eval_share needs at least two examples: one to train on, and one to hold out.")
    count = max(round(share * size), 1)
    if most:
        count = min(count, most)
    return min(count, size - 1)


def updates_per_epoch(count: int, batch_size: int) -> int:
    return (count + batch_size - 1) // batch_size


def batch_indices(count: int, batch_size: int, seed: int, step: int, shuffle: bool = True) -> np.ndarray:
    """The examples of one update. An epoch has each example once, so its last update may be short."""
    epoch, update = divmod(step, updates_per_epoch(count, batch_size))
    start = update * batch_size
    stop = min(start + batch_size, count)
    if not shuffle:
        return np.arange(start, stop)
    return permutation(count, seed, epoch)[start:stop]


@lru_cache(maxsize=16)
def permutation(count: int, seed: int, epoch: int) -> np.ndarray:
    """The order in which an epoch visits `count` examples."""
    # Sorting our own hash keeps the order the same under every release of NumPy, which its generators do not promise.
    return np.argsort(fold(seed, "order", epoch, np.arange(count)), kind="stable")


class Stream:
    """Records from rows that never end. They are tokenised as they are needed, and never shuffled."""

    def __init__(self, columns: Columns, encode: Encoder, longest: int) -> None:
        self.lengths = np.array([longest])
        """The lengths cannot be known ahead, so the limit stands for them."""
        self.tally = Tally()
        self._name = columns.table.name
        self._next_update = 0
        self._warned_of: set[str] = set()

        def encode_lazily(rows: Iterator[Row]) -> Iterator[Record]:
            for chunk in chunks(rows, _STREAM_ROWS_AT_ONCE):
                records = encode(chunk, columns, self.tally)
                self._log_new_warnings()
                yield from records

        self._records = filter_endless(self._name, encode_lazily, columns.rows(self.tally), self.tally)
        if columns.unused:
            logger.info("%s: %s.", self._name, columns.describe_unused())

    def draw(self, number: int, size: int, seed: int, shuffle: bool) -> list[Record]:
        """The records of the update with that number. Numbers must rise, so a resumed run reads its way forward."""
        assert number >= self._next_update
        skipped = (number - self._next_update) * size
        self._next_update = number + 1
        records = list(islice(self._records, skipped, skipped + size))
        if not records:
            raise BurnishError(f"{self._name} came to an end, although data.endless says that it has none.")
        return records

    def _log_new_warnings(self) -> None:
        """A stream has no end at which to sum up, so each kind of warning comes when it is first met."""
        new = {what: details for what, details in self.tally.warnings.items() if what not in self._warned_of}
        self._warned_of.update(new)
        Tally(self.tally, new).log_warnings(self._name)


def filter_endless(
    name: str, keep: Callable[[Iterator[Row]], Iterator[Item]], rows: Iterator[Row], tally: Tally
) -> Iterator[Item]:
    """Yields what `keep` makes of rows that never end. Where it drops them all, this raises rather than hangs."""
    rows_since_last_item = 0

    def counted_rows() -> Iterator[Row]:
        nonlocal rows_since_last_item
        for row in rows:
            rows_since_last_item += 1
            if rows_since_last_item > _MOST_DROPPED:
                raise BurnishError(
                    f"{name} has no end, and {_MOST_DROPPED:,} of its rows in a row were dropped"
                    f"{describe_tally(tally)}. Check the limits against the data."
                )
            yield row

    for item in keep(counted_rows()):
        rows_since_last_item = 0
        yield item


def chunks(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Groups items into lists of `size`. The last list may be short."""
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk
