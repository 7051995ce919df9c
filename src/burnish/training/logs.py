"""A run's metrics.jsonl, samples.jsonl and TensorBoard files."""

import json
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from burnish.errors import BurnishError
from burnish.training.events import Event
from burnish.training.tensorboard import TensorBoard

METRICS = "metrics.jsonl"
SAMPLES = "samples.jsonl"
TENSORBOARD = "tensorboard"


class Log:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.healthy = True
        """False once a line was lost. A later checkpoint would then leave a gap in the log."""
        self._board: TensorBoard | None = None

    def __call__(self, event: Event) -> None:
        if not event.logged:
            return
        try:
            self._append(SAMPLES, event.samples)
            self._append(METRICS, [event.metrics])
            self._board = self._board or TensorBoard(self.folder / TENSORBOARD, event.step)
            self._board(event)
        except OSError as error:
            self.healthy = False
            raise BurnishError(
                f"Cannot write the logs in {self.folder}: {error.strerror}. Mend that, then use --resume."
            ) from error

    def flush(self) -> None:
        """Called before a save, so that a power cut cannot leave the log behind its checkpoint."""
        for name in (METRICS, SAMPLES):
            if (self.folder / name).exists():
                with (self.folder / name).open("ab") as file:
                    os.fsync(file.fileno())

    def close(self) -> None:
        board, self._board = self._board, None
        if board is not None:
            board.close()

    def rewind(self, step: int) -> None:
        """Cuts off what was logged after `step`, and a line that a kill left torn."""
        for name in (METRICS, SAMPLES):
            if (self.folder / name).exists():
                ends = (end for record, end in _records(self.folder / name) if record["step"] <= step)
                os.truncate(self.folder / name, max(ends, default=0))

    def last_metrics(self) -> dict[str, Any]:
        last: dict[str, Any] = {}
        for record, _ in _records(self.folder / METRICS) if (self.folder / METRICS).exists() else ():
            last = record
        return last

    def clear(self) -> None:
        for file in (
            self.folder / METRICS,
            self.folder / SAMPLES,
            *(self.folder / TENSORBOARD).glob("events.out.tfevents.*"),
        ):
            file.unlink(missing_ok=True)

    def _append(self, name: str, records: Iterable[dict[str, Any]]) -> None:
        if lines := "".join(json_line(record) for record in records):
            with (self.folder / name).open("a", encoding="utf-8") as file:
                file.write(lines)


def _records(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Each whole line, with the offset of its end."""
    end = 0
    with path.open("rb") as file:
        for line in file:
            end += len(line)
            try:
                if line.endswith(b"\n"):
                    yield json.loads(line), end
            except ValueError:
                continue


def json_line(record: dict[str, Any]) -> str:
    """Strict JSON, which has no NaN: a value that is not finite becomes null."""
    finite = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in record.items()}
    return json.dumps(finite, ensure_ascii=False) + "\n"
