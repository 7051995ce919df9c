"""Progress on standard error, and results on standard output."""

import sys
import time
from collections.abc import Iterable, Mapping
from datetime import timedelta
from pathlib import Path

from rich import progress
from rich.console import Console

from burnish.training.events import Event
from burnish.training.files import write_whole
from burnish.training.folder import MODEL_FOLDER, REPORT

_SHOWN = ("reward", "return", "kl", "loss")
_SECONDS_BETWEEN_LINES = 10


class Progress:
    """A bar on a terminal, and a plain line every few seconds elsewhere."""

    def __init__(self) -> None:
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=None),
            progress.TextColumn("{task.description}", markup=False),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("")
        self._first: tuple[int, float] | None = None
        self._printed = -float("inf")

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def __call__(self, event: Event) -> None:
        now = time.monotonic()
        if event.step:
            line = self._line(event, now)
            if sys.stderr.isatty():
                self._bar.start()
                self._bar.update(self._task, completed=event.step, total=event.steps, description=line)
            if event.step == event.steps or (not sys.stderr.isatty() and now - self._printed >= _SECONDS_BETWEEN_LINES):
                print(line, file=sys.stderr, flush=True)
                self._printed = now
        if scores := {
            key.removeprefix("eval/"): value for key, value in event.metrics.items() if key.startswith("eval/")
        }:
            shown = "  ".join(f"{key} {number(value)}" for key, value in scores.items() if "/" not in key)
            print(f"evaluation at step {event.step}:  {shown}", file=sys.stderr, flush=True)

    def _line(self, event: Event, now: float) -> str:
        parts = [f"step {event.step}/{event.steps}"]
        parts += [f"{key} {number(event.metrics[key])}" for key in _SHOWN if key in event.metrics]
        if skipped := event.metrics.get("skipped_total"):
            parts.append(f"skipped {skipped}")
        # The rate counts from the end of the first update, which is mostly compilation.
        self._first = self._first or (event.step, now)
        if done := event.step - self._first[0]:
            each = (now - self._first[1]) / done
            parts.append(f"{each:.1f} s/step" if each >= 1 else f"{1 / each:.1f} steps/s")
            parts.append(f"{timedelta(seconds=round(each * (event.steps - event.step)))} left")
        return "  ".join(parts)


def number(value: float | None) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def print_metrics(metrics: Mapping[str, float]) -> None:
    width = max(map(len, metrics))
    for name, value in metrics.items():
        print(f"{name:{width}}  {number(value)}")


def print_whereabouts(run: Path) -> None:
    print(f"The trained model is in {run / MODEL_FOLDER}, and the report in {run / REPORT}")


def write_lines(lines: Iterable[str], output: Path | None) -> None:
    """Streams to standard output, or to a file that replaces an older one only once it is whole."""
    if output is None:
        for line in lines:
            print(line, end="", flush=True)
    elif output.exists() and not output.is_file():
        with output.open("w", encoding="utf-8") as pipe:
            pipe.writelines(lines)
    else:
        output.parent.mkdir(parents=True, exist_ok=True)
        write_whole(output, lines)
