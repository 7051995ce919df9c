"""Tells a model's thought from its answer, in the tags that the families write it in."""

import re
from collections.abc import Sequence

_CLOSING_TAGS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}
"""By the tag that opens a thought."""
_PART_OF_A_TAG = re.compile(r"<[^<>]*(think|channel)|(think|channel)[^<>]*>|THINK")


def tag_left_open(prompt: str, completion: str) -> str:
    """The tag with which a prompt begins a thought that its completion never ends, or else an empty text."""
    for opening, closing in _CLOSING_TAGS.items():
        if prompt.rstrip().endswith(opening) and closing not in completion:
            return opening
    return ""


def split_thought(completion: str) -> tuple[str, str]:
    """The thought and the answer. A completion that is cut within its thought has no answer."""
    for opening, closing in _CLOSING_TAGS.items():
        thought, found, answer = completion.partition(closing)
        if found or thought.lstrip().startswith(opening):
            return thought.lstrip().removeprefix(opening).strip(), answer.lstrip()
    return "", completion


def scored_part(completion: str, references: Sequence[str]) -> str:
    """What a metric compares with references: the answer without its thought, unless they have thoughts too."""
    if any(closing in reference for closing in _CLOSING_TAGS.values() for reference in references):
        return completion
    _, answer = split_thought(completion)
    return answer


def names_a_tag(pattern: str) -> bool:
    """Whether a regular expression is about thoughts, as one that checks a completion's form is."""
    return _PART_OF_A_TAG.search(pattern.replace("\\", "")) is not None
