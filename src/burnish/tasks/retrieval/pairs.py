"""Which replies of a batch may be a query's negatives. Texts are the same if their tokens are."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Int64

from burnish.data.dataset import Record
from burnish.data.tokenizer import Ids
from burnish.tasks.retrieval.gradient import Pairing, padded_count

Marks = Int64[np.ndarray, "..."]


def mark(ids: Ids) -> int:
    return int.from_bytes(
        hashlib.blake2b(ids.astype(np.int32).tobytes(), digest_size=8).digest(), "little", signed=True
    )


def pair_marks(queries: Marks, replies: Marks) -> Marks:
    return queries * np.int64(0x2545F4914F6CDD1D) + replies


def is_among(marks: Marks, known: Marks) -> np.ndarray:
    """`known` is sorted."""
    return known[np.minimum(np.searchsorted(known, marks), len(known) - 1)] == marks


def negatives_of(record: Record) -> list[Ids]:
    return np.split(record["negatives"], np.cumsum(record["negative_lengths"]))[:-1]


def pair_up(records: Sequence[Record], size: int, known: Marks | None, key: Any) -> tuple[list[Ids], Pairing]:
    """The batch's replies, with the rows' own negatives after them, and their pairing for batches of `size` rows.

    `known` holds the marks of every pair in the data. Without it, only those of the batch are known.
    """
    given = [(at, ids) for at, record in enumerate(records) for ids in negatives_of(record)]
    texts = [record["reply"] for record in records] + [ids for _, ids in given]
    queries, replies = np.array([record["query_mark"] for record in records]), np.array(list(map(mark, texts)))
    known = np.unique(pair_marks(queries, replies[: len(queries)])) if known is None else known
    _, firsts, copy_of = np.unique(replies, return_index=True, return_inverse=True)
    rows = padded_count(size)
    # Given negatives get the room of 1, 2, 4 or more batches, so that few shapes are compiled.
    room = 1 << ((len(given) - 1) // rows).bit_length() if given else 0
    shape = (rows, rows * (1 + room))
    allowed, own = np.zeros(shape, bool), np.zeros(shape, bool)
    # A reply that comes twice is one negative.
    allowed[: len(queries), firsts] = ~is_among(pair_marks(queries[:, None], replies[None, firsts]), known)
    own[[at for at, _ in given], firsts[copy_of[len(queries) :]]] = True
    numbers = np.where(np.arange(rows) < len(queries), np.arange(rows, dtype=np.int32), -1)
    pairing: Any = (numbers, allowed, own & allowed, np.asarray(key))
    return texts, Pairing(*pairing)
