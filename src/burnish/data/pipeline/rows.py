"""Ops that take one row at a time, or one batch."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from burnish.data.cells import cell_text
from burnish.data.dataset import chunks
from burnish.data.pipeline.fields import array_of, changed, length_of, sequence_of, spelt
from burnish.data.table import Row, Tally
from burnish.data.vocabulary import Vocabulary
from burnish.errors import BurnishError, brief

_CHUNK = 1024
_MEMO_BYTES = 256 * 2**20
# A dictionary's slot, and the headers of a string and an array.
_ENTRY_BYTES = 256


class Tokenizing:
    """Remembers ids by their text, which holds whatever order or `map` the rows come through."""

    def __init__(self, vocabulary: Vocabulary, fields: Sequence[str], endless: bool) -> None:
        self._vocabulary, self._fields = vocabulary, fields
        self._memo: dict[str, np.ndarray] = {}
        self._room = 0 if endless else _MEMO_BYTES

    def __call__(self, rows: Iterator[Row]) -> Iterator[Row]:
        for chunk in chunks((spelt(row, self._fields) for row in rows), _CHUNK):
            texts = [{name: cell_text(row, name) for name in self._fields} for row in chunk]
            ids = self._encoded({text for each in texts for text in each.values()})
            for row, each in zip(chunk, texts, strict=True):
                yield changed(row, {name: ids[text] for name, text in each.items()})

    def _encoded(self, texts: set[str]) -> dict[str, np.ndarray]:
        found = {text: self._memo[text] for text in texts if text in self._memo}
        if new := [text for text in texts if text not in found]:
            for text, ids in zip(new, self._vocabulary.encode_all(new), strict=True):
                ids.flags.writeable = False  # A `map` that wrote into them would change later passes.
                found[text] = ids
                if self._room > 0:
                    self._memo[text] = ids
                    self._room -= len(text) + ids.nbytes + _ENTRY_BYTES
        return found


def mapped(row: Row, function: Callable[[dict[str, Any]], Mapping[str, Any]], sequences: Iterable[str]) -> Row:
    try:
        values = function(dict(row.values))
    except Exception as error:
        raise BurnishError(f"{row.where}: the function given to map raised {type(error).__name__}: {error}") from error
    if not isinstance(values, Mapping):
        raise BurnishError(f"{row.where}: the function given to map should return a dict, but gave {brief(values)}.")
    if lost := [name for name in sequences if name not in values]:
        raise BurnishError(
            f'{row.where}: the function given to map gave no "{lost[0]}". Keep it, or name the sequences that it does '
            "give, as in map(function, sequences=[...])."
        )
    return Row(values, row.where)


def within(rows: Iterator[Row], fields: Sequence[str], least: int, most: int | None, tally: Tally) -> Iterator[Row]:
    for row in rows:
        length = length_of(row, fields)
        if length < least:
            tally[f"dropped as shorter than {least}"] += 1
        elif most is not None and length > most:
            tally[f"dropped as longer than {most}"] += 1
        else:
            yield row


def truncated(row: Row, fields: Sequence[str], length: int, keep_end: bool, tally: Tally) -> Row:
    if length_of(row, fields) <= length:
        return row
    tally[f"shortened to {length}"] += 1
    kept = slice(-length, None) if keep_end else slice(length)
    return changed(row, {name: sequence_of(row, name)[kept] for name in fields})


def weighted(row: Row, field: str, by: str | None, ignore: float | None) -> Row:
    targets = array_of(row, field)
    weights = np.ones(targets.shape, np.float32)
    if by is not None:
        factors = _leading(row, by, field)
        # The mask of a packed row holds segment ids, which are no weights.
        weights = weights * (factors != 0 if by.endswith("_mask") else factors).astype(np.float32)
    if f"{field}_mask" in row.values:
        weights = np.where(_leading(row, f"{field}_mask", field) != 0, weights, np.float32(0))
    if ignore is not None:
        weights = np.where(np.isnan(targets) if np.isnan(ignore) else targets == ignore, np.float32(0), weights)
    return changed(row, {f"{field}_weights": weights})


def _leading(row: Row, name: str, field: str) -> np.ndarray:
    # NumPy would line the array up with the trailing axes, and silently so when their sizes happen to agree.
    array, shape = array_of(row, name), array_of(row, field).shape
    if array.shape != shape[: array.ndim]:
        raise BurnishError(
            f'{row.where}: "{name}" has the shape {array.shape}, which does not match the leading axes of '
            f'"{field}", {shape}.'
        )
    return array.reshape(array.shape + (1,) * (len(shape) - array.ndim))
