"""A tokenizer as the entries of a GGUF file: its tokens, where a text starts and ends, and its chat template.

llama.cpp has two tokenizers that can stand for a BPE. One works on bytes, and reads the merges. The other is
SentencePiece's, which reads a score for each token. Neither has every option of the `tokenizers` library. A difference
that would change an ordinary prompt is refused, and one that needs unusual text becomes a caveat.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import tokenizers

from burnish.data.chat_template import TOOL_USE, ChatTemplate
from burnish.data.tokenizer import Tokenizer
from burnish.errors import brief, listing
from burnish.models.gguf.conversion import refusal
from burnish.models.gguf.splitting import (
    APPROXIMATED,
    SPACE,
    is_byte_level,
    pre_tokenizer_name,
    space_prefix_of,
    steps_of,
)

Description = Mapping[str, Any]
"""The content of a tokenizer.json."""

_PLAIN_PROMPT = "What follows a prompt?\nThis."
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_END_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
_STRIPPING_FLAGS = ("lstrip", "rstrip", "single_word")
# In a model that is named so, llama.cpp lets all added tokens but three take the white space after them.
_PHI3_NAME = "phi3"
_PHI3_UNSTRIPPED = {"<unk>", "<s>", "<|endoftext|>"}


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass(frozen=True)
class Vocabulary:
    entries: dict[str, Any]
    """By their whole keys in the file."""
    opening: str
    """The token that llama.cpp puts before each prompt, if any."""
    caveats: list[str]
    """Sentences on the texts to which llama.cpp gives other ids."""


def vocabulary_of(tokenizer: Tokenizer, chats: bool) -> Vocabulary:
    """`chats` says whether the model's prompts go through its chat template."""
    description = json.loads(tokenizer.backend.to_str())
    _check_is_plain_bpe(tokenizer, description)
    prompt = _PLAIN_PROMPT
    if chats and tokenizer.template is not None:
        prompt = tokenizer.template.plain_exchange or prompt

    added = [token for token in description["added_tokens"] if token["id"] < tokenizer.vocabulary_rows]
    strips_as_phi3 = _strips_as_phi3(added)
    # It is our tokenizer with only the flags that llama.cpp knows, to see whether the others matter.
    theirs = description | {"added_tokens": [_as_llama_cpp_matches(token, strips_as_phi3) for token in added]}
    tokens, types = _tokens_and_types(tokenizer, description)
    if is_byte_level(description):
        entries, caveats = _byte_level(tokenizer, theirs, prompt)
    else:
        entries, caveats = _sentencepiece(tokenizer, theirs, prompt, tokens, types)
    caveats += _caveats_on_stripping(added, strips_as_phi3)

    opening = _opening(tokenizer, prompt)
    entries |= {"tokens": tokens, "token_type": [int(each) for each in types]}
    entries |= {"add_bos_token": bool(opening), "add_eos_token": False}
    entries |= _special_ids(tokenizer)
    whole_entries = {f"tokenizer.ggml.{key}": value for key, value in entries.items()}
    if strips_as_phi3:
        whole_entries["general.name"] = _PHI3_NAME
    return Vocabulary(whole_entries | _templates(tokenizer.template), opening, caveats)


def _check_is_plain_bpe(tokenizer: Tokenizer, description: Description) -> None:
    model = description["model"]
    if model["type"] != "BPE":
        raise refusal(f"its tokenizer is a {model['type']}, and only a BPE can be written")
    for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model[option]:
            raise refusal(f"its tokenizer has {option}, which llama.cpp lacks")
    if not model["merges"]:
        raise refusal("its tokenizer has no merges, which llama.cpp needs")
    if tokenizer.backend.encode_special_tokens:
        raise refusal("its tokenizer has split_special_tokens, which llama.cpp lacks")


def _tokens_and_types(tokenizer: Tokenizer, description: Description) -> tuple[list[str], list[TokenType]]:
    """One of each for every row of the embeddings, which may be more or fewer than the tokenizer has."""
    works_on_bytes = is_byte_level(description)
    added = {token["id"]: token for token in description["added_tokens"]}

    def type_of(token_id: int, token: str) -> TokenType:
        if not works_on_bytes and _BYTE_TOKEN.fullmatch(token):
            return TokenType.BYTE
        if not works_on_bytes and token_id == tokenizer.unknown_id:
            return TokenType.UNKNOWN
        if token_id not in added:
            return TokenType.NORMAL
        if added[token_id]["special"]:
            return TokenType.CONTROL
        # Gemma lists its runs of spaces as added tokens. llama.cpp would print the marks of a user-defined one.
        if not works_on_bytes and SPACE in token:
            return TokenType.NORMAL
        return TokenType.USER_DEFINED

    tokens = []
    types = []
    for token_id in range(tokenizer.vocabulary_rows):
        token = tokenizer.backend.id_to_token(token_id)
        tokens.append(token or f"[PAD{token_id}]")
        types.append(type_of(token_id, token) if token else TokenType.UNUSED)
    return tokens, types


def _byte_level(tokenizer: Tokenizer, theirs: Description, prompt: str) -> tuple[dict[str, Any], list[str]]:
    name = pre_tokenizer_name(theirs)
    if not _gives_our_ids(tokenizer, theirs, prompt):
        raise refusal("its tokenizer strips the white space next to its chat template's tokens, and llama.cpp does not")
    caveats = []
    if steps_of(theirs, "normalizer"):
        caveats.append("llama.cpp does not normalise text. Give it Unicode's form NFC, which nearly all text has.")
    if name in APPROXIMATED:
        caveats.append("llama.cpp may split words with combining marks, or with capitals beyond ASCII, differently.")
    merges = [" ".join(pair) for pair in theirs["model"]["merges"]]
    return {"model": "gpt2", "pre": name, "merges": merges}, caveats


def _sentencepiece(
    tokenizer: Tokenizer, theirs: Description, prompt: str, tokens: list[str], types: list[TokenType]
) -> tuple[dict[str, Any], list[str]]:
    prefix = space_prefix_of(theirs)
    _check_has_bytes(theirs["model"])
    scores = _scores(theirs, tokens, types)

    # llama.cpp puts a space at the start and after every added token, or nowhere. A prompt may be right either way.
    candidates = [False] if prefix == "never" else [True, False]
    fitting = [adds for adds in candidates if _gives_our_ids(tokenizer, _with_space_prefix(theirs, adds), prompt)]
    if not fitting:
        raise refusal(
            "its tokenizer and llama.cpp's differ in the spaces that they put or strip next to special tokens, so "
            "that every prompt would get other ids than in training"
        )
    adds_space = fitting[0]
    caveats = []
    if prefix != "never" and not adds_space:
        caveats.append("llama.cpp puts no space before a text, which is right only for those of the chat template.")
    elif prefix in ("first", "always"):
        caveats.append("llama.cpp puts a space before each text and after each special token, even if one is there.")
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": adds_space}, caveats


def _check_has_bytes(model: Description) -> None:
    """llama.cpp spells an unknown character in bytes, and stops with an error at a byte that has no token."""
    vocabulary = model["vocab"]
    has_all = all(f"<0x{byte:02X}>" in vocabulary or (byte < 128 and chr(byte) in vocabulary) for byte in range(256))
    if not model["byte_fallback"] or not has_all:
        raise refusal("its tokenizer has no byte_fallback with a token for each byte, which llama.cpp needs")
    if model["ignore_merges"]:
        raise refusal("its tokenizer has ignore_merges, which llama.cpp's SentencePiece lacks")


def _scores(description: Description, tokens: list[str], types: list[TokenType]) -> list[float]:
    """SentencePiece joins the two neighbours that make the token of the highest score. That is our earliest merge."""
    merges = [tuple(pair) for pair in description["model"]["merges"]]
    ranks: dict[str, int] = {}
    for rank, pair in enumerate(merges):
        ranks.setdefault("".join(pair), rank)

    # It joins any two pieces that make a token, so the merges must list every such pair, as converted ones do.
    listed = set(merges)
    added = {token["content"] for token in description["added_tokens"]}
    ordinary = [token for token, kind in zip(tokens, types, strict=True) if kind == TokenType.NORMAL]
    pieces = {token for token in ordinary if len(token) == 1 or token in ranks} - added
    for token in ordinary:
        for cut in range(1, len(token)):
            pair = token[:cut], token[cut:]
            if pair[0] in pieces and pair[1] in pieces and pair not in listed and token not in added:
                raise refusal(f"its tokenizer has no merge of {brief(pair)}, and llama.cpp would join those")
    return [-float(ranks.get(token, len(merges))) for token in tokens]


def _with_space_prefix(description: Description, adds_space: bool) -> Description:
    steps: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE}]
    if adds_space:
        steps.insert(0, {"type": "Prepend", "prepend": SPACE})
    return {**description, "normalizer": {"type": "Sequence", "normalizers": steps}, "pre_tokenizer": None}


def _gives_our_ids(tokenizer: Tokenizer, description: Description, text: str) -> bool:
    other = tokenizers.Tokenizer.from_str(json.dumps(description))
    our_ids = tokenizer.backend.encode(text, add_special_tokens=False).ids
    return other.encode(text, add_special_tokens=False).ids == our_ids


def _strips_as_phi3(added: list[dict[str, Any]]) -> bool:
    """llama.cpp fails to load a model of that name which lacks one of Phi-3's four oldest tokens."""
    stripping = {token["content"] for token in added if token["rstrip"]}
    others = {token["content"] for token in added} - stripping
    return "</s>" in stripping and others >= _PHI3_UNSTRIPPED


def _as_llama_cpp_matches(token: Description, strips_as_phi3: bool) -> dict[str, Any]:
    flags = dict.fromkeys((*_STRIPPING_FLAGS, "normalized"), False)
    flags["rstrip"] = strips_as_phi3 and token["content"] not in _PHI3_UNSTRIPPED
    return {**token, **flags}


def _caveats_on_stripping(added: list[dict[str, Any]], strips_as_phi3: bool) -> list[str]:
    differing = []
    for ours in added:
        theirs = _as_llama_cpp_matches(ours, strips_as_phi3)
        if any(ours[flag] != theirs[flag] for flag in _STRIPPING_FLAGS):
            differing.append(ours["content"])
    caveats = []
    if differing:
        caveats.append(f"llama.cpp does not treat the white space next to {listing(differing, 3)} as training did.")
    if strips_as_phi3:
        caveats.append("After a special token, llama.cpp strips only the white space of ASCII.")
    return caveats


def _opening(tokenizer: Tokenizer, prompt: str) -> str:
    """llama.cpp adds the start token to a chat too, in place of the template's. Training added none to that."""
    if len(tokenizer.opening) > 1:
        raise refusal("its tokenizer puts several tokens before a text, and llama.cpp puts at most one")
    opening = "".join(str(tokenizer.backend.id_to_token(token_id)) for token_id in tokenizer.opening)
    return opening if prompt == _PLAIN_PROMPT or prompt.startswith(opening) else ""


def _special_ids(tokenizer: Tokenizer) -> dict[str, int]:
    """llama.cpp takes a fixed id, of any token, for a start or an end that the file does not name."""
    end_ids = tokenizer.end_ids
    if not 1 <= len(end_ids) <= len(_END_KEYS):
        raise refusal(f"it has {len(end_ids)} end tokens, and a GGUF file names from 1 to {len(_END_KEYS)}")
    ids = dict(zip(_END_KEYS, end_ids, strict=False))
    starts = [*tokenizer.opening, tokenizer.start_id, end_ids[0]]
    ids["bos_token_id"] = next(token_id for token_id in starts if token_id is not None)
    if tokenizer.unknown_id is not None:
        ids["unknown_token_id"] = tokenizer.unknown_id
    if tokenizer.pad_ids:
        ids["padding_token_id"] = tokenizer.pad_ids[0]
    return ids


def _templates(template: ChatTemplate | None) -> dict[str, Any]:
    if template is None:
        return {}
    entries: dict[str, Any] = {"tokenizer.chat_template": _self_contained(template)}
    if template.tool_use is not None:
        entries[f"tokenizer.chat_template.{TOOL_USE}"] = _self_contained(template.tool_use)
        entries["tokenizer.chat_templates"] = [TOOL_USE]
    return entries


def _self_contained(template: ChatTemplate) -> str:
    """Of the special tokens, llama.cpp gives a template only the start and the end. The others are defined in it."""
    definitions = [
        f"{{% set {role} = {json.dumps(token, ensure_ascii=False)} %}}"
        for role, token in template.tokens.items()
        if role not in ("bos_token", "eos_token") and role in template.source
    ]
    return "".join(definitions) + template.source
