"""One process to a run folder."""

import errno
import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from burnish.errors import BurnishError

logger = logging.getLogger(__name__)

# A POSIX lock dies with its process and is not inherited by its children, but does not keep out its own process.
_held: set[Path] = set()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    path = folder.resolve() / ".lock"
    busy = f"Another process is training in {folder}. Wait for it, stop it, or choose another folder with out=FOLDER."
    if path in _held:
        raise BurnishError(busy)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    _held.add(path)
    try:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise BurnishError(busy) from None
            logger.warning("%s cannot be locked (%s), so nothing keeps a second process out.", folder, error.strerror)
        yield
    finally:
        _held.discard(path)
        os.close(descriptor)
