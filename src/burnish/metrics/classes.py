"""Scores of predicted classes. A row has a set of them, which for most tasks holds one."""

from collections import Counter
from collections.abc import Collection, Set
from dataclasses import dataclass, field


@dataclass
class ClassCounts:
    """Totals over rows, so that how the rows were batched cannot matter."""

    rows: int = 0
    exact: int = 0
    hits: Counter[int] = field(default_factory=Counter)
    mentions: Counter[int] = field(default_factory=Counter)
    """How often each class was predicted, plus how often it was true."""

    def add(self, predicted: Set[int], true: Set[int]) -> None:
        self.rows += 1
        self.exact += predicted == true
        self.hits.update(predicted & true)
        self.mentions.update([*predicted, *true])

    @property
    def accuracy(self) -> float:
        """The share of rows whose whole set is right."""
        return self.exact / self.rows

    @property
    def macro_f1(self) -> float:
        """The mean F1 of the classes that were true or predicted at least once."""
        return sum(self._f1([each]) for each in sorted(self.mentions)) / len(self.mentions) if self.mentions else 0.0

    @property
    def micro_f1(self) -> float:
        return self._f1(self.mentions) if self.mentions else 0.0

    def _f1(self, classes: Collection[int]) -> float:
        return 2 * sum(self.hits[each] for each in classes) / sum(self.mentions[each] for each in classes)
