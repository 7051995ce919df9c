"""What all readers share: a file with its compression undone, the limits, and the making of a table."""

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import IO, Any

from burnish.data.readers.numbers import decimal_marks
from burnish.data.readers.settings import ReadSettings
from burnish.data.table import Row, Tally
from burnish.errors import BurnishError

MAX_ROW = 2**24
MAX_NESTING = 100
HEAD_ROWS = 1000
EMPTY = "dropped as empty"

# A row's values and its place.
Records = Iterator[tuple[Mapping[str, Any], str]]

_COMPRESSIONS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}


@dataclass
class File:
    path: Path
    name: str
    options: ReadSettings
    fraction_read: Callable[[], float] = lambda: 0.0
    semicolons: bool = False
    """Its fields are separated as in the countries that write a decimal comma."""
    warned: set[str] = field(default_factory=set)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        try:
            with ExitStack() as stack:
                raw = stream = stack.enter_context(self.path.open("rb"))
                size, start = max(self.path.stat().st_size, 1), raw.peek(10)
                self.fraction_read = lambda: min((reached if raw.closed else raw.tell()) / size, 1.0)
                for magic, unpack in _COMPRESSIONS.items():
                    if re.match(magic, start):
                        stream = stack.enter_context(unpack(raw))
                reached = size
                try:
                    yield stream
                except GeneratorExit:  # The pass was given up, and its place may still be asked for.
                    reached = raw.tell()
                    raise
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            cause = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
            raise BurnishError(f"{self.name} cannot be read: {cause}.") from None


def too_long(where: str) -> BurnishError:
    return BurnishError(f"{where}: the row is longer than the limit of {MAX_ROW:,} characters. Split it.")


def survey(
    name: str, records: Callable[[Tally], Records], options: ReadSettings, semicolons: Callable[[], bool] = bool
) -> tuple[tuple[str, ...], Callable[[Tally], Iterator[Row]]]:
    """The columns of the first records, and all the records as rows that know how those columns write numbers."""
    head = [values for values, _ in islice(records(Tally()), HEAD_ROWS)]
    columns = tuple(dict.fromkeys(column for values in head for column in values))
    if not columns:
        raise BurnishError(f"{name} has no rows.")
    marks = dict.fromkeys(columns, options.decimal) if options.decimal else decimal_marks(head, columns, semicolons())
    return columns, lambda tally: (Row(values, where, marks) for values, where in records(tally))
