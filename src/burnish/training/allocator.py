"""Keeping a CPU's working memory from one update to the next.

XLA asks malloc for its scratch memory on every call. glibc maps a large block afresh and unmaps it afterwards, so every
update would fault in, and the kernel would clear, up to a gigabyte of pages.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import psutil

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8
_USUAL_MMAP_MAX, _USUAL_TRIM_THRESHOLD = 65536, 2**26


def _glibc() -> ctypes.CDLL | None:
    """None where JAX may have an accelerator, or the user has tuned malloc."""
    tuned = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if tuned or platform.libc_ver()[0] != "glibc" or find_spec("jax_plugins") or find_spec("libtpu"):
        return None
    return ctypes.CDLL(None)


def use_one_arena() -> None:
    """Only the main arena can hold a block of over 64 MiB. Others come with threads, which some imports start."""
    if libc := _glibc():
        libc.mallopt(_ARENA_MAX, 1)


@contextmanager
def reusing_memory() -> Iterator[None]:
    if (libc := _glibc()) is None:
        yield
        return
    import jax.monitoring

    def after_compiling(event: str, *_: object, **__: object) -> None:
        # The compiler's leavings split the kept block, so the next scratch memory would come on top of it.
        if event.endswith("backend_compile_duration"):
            libc.malloc_trim(0)

    jax.monitoring.register_event_duration_secs_listener(after_compiling)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(after_compiling)
        libc.mallopt(_MMAP_MAX, _USUAL_MMAP_MAX)
        libc.mallopt(_TRIM_THRESHOLD, _USUAL_TRIM_THRESHOLD)
        libc.malloc_trim(0)


class Trimmer:
    """A callback that hands back what a compilation or a save has left unused, so that kept memory cannot pile up."""

    def __init__(self) -> None:
        self._libc, self._settled = _glibc(), 0

    def __call__(self, _: object) -> None:
        resident = psutil.Process().memory_info().rss
        if self._libc and 0 < 1.1 * self._settled < resident:
            self._libc.malloc_trim(0)
            self._settled = 0  # The next update faults in what it needs.
        else:
            self._settled = self._settled or resident
