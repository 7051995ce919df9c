"""What Burnish tells a tracker, and what it needs of the class that speaks to the tracker's library."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

DEFAULT_PROJECT = "burnish"

Ending = Literal["finished", "failed", "stopped"]
Line = Mapping[str, Any]
"""A line of metrics.jsonl, with NaN for each null."""


@dataclass(frozen=True)
class Description:
    """A run, as its trackers are told of it."""

    id: str
    """Burnish draws it and stores it before any tracker hears of it, so that no kill can lose a tracked run."""
    name: str
    settings: dict[str, Any]
    """The recipe, by dotted key."""


class TrackedRun(Protocol):
    """A run in a tracker. Making one from a `Description` continues the run of that id, or else creates it."""

    @property
    def last_step(self) -> int:
        """The last step that the tracker had when this was made, or -1."""

    @property
    def place(self) -> str:
        """Where a user finds the run."""

    def log(self, lines: Sequence[Line]) -> None:
        """Takes one or more lines, in the order of their steps."""

    def end(self, ending: Ending) -> None:
        """Returns once all that was logged has been stored."""
