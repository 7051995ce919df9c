"""Stopping on SIGINT and SIGTERM, at a moment when the state is whole."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from burnish.errors import Interrupted
from burnish.mesh import hosts

_STOPS = (signal.SIGINT, signal.SIGTERM)


class StopRequests:
    """Within `watching`, a signal waits for the next `interruptible` block. A second Ctrl-C does not wait.

    Several hosts stop together, at the start of such a block, whichever of them had the signal.
    """

    def __init__(self) -> None:
        self._pending: int | None = None
        self._at_once = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._pending = None
        main = threading.current_thread() is threading.main_thread()
        previous = {number: signal.signal(number, self._receive) for number in _STOPS if main}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """For work that only reads the state, and so can be dropped anywhere."""
        self._at_once = hosts.count() == 1
        try:
            self.check()
            yield
        finally:
            self._at_once = False

    def check(self) -> None:
        for number in filter(None, hosts.gather(self._pending)):
            raise Interrupted(number)

    def _receive(self, number: int, _: Any) -> None:
        # Schedulers send SIGTERM to a process and again to its group, which must not cut the save short.
        insisted = self._pending == number == signal.SIGINT
        self._pending = number
        if insisted and not self._at_once:
            raise KeyboardInterrupt
        if self._at_once:
            self._at_once = False
            raise Interrupted(number)
