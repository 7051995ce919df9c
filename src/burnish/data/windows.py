"""Ways to read a text that is longer than a model's limit, so that none of it is lost."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from tokenizers import Encoding

from burnish.data.dataset import keep_long_row
from burnish.data.settings import DataSettings
from burnish.data.table import Row, Tally

_SENTENCE_END = re.compile(r"""[.!?…]["'\u201d\u2019)]*\s|[\u3002\uff01\uff1f\n]""")


class Window(NamedTuple):
    seen: slice
    own: slice
    """The part for which no other window has more context. Each token is in one window's own part."""


def windows(count: int, room: int, overlap: int) -> list[Window]:
    """Windows of at most `room` of the `count` tokens. Each repeats the last `overlap` of the one before it."""
    if count <= room:
        return [Window(slice(0, count), slice(0, count))] if count else []
    assert 0 <= overlap < room
    starts = range(0, count - overlap, room - overlap)
    borders = [0, *(start + overlap // 2 for start in starts[1:]), count]
    return [
        Window(slice(start, min(start + room, count)), slice(*borders[at : at + 2])) for at, start in enumerate(starts)
    ]


def keep_split_row(row: Row, length: int, limit: int, settings: DataSettings, tally: Tally) -> bool:
    """Like `keep_long_row`, for a caller that splits a long row where others would cut it."""
    if length > limit and settings.too_long == "cut":
        tally["split to fit"] += 1
        return True
    return keep_long_row(row, length, limit, settings, tally)


class Breaks(NamedTuple):
    """The tokens of a text that start a sentence, and those that start a word."""

    sentences: np.ndarray
    words: np.ndarray

    @staticmethod
    def of(text: str, encoding: Encoding) -> "Breaks":
        ends = [end for _, end in encoding.offsets]
        sentences = np.searchsorted(ends, [match.end() for match in _SENTENCE_END.finditer(text)], side="right")
        words = [at for at, (last, word) in enumerate(pairwise(encoding.word_ids), 1) if word != last]
        return Breaks(sentences, np.array(words, int))

    def pieces(self, count: int, room: int) -> list[slice]:
        """Parts of at most `room` tokens. Each ends with a sentence, or else a word, if it is then over half full."""
        borders = [0]
        while (limit := borders[-1] + room) < count:
            found = _between(self, limit - room // 2, limit + 1)
            borders.append(int(found[-1]) if len(found) else limit)
        return [slice(*pair) for pair in pairwise([*borders, count])]

    def middle(self, piece: slice) -> int:
        """How far into the piece its most central sentence starts, or else word. 0 if it is one word."""
        found = _between(self, piece.start, piece.stop)
        return int(found[np.abs(2 * found - piece.start - piece.stop).argmin()]) - piece.start if len(found) else 0


def _between(kinds: Sequence[np.ndarray], low: int, high: int) -> np.ndarray:
    """The places strictly between two others, of the first kind that has any."""
    inside = [places[places.searchsorted(low, "right") : places.searchsorted(high)] for places in kinds]
    return next((places for places in inside if len(places)), inside[0])
