"""Recognises how a tokenizer cuts text into words, as one of the ways that llama.cpp has built in.

A GGUF file cannot hold a normalizer or a pattern. It only names one, so all goes by the steps of tokenizer.json.
"""

from collections.abc import Mapping
from typing import Any

from burnish.data.tokenizer_classes import QWEN2_WORDS, QWEN3_5_WORDS
from burnish.errors import brief, listing
from burnish.models.gguf.conversion import refusal

SPACE = "▁"

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS_AND_SPACES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"

LLAMA3_WORDS = QWEN2_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
TEKKEN_WORDS = "|".join([f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*", r"\p{N}", _SIGNS_AND_SPACES])
GPT4O_WORDS = "|".join(
    [
        f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?",
        r"\p{N}{1,3}",
        _SIGNS_AND_SPACES,
    ]
)
_GPT2_WORDS = "GPT-2's words"
_DIGITS = "single digits"

# By the rules that cut the text, in order, and by whether a word that is a token skips the merges.
_PRE_TOKENIZERS: dict[tuple[tuple[str, ...], bool], str] = {
    ((_GPT2_WORDS,), False): "gpt-2",
    ((_DIGITS, _GPT2_WORDS), False): "smollm",
    ((LLAMA3_WORDS,), True): "llama-bpe",
    ((LLAMA3_WORDS,), False): "dbrx",
    ((QWEN2_WORDS,), False): "qwen2",
    ((QWEN3_5_WORDS,), False): "qwen35",
    ((TEKKEN_WORDS,), True): "tekken",
    ((GPT4O_WORDS,), False): "gpt-4o",
}
APPROXIMATED = ("tekken", "gpt-4o")
"""llama.cpp has simpler patterns for these, which know only the case of ASCII letters, and no combining marks."""


def steps_of(description: Mapping[str, Any], stage: str) -> list[dict[str, Any]]:
    """The steps of a tokenizer's "normalizer" or "pre_tokenizer"."""
    step = description[stage]
    if step is None:
        return []
    if step["type"] != "Sequence":
        return [step]
    inner_steps = step.get("normalizers") or step.get("pretokenizers") or []
    return [each for inner in inner_steps for each in steps_of({stage: inner}, stage)]


def is_byte_level(description: Mapping[str, Any]) -> bool:
    return any(step["type"] == "ByteLevel" for step in steps_of(description, "pre_tokenizer"))


def pre_tokenizer_name(description: Mapping[str, Any]) -> str:
    """llama.cpp's name for the way in which a byte-level tokenizer finds words."""
    for step in steps_of(description, "normalizer"):
        if step["type"] != "NFC":
            raise refusal(f"its tokenizer has the normalizer {step['type']}, which llama.cpp lacks")
    rules = tuple(rule for step in steps_of(description, "pre_tokenizer") if (rule := _rule_of(step)))
    ignores_merges = description["model"]["ignore_merges"]
    if (rules, ignores_merges) not in _PRE_TOKENIZERS:
        raise refusal(
            f"its tokenizer splits text by {listing(brief(rule, 200) for rule in rules) or 'no rule'}, with "
            f"ignore_merges {str(ignores_merges).lower()}. That is none of {listing(_PRE_TOKENIZERS.values())}"
        )
    return _PRE_TOKENIZERS[rules, ignores_merges]


def _rule_of(step: Mapping[str, Any]) -> str | None:
    if step["type"] == "ByteLevel":
        if step["add_prefix_space"]:
            raise refusal("its tokenizer has add_prefix_space, which llama.cpp lacks for byte-level BPE")
        return _GPT2_WORDS if step["use_regex"] else None
    if step["type"] == "Digits" and step["individual_digits"]:
        return _DIGITS
    # The known patterns match all of any text, so to keep only their matches is to isolate them.
    if step["type"] == "Split" and (step["behavior"], step["invert"]) in (("Isolated", False), ("Removed", True)):
        return step["pattern"].get("Regex", step["type"])
    return step["type"]


def space_prefix_of(description: Mapping[str, Any]) -> str:
    """Where a SentencePiece-style tokenizer puts a space before text.

    That is "never", or "everywhere": at the start and after each added token. Metaspace's "first" and "always" put
    none where there is one already.
    """
    prefix = "never"
    marks_spaces = False
    for step in [*steps_of(description, "normalizer"), *steps_of(description, "pre_tokenizer")]:
        if step == {"type": "Prepend", "prepend": SPACE}:
            prefix = "everywhere"
        elif step == {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}:
            marks_spaces = True
        elif step["type"] == "Metaspace" and step["replacement"] == SPACE and not step["split"]:
            marks_spaces = True
            prefix = step["prepend_scheme"]
        elif step["type"] == "Split" and step["pattern"] == {"String": " "} and marks_spaces:
            continue  # Gemma splits at spaces, when none is left.
        else:
            raise refusal(f"its tokenizer has the step {brief(step, 120)}, which llama.cpp's SentencePiece lacks")
    if not marks_spaces:
        raise refusal("its tokenizer is a BPE that works neither on bytes nor as SentencePiece does")
    return prefix
