"""All that the command writes goes through here, so that text stays text and standard output holds only results.

Data, models and file names can hold control characters, which a terminal would obey. They are shown as escapes, and
so is what the stream's encoding lacks.
"""

import codecs
import json
import os
import re
import sys
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import TextIO

from burnish.errors import printable

_STDOUT = 1
_STDERR = 2
_NAMES_OF_STDOUT = (Path("/dev/stdout"), Path("/dev/fd/1"), Path("/proc/self/fd/1"))
_PLAIN_MARKS = str.maketrans({"⟦": "[[", "⟧": "]]", "…": "...", "→": "->", "█": "#"})

_claim = ExitStack()


class Results:
    """The command's own way to standard output."""

    def __init__(self, stream: TextIO, descriptor: int) -> None:
        self._stream = stream
        self._descriptor = descriptor

    def print(self, text: object = "") -> None:
        print(_fitted(str(text), self._stream), file=self._stream, flush=True)

    def write(self, text: str) -> None:
        """A part of a line."""
        print(_fitted(text, self._stream), end="", file=self._stream, flush=True)

    def print_json(self, line: str) -> None:
        """Takes a line of `json_line`. JSON has its own escapes, so no encoding changes its value."""
        if not _is_unicode(self._stream):
            line = re.sub(r"[^\x00-\x7f]+", lambda found: json.dumps(found[0])[1:-1], line)
        print(line, end="", file=self._stream, flush=True)

    def resolve(self, output: Path) -> Path:
        """A file that the user wants written, where /dev/stdout still means the command's standard output."""
        if output in _NAMES_OF_STDOUT:
            return Path(f"/dev/fd/{self._descriptor}")
        return output


def claim_output() -> Results:
    """From now on, what a user's code, a library or a child process prints goes to standard error."""
    stream: TextIO = sys.stdout
    encoding = stream.encoding
    stream.flush()
    descriptor = os.dup(_STDOUT)
    _claim.callback(os.close, descriptor)
    _claim.callback(os.dup2, descriptor, _STDOUT)
    _claim.callback(stream.flush)
    os.dup2(_STDERR, _STDOUT)
    _claim.enter_context(redirect_stdout(sys.stderr))
    if stream is sys.__stdout__:  # Any other stream is a caller's own, and does not write to that descriptor.
        stream = _claim.enter_context(os.fdopen(descriptor, "w", encoding=encoding, closefd=False))
    return Results(stream, descriptor)


def release_output() -> None:
    _claim.close()


def notify(text: str) -> None:
    """Prints to standard error, which is looked up each time because a progress bar replaces it."""
    print(_fitted(text, sys.stderr), file=sys.stderr, flush=True)


def _fitted(text: str, stream: TextIO) -> str:
    text = printable(text)
    if _is_unicode(stream):
        return text
    return text.translate(_PLAIN_MARKS).encode(stream.encoding, "backslashreplace").decode(stream.encoding)


def _is_unicode(stream: TextIO) -> bool:
    return codecs.lookup(stream.encoding or "utf-8").name.startswith("utf")
