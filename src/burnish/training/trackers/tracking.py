"""Begins and ends the tracking of a run, and is the callback that passes its lines on."""

import signal
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from burnish.supervision import last_resort
from burnish.training.events import Event
from burnish.training.logs import Log, json_line
from burnish.training.settings import TrackerName
from burnish.training.signals import StopSignals, interruption_behind
from burnish.training.trackers.sender import Sender
from burnish.training.trackers.tracked_run import Description, Ending

# At the end of a run, a tracker that is catching up is waited for, until it has made no progress for this long.
_SECONDS_OF_SILENCE = 30.0
# After a signal, it has this long in all. A resume sends what it then lacks.
_SECONDS_TO_STOP = 15.0
_SECONDS_BETWEEN_CHECKS = 0.02

_tracking_of_folder: weakref.WeakValueDictionary[Path, "Tracking"] = weakref.WeakValueDictionary()


class Tracking:
    """The trackers of one run. They stay open between a Trainer's stretches, since opening takes seconds."""

    def __init__(self, names: Sequence[TrackerName], description: Description, log: Log) -> None:
        self._names = names
        self._description = description
        self._log = log
        self._senders: list[Sender] = []
        # For a Trainer that is dropped before its last step, or is still there when Python exits.
        weakref.finalize(self, _end_all, self._senders, "stopped", StopSignals())

    def __call__(self, event: Event) -> None:
        if event.logged:
            line = json_line(event.metrics)
            for sender in self._senders:
                sender.send(line)

    @contextmanager
    def stretch(self, step: int) -> Iterator[None]:
        """Tracks the training that follows `step`. An exception ends the tracked runs; otherwise `end` must."""
        try:
            self._begin(step)
            with last_resort(self._end_for):
                yield
        except BaseException as error:
            self._end_for(error)
            raise

    def end(self, ending: Ending) -> None:
        """Ends the tracked runs, and waits a limited time for the trackers to store them."""
        signals = StopSignals()
        with signals.held_back():
            _end_all(self._senders, ending, signals)
        if ending != "stopped":  # A run that is stopping already needs no second exception.
            signals.raise_if_received()

    def _begin(self, step: int) -> None:
        if self._senders:
            return
        # A Trainer that this run has taken the folder from would go on holding the same tracked runs.
        folder = self._log.folder.resolve()
        if earlier := _tracking_of_folder.get(folder):
            earlier.end("stopped")
        _tracking_of_folder[folder] = self

        for name in self._names:
            earlier_lines = map(json_line, self._log.metrics(until_step=step))
            self._senders.append(Sender(name, self._description, earlier_lines))

    def _end_for(self, error: BaseException) -> None:
        self.end("stopped" if interruption_behind(error) else "failed")


def _end_all(senders: list[Sender], ending: Ending, signals: StopSignals) -> None:
    ending_senders = senders.copy()
    senders.clear()
    try:
        for sender in ending_senders:
            sender.ask_to_end(ending)
        _wait_for(ending_senders, ending, signals)
    finally:
        for sender in ending_senders:
            sender.give_up()


def _wait_for(senders: Sequence[Sender], ending: Ending, signals: StopSignals) -> None:
    """Ctrl-C ends the wait at once. SIGTERM only limits it, because schedulers often send two."""
    started = time.monotonic()
    while busy := [sender for sender in senders if not sender.has_ended]:
        if ending == "stopped" or signals.received is not None:
            deadline = started + _SECONDS_TO_STOP
        else:
            last_progress = max(started, *(sender.last_heard for sender in busy))
            deadline = last_progress + _SECONDS_OF_SILENCE
        if time.monotonic() >= deadline or signals.received == signal.SIGINT:
            return
        time.sleep(_SECONDS_BETWEEN_CHECKS)
