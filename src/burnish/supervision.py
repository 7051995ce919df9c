"""Runs a user's code so that it cannot hang a run, nor hide that it was stopped.

The code stays in this process and on its thread. It may be a closure, keep state, share the accelerator, or set an
alarm of its own, and none of that would survive a move. It is stopped when its timeout passes, or when the handler of
SIGINT or SIGTERM raises. From then on its result is void, and each of these follows if the last has not ended it:

1. An exception is raised in it. After a timeout, the processes that the call has started are killed too.
2. The exception is raised again and again, also in any `except` that catches it.
3. Another thread runs the `last_resort` actions: the loop saves the run, and the command exits.
"""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import partial
from types import FrameType
from typing import Any, NamedTuple, TextIO, TypeVar

from burnish.errors import BurnishError
from burnish.process import STOP_SIGNALS, Handler, NewChildren, handling, on_main_thread, signal_main_thread
from burnish.threads import Overdue, start

Value = TypeVar("Value")

# SIGALRM and its timer are left to the user's code, which often has a timeout of its own.
_WATCHDOG_SIGNAL = signal.SIGVTALRM
_SECONDS_TO_CLEAN_UP = 1.0
_SECONDS_BETWEEN_SIGNALS = 0.1
_SECONDS_BEFORE_LAST_RESORT = 4.0

_last_resorts: list[Callable[[BaseException], None]] = []
_streams_of_user: list[TextIO] = []


class Timeout(NamedTuple):
    seconds: float
    message: str
    """What the user is told if they pass."""


def supervised(work: Callable[[], Value], timeout: Timeout | None = None) -> Value:
    """Calls `work`, which runs a user's code. What that prints goes to standard error."""
    if on_main_thread():
        return _Supervisor(timeout).run(work)
    if timeout is None:
        return work()
    return _call_in_thread(work, timeout)


@contextmanager
def last_resort(action: Callable[[BaseException], None]) -> Iterator[None]:
    """Within the block, code that cannot be stopped leads to `action`, which gets the reason for stopping it.

    The actions run on another thread while the main one is stuck, the innermost first.
    """
    if not on_main_thread():
        yield
        return
    _last_resorts.append(action)
    try:
        yield
    finally:
        _last_resorts.pop()


class _Supervisor:
    """Watches one call on the main thread."""

    def __init__(self, timeout: Timeout | None) -> None:
        self._timeout = timeout
        self._started = time.monotonic()
        self._reason: BaseException | None = None
        """Why the call is being stopped. The caller gets this, whatever the call then returns or raises."""
        self._has_raised = False
        self._has_ended = threading.Event()
        self._watchdogs: list[threading.Thread] = []

    def run(self, work: Callable[[], Value]) -> Value:
        try:
            with self._watching():
                value = _call(work)
        except BaseException:
            if self._reason is None:
                raise
        if self._reason is not None:
            raise self._reason
        return value

    @contextmanager
    def _watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for number in STOP_SIGNALS:
                stack.enter_context(self._watching_signal(number))
            stack.enter_context(handling(_WATCHDOG_SIGNAL, self._on_watchdog_signal))
            stack.enter_context(_containing_alarms())
            stack.enter_context(_printing_to_stderr())
            stack.callback(self._end_watchdogs, sys.gettrace())
            if self._timeout is not None:
                # A runaway regular expression keeps every other thread from running, but it uses CPU time.
                signal.setitimer(signal.ITIMER_VIRTUAL, self._timeout.seconds, _SECONDS_TO_CLEAN_UP)
                stack.callback(signal.setitimer, signal.ITIMER_VIRTUAL, 0)
                self._start_watchdog(partial(self._enforce_timeout, self._timeout, NewChildren()))
            yield

    @contextmanager
    def _watching_signal(self, number: int) -> Iterator[None]:
        """The handler stays in force, and is put back if the user's code replaces it."""
        handler = signal.getsignal(number)
        if callable(handler):
            with handling(number, partial(self._on_stop_signal, handler)):
                yield
            return
        try:
            yield
        finally:
            if handler is not None:
                signal.signal(number, handler)

    # On the main thread

    def _on_stop_signal(self, handler: Handler, number: int, frame: FrameType | None) -> None:
        try:
            handler(number, frame)
        except BaseException as stop:
            self._reason = stop
            if not _frames_of_call(frame):  # The call has not begun or is over, and `run` raises the reason.
                return
            if not self._has_raised:
                self._has_raised = True
                self._start_watchdog(self._insist)
            raise

    def _on_watchdog_signal(self, _number: int, frame: FrameType | None) -> None:
        frames = _frames_of_call(frame)
        if not frames:
            return
        self._note_if_overdue()
        if self._reason is None:
            return
        if self._has_raised:
            _raise_at_next_line(frames)
        self._has_raised = True
        raise Overdue

    def _start_watchdog(self, watch: Callable[[], None]) -> None:
        watchdog = threading.Thread(target=watch, name="burnish-watchdog", daemon=True)
        watchdog.start()
        self._watchdogs.append(watchdog)

    def _end_watchdogs(self, earlier_tracer: Any) -> None:
        self._has_ended.set()
        self._note_if_overdue()
        for watchdog in self._watchdogs:
            watchdog.join()
        if self._has_raised:
            sys.settrace(earlier_tracer)

    def _note_if_overdue(self) -> None:
        timeout = self._timeout
        if self._reason is None and timeout is not None and time.monotonic() - self._started >= timeout.seconds:
            self._reason = BurnishError(timeout.message)

    # On a watchdog's thread

    def _enforce_timeout(self, timeout: Timeout, children: NewChildren) -> None:
        if self._has_ended.wait(timeout.seconds):
            return
        self._note_if_overdue()
        signal_main_thread(_WATCHDOG_SIGNAL)
        children.kill()
        self._insist()

    def _insist(self) -> None:
        if self._has_ended.wait(_SECONDS_TO_CLEAN_UP):
            return
        deadline = time.monotonic() + _SECONDS_BEFORE_LAST_RESORT
        while time.monotonic() < deadline:
            signal_main_thread(_WATCHDOG_SIGNAL)
            if self._has_ended.wait(_SECONDS_BETWEEN_SIGNALS):
                return
        is_first_watchdog = threading.current_thread() is self._watchdogs[0]
        if is_first_watchdog:  # A call has two if it is both overdue and signalled.
            assert self._reason is not None
            for action in reversed(_last_resorts):
                action(self._reason)


def _call(work: Callable[[], Value]) -> Value:
    """Marks on the stack where the user's code begins."""
    process_id = os.getpid()
    try:
        return work()
    finally:
        if os.getpid() != process_id:  # A child of `os.fork` has left the user's code, and must not go on with the run.
            os._exit(0 if sys.exception() is None else 1)


def _frames_of_call(innermost: FrameType | None) -> list[FrameType]:
    """The frames inside `_call`. There are none while the supervisor's own code runs, which must not be broken off."""
    frames: list[FrameType] = []
    for frame, _ in traceback.walk_stack(innermost):
        if frame.f_code is _call.__code__:
            return frames
        frames.append(frame)
    return []


def _raise_at_next_line(frames: list[FrameType]) -> None:
    """Ends a loop that catches everything. Its next line is the `except`, which its `try` does not cover."""

    def trace(_frame: FrameType, event: str, _argument: Any) -> Any:
        if event == "line":
            raise Overdue
        return trace

    for frame in frames:
        frame.f_trace = trace
    sys.settrace(lambda *_: None)  # The frames' own tracers are called only while the thread has one.


@contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """Standard output is for results, such as the JSON of an evaluation."""
    with redirect_stdout(sys.stderr) as stream:
        try:
            yield
        finally:
            # Scripts wrap `sys.stdout.buffer` to choose an encoding. A wrapper that is dropped would close the stream.
            if sys.stdout is not stream:
                _streams_of_user.append(sys.stdout)


@contextmanager
def _containing_alarms() -> Iterator[None]:
    """An alarm that the user's code sets neither kills the process, nor goes off after the call."""

    def raise_timeout(_number: int, _frame: FrameType | None) -> None:
        raise TimeoutError("its alarm went off, and it has no handler for SIGALRM")

    with ExitStack() as stack:
        if signal.getsignal(signal.SIGALRM) == signal.SIG_DFL:
            # A handler that the code installs stays, since its later calls may count on it.
            stack.enter_context(handling(signal.SIGALRM, raise_timeout, replaceable=True))
        seconds_to_callers_alarm, _ = signal.getitimer(signal.ITIMER_REAL)
        if seconds_to_callers_alarm == 0:
            stack.callback(signal.setitimer, signal.ITIMER_REAL, 0)
        yield


def _call_in_thread(work: Callable[[], Value], timeout: Timeout) -> Value:
    """Only the main thread gets signals. Any other leaves the call behind, in a thread that does not delay exit."""
    outcome = start(work)
    if not wait([outcome], timeout.seconds).done:
        raise BurnishError(timeout.message)
    return outcome.result()
