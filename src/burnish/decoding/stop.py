"""The texts at which a completion ends, as `decode.stop` gives them.

A stop text may lie across tokens, or end within one. So the tokens end with the one that completes it, and the text is
cut just after it. It stays in the text, as in Transformers, so that a reward can look for a closing tag.
"""

from collections.abc import Callable
from dataclasses import dataclass

from burnish.data.tokenizer import Ids


@dataclass(frozen=True)
class StopTexts:
    texts: tuple[str, ...] = ()
    spell: Callable[[Ids], str] = str
    """Gives the text of some ids."""

    def is_reached(self, ids: Ids) -> bool:
        """Whether the last of these tokens completes a stop text, given that no earlier one did."""
        if not self.texts:
            return False
        # A token holds a byte at least. One more keeps a leading space, which some tokenizers strip.
        reach = max(len(text.encode()) for text in self.texts) + 1
        tail = self.spell(ids[-reach:])
        return any(text in tail for text in self.texts)

    def first_length(self, ids: Ids) -> int | None:
        """How many of these tokens it takes to complete a stop text, if any number does."""
        return next((length for length in range(1, len(ids) + 1) if self.is_reached(ids[:length])), None)

    def cut(self, completion: str) -> str:
        ends = [completion.index(text) + len(text) for text in self.texts if text in completion]
        return completion[: min(ends, default=None)]
