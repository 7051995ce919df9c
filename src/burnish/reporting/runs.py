"""Reads what the report needs from run folders, which may be unfinished or still being written."""

import math
import tomllib
from array import array
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import from_json

from burnish.errors import BurnishError
from burnish.training.files import MANIFEST, METRICS, MISTAKES, RECIPE, SAMPLES, read_preview

Record = dict[str, Any]
"""A line of metrics.jsonl or of samples.jsonl."""

EVAL = "eval/"
"""The prefix of an evaluation's metrics."""
_TRAINING_SAMPLE_LINES = 512
"""Training samples are read from this many lines at each end of the file, which can hold millions."""


class Series(NamedTuple):
    """The values of one metric, in order of step."""

    steps: np.ndarray
    values: np.ndarray
    """Only those that are finite."""
    not_finite_steps: np.ndarray
    """The steps at which the metric was logged and was not a finite number."""


@dataclass(frozen=True, kw_only=True)
class Run:
    name: str
    recipe: str
    """The text of recipe.toml."""
    settings: dict[str, Any]
    """The recipe by dotted key."""
    manifest: Record
    """What run.json holds. It is empty if that cannot be read."""
    exported_step: int | None
    """None while the run has not finished."""
    series: dict[str, Series]
    first_samples: list[Record]
    """The samples of the first step that has any. It is empty if no later step has."""
    last_samples: list[Record]
    """The samples of the last step that has any."""
    mistakes: Record
    """The line of report.mistakes.jsonl for the exported step, or else the last. It is empty if there is none."""

    def values(self, key: str) -> np.ndarray:
        return self.series[key].values if key in self.series else np.empty(0)

    def last(self, key: str) -> float | None:
        """The metric's last finite value."""
        values = self.values(key)
        return float(values[-1]) if values.size else None

    def start_score(self, metric: str) -> float | None:
        """The starting model's, if the manifest has it."""
        scores = self.manifest.get("start")
        score = scores.get(metric) if isinstance(scores, dict) else None
        return score if isinstance(score, float) else None


def read_runs(folders: Sequence[Path]) -> list[Run]:
    """Reads each folder once, however often it is named."""
    for folder in folders:
        if not (folder / RECIPE).is_file():
            reason = f"it holds no {RECIPE}" if folder.is_dir() else "there is no such folder"
            raise BurnishError(f"{folder} is not a run: {reason}. Name a folder that `burnish train` wrote.")
    distinct = list(dict.fromkeys(folder.resolve() for folder in folders))
    return [_read_run(folder, _short_name(folder, distinct)) for folder in distinct]


def _short_name(folder: Path, all_folders: Sequence[Path]) -> str:
    """Returns the shortest end of the path that no other run has."""
    others = [other for other in all_folders if other != folder]
    length = 1
    while any(other.parts[-length:] == folder.parts[-length:] for other in others):
        length += 1
    return Path(*folder.parts[-length:]).as_posix()


def _read_run(folder: Path, name: str) -> Run:
    recipe = (folder / RECIPE).read_text(encoding="utf-8", errors="replace")
    try:
        settings = dict(_dotted_keys(tomllib.loads(recipe)))
    except tomllib.TOMLDecodeError as error:
        raise BurnishError(f"{folder / RECIPE} is not valid TOML: {error}. Mend it, or leave this run out.") from None
    first_samples, last_samples = _read_samples(folder / SAMPLES)
    preview = read_preview(folder)
    has_both_evaluations = all(side and side[0].get("split") == "eval" for side in (first_samples, last_samples))
    if preview.get("before") and preview.get("after") and not has_both_evaluations:
        first_samples, last_samples = preview["before"], preview["after"]
    manifest = next(iter(_objects([b"".join(_lines(folder / MANIFEST))])), {})
    exported_step = _exported_step(manifest)
    return Run(
        name=name,
        recipe=recipe,
        settings=settings,
        manifest=manifest,
        exported_step=exported_step,
        series=_read_series(folder / METRICS),
        first_samples=first_samples,
        last_samples=last_samples,
        mistakes=_read_mistakes(folder, exported_step),
    )


def _dotted_keys(table: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Flattens nested tables. A list of tables is numbered, as in reward.0.weight."""
    for key, value in table.items():
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            value = dict(enumerate(value))
        if isinstance(value, dict):
            yield from _dotted_keys(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _read_series(path: Path) -> dict[str, Series]:
    # A log can have millions of lines, but they have only a few sets of keys. The lines of each set go into one packed
    # table, which spares a Python step and an object for every value.
    tables: dict[tuple[str, ...], array[float]] = defaultdict(lambda: array("d"))
    for record in _parse(_lines(path)):
        table = tables[tuple(record)]
        try:
            table.fromlist(list(record.values()))
        except TypeError:  # Some value is not a number.
            table.fromlist([value if isinstance(value, int | float) else math.nan for value in record.values()])

    steps_by_key = defaultdict(list)
    values_by_key = defaultdict(list)
    for keys, table in tables.items():
        columns = np.frombuffer(table).reshape(-1, len(keys)).T
        steps = columns[keys.index("step")]
        for key, values in zip(keys, columns, strict=True):
            steps_by_key[key].append(steps)
            values_by_key[key].append(values)
    return {key: _series(np.concatenate(steps_by_key[key]), np.concatenate(values_by_key[key])) for key in steps_by_key}


def _series(steps: np.ndarray, values: np.ndarray) -> Series:
    order = np.argsort(steps, kind="stable")
    steps = steps[order]
    values = values[order]
    finite = np.isfinite(values)
    return Series(steps=steps[finite], values=values[finite], not_finite_steps=steps[~finite])


def _read_samples(path: Path) -> tuple[list[Record], list[Record]]:
    """Returns early samples and late ones. Those of evaluations are preferred, since their prompts are the same."""
    # Searching the bytes first spares the parsing of nearly every training sample.
    candidates = _parse(line for line in _lines(path) if b'"eval"' in line)
    first_evaluation, last_evaluation = _first_and_last_step(
        record for record in candidates if record.get("split") == "eval"
    )
    if first_evaluation:
        return first_evaluation, last_evaluation

    lines = _lines(path)
    head = list(islice(lines, _TRAINING_SAMPLE_LINES))
    tail = deque(lines, maxlen=_TRAINING_SAMPLE_LINES)
    first_training, last_training = _first_and_last_step(
        record for record in _parse([*head, *tail]) if record.get("split") != "eval"
    )
    if not last_evaluation:
        return first_training, last_training

    # There is just one evaluation. Training samples stand in on its other side.
    if last_training and last_training[0]["step"] > last_evaluation[0]["step"]:
        return last_evaluation, last_training
    return first_training or last_training, last_evaluation


def _exported_step(manifest: Record) -> int | None:
    """A run notes it just before its last report. One of an older release, with no "metric", keeps it if extended."""
    step = manifest.get("exported")
    is_current = "metric" in manifest or manifest.get("finished")
    return step if is_current and isinstance(step, int) else None


def _read_mistakes(folder: Path, exported: int | None) -> Record:
    chosen: Record = {}
    for record in _parse(_lines(folder / MISTAKES)):
        if exported is None or record["step"] <= exported:
            chosen = record
    return chosen


def _first_and_last_step(records: Iterable[Record]) -> tuple[list[Record], list[Record]]:
    """Returns the records of the first step and of the last. If there is only one step, it counts as the last."""
    first: list[Record] = []
    last: list[Record] = []
    for record in records:
        if last and record["step"] != last[0]["step"]:
            if not first:
                first = last
            last = []
        last.append(record)
    return first, last


def _lines(path: Path) -> Iterator[bytes]:
    if path.is_file():
        with path.open("rb") as file:
            yield from file


def _parse(lines: Iterable[bytes]) -> Iterator[Record]:
    return (record for record in _objects(lines) if isinstance(record.get("step"), int))


def _objects(lines: Iterable[bytes]) -> Iterator[Record]:
    for line in lines:
        try:
            record = from_json(line)
        except ValueError:  # A kill, or a writer that is still at work, leaves a torn line.
            continue
        if isinstance(record, dict):
            yield record
