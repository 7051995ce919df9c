"""Text to ids and back, by subwords learnt from the user's own text or taken from a checkpoint."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import tokenizers
from tokenizers.pre_tokenizers import ByteLevel

from burnish.data.cells import cell_text
from burnish.data.table import Row
from burnish.data.tokenizer import Ids, load_tokenizer
from burnish.errors import BurnishError, brief
from burnish.hub import Checkpoint, open_checkpoint

_FILE = "tokenizer.json"
_BYTES = 256


class Vocabulary:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        # A tokenizer.json may carry settings that would cut or pad every text in silence.
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        self._size = max(backend.get_vocab().values(), default=-1) + 1

    @property
    def size(self) -> int:
        """The rows that an embedding needs."""
        return self._size

    @staticmethod
    def load(name: str | os.PathLike[str]) -> "Vocabulary":
        """From a tokenizer.json, a folder with a tokenizer, or a Hub id."""
        name, path = os.fspath(name), Path(name).expanduser()
        if path.is_file() or path.suffix == ".json":
            try:
                return Vocabulary(tokenizers.Tokenizer.from_file(str(path)))
            except Exception as error:  # tokenizers raises nothing narrower.
                raise BurnishError(f"{name} cannot be read as a {_FILE}: {error}.") from None
        checkpoint = Checkpoint(name, path) if (path / _FILE).is_file() else open_checkpoint(name)
        return Vocabulary(load_tokenizer(checkpoint, np.iinfo(np.int32).max).backend)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes a .json file, or tokenizer.json in a folder, and gives the file's path."""
        file = Path(path).expanduser()
        file = file if file.suffix == ".json" else file / _FILE
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(self._backend.to_str(), encoding="utf-8")
        return file

    def encode(self, text: str) -> Ids:
        """With the special tokens that a checkpoint's tokenizer puts round a text. A trained vocabulary has none."""
        if not isinstance(text, str):
            raise BurnishError(f"encode takes one text, but got {brief(text)}. For several, use encode_all.")
        return self.encode_all([text])[0]

    def encode_all(self, texts: Sequence[str]) -> list[Ids]:
        return [np.array(each.ids, np.int32) for each in self._backend.encode_batch_fast(list(_checked(texts)))]

    def decode(self, ids: Iterable[int]) -> str:
        """The text of ids without padding, such as `ids[mask]`. Special tokens are left out."""
        array = np.asarray(list(ids))
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise BurnishError(f"decode takes the ids of one text, but got {array.dtype}{list(array.shape)}.")
        numbers = array.tolist()
        if outside := [each for each in numbers if not 0 <= each < self.size]:
            raise BurnishError(f"The id {outside[0]} is not in this vocabulary, whose ids are 0 to {self.size - 1}.")
        return self._backend.decode(numbers)


def learn_vocabulary(texts: Iterable[str], size: int) -> Vocabulary:
    """Byte-level BPE, so that any text has ids and decodes to itself. Little text gives fewer than `size` ids."""
    if not isinstance(size, int | np.integer) or size < _BYTES:
        raise BurnishError(f"A vocabulary has an id for each byte, so its size is at least {_BYTES}, not {size!r}.")
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    # With a prefix or suffix for subwords, as in WordPiece, ties would be broken by a hash table's order.
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=int(size), initial_alphabet=ByteLevel.alphabet(), show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    return Vocabulary(backend)


def _checked(texts: Iterable[str]) -> Iterator[str]:
    if isinstance(texts, str):
        raise BurnishError(
            f"Several texts are needed, but each letter of {brief(texts)} would be one. Put it in a list."
        )
    for number, text in enumerate(texts, 1):
        yield cell_text(Row({"text": text}, f"the texts, item {number}"), "text")
