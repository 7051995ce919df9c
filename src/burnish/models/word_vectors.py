"""Starting a table of embeddings from word vectors in the text format of GloVe, word2vec and fastText."""

import gzip
import logging
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from jaxtyping import Float

from burnish.data.tokenizer import Tokenizer
from burnish.errors import BurnishError

logger = logging.getLogger(__name__)


def with_word_vectors(
    table: Float[np.ndarray, "vocab embed"], path: Path, tokenizer: Tokenizer
) -> Float[np.ndarray, "vocab embed"]:
    """Each word that is one token gets its vector, all scaled alike to the size of the rows that stay."""
    found: dict[int, np.ndarray] = {}
    unknown = getattr(tokenizer.backend.model, "unk_token", None)
    for word, vector in _read(path, table.shape[1]):
        for spelling in (word, f" {word}"):
            encoded = tokenizer.backend.encode(spelling, add_special_tokens=False)
            if len(encoded) == 1 and encoded.tokens != [unknown]:
                found.setdefault(encoded.ids[0], vector)  # Such files list the commonest spelling first.
    if not found:
        raise BurnishError(f"No word in {path} is a token of the model's tokenizer.")
    vectors, filled = np.stack(list(found.values())), np.array(table)
    filled[list(found)] = vectors * (table.std() / (np.sqrt(np.mean(vectors**2)) or 1))
    logger.info("%s: vectors for %s of the %s tokens.", path.name, f"{len(found):,}", f"{len(table):,}")
    return filled


def _lines(path: Path) -> Iterator[str]:
    if not path.is_file():
        raise BurnishError(f"model.word_vectors: there is no file at {path}.")
    opener = gzip.open if path.suffix == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
            yield from file
    except (OSError, EOFError, zlib.error) as error:
        raise BurnishError(f"model.word_vectors: {path} cannot be read: {error}. Fetch it again.") from None


def _read(path: Path, width: int) -> Iterator[tuple[str, np.ndarray]]:
    checked = False
    for number, line in enumerate(_lines(path), 1):
        parts = line.rstrip().replace("\t", " ").split(" ")
        if parts == [""] or (number == 1 and len(parts) == 2 and all(map(str.isdecimal, parts))):
            continue  # The counts of words and of dimensions.
        # Past the first line, further parts belong to a word with spaces in it.
        if len(parts) <= width or (not checked and len(parts) > width + 1):
            raise BurnishError(
                f"{path.name}, line {number}: has {len(parts) - 1} numbers, but the model's embeddings have "
                f"{width}. Use a text file of vectors that wide, or set the model's width with model.config."
            )
        checked = True
        try:
            vector = np.array(parts[-width:], np.float32)
        except ValueError:
            vector = np.array([np.nan])
        if not np.isfinite(vector).all():
            raise BurnishError(f"{path.name}, line {number}: should be a word and then {width} finite numbers.")
        yield " ".join(parts[:-width]), vector
