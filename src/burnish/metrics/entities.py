"""Precision, recall and F1 of whole entities, as the CoNLL script and seqeval's default mode count them."""

import re
from collections.abc import Sequence

OUTSIDE = "O"
# Beyond seqeval, BMES's M is read as I, and BILOU's L and U as E and S.
_PREFIXED = re.compile(r"([BIMELSU])[-_](.*)")


def entities(tags: Sequence[str], bare: bool = False) -> set[tuple[str, int, int]]:
    """The type, first word and last word of each entity. A tag with no prefix makes its word an entity of its own.

    `bare`: the tags are prefixes with no type.
    """
    found: list[tuple[str, int, int]] = []
    unfinished = None
    for at, tag in enumerate(tags):
        match = _PREFIXED.fullmatch(f"{tag}-" if bare else tag)
        prefix, kind = (match[1], match[2]) if match else ("S", tag)
        if prefix in "IMEL" and kind == unfinished:
            found[-1] = (kind, found[-1][1], at)
        elif tag != OUTSIDE:
            found.append((kind, at, at))
        unfinished = kind if prefix in "BIM" else None
    return set(found)


def entity_scores(predicted: Sequence[Sequence[str]], true: Sequence[Sequence[str]]) -> dict[str, float]:
    """Over all the sentences' entities; `accuracy` is over their words."""
    # Among other tags, a lone E or S is a part of speech.
    bare = {tag for tags in (*predicted, *true) for tag in tags} <= set("BIMESO")
    right = claimed = wanted = agreeing = words = 0
    for guess, truth in zip(predicted, true, strict=True):
        ours, theirs = entities(guess, bare), entities(truth, bare)
        right, claimed, wanted = right + len(ours & theirs), claimed + len(ours), wanted + len(theirs)
        agreeing += sum(one == other for one, other in zip(guess, truth, strict=True))
        words += len(truth)
    return {
        "f1": 2 * right / max(claimed + wanted, 1),
        "precision": right / max(claimed, 1),
        "recall": right / max(wanted, 1),
        "accuracy": agreeing / max(words, 1),
    }
