"""What the command shows: progress on standard error, and results on standard output."""

import math
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Self

from rich import progress
from rich.console import Console

from burnish.cli.terminal import Results, notify
from burnish.metrics.mistakes import TITLES, Mistakes, cell_text
from burnish.reporting.runs import read_runs
from burnish.reporting.verdict import verdict_on
from burnish.run.sweep import Sweep, describe, spelt
from burnish.training.events import Callback, Event
from burnish.training.files import MODEL_FOLDER, REPORT
from burnish.training.folder import RunFolder

_METRICS_SHOWN = ("reward", "return", "kl", "loss")
_TRAINING_METRICS_PRINTED = ("step", "loss", "reward", "return")
_SECONDS_BETWEEN_LINES = 10


class ProgressDisplay:
    """A callback that shows a bar on a terminal, and a plain line every few seconds elsewhere."""

    def __init__(self) -> None:
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=None),
            progress.TextColumn("{task.description}", markup=False),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        self._bar_task = self._bar.add_task("")
        # The rate counts from the end of the first step, which is mostly compilation.
        self._first_step: int | None = None
        self._first_step_time = 0.0
        self._last_line_time = -math.inf

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def __call__(self, event: Event) -> None:
        if event.step > 0:
            self._show_step(event)
        _show_evaluation(event)

    def _show_step(self, event: Event) -> None:
        now = time.monotonic()
        if self._first_step is None:
            self._first_step = event.step
            self._first_step_time = now

        parts = _describe_step(event)
        steps_timed = event.step - self._first_step
        if steps_timed:
            seconds_a_step = (now - self._first_step_time) / steps_timed
            parts += _describe_pace(seconds_a_step, steps_left=event.steps - event.step)
        line = "  ".join(parts)

        on_terminal = sys.stderr.isatty()
        if on_terminal:
            self._bar.start()
            self._bar.update(self._bar_task, completed=event.step, total=event.steps, description=line)
        line_is_due = not on_terminal and now - self._last_line_time >= _SECONDS_BETWEEN_LINES
        # The bar vanishes at the end, so the last step is always printed.
        if line_is_due or event.step == event.steps:
            notify(line)
            self._last_line_time = now


@contextmanager
def showing_progress() -> Iterator[Sequence[Callback]]:
    with ProgressDisplay() as display:
        yield [display]


def _describe_step(event: Event) -> list[str]:
    parts = [f"step {event.step}/{event.steps}"]
    parts += [f"{key} {_format_number(event.metrics[key])}" for key in _METRICS_SHOWN if key in event.metrics]
    if skipped := event.metrics.get("skipped_total"):
        parts.append(f"skipped {skipped}")
    return parts


def _describe_pace(seconds_a_step: float, steps_left: int) -> list[str]:
    if seconds_a_step >= 1:
        rate = f"{seconds_a_step:.1f} s/step"
    else:
        rate = f"{1 / seconds_a_step:.1f} steps/s"
    time_left = timedelta(seconds=round(seconds_a_step * steps_left))
    return [rate, f"{time_left} left"]


def _show_evaluation(event: Event) -> None:
    scores = {key.removeprefix("eval/"): value for key, value in event.metrics.items() if key.startswith("eval/")}
    if not scores:
        return
    # A name with a slash is a part of another score, and is left to the log.
    shown = "  ".join(f"{name} {_format_number(value)}" for name, value in scores.items() if "/" not in name)
    notify(f"evaluation at step {event.step}:  {shown}")


def _format_number(value: float | None) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def print_metrics(results: Results, metrics: Mapping[str, float]) -> None:
    width = max(len(name) for name in metrics)
    for name, value in metrics.items():
        results.print(f"{name:{width}}  {_format_number(value)}")


def show_mistakes(mistakes: Mistakes | None) -> None:
    """They go to standard error, since scripts read the metrics on standard output line by line."""
    for name, entries in (mistakes or {}).items():
        if entries:
            # A text is of any length, so it goes last, where it pushes no column aside.
            columns = sorted(entries[0], key=lambda column: column == "text")
            rows = [[cell_text(entry[column]) for column in columns] for entry in entries]
            notify(f"\n{TITLES[name]}\n{_table([columns, *rows])}")


def print_sweep(results: Results, sweep: Sweep) -> None:
    rows = [[*sweep.trials[0].keys, sweep.metric]]
    for trial in sweep.trials:
        outcome = _format_number(trial.score) if trial.error is None else f"failed: {trial.error}"
        rows.append([*map(spelt, trial.keys.values()), outcome])
    results.print(_table(rows))
    if sweep.best is not None:
        results.print(f"The best run has {describe(sweep.best.keys)}, and is in {sweep.best.folder}")
    if sweep.report is not None:
        results.print(f"The report that compares them is {sweep.report}")


def _table(rows: Sequence[Sequence[str]]) -> str:
    lines = [[" ".join(cell.split()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def print_summary(results: Results, run: Path) -> None:
    """The scores are those of the model that was exported, which need not be the last step's."""
    folder = RunFolder(run)
    manifest = folder.manifest()
    metrics = folder.log.last_metrics(until_step=manifest["exported"])
    printed_keys = [key for key in metrics if key in _TRAINING_METRICS_PRINTED or key.startswith("eval/")]
    if printed_keys:  # The log may have been deleted since the run finished.
        print_metrics(results, {key: metrics[key] for key in printed_keys})
    print_result_paths(results, run)
    if verdict := verdict_on(read_runs([run])[0]):
        notify(verdict)  # Scripts read standard output.


def print_result_paths(results: Results, run: Path) -> None:
    manifest = RunFolder(run).manifest()
    if manifest["exported"] != manifest["finished"]:
        results.print(
            f"The exported model is the best, of step {manifest['exported']}. The last step was {manifest['finished']}."
        )
    results.print(f"The trained model is in {run / MODEL_FOLDER}, and the report in {run / REPORT}")
