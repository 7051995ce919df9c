"""Running a user's code beside the main thread: plain functions in threads, and coroutines on one event loop.

The threads are daemons, so code that never returns does not keep the process alive.
"""

import asyncio
import ctypes
import inspect
import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, wait
from functools import cache
from typing import Any, TypeVar

Value = TypeVar("Value")

# A thread gets an exception only between two waits, so it waits in short stretches.
_SECONDS_A_WAIT = 0.1


class Overdue(BaseException):
    """Ends code whose timeout has passed. It is no Exception, so that a retry loop lets it through."""


def start(work: Callable[[], Value]) -> Future[Value]:
    outcome, _ = _start_thread(work)
    return outcome


def call_within(seconds: float, work: Callable[[], Value]) -> Value:
    """Calls `work` in a thread. If the seconds pass, `Overdue` is raised here, and there at its next line of Python."""
    outcome, thread = _start_thread(work)
    if wait([outcome], seconds).done:
        return outcome.result()
    assert thread.ident is not None
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(Overdue))
    raise Overdue


def awaited(value: Any) -> Any:
    """What a call of an `async` function comes to. Any other value is returned as it is."""
    (result,) = all_awaited([value])
    return result


def all_awaited(values: Sequence[Any]) -> list[Any]:
    """As `awaited`, for several that run side by side."""
    running = {
        index: asyncio.run_coroutine_threadsafe(_outcome_of(value), _event_loop())
        for index, value in enumerate(values)
        if inspect.isawaitable(value)
    }
    try:
        while wait(running.values(), _SECONDS_A_WAIT).not_done:
            pass
    finally:
        for future in running.values():
            future.cancel()  # It is still running only if this thread was interrupted.
    return [running[index].result().result() if index in running else value for index, value in enumerate(values)]


def _start_thread(work: Callable[[], Value]) -> tuple[Future[Value], threading.Thread]:
    outcome: Future[Value] = Future()

    def call() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=call, daemon=True)
    thread.start()
    return outcome, thread


async def _outcome_of(awaitable: Awaitable[Value]) -> Future[Value]:
    """Catches everything, since a SystemExit in a task would end the loop."""
    outcome: Future[Value] = Future()
    try:
        outcome.set_result(await awaitable)
    except BaseException as error:
        outcome.set_exception(error)
    return outcome


@cache
def _first_event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    start(loop.run_forever)
    return loop


_starting_loop = threading.Lock()


def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop serves every call, because a client or a semaphore belongs to the loop that first used it."""
    with _starting_loop:
        return _first_event_loop()
