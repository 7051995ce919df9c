"""What the report says in figures and words: headlines, evaluation, skipped updates, recipes and samples."""

import json
import re
from collections.abc import Sequence
from itertools import dropwhile
from typing import Any, NamedTuple

import numpy as np

from burnish.errors import listing
from burnish.metrics.mistakes import TITLES, cell_text
from burnish.reporting.charts import format_number
from burnish.reporting.runs import EVAL, Record, Run

_TITLES = {
    "loss": "Loss",
    "reward": "Reward",
    "return": "Return",
    "kl": "KL",
    "entropy": "Entropy",
    "accuracy": "Accuracy",
    "f1": "F1",
    "perplexity": "Perplexity",
    "learning_rate": "Learning rate",
    "grad_norm": "Gradient norm",
    "tokens_per_second": "Tokens a second",
    "skipped_total": "Skipped so far",
}
_HEADLINE_METRICS = ("reward", "return", "accuracy", "f1", "loss", "perplexity", "kl")
_MOST_PROMPTS = 6
_MOST_COMPLETIONS = 2
_MOST_CHARACTERS = 2000
_EXCESS_CHARACTERS_ALLOWED = 100


class Figure(NamedTuple):
    value: str
    note: str = ""


Table = dict[str, list[Figure | None]]
"""Rows by their label. A row has a cell for each run, which is None where the run has no such figure."""


class Completion(NamedTuple):
    text: str
    reward: str


class Comparison(NamedTuple):
    """What the model wrote for one prompt, early in the run and late."""

    prompt: str
    before: Sequence[Completion]
    after: Sequence[Completion]


def title_of(metric: str) -> str:
    return _TITLES.get(metric, metric)


# Tables


def headlines(runs: Sequence[Run]) -> Table:
    """Returns the figures at the top of the page: the main results, and what the run took."""
    rows: Table = {}
    for metric in _HEADLINE_METRICS:
        if any(run.values(EVAL + metric).size for run in runs):
            rows[f"{title_of(metric)}, evaluation"] = [_last_value(run, EVAL + metric) for run in runs]
        rows[f"{title_of(metric)}, training"] = [_training_headline(run, metric) for run in runs]
    rows["Updates"] = [_updates(run) for run in runs]
    rows["Time"] = [_time(run) for run in runs]
    rows["Examples"] = [_total(run, "examples") for run in runs]
    rows["Tokens"] = [_total(run, "tokens") for run in runs]
    return {label: cells for label, cells in rows.items() if any(cells)}


def last_evaluation(runs: Sequence[Run]) -> Table:
    keys = dict.fromkeys(key for run in runs for key in run.series if key.startswith(EVAL))
    return {key.removeprefix(EVAL): [_last_value(run, key) for run in runs] for key in keys}


def recipe_differences(runs: Sequence[Run]) -> Table:
    rows: Table = {}
    for key in dict.fromkeys(key for run in runs for key in run.settings):
        differs = any(run.settings.get(key) != runs[0].settings.get(key) for run in runs[1:])
        if differs and key != "out":
            rows[key] = [Figure(_as_json(run.settings[key])) if key in run.settings else None for run in runs]
    return rows


def _training_headline(run: Run, metric: str) -> Figure | None:
    if run.values(EVAL + metric).size:  # The evaluation has the headline.
        return None
    trains_a_policy = "reward" in run.series or "return" in run.series
    if metric == "loss" and trains_a_policy:  # A policy's loss says nothing of how good the policy is.
        return None
    return _last_value(run, metric)


def _last_value(run: Run, key: str) -> Figure | None:
    """Gives a metric's last value, with a note of its first."""
    if key not in run.series:
        return None
    steps, values, not_finite_steps = run.series[key]
    # The last finite value of a run that went on to diverge is not its result.
    has_diverged = not_finite_steps.size and (not steps.size or not_finite_steps[-1] > steps[-1])
    if has_diverged:
        value = "not finite"
        step = not_finite_steps[-1]
    else:
        value = format_number(values[-1])
        step = steps[-1]

    notes = []
    if step != run.last("step"):
        notes.append(f"at step {step:,.0f}")
    # The first evaluation in the log may be well into the run.
    first = run.start_score(key.removeprefix(EVAL)) if key.startswith(EVAL) else None
    if first is None and values.size:
        first = values[0]
    if first is not None and format_number(first) != value:
        notes.append(f"from {format_number(first)}")
    return Figure(value, ", ".join(notes))


def _updates(run: Run) -> Figure:
    done = run.last("step") or 0
    planned = run.settings.get("train.steps")
    notes = []
    if isinstance(planned, int) and done < planned:
        notes.append(f"of {planned:,} planned")
    if skipped := skipped_updates(run):
        notes.append(f"{skipped:,} skipped")
    return Figure(f"{done:,.0f}", ", ".join(notes))


def _time(run: Run) -> Figure | None:
    seconds = run.last("seconds")
    if seconds is None:
        return None
    rates = run.values("tokens_per_second")
    if not rates.size:
        return Figure(_format_duration(seconds))
    return Figure(_format_duration(seconds), f"{format_number(float(np.median(rates)))} tokens a second")


def _format_duration(seconds: float) -> str:
    minutes, whole_seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    if minutes:
        return f"{minutes} min {whole_seconds} s"
    return f"{seconds:.1f} s"


def _total(run: Run, key: str) -> Figure | None:
    total = run.last(key)
    return Figure(format_number(total)) if total else None


# Skipped updates


def skipped_updates(run: Run) -> int:
    """Prefers the running total, which also counts the updates that were not logged."""
    return int(run.last("skipped_total") or run.values("skipped").sum())


def describe_skips(run: Run) -> str:
    if "skipped" not in run.series and "skipped_total" not in run.series:
        return "Not recorded."
    count = skipped_updates(run)
    if not count:
        return "No update was skipped."
    text = f"{count:,} {_plural('update', count)} skipped in {run.last('step'):,.0f} steps."
    if "skipped" in run.series:
        series = run.series["skipped"]
        steps = series.steps[series.values > 0].astype(int)
        if steps.size:
            text += f" Logged at {_plural('step', steps.size)} {listing(steps)}."
    return text


def _plural(noun: str, count: int) -> str:
    return f"{noun}s" if count > 1 else noun


# Mistakes


class MistakeTable(NamedTuple):
    name: str
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]


def mistake_tables(run: Run) -> list[MistakeTable]:
    tables = []
    for name, title in TITLES.items():
        if entries := run.mistakes.get(name):
            rows = [[cell_text(value) for value in entry.values()] for entry in entries]
            tables.append(MistakeTable(name, title, list(entries[0]), rows))
    return tables


# Samples


def compare_samples(run: Run) -> list[Comparison]:
    """Takes the first samples of each prompt, never the best. Prompts that both steps have are preferred."""
    before = _completions_by_prompt(run.first_samples)
    after = _completions_by_prompt(run.last_samples)
    prompts = [prompt for prompt in after if prompt in before]
    if not prompts:
        per_side = _MOST_PROMPTS // 2 if before else _MOST_PROMPTS
        prompts = list(before)[:per_side] + list(after)[:per_side]
    return [
        Comparison(_for_display(prompt), before.get(prompt, []), after.get(prompt, []))
        for prompt in prompts[:_MOST_PROMPTS]
    ]


def _completions_by_prompt(samples: Sequence[Record]) -> dict[str, list[Completion]]:
    groups: dict[str, list[Completion]] = {}
    for sample in samples:
        group = groups.setdefault(_as_text(sample.get("prompt")), [])
        if len(group) < _MOST_COMPLETIONS:
            text = _completion_for_display(sample)
            group.append(Completion(text, _format_reward(sample.get("reward"))))
    return groups


def _completion_for_display(sample: Record) -> str:
    """An episode with tools is shown whole, a turn a paragraph, from where its prompt ends."""
    messages = sample.get("messages")
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        return _for_display(_as_text(sample.get("completion")))
    prompt = sample.get("prompt")
    if isinstance(prompt, list):
        turns = messages[len(prompt) :]
    else:
        turns = list(dropwhile(lambda message: message.get("role") != "assistant", messages))
    return "\n\n".join(map(_turn_for_display, turns))


def _turn_for_display(message: Record) -> str:
    parts = [_as_text(message.get("content"))]
    if thought := message.get("reasoning_content"):
        parts.insert(0, f"(thinks) {thought}")
    for call in message.get("tool_calls", ()):
        parts.append(f"(calls) {call['function']['name']} {_as_json(call['function']['arguments'])}")
    text = "\n".join(part for part in parts if part)
    return f"{message.get('role')}: {_for_display(text)}"


def _format_reward(reward: Any) -> str:
    if isinstance(reward, int | float) and np.isfinite(reward):
        return format_number(reward)
    return ""


def _for_display(text: str) -> str:
    """A long text loses its middle, since a prompt and its completion meet at their ends."""
    # Models emit runs of line breaks, which would otherwise show only as a hole in the page.
    text = re.sub(r"\n{3,}|\n+\Z", lambda breaks: "↵" * len(breaks[0]) + "\n", text)
    excess = len(text) - _MOST_CHARACTERS
    if excess <= _EXCESS_CHARACTERS_ALLOWED:
        return text
    half = _MOST_CHARACTERS // 2
    return f"{text[:half]} [… {excess:,} characters left out …] {text[-half:]}"


def _as_text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    return _as_json(value)


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
