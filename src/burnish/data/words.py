"""Sentences that come as lists of words, and the token at which each word starts."""

import re
from collections.abc import Sequence

import numpy as np

from burnish.data.cells import cell, cell_list
from burnish.data.columns import Columns
from burnish.data.table import Row
from burnish.data.tokenizer import Ids, Tokenizer

# A sentence may itself be in brackets, as "[ loud music ]" is.
_LIST = re.compile(r"""\s*\[(\s*\]|['"]|\d+,|\d+\]|\d+ \d)""")


def words_in(row: Row, columns: Columns, role: str) -> list[str]:
    """The items of a list, or of a text that has spaces between them."""
    if role in columns.named:
        value = cell(row, columns.named[role])
        if not isinstance(value, str) or _LIST.match(value):
            return cell_list(row, columns.named[role], None)
    return columns.text(row, role).split()


def keeps_spaces(tokenizer: Tokenizer) -> bool:
    """Whether it is byte-level, and so knows the start of a word only by the space before it."""
    splitter = tokenizer.backend.pre_tokenizer
    return splitter is not None and splitter.pre_tokenize_str("a b")[-1][0].endswith("\u0120b")


def encode_words(tokenizer: Tokenizer, sentences: Sequence[Sequence[str]]) -> list[tuple[Ids, Ids]]:
    """Each sentence without special tokens, and the place of each word's first token: -1 if it yields none."""
    if keeps_spaces(tokenizer):
        sentences = [[f" {word}" if word[:1] not in ("", " ") else word for word in words] for words in sentences]
    encodings = tokenizer.backend.encode_batch(list(sentences), is_pretokenized=True, add_special_tokens=False)
    encoded = []
    for words, encoding in zip(sentences, encodings, strict=True):
        present, places = np.unique(np.array(encoding.word_ids, int), return_index=True)
        firsts = np.full(len(words), -1, np.int32)
        firsts[present] = places
        encoded.append((tokenizer.checked(encoding.ids), firsts))
    return encoded
