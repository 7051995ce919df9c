"""Scores of predicted classes. A row has a set of them, which for most tasks holds one."""

from collections import Counter
from collections.abc import Collection, Set
from dataclasses import dataclass, field

import numpy as np


@dataclass
class ClassCounts:
    """Totals over rows, so that how the rows were batched cannot matter."""

    rows: int = 0
    exact_rows: int = 0
    true_positives: Counter[int] = field(default_factory=Counter)
    mentions: Counter[int] = field(default_factory=Counter)
    """How often each class was predicted, plus how often it was true."""

    @staticmethod
    def of(predicted: np.ndarray, true: np.ndarray) -> "ClassCounts":
        """From two arrays of [row, class], which say whether the row has the class."""
        counts = ClassCounts()
        for predicted_row, true_row in zip(predicted, true, strict=True):
            counts.add(_classes_in(predicted_row), _classes_in(true_row))
        return counts

    def add(self, predicted: Set[int], true: Set[int]) -> None:
        self.rows += 1
        if predicted == true:
            self.exact_rows += 1
        self.true_positives.update(predicted & true)
        self.mentions.update([*predicted, *true])

    @property
    def accuracy(self) -> float:
        """The share of rows whose whole set is right."""
        return self.exact_rows / self.rows

    @property
    def macro_f1(self) -> float:
        """The mean F1 of the classes that were true or predicted at least once."""
        if not self.mentions:
            return 0.0
        return sum(self._f1([label]) for label in sorted(self.mentions)) / len(self.mentions)

    @property
    def micro_f1(self) -> float:
        """The F1 of the counts of all classes together."""
        if not self.mentions:
            return 0.0
        return self._f1(self.mentions)

    def _f1(self, labels: Collection[int]) -> float:
        true_positives = sum(self.true_positives[label] for label in labels)
        mentions = sum(self.mentions[label] for label in labels)
        return 2 * true_positives / mentions


def commonest_counts(true: np.ndarray) -> ClassCounts:
    """The counts of always giving the answer that most rows have. Of several such answers, it takes the first."""
    answers = [_classes_in(row) for row in true]
    ((commonest, _),) = Counter(answers).most_common(1)
    counts = ClassCounts()
    for answer in answers:
        counts.add(commonest, answer)
    return counts


def _classes_in(row: np.ndarray) -> frozenset[int]:
    return frozenset(np.flatnonzero(row).tolist())
