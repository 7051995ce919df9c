"""Exact match and word-overlap F1 of answers, as SQuAD 2.0 defines them (Rajpurkar et al. 2018)."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(a|an|the)\b")


def answer_scores(answers: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
    """Each answer is scored against the reference that suits it best. With no reference, only "" is right."""
    exact, overlap = [], []
    for answer, accepted in zip(answers, references, strict=True):
        given, wanted = _words(answer), [words for words in map(_words, accepted) if words] or [[]]
        exact.append(given in wanted)
        overlap.append(max(_f1(given, words) for words in wanted))
    return {"exact_match": fmean(exact), "f1": fmean(overlap)}


def _words(text: str) -> list[str]:
    return _ARTICLE.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()


def _f1(given: list[str], wanted: list[str]) -> float:
    shared = (Counter(given) & Counter(wanted)).total()
    return 2 * shared / (len(given) + len(wanted)) if given or wanted else 1.0
