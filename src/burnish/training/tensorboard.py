"""Scalars, sample text and histograms for TensorBoard.

The messages and the checksum are tensorboardX's. Its writer is not used: it imports PyTorch wherever that is installed,
and writes from a thread, which on a full disk dies and leaves the caller waiting on a full queue.
"""

import functools
import importlib
import importlib.util
import re
import struct
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from burnish.training.events import Event
    from burnish.training.state import Sample

_PREFIX = "events.out.tfevents."
_BINS = 48
_MOST_SAMPLES = 8
_TRAINING_TEXTS = 20
"""How many times in a run the training samples are written."""


class TensorBoard:
    """A callback that writes one event file in `folder`, in the caller's thread: a failed write raises OSError.

    What earlier processes logged from `first_step` on is superseded.
    """

    def __init__(self, folder: Path, first_step: int) -> None:
        self._library = _library()
        self._next_training_text = first_step
        folder.mkdir(parents=True, exist_ok=True)
        # Unbuffered, so that a kill loses nothing and closing has nothing left to fail on.
        self._file = (folder / _next_name(folder)).open("xb", buffering=0)
        try:
            self._write(file_version="brain.Event:2")
            # A new run says START too, because TensorBoard takes only the second that it meets for a restart.
            self._write(step=first_step, session_log={"status": "START"})
        except OSError:
            self.close()
            raise

    def __call__(self, event: "Event") -> None:
        if not event.logged:
            return
        values: list[dict[str, Any]] = [
            {"tag": name, "simple_value": float(value)}
            for name, value in event.metrics.items()
            if name != "step" and value is not None
        ]
        if samples := [sample for sample in event.samples if sample["split"] == "eval"]:
            values.append(_text("samples/eval", samples))
        samples = [sample for sample in event.samples if sample["split"] == "train"]
        if samples and event.step >= self._next_training_text:
            values.append(_text("samples/train", samples))
            self._next_training_text = event.step + max(10, event.steps // _TRAINING_TEXTS)
        for name, tensor in event.tensors.items():
            if histogram := _histogram(tensor):
                values.append({"tag": name, "histo": histogram})
        self._write(step=event.step, summary={"value": values})

    def close(self) -> None:
        self._file.close()

    def _write(self, **fields: Any) -> None:
        """Appends one record, or nothing: a reader stops at a torn record, and would miss all that follow it."""
        data = self._library.Event(wall_time=time.time(), **fields).SerializeToString()
        length = struct.pack("<Q", len(data))
        record = length + self._checksum(length) + data + self._checksum(data)
        start = self._file.tell()
        try:
            while record:
                record = record[self._file.write(record) :]
        except OSError:
            self._file.truncate(self._file.seek(start))
            raise

    def _checksum(self, data: bytes) -> bytes:
        """The masked CRC of the TFRecord format."""
        crc = self._library.crc32c(data)
        return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


@functools.cache
def _library() -> SimpleNamespace:
    """Two modules of tensorboardX, loaded without its `__init__`, which imports PyTorch and cloud clients."""
    package = "tensorboardX"
    spec = None if package in sys.modules else importlib.util.find_spec(package)
    if spec:
        sys.modules[package] = importlib.util.module_from_spec(spec)
    try:
        return SimpleNamespace(
            Event=importlib.import_module(f"{package}.proto.event_pb2").Event,
            crc32c=importlib.import_module(f"{package}.crc32c").crc32c,
        )
    finally:
        if spec:
            # The user's own `import tensorboardX` must find the whole package, not this shell.
            for name in [name for name in sys.modules if name.partition(".")[0] == package]:
                del sys.modules[name]


def _next_name(folder: Path) -> str:
    """TensorBoard reads files in order of name, so this sorts last even within one second or after a clock change."""
    stamps = (re.match(r"\d+", file.name.removeprefix(_PREFIX)) for file in folder.glob(f"{_PREFIX}*"))
    stamp = max([int(time.time()), *(int(match[0]) + 1 for match in stamps if match)])
    return f"{_PREFIX}{stamp:010}.burnish"


def _text(tag: str, samples: Sequence["Sample"]) -> dict[str, Any]:
    text = "\n\n".join(
        "\n".join(f"{name}: {value}" for name, value in sample.items() if name not in ("step", "split"))
        for sample in samples[:_MOST_SAMPLES]
    )
    # TensorBoard renders Markdown. Nothing in an indented block can end it, as backticks would end a fence.
    block = "\n".join(f"    {line}" for line in text.splitlines())
    return {
        "tag": tag,
        "metadata": {"plugin_data": {"plugin_name": "text"}},
        "tensor": {"dtype": "DT_STRING", "string_val": [block.encode(errors="replace")]},
    }


def _histogram(tensor: Any) -> dict[str, Any] | None:
    """Of the finite values; None if there are none."""
    values = np.asarray(tensor).ravel()
    values = values[np.isfinite(values)].astype(np.float64)
    if not values.size:
        return None
    low, high = values.min(), values.max()
    if low == high:
        counts, limits = np.array([values.size]), np.array([high])
    else:
        # NumPy refuses a range that is too narrow for its bins, unless it begins at zero.
        counts, edges = np.histogram(values - low, _BINS, range=(0, high - low))
        limits = edges[1:] + low
    return {
        "min": low,
        "max": high,
        "num": values.size,
        "sum": values.sum(),
        "sum_squares": values @ values,
        "bucket_limit": limits.tolist(),
        "bucket": counts.tolist(),
    }
