"""Rewards that need no model and no code: scores against references, a pattern, and length."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal

from burnish.data.table import Row
from burnish.metrics.text import TEXT_METRICS
from burnish.rl.rewards import Completions, Scores

# A sign counts only where it cannot be a hyphen or a subtraction, and a comma only before exactly three digits.
_NUMBER = re.compile(r"((?<![\w)])[-\u2212][$€£]?)?(\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)")


def final_number(text: str) -> Decimal | None:
    if not (found := _NUMBER.findall(text)):
        return None
    sign, digits = found[-1]
    return Decimal(("-" if sign else "") + digits.replace(",", ""))


def _same_final_number(text: str, references: Sequence[str]) -> float:
    number = final_number(text)
    return float(number is not None and number in map(final_number, references))


AGAINST_REFERENCES: dict[str, Callable[[str, Sequence[str]], float]] = {
    **{name: metric.sentence for name, metric in TEXT_METRICS.items()},
    "final-number": _same_final_number,
}
METRICS = (*AGAINST_REFERENCES, "regex", "length")


def can_score(metric: str, reference: str) -> bool:
    """False where every completion would get 0. ROUGE reads only the letters a to z and the digits."""
    if metric == "final-number":
        return final_number(reference) is not None
    return not metric.startswith("rouge") or bool(re.search("[a-z0-9]", reference.lower()))


@dataclass(frozen=True)
class MetricReward:
    metric: str
    pattern: str | None
    longest: int
    memory: int = 0
    on_devices: bool = False

    def check(self, rows: Sequence[Row]) -> None:
        return

    def __call__(self, completions: Completions) -> Scores:
        if self.metric == "length":
            return Scores([len(ids) / self.longest for ids in completions.ids])
        if self.pattern is not None:
            return Scores([float(bool(re.search(self.pattern, text))) for text in completions.texts])
        return Scores(list(map(AGAINST_REFERENCES[self.metric], completions.texts, completions.references)))
