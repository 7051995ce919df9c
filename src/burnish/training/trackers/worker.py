"""The process in which one tracker's library runs.

A thread would not do. These libraries ask for logins, install exit hooks that wait for a server, and draw from the
global random generator that a user's reward may have seeded. And only a process can be ended when it hangs.

It reads lines of JSON: a `Description`, the run's lines of metrics, and an `Ending`. It answers with lines of JSON: the
run's `place`, an empty object whenever it has made progress, and any `failure`. It does not import JAX.
"""

import json
import math
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from io import BufferedReader
from typing import Any, cast

from burnish.training.settings import TrackerName
from burnish.training.trackers.table import TRACKERS
from burnish.training.trackers.tracked_run import Description, Ending, Line, TrackedRun

SECONDS_FOR_A_CALL = 300
"""After so long in the library, the process dies of SIGALRM. That works even if the training was killed."""
_BYTES_A_READ = 1 << 16


class Worker:
    def __init__(self, messages: BufferedReader, answers: int) -> None:
        self._messages = messages
        self._answers = answers

    def track(self, name: TrackerName) -> None:
        try:
            description = Description(**json.loads(self._messages.readline()))
            signal.alarm(SECONDS_FOR_A_CALL)
            run = TRACKERS[name].open(description)
            self._answer(place=run.place)
            ending = self._log_until_end(run)
            signal.alarm(SECONDS_FOR_A_CALL)
            run.end(ending)
        except Exception as error:
            self._answer_failure(error)

    def _log_until_end(self, run: TrackedRun) -> Ending:
        # Every launch sends the whole log. A tracker cannot take a line back, so one that it has is left out: those
        # up to the checkpoint, and those after it that a killed run makes again.
        last_step = run.last_step
        for messages in self._batches():
            lines = []
            for message in messages:
                if isinstance(message, dict) and message["step"] > last_step:
                    lines.append(_with_nan(message))
                    last_step = message["step"]
            try:
                if lines:
                    run.log(lines)
            except Exception as error:
                self._answer_failure(error)
                return "stopped"
            self._answer()
            if isinstance(messages[-1], str):
                return cast(Ending, messages[-1])
        return "failed"  # The training process has died without a word.

    def _batches(self) -> Iterator[list[Any]]:
        """Yields all the messages that have come, so that a slow server gets fewer and longer requests."""
        unfinished = b""
        while True:
            signal.alarm(0)  # Waiting for the training is no fault of the library's.
            received = self._messages.read1(_BYTES_A_READ)
            signal.alarm(SECONDS_FOR_A_CALL)
            if not received:
                return
            *whole, unfinished = (unfinished + received).split(b"\n")
            if whole:
                yield [json.loads(message) for message in whole]

    def _answer_failure(self, error: Exception) -> None:
        self._answer(failure=str(error) or type(error).__name__)

    def _answer(self, **entries: str) -> None:
        with suppress(BrokenPipeError):  # The tracked run is still to be ended, though nobody listens.
            os.write(self._answers, json.dumps(entries).encode() + b"\n")


def _with_nan(line: dict[str, Any]) -> Line:
    return {name: math.nan if value is None else value for name, value in line.items()}


def main() -> None:
    # A scheduler signals every process of a job. This one must stay until the run has been saved.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)

    # The pipes are taken from the library, so that a prompt finds no input, and what it prints is no answer.
    messages = os.fdopen(os.dup(sys.stdin.fileno()), "rb")
    answers = os.dup(sys.stdout.fileno())
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, sys.stdin.fileno())
    os.dup2(nowhere, sys.stdout.fileno())

    Worker(messages, answers).track(cast(TrackerName, sys.argv[1]))
    os._exit(0)  # An orderly exit would run the library's hooks, and wait for its threads.


if __name__ == "__main__":
    main()
