"""The training's side of one tracker's process, which `worker.py` describes.

One thread writes to the process and another reads from it, so that the training never waits for either.
"""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from itertools import chain
from queue import SimpleQueue

import psutil

from burnish.errors import printable
from burnish.training.settings import TrackerName
from burnish.training.trackers import worker
from burnish.training.trackers.table import TRACKERS
from burnish.training.trackers.tracked_run import Description, Ending

logger = logging.getLogger(__name__)

_MOST_CHARACTERS_IN_REASON = 500


class Sender:
    """Starts a tracker's process. No method raises or waits for the tracker; a failure is one warning."""

    def __init__(self, name: TrackerName, description: Description, earlier_lines: Iterable[str]) -> None:
        self.last_heard = time.monotonic()
        """When the tracker last made progress."""
        self._title = TRACKERS[name].title
        self._waiting: SimpleQueue[str | None] = SimpleQueue()
        self._has_failed = False
        self._failing = threading.Lock()
        self._gone = threading.Event()
        try:
            self._process = _start_worker(name)
        except OSError as error:
            self._fail(f"its process cannot be started: {error}")
            self._gone.set()
            return
        opening = json.dumps(asdict(description), default=str) + "\n"
        messages = chain([opening], earlier_lines, iter(self._waiting.get, None))
        threading.Thread(target=self._write, args=(messages,), name="burnish-tracker", daemon=True).start()
        threading.Thread(target=self._read, name="burnish-tracker", daemon=True).start()

    @property
    def has_ended(self) -> bool:
        return self._gone.is_set()

    def send(self, line: str) -> None:
        if not self.has_ended:
            self._waiting.put(line)

    def ask_to_end(self, ending: Ending) -> None:
        self.send(json.dumps(ending) + "\n")

    def give_up(self) -> None:
        """Kills the process and those that the library has started, unless it has ended."""
        if self.has_ended or self._process.poll() is not None:
            return
        self._fail("it had not answered when the run ended")
        with suppress(psutil.Error):
            for child in psutil.Process(self._process.pid).children(recursive=True):
                child.kill()
        self._process.kill()
        self._process.wait()

    def _write(self, messages: Iterable[str]) -> None:
        assert self._process.stdin is not None
        # A broken pipe means that the process has ended, which the reader reports.
        with suppress(OSError), self._process.stdin as pipe:
            for message in messages:
                pipe.write(message.encode())
                pipe.flush()

    def _read(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as pipe:
            for line in pipe:
                if line.endswith(b"\n"):  # A kill may tear the last one.
                    self._take_answer(json.loads(line))
        status = self._process.wait()
        if status == -signal.SIGALRM:
            self._fail(f"it did not answer for {worker.SECONDS_FOR_A_CALL} seconds")
        elif status != 0:
            self._fail(f"its process ended with status {status}")
        self._gone.set()
        self._waiting.put(None)  # This ends the writer.

    def _take_answer(self, answer: dict[str, str]) -> None:
        self.last_heard = time.monotonic()
        if "place" in answer:
            logger.info("Tracking in %s: %s", self._title, printable(answer["place"]))
        if "failure" in answer:
            self._fail(answer["failure"])

    def _fail(self, reason: str) -> None:
        with self._failing:
            if self._has_failed:
                return
            self._has_failed = True
        one_line = " ".join(reason.split())[:_MOST_CHARACTERS_IN_REASON].rstrip(".")
        message = "Tracking in %s has failed: %s. Training is not affected, and metrics.jsonl has every line."
        logger.warning(message, self._title, printable(one_line))


def _start_worker(name: TrackerName) -> subprocess.Popen[bytes]:
    # It must import what this process would, and nothing else from the working folder, which -P leaves out.
    module_path = os.pathsep.join(map(str, sys.path))
    return subprocess.Popen(
        [sys.executable, "-P", "-m", worker.__name__, name],
        env=os.environ | {"PYTHONPATH": module_path},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # With no terminal, it gets no Ctrl-C and cannot ask for a password.
    )
