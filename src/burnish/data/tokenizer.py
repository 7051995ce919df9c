"""A checkpoint's tokenizer, with the rules for joining a prompt and its completion."""

import copy
import hashlib
import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers
from jaxtyping import Int32

from burnish.data.chat_template import TEMPLATE_FILE, ChatTemplate, load_chat_template
from burnish.errors import BurnishError, brief
from burnish.hub import CONFIG, Checkpoint

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    # SentencePiece models, which Burnish does not read, but the slow tokenizers of Transformers 4 do.
    "spiece.model",
    "sentencepiece.bpe.model",
    "tokenizer.model",
    TEMPLATE_FILE,
)
_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
# RoBERTa's files name none of these: only its class in Transformers does.
_ROBERTA = dict(zip(_ROLES, ("<s>", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>"), strict=True))

Ids = Int32[np.ndarray, " token"]


class Tokenizer:
    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        start_id: int | None,
        end_ids: Sequence[int],
        vocabulary_rows: int,
        template: ChatTemplate | None = None,
    ) -> None:
        # A tokenizer.json may carry settings that would cut or pad every text in silence.
        backend.no_truncation()
        backend.no_padding()
        self.backend = backend
        self.start_id = start_id
        self.vocabulary_rows = vocabulary_rows
        self.template = template
        self.turn_end = self._first_marker(template.closing, end_ids) if template else None
        """The token with which the chat template ends an answer."""
        self.end_ids = tuple(dict.fromkeys([*end_ids, *([] if self.turn_end is None else [self.turn_end])]))
        """Any of these ends a completion. The first is the one that training appends."""

    def for_whole_texts(self) -> "Tokenizer":
        """One whose completions continue nothing, as those of an encoder-decoder: each starts as a text does."""
        other = copy.copy(self)
        other._continuing = self.backend
        return other

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        """Whole texts, with the special tokens that the tokenizer puts round them."""
        return [self.checked(each.ids) for each in self.backend.encode_batch_fast(list(texts))]

    def encode_within(self, texts: Sequence[str], limit: int, keep_end: bool = False) -> tuple[list[Ids], int]:
        """Like `encode`, but cut to `limit` ids with the special tokens kept; and how many texts were cut."""
        encodings = self.backend.encode_batch_fast(list(texts), add_special_tokens=False)
        room = limit - self.backend.num_special_tokens_to_add(False)
        cut = sum(len(each) > room for each in encodings)
        for each in encodings:
            each.truncate(room, direction="left" if keep_end else "right")
        return [self.checked(self.backend.post_process(each).ids) for each in encodings], cut

    def encode_prompts(self, texts: Sequence[str]) -> list[Ids]:
        """What a causal model is fed before it continues: one start token if it uses one, and no end token."""
        opening = self.opening
        prompts = []
        for each in self.backend.encode_batch_fast(list(texts), add_special_tokens=False):
            ids = each.ids if each.ids[: len(opening)] == opening else opening + each.ids
            prompts.append(self.checked(ids or ([] if self.start_id is None else [self.start_id])))
        return prompts

    def encode_completions(self, texts: Sequence[str]) -> list[Ids]:
        """Texts that continue others, each with one end token. No token merges across the join, and none is added."""
        completions = []
        for each in self._continuing.encode_batch_fast(list(texts), add_special_tokens=False):
            completions.append(self.ended(self.checked(each.ids)))
        return completions

    def ended(self, ids: Ids) -> Ids:
        if not self.end_ids or (len(ids) and ids[-1] in self.end_ids):
            return ids
        return np.append(ids, self.checked(self.end_ids[:1]))

    def decode_completions(self, rows: Sequence[Ids]) -> list[str]:
        bare = [ids[:-1] if len(ids) and ids[-1] in self.end_ids else ids for ids in rows]
        return self._continuing.decode_batch([ids.tolist() for ids in bare], skip_special_tokens=True)

    def cut_prompt(self, ids: Ids, limit: int) -> Ids:
        """The end of a prompt, behind its start token."""
        if len(ids) <= limit:
            return ids
        kept = min(len(self.opening), limit - 1) if ids[: len(self.opening)].tolist() == self.opening else 0
        return np.concatenate([ids[:kept], ids[len(ids) - limit + kept :]])

    def cut_text(self, ids: Ids, limit: int) -> Ids:
        """The start of a whole text, before its end token."""
        if len(ids) <= limit:
            return ids
        kept = min(self.backend.num_special_tokens_to_add(False) - len(self.opening), limit - 1)
        return np.concatenate([ids[: limit - kept], ids[len(ids) - kept :]])

    def checked(self, ids: Sequence[int]) -> Ids:
        if ids and (largest := max(ids)) >= self.vocabulary_rows:
            raise BurnishError(
                f"The token {brief(self.backend.id_to_token(largest))} has id {largest}, but the model has only "
                f"{self.vocabulary_rows} embedding rows. Resize the model's embeddings, or use its own tokenizer."
            )
        return np.array(ids, np.int32)

    def spell(self, ids: Ids) -> str:
        """The text of ids, with their special tokens."""
        return self._continuing.decode(ids.tolist(), skip_special_tokens=False)

    @cached_property
    def digest(self) -> str:
        described: list[Any] = [self.backend.to_str(), self.start_id, self.end_ids, self.vocabulary_rows]
        described += [self.template.source, self.template.tokens] if self.template else []
        return hashlib.sha256(json.dumps(described).encode()).hexdigest()

    @cached_property
    def opening(self) -> list[int]:
        """The special tokens that the tokenizer puts before a text."""
        probe = self.backend.encode("a")
        return probe.ids[: next((at for at, part in enumerate(probe.sequence_ids) if part is not None), 0)]

    def _first_marker(self, text: str, end_ids: Sequence[int]) -> int | None:
        """The first token of a text that is a declared end, or was added to the vocabulary as a mark."""
        added = {at for at, token in self.backend.get_added_tokens_decoder().items() if token.content.strip()}
        ids = self.backend.encode(text, add_special_tokens=False).ids
        return next((each for each in ids if each in end_ids or (each in added and each < self.vocabulary_rows)), None)

    @cached_property
    def _continuing(self) -> tokenizers.Tokenizer:
        description = json.loads(self.backend.to_str())
        changed = {key: _without_leading_space(description[key]) for key in ("normalizer", "pre_tokenizer", "decoder")}
        return tokenizers.Tokenizer.from_str(json.dumps(description | changed))


def _without_leading_space(step: Any) -> Any:
    """A tokenizer's step, no longer adding a space at the start of a text or taking one away."""
    if isinstance(step, list):
        return [part for part in map(_without_leading_space, step) if part is not None]
    if not isinstance(step, dict):
        return step
    if step.get("type") in ("Prepend", "Strip"):
        return None
    changes = {"add_prefix_space": False, "prepend_scheme": "never"}
    return {key: changes.get(key, _without_leading_space(value)) for key, value in step.items()}


def named_token(checkpoint: Checkpoint, role: str) -> str:
    """The token that the tokenizer's files name as, say, "mask_token". Empty if they name none."""
    return _token(_options(checkpoint), role)


def _options(checkpoint: Checkpoint) -> dict[str, Any]:
    return checkpoint.json("special_tokens_map.json") | checkpoint.json("tokenizer_config.json")


def load_tokenizer(checkpoint: Checkpoint, vocabulary_rows: int) -> Tokenizer:
    options = _options(checkpoint)
    try:
        backend = _backend(checkpoint, options)
        special = {f"{role}_token": token for role in _ROLES if (token := _token(options, f"{role}_token"))}
        template = load_chat_template(checkpoint, options.get("chat_template"), special)
    except BurnishError:
        raise
    except Exception as error:  # tokenizers raises nothing narrower.
        raise BurnishError(f"{checkpoint.name}: its tokenizer cannot be read: {error}.") from None
    configs = (checkpoint.json("generation_config.json"), checkpoint.json(CONFIG))

    def declared(role: str) -> list[int]:
        token = _token(options, role)
        stated: Any = next((config[f"{role}_id"] for config in configs if config.get(f"{role}_id") is not None), [])
        ids = [backend.token_to_id(token) if token else None, *(stated if isinstance(stated, list) else [stated])]
        return list(dict.fromkeys(each for each in ids if each is not None and 0 <= each < vocabulary_rows))

    ends = declared("eos_token")
    return Tokenizer(backend, next(iter(declared("bos_token") + ends), None), ends, vocabulary_rows, template)


def _token(options: dict[str, Any], role: str, default: str = "") -> str:
    token = options.get(role) or default
    return token["content"] if isinstance(token, dict) else token


def _backend(checkpoint: Checkpoint, options: dict[str, Any]) -> tokenizers.Tokenizer:
    if path := checkpoint.file("tokenizer.json"):
        return tokenizers.Tokenizer.from_file(str(path))
    start = ""
    if path := checkpoint.file("vocab.txt"):
        older = tokenizers.BertWordPieceTokenizer(
            str(path),
            lowercase=options.get("do_lower_case", True),
            strip_accents=options.get("strip_accents"),
            handle_chinese_chars=options.get("tokenize_chinese_chars", True),
            **{
                f"{role}_token": _token(options, f"{role}_token", f"[{role.upper()}]")
                for role in ("unk", "sep", "cls", "pad", "mask")
            },
        )
    elif (path := checkpoint.file("vocab.json")) and (merges := checkpoint.file("merges.txt")):
        older = tokenizers.ByteLevelBPETokenizer(str(path), str(merges), options.get("add_prefix_space", False))
        if checkpoint.json(CONFIG).get("model_type") == "roberta":
            options = _frame_as_roberta(older, options)
        else:
            start, end = (_token(options, role, "<|endoftext|>") for role in ("bos_token", "eos_token"))
            options = options | {"bos_token": start, "eos_token": end}
    else:
        raise BurnishError(
            f"{checkpoint.name} has no tokenizer: it needs tokenizer.json, vocab.txt, or vocab.json with merges.txt."
        )
    added = checkpoint.json("added_tokens.json")
    older.add_tokens(sorted(added, key=added.__getitem__))
    older.add_special_tokens([token for role in _ROLES if (token := _token(options, f"{role}_token"))])
    if start and options.get("add_bos_token"):
        template = tokenizers.processors.TemplateProcessing
        older.post_processor = template([start, "$A"], special_tokens=[(start, older.token_to_id(start))])
    return tokenizers.Tokenizer.from_str(older.to_str())


def _frame_as_roberta(older: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Puts RoBERTa's special tokens round each text, and gives the options that name those still to be added."""
    named = {f"{role}_token": _token(options, f"{role}_token", usual) for role, usual in _ROBERTA.items()}
    older.add_special_tokens([tokenizers.AddedToken(named["mask_token"], lstrip=True)])  # It takes the space before it.
    sep, cls = ((token, older.token_to_id(token)) for token in (named["sep_token"], named["cls_token"]))
    older.post_processor = tokenizers.processors.RobertaProcessing(sep, cls, add_prefix_space=False)
    return options | named | {"mask_token": None}
