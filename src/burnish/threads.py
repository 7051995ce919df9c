"""Running a user's code beside the main thread: plain functions in threads, and coroutines on one event loop.

The threads are daemons, so code that never returns does not keep the process alive.
"""

import asyncio
import ctypes
import inspect
import threading
import weakref
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, wait
from functools import cache
from queue import SimpleQueue
from typing import Any, TypeVar

Value = TypeVar("Value")

# A thread gets an exception only between two waits, so it waits in short stretches.
_SECONDS_A_WAIT = 0.1
_SECONDS_TO_GIVE_WAY = 1.0


class Overdue(BaseException):
    """Ends code whose timeout has passed. It is no Exception, so that a retry loop lets it through."""


class _Job:
    def __init__(self, work: Callable[[], Any]) -> None:
        self._work = work
        self.outcome: Future[Any] = Future()
        self._is_over = False
        self._lock = threading.Lock()  # It keeps an interruption from reaching the thread's next job.

    def run(self) -> None:
        try:
            try:
                value = self._work()
            finally:
                with self._lock:
                    self._is_over = True
        except BaseException as error:
            self.outcome.set_exception(error)
        else:
            self.outcome.set_result(value)

    def interrupt(self, thread: threading.Thread) -> None:
        assert thread.ident is not None
        with self._lock:
            if not self._is_over:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(Overdue))


class Worker:
    """A thread that does one piece of work after another, and ends when this object is dropped.

    It is for objects that belong to the thread that made them, as a connection to SQLite does.
    """

    def __init__(self) -> None:
        self._start_thread()

    def start(self, work: Callable[[], Value]) -> Future[Value]:
        return self._queue(work).outcome

    def call_within(self, seconds: float, work: Callable[[], Value]) -> Value:
        """If the seconds pass, `Overdue` is raised here, and in the work at its next line of Python."""
        job = self._queue(work)
        if wait([job.outcome], seconds).done:
            return job.outcome.result()
        job.interrupt(self._thread)
        if not wait([job.outcome], _SECONDS_TO_GIVE_WAY).done:
            self._end_thread()  # It is stuck in C, and is left behind.
            self._start_thread()
        raise Overdue

    def _queue(self, work: Callable[[], Any]) -> _Job:
        job = _Job(work)
        self._jobs.put(job)
        return job

    def _start_thread(self) -> None:
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._thread = threading.Thread(target=_run_jobs, args=[self._jobs], daemon=True)
        self._thread.start()
        self._end_thread = weakref.finalize(self, self._jobs.put, None)


def _run_jobs(jobs: SimpleQueue[_Job | None]) -> None:
    for job in iter(jobs.get, None):
        job.run()
        del job  # Its work may hold the worker, which could then never be dropped.


def start(work: Callable[[], Value]) -> Future[Value]:
    return Worker().start(work)


def results_of(futures: Sequence[Future[Value]]) -> list[Value]:
    while wait(futures, _SECONDS_A_WAIT).not_done:
        pass
    return [future.result() for future in futures]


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
        results_of(list(running.values()))
    finally:
        for future in running.values():
            future.cancel()  # It is still running only if this thread was interrupted.
    return [running[index].result().result() if index in running else value for index, value in enumerate(values)]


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
