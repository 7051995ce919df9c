"""A run's logs: metrics.jsonl, samples.jsonl, report.mistakes.jsonl, the preview and the TensorBoard files.

They are written at every logged step, and so run ahead of the checkpoints. A resumed run cuts them back to its
checkpoint, so that each step is in them once.
"""

import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from burnish.errors import CONTROL_CHARACTER, BurnishError
from burnish.metrics.mistakes import Mistakes
from burnish.training.events import Event
from burnish.training.files import METRICS, MISTAKES, PREVIEW, SAMPLES, TENSORBOARD, read_preview, write_atomically
from burnish.training.state import Sample
from burnish.training.tensorboard import EVENT_FILE_PREFIX, TensorBoard


class Log:
    """The callback that writes the logs of a run folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.is_complete = True
        """False once a write has failed. A later checkpoint would then leave a gap in the log."""
        self._tensorboard: TensorBoard | None = None

    def __call__(self, event: Event) -> None:
        if not event.logged:
            return
        with self._writing():
            self._append(SAMPLES, event.samples)
            self._append(METRICS, [event.metrics])
            if self._tensorboard is None:
                self._tensorboard = TensorBoard(self.folder / TENSORBOARD, first_step=event.step)
            self._tensorboard(event)

    def add_mistakes(self, step: int, mistakes: Mistakes) -> None:
        with self._writing():
            self._append(MISTAKES, [{"step": step} | mistakes])

    def set_preview(self, side: Literal["before", "after"], step: int, samples: Sequence[Sample]) -> None:
        """It replaces that side's earlier texts, as those of a run that has been extended."""
        path = self.folder / PREVIEW
        with self._writing():
            sides = read_preview(self.folder) | {side: [{"step": step, "split": "eval"} | each for each in samples]}
            write_atomically(path, json_line(sides))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.is_complete = False
            raise BurnishError(
                f"Cannot write the logs in {self.folder}: {error.strerror}. Mend that, then use --resume."
            ) from error

    def flush(self) -> None:
        """Puts the logs on the disk. It comes before a save, so that a power cut cannot leave them behind it."""
        for path in self._json_logs():
            with path.open("ab") as file:
                os.fsync(file.fileno())

    def close(self) -> None:
        """Closes the TensorBoard file. A later event opens a new one."""
        tensorboard = self._tensorboard
        self._tensorboard = None
        if tensorboard is not None:
            tensorboard.close()

    def rewind(self, step: int) -> None:
        """Cuts off what was logged after `step`, and a line that a kill left torn."""
        for path in self._json_logs():
            kept_ends = (end for record, end in _whole_lines(path) if record["step"] <= step)
            os.truncate(path, max(kept_ends, default=0))

    def metrics(self, until_step: float = math.inf) -> Iterator[dict[str, Any]]:
        if (self.folder / METRICS).exists():
            for record, _ in _whole_lines(self.folder / METRICS):
                if record["step"] <= until_step:
                    yield record

    def last_metrics(self, until_step: float = math.inf) -> dict[str, Any]:
        last_record: dict[str, Any] = {}
        for record in self.metrics(until_step):
            last_record = record
        return last_record

    def clear(self) -> None:
        event_files = (self.folder / TENSORBOARD).glob(f"{EVENT_FILE_PREFIX}*")
        for path in (*self._json_logs(), self.folder / PREVIEW, *event_files):
            path.unlink(missing_ok=True)

    def _json_logs(self) -> list[Path]:
        return [self.folder / name for name in (METRICS, SAMPLES, MISTAKES) if (self.folder / name).exists()]

    def _append(self, name: str, records: Iterable[dict[str, Any]]) -> None:
        lines = "".join(json_line(record) for record in records)
        if lines:
            with (self.folder / name).open("a", encoding="utf-8") as file:
                file.write(lines)


def json_line(record: dict[str, Any]) -> str:
    """Returns a line of strict JSON, which has no NaN: a value that is not finite becomes null."""
    line = json.dumps(_finite(record), ensure_ascii=False)
    # JSON lets some control characters stand, which a terminal would obey.
    return CONTROL_CHARACTER.sub(lambda found: f"\\u{ord(found[0]):04x}", line) + "\n"


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _whole_lines(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Yields the record of each line that is not torn, with the offset of the line's end."""
    end = 0
    with path.open("rb") as file:
        for line in file:
            end += len(line)
            if not line.endswith(b"\n"):
                continue
            try:
                record = json.loads(line)
            except ValueError:
                continue
            yield record, end
