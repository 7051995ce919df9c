"""Reading a column of labels, and noticing where it is not what classification takes it for."""

import logging
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from burnish.data.cells import cell, cell_list, holds_list
from burnish.data.columns import Columns
from burnish.data.settings import DataSettings
from burnish.data.table import Row
from burnish.errors import BurnishError, listing
from burnish.tasks.labels import label_name, labelled_rows, stated_labels

logger = logging.getLogger(__name__)

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_MOST_GRADES = 20
"""More distinct fractions than this are a measurement, and not a scale such as half stars."""
_MARKS = "looks like a 0 or 1 for each label. List only the labels that apply, by name or by number."


def labels_in(row: Row, columns: Columns, separator: str | None) -> str | list[str]:
    """A row's one label, or its list of them."""
    column = columns.named.get("label")
    if column is not None and isinstance(value := cell(row, column), bool):
        return str(value).lower()
    if column is None:
        text = columns.text(row, "label")
        return text if separator is None else [part for part in text.split(separator) if part.strip()]
    if separator is None and not holds_list(row, column):
        return columns.text(row, "label")
    names = [label_name(name) for name in cell_list(row, column, separator)]
    if set(names) <= {"0", "1"} and len(set(names)) < len(names):
        raise BurnishError(f'{row.where}: "{column}" {_MARKS}')
    return [name for name in names if name]


@dataclass
class Survey:
    counts: Counter[str] = field(default_factory=Counter)
    places: dict[str, str] = field(default_factory=dict)
    """Where each label first stands."""
    lists: bool = False
    rows: int = 0

    def log_odds(self, names: Sequence[str]) -> tuple[float, ...]:
        """Of a row having each label, which the data may give by its number."""
        counts = [self.counts[name if name in self.counts else str(at)] for at, name in enumerate(names)]
        return tuple(math.log((count + 1) / (max(self.rows - count, 0) + 1)) for count in counts)


def survey(training: Iterable[Columns], data: DataSettings) -> Survey:
    found = Survey()
    for columns in training:
        for row in labelled_rows(columns, ["label"], data):
            labels = labels_in(row, columns, data.label_separator)
            found.rows += 1
            found.lists |= isinstance(labels, list)
            for name in filter(None, map(label_name, [labels] if isinstance(labels, str) else labels)):
                found.counts[name] += 1
                found.places.setdefault(name, row.where)
    if found.counts == Counter(dict.fromkeys("01", found.rows)) and found.rows:  # No single [1, 0] gives this away.
        raise BurnishError(f"{found.places['0']}: this row, like every other, {_MARKS}")
    stated = stated_labels(data)
    if data.label_separator is None:
        _check_separators(found, stated)
    if not stated:
        _check_classes(found)
    return found


def _check_separators(found: Survey, stated: list[str]) -> None:
    known = {*found.counts, *stated, *map(str, range(len(stated)))}
    for separator in ",;|":
        parts = {name: set(map(label_name, name.split(separator))) for name in found.counts if name not in stated}
        joined = [name for name in parts if separator in name]
        advice = f'Set data.label_separator="{separator}"; or if it is one label, list it in data.label_names.'
        if sure := next((name for name in joined if parts[name] <= known), None):
            raise BurnishError(f'{found.places[sure]}: "{sure}" looks like several labels. {advice}')
        if joined and len(set().union(*parts.values())) <= len(parts):
            logger.warning('%s: "%s" may be several labels. %s', found.places[joined[0]], joined[0], advice)


def _check_classes(found: Survey) -> None:
    names = list(found.counts)
    fractions = [name for name in names if "." in name] if all(map(_NUMBER.fullmatch, names)) else []
    rare = sum(count == 1 for count in found.counts.values())
    if fractions:
        message = (
            f"{found.places[fractions[0]]}: the labels are {len(names)} different numbers, such as {fractions[0]}. "
            "To predict a number, use task=text-regression. If they are classes, list them in data.label_names."
        )
        if len(names) > _MOST_GRADES:
            raise BurnishError(message)
        logger.warning("%s", message)
    elif rare > max(_MOST_GRADES, len(names) // 2):
        logger.warning(
            "%d of the %d labels occur only once. Check data.columns.label; to predict a number, use "
            "task=text-regression.",
            rare,
            len(names),
        )
    folded = Counter(name.casefold() for name in names)
    if alike := sorted((name for name in names if folded[name.casefold()] > 1), key=str.casefold):
        rarest = min(alike, key=found.counts.__getitem__)
        logger.warning(
            'Labels that differ only in letter case are different classes: %s. The rarest, "%s", is first at %s.',
            listing(alike, 6),
            rarest,
            found.places[rarest],
        )
