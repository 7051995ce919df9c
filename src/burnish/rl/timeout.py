"""Giving up on a call that hangs."""

import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

Value = TypeVar("Value")


class TimedOut(BaseException):
    """Not an Exception, so that the `except Exception` of a retry loop lets it through."""


def call_within(seconds: float | None, call: Callable[[], Value]) -> Value:
    if seconds is None:
        return call()
    if threading.current_thread() is not threading.main_thread():
        return _in_thread(seconds, call)

    def ring(*_: Any) -> None:
        raise TimedOut

    # A signal also breaks into a runaway regular expression, which holds the interpreter's lock against threads.
    handler = signal.signal(signal.SIGALRM, ring)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds, 0.1)
    try:
        return call()
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)


def _in_thread(seconds: float, call: Callable[[], Value]) -> Value:
    outcome: Future[Value] = Future()

    def work() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    if not wait([outcome], seconds).done:
        raise TimedOut
    return outcome.result()
