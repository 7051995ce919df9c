"""One text or two as a model that scores them reads them: between special tokens, and with token types."""

from collections.abc import Sequence
from functools import cached_property
from itertools import groupby

import numpy as np

from burnish.data.tokenizer import Ids, Tokenizer
from burnish.errors import BurnishError


class Layout:
    """Where a tokenizer puts its special tokens round `count` texts.

    Texts are tokenised apart and joined here, so that the caller decides what is cut, and a context that several
    choices share is tokenised once.
    """

    def __init__(self, tokenizer: Tokenizer, count: int) -> None:
        self._tokenizer, self._count = tokenizer, count

    @cached_property
    def _pieces(self) -> list[tuple[int | None, Ids, int]]:
        """Runs of one type: which text goes there, or else None and the special ids."""
        probe = self._tokenizer.backend.encode("a", "a" if self._count == 2 else None)
        tokens = zip(probe.sequence_ids, probe.type_ids, probe.ids, strict=True)
        return [
            (text, self._tokenizer.checked([token[2] for token in run if text is None]), kind)
            for (text, kind), run in groupby(tokens, key=lambda token: token[:2])
        ]

    @cached_property
    def special(self) -> int:
        """The number of special tokens."""
        return sum(len(ids) for _, ids, _ in self._pieces)

    def room(self, max_length: int) -> int:
        """The tokens that the texts may have together."""
        if max_length < self.special + self._count:
            raise BurnishError(
                f"data.max_length is {max_length}, which leaves no room for text beside {self.special} special tokens. "
                "Raise it."
            )
        return max_length - self.special

    def join(self, texts: Sequence[Ids]) -> tuple[Ids, Ids]:
        """The ids and the token types."""
        parts = [ids if text is None else texts[text] for text, ids, _ in self._pieces]
        types = np.array([kind for _, _, kind in self._pieces], np.int32)
        return np.concatenate(parts), types.repeat([len(part) for part in parts])


def bare_ids(tokenizer: Tokenizer, texts: Sequence[str]) -> list[Ids]:
    """Each text without special tokens."""
    encodings = tokenizer.backend.encode_batch_fast(list(texts), add_special_tokens=False)
    return [tokenizer.checked(each.ids) for each in encodings]


def shares(lengths: Sequence[int], room: int) -> list[int]:
    """The tokens that one or two texts keep. The longer is cut first, as by Transformers' `truncation=True`."""
    if len(lengths) == 1:
        return [min(lengths[0], room)]
    shorter = min(*lengths, room // 2)
    longer = min(max(lengths), room - shorter)
    return [longer, shorter] if lengths[0] > lengths[1] else [shorter, longer]
