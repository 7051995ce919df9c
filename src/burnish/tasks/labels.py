"""The labels of a model's head: which there are, in what order, and which one a cell means.

Before a classifier is built, `survey_labels` finds the labels of the training data, and `with_labels` decides whether
the checkpoint's head can serve for them. While rows are encoded, `Labels` gives the output that each label stands for.
"""

import logging
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from burnish.data.cells import cell, cell_list, holds_list
from burnish.data.columns import Columns
from burnish.data.label_columns import ticked_labels
from burnish.data.settings import DataSettings
from burnish.data.table import Row
from burnish.errors import BurnishError, listing, suggest
from burnish.models.family import LABEL_THRESHOLDS
from burnish.models.loading import Pretrained
from burnish.models.model import USES
from burnish.tasks.scoring import surveyed_rows
from burnish.tasks.unlabelled import Unlabelled, is_usual_mark, key_for, warn_of_marks

logger = logging.getLogger(__name__)

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_NUMBER = re.compile(r"[-+]?(\d++\.?\d*|\.\d+)([eE][-+]?\d+)?")
_USUAL_SEPARATORS = ",;|"
# More distinct fractions than this are a measurement, and not a scale such as half stars.
_MOST_GRADES = 20
_MULTI_HOT_ADVICE = (
    "looks like a 0 or 1 for each label. Name its places in order with data.label_names, "
    "or list only the labels that apply."
)


# From a cell to an output of the head


def label_name(text: str) -> str:
    """One spelling for labels that differ only in outer space, in Unicode form, or as 1 and 1.0 do."""
    name = unicodedata.normalize("NFC", text.strip())
    integer, _, fraction = name.partition(".")
    if _INTEGER.fullmatch(integer) and set(fraction) == {"0"}:
        return integer
    return name


def labels_in(row: Row, columns: Columns, separator: str | None) -> str | list[str]:
    """A row's one label, or its list of them."""
    if "label" in columns.listed:
        ticked = ticked_labels(row, columns.listed["label"])
        return ticked[0] if len(ticked) == 1 else ticked

    column = columns.named.get("label")
    if column is None:  # A template builds the label.
        text = columns.text(row, "label")
        if separator is None:
            return text
        return [part for part in text.split(separator) if part.strip()]

    value = cell(row, column)
    if isinstance(value, bool):
        return str(value).lower()
    if separator is None and not holds_list(row, column):
        return columns.text(row, "label")
    names = [label_name(name) for name in cell_list(row, column, separator)]
    if set(names) <= {"0", "1"} and _has_repeats(names):
        raise BurnishError(f'{row.where}: "{column}" {_MULTI_HOT_ADVICE}')
    return [name for name in names if name]


class UnknownLabel(BurnishError):
    """A row has a label that the model lacks."""


class Labels:
    """The labels of a model's outputs. A cell may give one by name, in any letter case, or by number."""

    def __init__(self, pretrained: Pretrained, data: DataSettings) -> None:
        self.names = pretrained.config.labels
        self._data = data
        self._index_by_name = {label_name(name): index for index, name in enumerate(self.names)}
        # Letter case is ignored only where that leaves no doubt.
        folded = [label_name(name).casefold() for name in self.names]
        counts = Counter(folded)
        self._index_by_folded_name = {name: index for index, name in enumerate(folded) if counts[name] == 1}

    @property
    def cache_key(self) -> list[object]:
        return [self.names, self._name_by_number]

    def index(self, text: str, where: str) -> int:
        """The output that a label stands for. `where` names its row in an error."""
        name = label_name(text)
        name = self._name_by_number.get(name, name)
        if name in self._index_by_name:
            return self._index_by_name[name]
        if name.casefold() in self._index_by_folded_name:
            return self._index_by_folded_name[name.casefold()]

        hint = suggest(name, self.names)
        if self._name_by_number and _INTEGER.fullmatch(name):
            hint = f" As numbers, they run from 0 to {len(self._name_by_number) - 1}."
        if is_usual_mark(name):
            hint += f" If it means that there is no label, set {key_for(name)}."
        raise UnknownLabel(f'{where}: label "{name}" is not one of the model\'s {len(self.names)} labels.{hint}')

    @cached_property
    def _name_by_number(self) -> dict[str, str]:
        """Empty if a name is itself a number. It is lazy because it may read a file, which prediction does without."""
        names = stated_labels(self._data) or self.names
        if any(_INTEGER.fullmatch(name) for name in names):
            return {}
        return {str(number): label_name(name) for number, name in enumerate(names)}


def stated_labels(data: DataSettings) -> list[str]:
    """The names in `data.label_names`, which is a list or a file. There are none if it is not set."""
    stated = data.label_names
    if stated is None:
        return []
    if isinstance(stated, str):
        stated = _read_label_file(stated)

    names = [label_name(name) for name in stated]
    advice = "List each label once, in a file one a line."
    for name, count in Counter(names).items():
        if name and count > 1:
            raise BurnishError(f'data.label_names has "{name}" twice. {advice}')
    if not names or "" in names:
        raise BurnishError(f"data.label_names has an empty entry. {advice}")
    return names


def _read_label_file(path: str) -> list[str]:
    try:
        return Path(path).read_text(encoding="utf-8-sig").rstrip().splitlines()
    except (OSError, UnicodeDecodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise BurnishError(
            f"Cannot read data.label_names from {path}: {reason}. "
            'Give a file with one label a line, or a list such as ["no", "yes"].'
        ) from None


def _has_repeats(names: Sequence[str]) -> bool:
    return len(set(names)) < len(names)


# The labels of the training data


@dataclass
class LabelSurvey:
    """What the label columns of the training data hold."""

    counts: Counter[str] = field(default_factory=Counter)
    """The number of rows that have each label."""
    first_row: dict[str, str] = field(default_factory=dict)
    """For messages, where each label first stands."""
    has_lists: bool = False
    row_count: int = 0

    def add(self, labels: Iterable[str], where: str) -> None:
        """Counts one row."""
        self.row_count += 1
        for name in dict.fromkeys(filter(None, map(label_name, labels))):
            self.counts[name] += 1
            self.first_row.setdefault(name, where)

    def log_odds(self, names: Sequence[str]) -> tuple[float, ...]:
        """The log odds that a row has each label, with add-one smoothing. The data may give a label by its number."""
        log_odds = []
        for number, name in enumerate(names):
            rows_with = self.counts[name if name in self.counts else str(number)]
            rows_without = max(self.row_count - rows_with, 0)
            log_odds.append(math.log((rows_with + 1) / (rows_without + 1)))
        return tuple(log_odds)


def survey_labels(sources: Sequence[Columns], data: DataSettings) -> LabelSurvey:
    """Counts the labels, and refuses or warns where they do not look like classes."""
    survey = LabelSurvey()
    unlabelled = Unlabelled(data)
    for columns in sources:
        # A column is a label, even if no row has it.
        survey.counts.update({label_name(column): 0 for column in columns.listed.get("label", ())})
        for row in surveyed_rows(columns, ["label"], data):
            if unlabelled.is_in(row, columns, "label"):
                continue
            labels = labels_in(row, columns, data.label_separator)
            if isinstance(labels, str):
                labels = [labels]
            else:
                survey.has_lists = True
            survey.add(labels, row.where)
    if any("label" in columns.listed for columns in sources):  # The user has named these labels.
        return survey

    _check_not_one_hot(survey)
    stated = stated_labels(data)
    if data.label_separator is None:
        _check_not_joined(survey, stated)
    if not stated:
        _check_not_measurements(survey)
        _warn_of_letter_case(survey)
        warn_of_marks(survey.counts, survey.first_row, data)
    return survey


def _check_not_one_hot(survey: LabelSurvey) -> None:
    """One row of [1, 0] may mean the labels 1 and 0. It is a one-hot vector if every row has both."""
    if survey.counts == {"0": survey.row_count, "1": survey.row_count}:
        raise BurnishError(f"{survey.first_row['0']}: this row, like every other, {_MULTI_HOT_ADVICE}")


def _check_not_joined(survey: LabelSurvey, stated: list[str]) -> None:
    """Looks for cells such as "a;b", which are several labels where the recipe names no separator."""
    known = {*survey.counts, *stated, *map(str, range(len(stated)))}
    unstated = [name for name in survey.counts if name not in stated]
    for separator in _USUAL_SEPARATORS:
        parts = {name: set(map(label_name, name.split(separator))) for name in unstated}
        joined = [name for name in unstated if separator in name]
        advice = f'Set data.label_separator="{separator}"; or if it is one label, list it in data.label_names.'
        for name in joined:
            if parts[name] <= known:
                raise BurnishError(f'{survey.first_row[name]}: "{name}" looks like several labels. {advice}')
        # Splitting labels that merely contain the character would give more labels than before.
        all_parts = set().union(*parts.values())
        if joined and len(all_parts) <= len(unstated):
            logger.warning('%s: "%s" may be several labels. %s', survey.first_row[joined[0]], joined[0], advice)


def _check_not_measurements(survey: LabelSurvey) -> None:
    names = list(survey.counts)
    fractions = [name for name in names if "." in name]
    if fractions and all(_NUMBER.fullmatch(name) for name in names):
        example = fractions[0]
        message = (
            f"{survey.first_row[example]}: the labels are {len(names)} different numbers, such as {example}. "
            "To predict a number, use task=text-regression. If they are classes, list them in data.label_names."
        )
        if len(names) > _MOST_GRADES:
            raise BurnishError(message)
        logger.warning("%s", message)
        return

    seen_once = [name for name in names if survey.counts[name] == 1]
    if len(seen_once) > max(_MOST_GRADES, len(names) // 2):
        logger.warning(
            "%d of the %d labels occur only once. Check data.columns.label; to predict a number, use "
            "task=text-regression.",
            len(seen_once),
            len(names),
        )


def _warn_of_letter_case(survey: LabelSurvey) -> None:
    spellings = Counter(name.casefold() for name in survey.counts)
    alike = [name for name in survey.counts if spellings[name.casefold()] > 1]
    if not alike:
        return
    alike.sort(key=str.casefold)
    rarest = min(alike, key=lambda name: survey.counts[name])
    logger.warning(
        'Labels that differ only in letter case are different classes: %s. The rarest, "%s", is first at %s.',
        listing(alike, 6),
        rarest,
        survey.first_row[rarest],
    )


# Keeping the checkpoint's head, or replacing its last layer


def has_trained_head(pretrained: Pretrained) -> bool:
    """Whether the checkpoint says that its head is of the kind wanted. Other kinds use the same names for weights."""
    if pretrained.random:
        return False
    _, _, head_name = pretrained.family.architectures[pretrained.head].partition("For")
    saved_architectures = pretrained.config.values.get("architectures") or [head_name]
    return any(name.endswith(head_name) for name in saved_architectures)


def is_regression(pretrained: Pretrained) -> bool:
    """Whether its config is that of a regression, which Transformers also infers from a single output."""
    inferred = "regression" if len(pretrained.config.labels) == 1 else ""
    return pretrained.config.get("problem_type", inferred) == "regression"


def untrained_head_error(pretrained: Pretrained, detail: str = "") -> BurnishError:
    """The error for a head that would be drawn at random, in a recipe that cannot train it."""
    return BurnishError(
        f"{pretrained.checkpoint.name} was not trained to {USES[pretrained.head]}{detail}, so the recipe needs "
        "data.train. Set it in the file, or pass data.train=FILE; or name a trained model or a run folder."
    )


def placeholder_labels(count: int) -> list[str]:
    """What Transformers calls outputs that nobody has named."""
    return [f"LABEL_{number}" for number in range(count)]


def with_outputs(pretrained: Pretrained, names: Iterable[str], problem_type: str | None, new: bool) -> Pretrained:
    """The model with outputs of these names, as Transformers reads them from a config. `new` draws its last layer."""
    label2id = {name: index for index, name in enumerate(names)}
    entries = {
        "id2label": {str(index): name for name, index in label2id.items()},
        "label2id": label2id,
        "problem_type": problem_type,
        "num_labels": None,
        "_num_labels": None,
    }
    if new:
        entries[LABEL_THRESHOLDS] = None
    return pretrained.configured(entries, new)


def with_labels(pretrained: Pretrained, seen: Collection[str], data: DataSettings) -> Pretrained:
    """The model with a head for `data.label_names`, or else for the labels `seen` in the training data.

    The checkpoint's head is kept, in its own order, if it has those labels.
    """
    model_name = pretrained.checkpoint.name
    stated = stated_labels(data)
    wanted = stated or sorted({label_name(name) for name in seen}, key=_integers_first)
    trained_for = []
    if has_trained_head(pretrained):
        trained_for = [label_name(name) for name in pretrained.config.labels]

    kept = _names_for_kept_head(trained_for, wanted, are_stated=bool(stated))
    if kept:
        if not stated and not set(wanted) <= set(kept):
            numbered = [f"{number} = {name}" for number, name in enumerate(kept)]
            logger.info("Labels are read as those of %s: %s.", model_name, listing(numbered))
        return with_outputs(pretrained, kept, problem_type=None, new=False)

    if data.train is None and not data.source:
        raise untrained_head_error(pretrained, " with the labels of data.label_names" if trained_for else "")
    if not wanted:
        raise BurnishError("The training data has no labels. Check data.columns.")
    if data.endless and not stated:
        raise BurnishError("The labels of endless data cannot be found by reading it. Set data.label_names.")
    if trained_for:
        others = listing(trained_for, 4)
        logger.info("%s was trained for other labels (%s), so it gets a new last layer.", model_name, others)
    return with_outputs(pretrained, wanted, problem_type=None, new=True)


def _names_for_kept_head(trained_for: list[str], wanted: list[str], are_stated: bool) -> list[str] | None:
    """What to call the outputs of a trained head, or None if it cannot serve for the wanted labels."""
    if not trained_for:
        return None
    # The data may lack some of the head's labels, but a stated list is complete.
    if are_stated and len(wanted) != len(trained_for):
        return None
    placeholders = placeholder_labels(len(trained_for))
    if _has_repeats(trained_for):
        trained_for = placeholders
    if set(wanted) <= set(trained_for):
        return trained_for

    wanted_spelling = {name.casefold(): name for name in wanted}
    respelt = [wanted_spelling.get(name.casefold(), name) for name in trained_for]
    if set(wanted) <= set(respelt) and not _has_repeats(respelt):
        return respelt

    wanted_are_indices = wanted == [str(number) for number in range(len(trained_for))]
    if trained_for == placeholders:
        return wanted if wanted_are_indices or are_stated else None
    has_numeric_names = any(_INTEGER.fullmatch(name) for name in trained_for)
    if wanted_are_indices and not are_stated and not has_numeric_names:
        return trained_for
    return None


def _integers_first(name: str) -> tuple[float, str]:
    """A key that sorts integers by value, and other names after them."""
    if _INTEGER.fullmatch(name):
        return int(name), ""
    return math.inf, name
