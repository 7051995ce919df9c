"""Rows, each of which knows where it came from."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

logger = logging.getLogger(__name__)


class Row(NamedTuple):
    values: Mapping[str, Any]
    where: str
    """For messages, such as "tickets.csv, line 14"."""
    decimal_marks: Mapping[str, str] = {}
    """How each column of its file writes numbers, for `cell_number`."""


# Counts of the rows that were not used as they stood, by a phrase such as "dropped as empty".
Tally = Counter[str]


@dataclass(frozen=True)
class Table:
    name: str
    columns: tuple[str, ...]
    rows: Callable[[Tally], Iterator[Row]]
    """Streams the rows from the start, and counts those that it passes over."""
    digest: Callable[[], str | None] = lambda: None
    """A digest of the content, whatever its path and age. None for a factory, or an iterator that has not ended."""
    fraction_read: Callable[[], float | None] = lambda: None
    """How far the latest pass over the rows has come, from 0 to 1. None where the size is unknown."""
    restartable: bool = True
    """False for an iterator: this process can read it again from its cache, but another could not."""
    has_nulls: bool = True
    """False for CSV, TSV and sheets, in which a missing value can only be an empty cell."""


def warn_of_changes(table: Table, tally: Tally) -> None:
    for what, count in (+tally).items():
        logger.warning("%s: %d %s.", table.name, count, what)
