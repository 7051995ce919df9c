"""A classifier's labels: which there are, in what order, and which one a cell means."""

import logging
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path

from burnish.data.columns import Columns
from burnish.data.dataset import chunks
from burnish.data.settings import DataSettings
from burnish.data.table import Row, Tally
from burnish.errors import BurnishError, listing, suggest
from burnish.models.loading import Pretrained
from burnish.models.model import USES

logger = logging.getLogger(__name__)

_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,17}")
_ROWS_OF_ENDLESS_DATA = 1000


def label_name(text: str) -> str:
    """One spelling for labels that differ only in outer space, in Unicode form, or as 1 and 1.0 do."""
    name = unicodedata.normalize("NFC", text.strip())
    whole, _, fraction = name.partition(".")
    return whole if _WHOLE.fullmatch(whole) and set(fraction) == {"0"} else name


class Labels:
    """The labels of a model's outputs."""

    def __init__(self, pretrained: Pretrained, data: DataSettings) -> None:
        self.names = pretrained.config.labels
        self._data = data
        plain = [label_name(name) for name in self.names]
        folded = [name.casefold() for name in plain]
        self._places = {name: at for at, name in enumerate(plain)}
        self._folded = {name: at for at, name in enumerate(folded) if folded.count(name) == 1}

    @cached_property
    def numbered(self) -> dict[str, str]:
        """The name that each whole number stands for. It reads a file, so prediction must do without it."""
        names = stated_labels(self._data) or self.names
        if any(_WHOLE.fullmatch(name) for name in names):
            return {}
        return {str(at): label_name(name) for at, name in enumerate(names)}

    def index(self, text: str, where: str) -> int:
        name = label_name(text)
        name = self.numbered.get(name, name)
        if (found := self._places.get(name, self._folded.get(name.casefold()))) is not None:
            return found
        hint = suggest(name, self.names)
        if self.numbered and _WHOLE.fullmatch(name):
            hint = f" As numbers, they run from 0 to {len(self.numbered) - 1}."
        raise BurnishError(f'{where}: label "{name}" is not one of the model\'s {len(self.names)} labels.{hint}')

    def encoding_settings(self) -> list[object]:
        return [self.names, self.numbered]


def stated_labels(data: DataSettings) -> list[str]:
    """The names in `data.label_names`, if it is set."""
    stated = data.label_names
    if stated is None:
        return []
    if isinstance(stated, str):
        try:
            stated = Path(stated).read_text(encoding="utf-8-sig").rstrip().splitlines()
        except (OSError, UnicodeDecodeError) as error:
            raise BurnishError(
                f"Cannot read data.label_names from {stated}: {getattr(error, 'strerror', 'it is not UTF-8')}. "
                'Give a file with one label a line, or a list such as ["no", "yes"].'
            ) from None
    names = [label_name(name) for name in stated]
    if not names or "" in names or len(set(names)) < len(names):
        repeated = next((name for name in names if name and names.count(name) > 1), None)
        fault = f'has "{repeated}" twice' if repeated else "has an empty entry"
        raise BurnishError(f"data.label_names {fault}. List each label once, in a file one a line.")
    return names


def labelled_rows(columns: Columns, needed: Sequence[str], data: DataSettings) -> Iterator[Row]:
    """The rows in which to look for labels. `data.limit` is passed over, so that it never changes the labels."""
    rows = islice(columns.table.rows(Tally()), _ROWS_OF_ENDLESS_DATA if data.endless else None)
    for some in chunks(rows, 1024):
        yield from columns.complete(some, needed, True, Tally())


def has_trained_head(pretrained: Pretrained) -> bool:
    """Whether the checkpoint says that its head is of the kind wanted. Other kinds use the same names for weights."""
    kind = pretrained.family.architectures[pretrained.head].partition("For")[2]
    saved = pretrained.config.values.get("architectures") or [kind]
    return not pretrained.random and any(name.endswith(kind) for name in saved)


def untrained(pretrained: Pretrained, lack: str = "") -> BurnishError:
    """The error for a head that would be drawn at random, in a recipe that cannot train it."""
    return BurnishError(
        f"{pretrained.checkpoint.name} was not trained to {USES[pretrained.head]}{lack}, so the recipe needs "
        "data.train. Set it in the file, or pass data.train=FILE; or name a trained model or a run folder."
    )


def with_labels(
    pretrained: Pretrained, seen: Collection[str], data: DataSettings, problem_type: str | None = None
) -> Pretrained:
    """The model with a head for `data.label_names`, or else for the labels `seen` in the training data.

    The checkpoint's head is kept, in its own order, if it has those labels.
    """
    stated, model = stated_labels(data), pretrained.checkpoint.name
    wanted = stated or sorted({label_name(name) for name in seen}, key=_order)
    own = [label_name(name) for name in pretrained.config.labels] if has_trained_head(pretrained) else []
    kept = _kept(own, wanted, bool(stated)) if own else None
    if kept is None:
        if data.train is None and not data.source:
            raise untrained(pretrained, " with the labels of data.label_names" if own else "")
        if not wanted:
            raise BurnishError("The training data has no labels. Check data.columns.")
        if data.endless and not stated:
            raise BurnishError("The labels of endless data cannot be found by reading it. Set data.label_names.")
        if own:
            logger.info("%s was trained for other labels (%s), so it gets a new last layer.", model, listing(own, 4))
    elif not stated and not set(wanted) <= set(kept):
        logger.info(
            "Labels are read as those of %s: %s.", model, listing(map("{0[0]} = {0[1]}".format, enumerate(kept)))
        )
    return with_outputs(pretrained, kept or wanted, problem_type, new=kept is None)


def with_outputs(pretrained: Pretrained, names: Iterable[str], problem_type: str | None, new: bool) -> Pretrained:
    """The model with outputs of these names, as Transformers reads them from a config."""
    places = {name: at for at, name in enumerate(names)}
    values = {"id2label": {str(at): name for name, at in places.items()}, "label2id": places}
    return pretrained.configured(values | {"problem_type": problem_type, "num_labels": None, "_num_labels": None}, new)


def _kept(own: list[str], wanted: list[str], stated: bool) -> list[str] | None:
    """What to call the outputs of a head that was trained for `own`, or None if it cannot serve."""
    if len(set(own)) < len(own):
        own = [f"LABEL_{at}" for at in range(len(own))]
    if set(wanted) <= set(own):
        return own if not stated or len(wanted) == len(own) else None
    spelling = {name.casefold(): name for name in wanted}
    respelt = [spelling.get(name.casefold(), name) for name in own]
    if set(wanted) <= set(respelt) and len(set(respelt)) == len(own):
        return respelt if not stated or len(wanted) == len(own) else None
    counting = wanted == [str(at) for at in range(len(own))]
    if own == [f"LABEL_{at}" for at in range(len(own))]:
        return wanted if counting or (stated and len(wanted) == len(own)) else None
    return own if counting and not stated and not any(map(_WHOLE.fullmatch, own)) else None


def _order(name: str) -> tuple[bool, int, str]:
    return (False, int(name), "") if _WHOLE.fullmatch(name) else (True, 0, name)
