"""What a finished run's evaluations come to, in plain sentences, with the one key to try next."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from burnish.reporting.charts import format_number
from burnish.reporting.runs import EVAL, Run
from burnish.training.settings import is_better_lower

# Means over rows of a score from 0 to 1. The number of rows gives their standard error, or for F1 and MRR a like size.
_SHARES = ("accuracy", "f1", "mrr")
_LEAST_RELATIVE_CHANGE = 0.01
_NEGLIGIBLE_NATS = 0.01
_RATE_FACTOR = 3
_TRAINING_CURVES = ("reward", "return", "loss")
_LENGTH_KEYS = ("train.steps", "train.epochs", "train.env_steps")


def verdict_on(run: Run) -> str:
    """It is empty for a run that has not finished, or that does not say which metric it is judged by."""
    metric = run.settings.get("checkpoint.best") or run.manifest.get("metric")
    if not isinstance(metric, str) or run.exported_step is None:
        return ""
    metric = metric.removeprefix(EVAL)
    if EVAL + metric not in run.series:
        return _without_evaluation(run)
    if metric == "reward" and any(key.endswith(".discriminator") and value for key, value in run.settings.items()):
        return "A discriminator's reward changes as it learns, so it cannot judge the run. Read the samples."
    curve = _Curve(run, metric, run.exported_step)
    if run.exported_step not in curve.scores:
        return f"The held-out {metric} is not a finite number. {_try_lower_rate(run)}"
    return f"{_standing(curve)} {_course(curve)}"


def _without_evaluation(run: Run) -> str:
    settings = run.settings
    if "data.train" not in settings or "data.eval" in settings or "data.eval_share" in settings:
        return ""
    key = "data.eval=FILE" if settings.get("data.endless") else "data.eval_share=0.1"
    return f"Nothing was held out, so there is no telling how the model does on new rows. Try {key}."


@dataclass(frozen=True)
class _Curve:
    """One metric of a run's evaluations."""

    run: Run
    metric: str
    exported_step: int

    @cached_property
    def scores(self) -> dict[int, float]:
        """By step, in order. Step 0 is the starting model."""
        series = self.run.series[EVAL + self.metric]
        logged = dict(zip(map(int, series.steps), map(float, series.values), strict=True))
        # An older release scored several labels at 0.5, and a run that it began has such scores first.
        if with_thresholds := self.run.series.get(f"{EVAL}f1_at_half"):
            logged = {step: score for step, score in logged.items() if step in with_thresholds.steps}
        start = self.run.start_score(self.metric)
        return logged if start is None else {0: start} | logged

    @property
    def result(self) -> float:
        return self.scores[self.exported_step]

    @property
    def baselines(self) -> dict[str, float]:
        """The scores that the model has to beat, by what gets them."""
        scores = {
            "the starting model": self.scores.get(0),
            "always giving the commonest answer": self.run.last(f"{EVAL}commonest/{self.metric}"),
            "always giving the mean": self.run.last(f"{EVAL}mean/{self.metric}"),
        }
        return {name: score for name, score in scores.items() if score is not None}

    @property
    def last_step(self) -> int:
        return max(self.scores)

    @property
    def best_step(self) -> int:
        return max(self.scores, key=lambda step: self.gain(self.scores[step], over=0))

    @property
    def late_step(self) -> int | None:
        """The evaluation nearest to three fifths of the run. After that the rate has decayed, and any run is flat."""
        steps = [step for step in self.scores if 0 < step < self.last_step]
        return min(steps, key=lambda step: abs(step - 0.6 * self.last_step), default=None)

    def gain(self, score: float, over: float) -> float:
        lower_is_better = is_better_lower(self.metric, self.run.settings.get("checkpoint.best_is"))
        return over - score if lower_is_better else score - over

    def beats(self, score: float, other: float) -> bool:
        """Whether the difference is more than chance might give."""
        rows = self.run.last(f"{EVAL}examples")
        deviation = self.run.last(f"{EVAL}{self.metric}_deviation")
        if rows and deviation is not None:
            # Each evaluation draws anew, so this is twice the standard error of a difference.
            noise = 2 * deviation * math.sqrt(2 / rows)
        elif rows and self.metric in _SHARES:
            middle = (score + other) / 2
            noise = math.sqrt(max(middle * (1 - middle), 0) / rows)
        else:
            noise = _LEAST_RELATIVE_CHANGE * abs(other)
        return self.gain(score, over=other) > noise


# The result beside its baselines


def _standing(curve: _Curve) -> str:
    comparisons = [
        f"{_comparison(curve, score)} {name} ({format_number(score)})" for name, score in curve.baselines.items()
    ]
    result = f"The held-out {curve.metric} is {format_number(curve.result)}"
    return f"{result}: {', and '.join(comparisons)}." if comparisons else f"{result}."


def _comparison(curve: _Curve, baseline: float) -> str:
    if curve.beats(curve.result, baseline):
        return "better than"
    if curve.beats(baseline, curve.result):
        return "worse than"
    return "not clearly better than"


# How the metric moved over the run, and what to try


def _course(curve: _Curve) -> str:
    scores = curve.scores
    last_score = scores[curve.last_step]
    planned_steps = curve.run.manifest.get("steps")
    if curve.beats(scores[curve.best_step], last_score):
        return _worsened(curve)
    if isinstance(planned_steps, int) and curve.last_step < planned_steps:
        return f"The run stopped early, since no evaluation bettered that of step {curve.best_step}."
    is_in_nats = curve.metric == "loss" and f"{EVAL}perplexity" in curve.run.series
    if is_in_nats and curve.result < _NEGLIGIBLE_NATS:  # It would go on halving, to no purpose.
        return "It predicts the held-out texts almost exactly, so only harder ones could show a further gain."
    if curve.late_step is not None and curve.beats(last_score, scores[curve.late_step]):
        earlier = f"{format_number(scores[curve.late_step])} at step {curve.late_step}"
        return f"It was still improving, from {earlier}. {_try_longer(curve.run)}"
    if not all(curve.beats(curve.result, score) for score in curve.baselines.values()):
        return _no_gain(curve)
    return _flat(curve)


def _worsened(curve: _Curve) -> str:
    run = curve.run
    if curve.best_step == 0:
        return f"Training has only harmed it. {_try_lower_rate(run)}"
    best = f"step {curve.best_step}, where it was {format_number(curve.scores[curve.best_step])}"
    is_agent = "train.env_steps" in run.settings  # It has no rows to overfit.
    if is_agent or not _trains_better_after(run, curve.best_step):
        return f"It has grown worse since {best}. {_try_lower_rate(run)}"
    if curve.exported_step == curve.best_step:
        return "The run overfitted after the exported step, so more rows would help, and more updates would not."
    return f"The run has been overfitting since {best}. Try a new run with train.steps={curve.best_step}."


def _no_gain(curve: _Curve) -> str:
    run = curve.run
    if curve.metric in _SHARES and curve.result == 1:
        return "The held-out rows are too easy to show a gain."
    losses = run.values("loss")
    tenth = max(len(losses) // 10, 1)
    fits_training_rows = losses.size and 0 <= losses[-tenth:].mean() < losses[:tenth].mean() / 2
    if fits_training_rows and _training_curve(run) == "loss":
        return "It has learnt only its training rows. Check that they are like the held-out ones, or give more."
    return f"It has learnt too little to tell from chance. {_try_higher_rate(run)}"


def _flat(curve: _Curve) -> str:
    last_score = curve.scores[curve.last_step]
    if curve.metric in _SHARES and not curve.beats(1, last_score):
        return "That is as high as these rows can show."
    if curve.late_step is None:
        every = math.ceil(curve.last_step / 5)
        return f"To see whether it is still improving or overfits, try train.eval_every={every}."
    if not curve.baselines:
        return "It has levelled off. To see whether it has learnt, try eval.at_start=true."
    if curve.gain(last_score, over=curve.scores[curve.late_step]) > 2 * _LEAST_RELATIVE_CHANGE * abs(last_score):
        return f"It may still be improving, but too few rows are held out to tell. {_try_longer(curve.run)}"
    return "It has levelled off, so more updates would add little. Try a sweep over optimizer.learning_rate."


def _training_curve(run: Run) -> str | None:
    return next((name for name in _TRAINING_CURVES if run.values(name).size), None)


def _trains_better_after(run: Run, step: int) -> bool:
    """Whether training's own measure is better over the last tenth of the run than over the tenth around `step`."""
    name = _training_curve(run)
    if name is None:
        return False
    steps, values, _ = run.series[name]
    tenth = max(len(steps) // 10, 1)
    then = values[np.argsort(np.abs(steps - step), kind="stable")[:tenth]]
    now = values[-tenth:]
    gain = then.mean() - now.mean() if name == "loss" else now.mean() - then.mean()
    return bool(gain > math.sqrt((then.var() + now.var()) / tenth))


def _try_lower_rate(run: Run) -> str:
    return _try_rate(run, 1 / _RATE_FACTOR) or "Try a lower rate."


def _try_higher_rate(run: Run) -> str:
    return _try_rate(run, _RATE_FACTOR) or "Try a higher rate."


def _try_rate(run: Run, factor: float) -> str | None:
    rate = run.settings.get("optimizer.learning_rate")
    if rate is None or run.manifest.get("own_optimizer"):
        return None
    return f"Try optimizer.learning_rate={rate * factor:.2g}."


def _try_longer(run: Run) -> str:
    key = next((key for key in _LENGTH_KEYS if key in run.settings), None)
    if key is None:
        return "Try a longer run."
    return f"Try {key}={2 * run.settings[key]:.12g}."
