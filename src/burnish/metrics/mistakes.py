"""Where a classifier or a tagger goes wrong: its figures by class, its commonest confusions, and its worst rows."""

import heapq
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import product
from typing import Any

Mistakes = dict[str, list[dict[str, Any]]]
"""The tables "classes", "confusions" and "worst", as JSON holds them."""

Confusion = tuple[str | None, str | None]
"""What was true and what was predicted. None stands for nothing at all."""

_MOST_CONFUSIONS = 20
_MOST_ROWS = 20
_LONGEST_TEXT = 300


class MistakeCounts:
    """Totals over rows. It keeps only the worst of the rows themselves."""

    def __init__(self) -> None:
        self._right: Counter[str] = Counter()
        self._missed: Counter[str] = Counter()
        self._spurious: Counter[str] = Counter()
        self._confusions: Counter[Confusion] = Counter()
        self._worst: list[tuple[float, int, dict[str, Any]]] = []
        self._wrong_rows = 0

    def add(self, true: Collection[str], predicted: Collection[str]) -> None:
        """Counts the labels of one thing: a row, or a span of words. Each missed label is confused with each extra."""
        missed = [label for label in true if label not in predicted]
        spurious = [label for label in predicted if label not in true]
        self._right.update(label for label in true if label in predicted)
        self._missed.update(missed)
        self._spurious.update(spurious)
        if missed or spurious:
            self._confusions.update(product(_or_nothing(missed), _or_nothing(spurious)))

    def add_wrong_row(self, row: int, text: str, true: Iterable[str], predicted: Iterable[str], loss: float) -> None:
        self._wrong_rows += 1
        shown = {"row": row, "text": text, "true": list(true), "predicted": list(predicted), "loss": loss}
        # Of rows with one loss, the earlier counts as the worse.
        heapq.heappush(self._worst, (loss, -self._wrong_rows, shown))
        if len(self._worst) > _MOST_ROWS:
            heapq.heappop(self._worst)

    def tables(self) -> Mistakes:
        """Each has its worst entry first. The classes are those that were true or predicted at least once."""
        classes = [self._figures(label) for label in sorted({*self._right, *self._missed, *self._spurious})]
        commonest = self._confusions.most_common(_MOST_CONFUSIONS)
        return {
            "classes": sorted(classes, key=lambda figures: figures["f1"]),
            "confusions": [
                {"true": true, "predicted": predicted, "count": count} for (true, predicted), count in commonest
            ],
            "worst": [shown for _, _, shown in sorted(self._worst, reverse=True)],
        }

    def _figures(self, label: str) -> dict[str, Any]:
        right = self._right[label]
        true = right + self._missed[label]
        predicted = right + self._spurious[label]
        return {
            "label": label,
            "precision": right / max(predicted, 1),
            "recall": right / max(true, 1),
            "f1": 2 * right / (true + predicted),
            "support": true,
        }


def _or_nothing(labels: Sequence[str]) -> Sequence[str | None]:
    return labels or [None]


def shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}…"


def cell_text(value: Any) -> str:
    """An entry of one of the tables, as the report and the terminal show it."""
    if value is None or value == []:
        return "(none)"
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return f"{value:.3f}" if isinstance(value, float) else str(value)


TITLES = {"classes": "Figures by class", "confusions": "Commonest confusions", "worst": "Worst rows"}
