"""Rewards that need no model and no code: scores against references, a pattern, and length."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal

from burnish.data.table import Row
from burnish.data.thoughts import names_a_tag, scored_part
from burnish.metrics.text import TEXT_METRICS, rouge_words
from burnish.rl.rewards import Completions, Scores

_NUMBER = re.compile(
    r"""
    ( (?<![\w)]) [-\u2212] [$€£]? )?                # A sign, where it cannot be a hyphen or a subtraction.
    (
        \d{1,3} (?:,\d{3})+ (?!\d) (?:\.\d+)?       # 1,250.50: a comma comes only before exactly three digits.
      | \d+ (?:\.\d+)?                              # 1250.50
      | (?<![\w.]) \.\d+                            # .5
    )
    """,
    re.VERBOSE,
)


def final_number(text: str) -> Decimal | None:
    """The value of the last number in a text, which is where a worked solution has its answer."""
    numbers = _NUMBER.findall(text)
    if not numbers:
        return None
    minus, digits = numbers[-1]
    sign = "-" if minus else ""
    return Decimal(sign + digits.replace(",", ""))


def _same_final_number(text: str, references: Sequence[str]) -> float:
    number = final_number(text)
    if number is None:
        return 0.0
    return 1.0 if number in map(final_number, references) else 0.0


REFERENCE_METRICS: dict[str, Callable[[str, Sequence[str]], float]] = {
    **{name: metric.sentence for name, metric in TEXT_METRICS.items()},
    "final-number": _same_final_number,
}
"""The metrics that compare a completion with its row's references."""

METRICS = (*REFERENCE_METRICS, "regex", "length")


def can_score(metric: str, reference: str) -> bool:
    """Whether any completion could score above 0 against this reference."""
    if metric == "final-number":
        return final_number(reference) is not None
    if metric.startswith("rouge"):
        return bool(rouge_words(reference))
    return True


@dataclass(frozen=True)
class MetricReward:
    metric: str
    pattern: str | None
    """It is given for the metric "regex", and for no other."""
    max_new_tokens: int

    model_bytes = 0
    runs_on_mesh = False

    def check(self, rows: Sequence[Row]) -> None:
        """The task itself asks for references where a metric needs them."""

    def __call__(self, completions: Completions) -> Scores:
        if self.metric == "length":
            return Scores([len(ids) / self.max_new_tokens for ids in completions.ids])
        if self.pattern is not None:
            texts = completions.texts if names_a_tag(self.pattern) else completions.answers
            return Scores([1.0 if re.search(self.pattern, text) else 0.0 for text in texts])
        score = REFERENCE_METRICS[self.metric]
        pairs = zip(completions.whole_texts, completions.references, strict=True)
        return Scores([score(scored_part(text, references), references) for text, references in pairs])
