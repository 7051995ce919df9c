"""`loss.class_weights`: how much each class counts in a classifier's or a tagger's training loss.

A weight means what `weight` does in PyTorch's `cross_entropy`, and where a row has several labels, what `pos_weight`
does in its `binary_cross_entropy_with_logits`.
"""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from burnish.data.columns import Columns
from burnish.data.dataset import Dataset
from burnish.errors import BurnishError
from burnish.tasks.labels import Labels, UnknownLabel
from burnish.tasks.settings import TaskSettings
from burnish.tasks.task import Draw

logger = logging.getLogger(__name__)

_KEY = "loss.class_weights"


class ClassWeights:
    """Gives the weights for a step's records. `field` is the entry of a record that has the indices of its classes."""

    def __init__(self, settings: TaskSettings, labels: Labels, field: str, multi_label: bool = False) -> None:
        self._stated = settings.loss.class_weights
        self._labels = labels
        self._field = field
        self._multi_label = multi_label
        self._balanced: dict[int, np.ndarray] = {}
        """By the identity of a source's records, which last as long as the run."""

    def of(self, draw: Draw) -> tuple[float, ...] | None:
        """A weight for each class, or None if the recipe asks for none."""
        if self._stated is None:
            return None
        if self._stated != "balanced":
            weights = _stated_weights(self._stated, self._labels)
        elif isinstance(draw.data, Dataset):
            weights = self._balanced_for(draw.data)
        else:  # The draw is packed only for its shapes.
            weights = np.ones(len(self._labels.names))
        return tuple(weights.tolist())

    def _balanced_for(self, data: Dataset) -> np.ndarray:
        if id(data) not in self._balanced:
            indices = data.concatenated(self._field)
            counts = np.bincount(indices[indices >= 0], minlength=len(self._labels.names))
            if self._multi_label:
                self._balanced[id(data)] = _balance_each_label(counts, len(data))
            else:
                self._balanced[id(data)] = _balance_classes(counts)
        return self._balanced[id(data)]


def _balance_classes(counts: np.ndarray) -> np.ndarray:
    """Every class that occurs weighs the same in all, as in scikit-learn."""
    mean_count = counts[counts > 0].mean()
    return np.where(counts > 0, mean_count / np.maximum(counts, 1), 1.0)


def _balance_each_label(counts: np.ndarray, row_count: int) -> np.ndarray:
    """The rows that have a label weigh as much in all as those that lack it."""
    has_both_sides = (counts > 0) & (counts < row_count)
    return np.where(has_both_sides, (row_count - counts) / np.maximum(counts, 1), 1.0)


def _stated_weights(table: Mapping[str, float], labels: Labels) -> np.ndarray:
    weights = np.ones(len(labels.names))
    for name, weight in table.items():
        with suppress(UnknownLabel):  # It has passed `check_class_weights`, so the labels are those of a plan's sample.
            weights[labels.index(name, _KEY)] = weight
    return weights


def weighted_log_odds(log_odds: Sequence[float], settings: TaskSettings, labels: Labels) -> tuple[float, ...]:
    """The log odds of each label as the weighted loss sees them, from those of the data."""
    stated = settings.loss.class_weights
    if stated == "balanced":
        return (0.0,) * len(log_odds)
    shifted = np.array(log_odds) + np.log(_stated_weights(stated or {}, labels))
    return tuple(shifted.tolist())


def check_class_weights(settings: TaskSettings, labels: Labels, sources: Sequence[Columns]) -> None:
    stated = settings.loss.class_weights
    if stated == "balanced" and settings.data.endless:
        raise BurnishError(
            f'{_KEY}="balanced" counts the training rows, and endless data cannot be counted. '
            "Give a table of weights instead, as in {spam = 5}."
        )
    if not isinstance(stated, dict):
        return

    may_lack_labels = settings.data.label_names is None and any(columns.is_sample for columns in sources)
    name_by_index: dict[int, str] = {}
    for name in stated:
        try:
            index = labels.index(name, _KEY)
        except UnknownLabel as error:
            if not may_lack_labels:
                raise
            logger.warning("%s Those are from the first rows only; training reads all.", error)
            continue
        if index in name_by_index:
            raise BurnishError(f'{_KEY} has "{name_by_index[index]}" and "{name}", which are one label. Remove one.')
        name_by_index[index] = name
