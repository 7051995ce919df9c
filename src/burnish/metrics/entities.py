"""Precision, recall and F1 of whole entities, as the CoNLL script and seqeval's default mode count them."""

import re
from collections.abc import Iterable, Sequence

OUTSIDE = "O"
# Beyond seqeval, BMES's M is read as I, and BILOU's L and U as E and S.
_PREFIXED = re.compile(r"([BIMELSU])[-_](.*)")
_CONTINUES_AN_ENTITY = ("I", "M", "E", "L")
_LEAVES_AN_ENTITY_OPEN = ("B", "I", "M")
_BARE_TAGS = {"B", "I", "M", "E", "S", OUTSIDE}


def entities(tags: Sequence[str], bare: bool = False) -> set[tuple[str, int, int]]:
    """The type, first word and last word of each entity. A tag with no prefix makes its word an entity of its own.

    With `bare`, the tags are prefixes with no type.
    """
    found: list[tuple[str, int, int]] = []
    open_type = None
    for index, tag in enumerate(tags):
        prefix, entity_type = _split_tag(tag, bare)
        if prefix in _CONTINUES_AN_ENTITY and entity_type == open_type:
            _, first, _ = found[-1]
            found[-1] = (entity_type, first, index)
        elif tag != OUTSIDE:
            found.append((entity_type, index, index))
        open_type = entity_type if prefix in _LEAVES_AN_ENTITY_OPEN else None
    return set(found)


def are_bare(all_tags: Iterable[str]) -> bool:
    """Whether they are prefixes with no type. Among other tags, a lone E or S is a part of speech."""
    return set(all_tags) <= _BARE_TAGS


def _split_tag(tag: str, bare: bool) -> tuple[str, str]:
    match = _PREFIXED.fullmatch(f"{tag}-" if bare else tag)
    if match is None:
        return "S", tag
    return match[1], match[2]


def entity_scores(predicted: Sequence[Sequence[str]], true: Sequence[Sequence[str]]) -> dict[str, float]:
    """F1, precision and recall over all the sentences' entities, and accuracy over their words."""
    bare = are_bare(tag for tags in (*predicted, *true) for tag in tags)
    correct_count = predicted_count = true_count = 0
    correct_words = all_words = 0
    for predicted_tags, true_tags in zip(predicted, true, strict=True):
        predicted_entities = entities(predicted_tags, bare)
        true_entities = entities(true_tags, bare)
        correct_count += len(predicted_entities & true_entities)
        predicted_count += len(predicted_entities)
        true_count += len(true_entities)
        correct_words += sum(1 for guess, truth in zip(predicted_tags, true_tags, strict=True) if guess == truth)
        all_words += len(true_tags)
    return {
        "f1": 2 * correct_count / max(predicted_count + true_count, 1),
        "precision": correct_count / max(predicted_count, 1),
        "recall": correct_count / max(true_count, 1),
        "accuracy": correct_words / max(all_words, 1),
    }
