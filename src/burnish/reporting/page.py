"""Writes the report: sorts the charts into sections, and fills the template `page.html`."""

import base64
import functools
import hashlib
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import jinja2

from burnish.errors import BurnishError
from burnish.reporting import summary
from burnish.reporting.charts import Chart, Curve, lay_out_chart
from burnish.reporting.runs import EVAL, Run, read_runs
from burnish.reporting.verdict import verdict_on
from burnish.training.files import write_lines

_SECTIONS = ("main", "rewards", "sources", "eval", "skips", "other")
_MAIN_METRICS = ("reward", "return", "loss", "kl", "entropy", "learning_rate", "grad_norm", "tokens_per_second")
_NOT_DRAWN = {"step", "seconds", "examples", "tokens", "skipped"}
_BASELINES = ("commonest/", "mean/")  # Training does not move them.


def is_report(path: Path) -> bool:
    return path.is_file() and " · Burnish</title>".encode() in path.read_bytes()


def write_report(folders: Sequence[Path], target: Path) -> None:
    """Writes one HTML page about the run folders, overlaid if there are several. It loads nothing and has no script."""
    if not folders:
        raise BurnishError("A report needs at least one run folder.")
    if target.is_dir():
        raise BurnishError(f"The report cannot be written to {target}, a folder. Name a file, such as report.html.")
    runs = read_runs(folders)
    page = _template().render(
        runs=runs,
        verdict=verdict_on(runs[0]) if len(runs) == 1 else "",
        headlines=summary.headlines(runs),
        evaluation=summary.last_evaluation(runs),
        differences=summary.recipe_differences(runs),
        skips=[summary.describe_skips(run) for run in runs],
        mistakes=[summary.mistake_tables(run) for run in runs],
        samples=[summary.compare_samples(run) for run in runs],
        charts=_charts_by_section(runs),
    )
    # A folder's name need not be valid UTF-8.
    write_lines([page.encode(errors="replace").decode()], target)


def _charts_by_section(runs: Sequence[Run]) -> dict[str, list[Chart]]:
    """Makes a chart for each metric, with the main metrics first and the others in the order of the logs."""
    logged_metrics = [key.removeprefix(EVAL) for run in runs for key in run.series]
    not_drawn = set(_NOT_DRAWN)
    if not any(summary.skipped_updates(run) for run in runs):
        not_drawn.add("skipped_total")
    last_step = max(run.last("step") or 0 for run in runs)

    sections: dict[str, list[Chart]] = {name: [] for name in _SECTIONS}
    for metric in dict.fromkeys([*_MAIN_METRICS, *logged_metrics]):
        training_curves = _curves(runs, metric, is_evaluation=False)
        curves = training_curves + _curves(runs, EVAL + metric, is_evaluation=True)
        if curves and metric not in not_drawn and not metric.startswith(_BASELINES):
            section, title = _section_and_title(metric, has_training_curve=bool(training_curves))
            sections[section].append(lay_out_chart(title, curves, last_step))
    return sections


def _curves(runs: Sequence[Run], key: str, is_evaluation: bool) -> list[Curve]:
    return [Curve(index, run.series[key], is_evaluation) for index, run in enumerate(runs) if key in run.series]


def _section_and_title(metric: str, has_training_curve: bool) -> tuple[str, str]:
    if metric.startswith("reward/"):
        return "rewards", metric.removeprefix("reward/")
    if metric.startswith("source/"):
        source, _, term = metric.removeprefix("source/").rpartition("/")
        return "sources", f"{source}: {term}"
    title = summary.title_of(metric)
    if metric == "skipped_total":
        return "skips", title
    if metric in _MAIN_METRICS:
        return "main", title
    if has_training_curve:
        return "other", title
    return "eval", title


@functools.cache
def _template() -> jinja2.Template:
    folder = files("burnish.reporting")
    style = (folder / "page.css").read_text(encoding="utf-8")
    # The page's content security policy admits this one style sheet, by its hash, and nothing else.
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    source = (folder / "page.html").read_text(encoding="utf-8")
    return environment.from_string(source, globals={"style": style, "style_digest": digest})
