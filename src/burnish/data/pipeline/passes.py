"""Repeated passes over a stream, as one numbered series. A position is a number: there is no cursor to save."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count, islice

from burnish.data.table import Row, Tally
from burnish.errors import BurnishError

logger = logging.getLogger(__name__)

# The items of the pass with that number. It counts the rows that it drops or shortens.
Stream = Callable[[int, Tally], Iterator[Row]]


@dataclass(frozen=True)
class Origin:
    """What a pipeline knows of its passes without making one."""

    name: str
    endless: bool = False
    resumable: bool = True
    shuffled: bool = False
    """Passes differ in their order."""
    uneven: bool = False
    """Passes may differ in their length."""
    reported: set[tuple[str, int]] = field(default_factory=set)
    """The counts logged so far, by any of the pipelines that derive from one source."""


class Passes:
    def __init__(self, stream: Stream, origin: Origin) -> None:
        self._stream, self._origin = stream, origin
        self._lengths: dict[int, int] = {}
        self._series: Iterator[Row] | None = None
        self._last: tuple[int, Row] | None = None

    def one(self, number: int) -> Iterator[Row]:
        tally, length, milestone = Tally(), 0, 10
        for length, item in enumerate(self._stream(number, tally), 1):
            # A stream without end has no total, so it reports at each tenfold of its length.
            if self._origin.endless and length == milestone:
                self._report(tally, " so far")
                milestone *= 10
            yield item
        self._lengths[number] = length
        if number == 0:
            self._report(tally)

    def length(self, number: int) -> int:
        number = number if self._origin.uneven else 0
        if number not in self._lengths:
            for _ in self.one(number):
                pass
        return self._lengths[number]

    def repeated(self, start: int = 0) -> Iterator[Row]:
        """The series from its item `start` on. Whole passes before it are skipped where their length is known."""
        name = self._origin.name
        if self._origin.endless:
            yield from islice(self.one(0), start, None)
            raise BurnishError(f"{name} was read with endless=True, but it came to an end. Leave that option out.")
        # Counting also brings out a bad row, and the counts of dropped ones, before anything is trained.
        if not self.length(0):
            raise BurnishError(f"{name}: the pipeline leaves no rows. Check its filters against the data.")
        for number in count():
            if start and start >= self.length(number):
                start -= self.length(number)
            else:
                yield from islice(self.one(number), start, None)
                start = 0

    def at(self, number: int) -> Row:
        if self._last and self._last[0] == number:
            return self._last[1]
        following = self._last[0] + 1 if self._last else 0
        # Taken while in use: a generator that an error or Ctrl-C has passed through is dead, and must not be kept.
        series, skip = self._series, number - following
        if not self._origin.resumable:
            if skip < 0:
                raise BurnishError(
                    f"{self._origin.name} can be read only once, and is past item {number}. "
                    "Give `read` a function that starts the stream anew, in place of the iterator."
                )
            series = series or self.repeated()
        elif series is None or skip < 0 or (not self._origin.endless and skip > self.length(0)):
            series, skip = self.repeated(number), 0
        self._series = None
        item = next(islice(series, skip, None))
        self._series, self._last = series, (number, item)
        return item

    def _report(self, tally: Tally, when: str = "") -> None:
        reported = self._origin.reported
        if news := [entry for entry in tally.items() if entry[1] and entry not in reported]:
            reported.update(news)
            logger.warning("%s: %s%s.", self._origin.name, "; ".join(f"{rows:,} {what}" for what, rows in news), when)
