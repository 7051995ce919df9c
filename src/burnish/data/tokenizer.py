"""A checkpoint's tokenizer, with the rules for joining a prompt and its completion.

The `tokenizers` library does the tokenising. `Tokenizer` adds what training needs beyond that: which tokens start and
end a text, and how a text is cut. `load_tokenizer` gives the one that Transformers would make of a checkpoint.
"""

import copy
import hashlib
import json
import os
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers
from jaxtyping import Int32

from burnish.data.chat_template import TEMPLATE_FILE, ChatTemplate
from burnish.data.tokenizer_classes import build_backend
from burnish.data.tokenizer_files import TokenizerOptions, read_chat_template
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

_EMPTY_THOUGHT = re.compile(r"\A\s*(<think>)?\s*</think>\s*")

Ids = Int32[np.ndarray, " token"]


class Tokenizer:
    """Turns texts into ids that the model has embeddings for, and ids back into texts."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        start_id: int | None,
        end_ids: Sequence[int],
        vocabulary_rows: int,
        template: ChatTemplate | None = None,
        pad_ids: Sequence[int] = (),
        options: TokenizerOptions | None = None,
    ) -> None:
        # A tokenizer.json may carry settings that would cut or pad every text in silence.
        backend.no_truncation()
        backend.no_padding()
        self.backend = backend
        self.start_id = start_id
        """What an empty prompt becomes, since a model needs one token to continue from."""
        self.vocabulary_rows = vocabulary_rows
        """The number of rows in the model's embedding, which may differ from the size of the vocabulary."""
        self.template = template
        self.declared_end_ids = tuple(end_ids)
        """Those that the checkpoint's files name. The chat template may add another."""
        self.pad_ids = tuple(pad_ids)
        """Those that the checkpoint's files name. Burnish itself pads with no token."""
        self.options = options or TokenizerOptions()
        """Those from which the backend was built."""
        self.completion_opening: tuple[int, ...] = ()
        """The special tokens that a completion begins with, which are no part of its text."""

    @cached_property
    def opening(self) -> list[int]:
        """The special tokens that the tokenizer puts before a text."""
        probe = self.backend.encode("a")
        for index, sequence_id in enumerate(probe.sequence_ids):
            if sequence_id is not None:
                return probe.ids[:index]
        return []

    @cached_property
    def end_ids(self) -> tuple[int, ...]:
        """Any of these ends a completion. The first is the one that training appends."""
        end_ids = list(self.declared_end_ids)
        if self.turn_end is not None:
            end_ids.append(self.turn_end)
        return tuple(dict.fromkeys(end_ids))

    @cached_property
    def turn_end(self) -> int | None:
        """The token with which the chat template ends an answer, such as <|im_end|>.

        Many configs do not declare it. Failing a declared end that closes every answer, and not only the last, it is
        the first token after the answer that was added to the vocabulary as a marker.
        """
        if self.template is None:
            return None
        closing = self.template.closing
        after_every_answer = os.path.commonprefix([closing, self.template.between_turns])  # noqa: RUF071 (not paths)
        for token_id in self.backend.encode(after_every_answer, add_special_tokens=False).ids:
            if token_id in self.declared_end_ids:
                return token_id

        added_tokens = self.backend.get_added_tokens_decoder()
        for token_id in self.backend.encode(closing, add_special_tokens=False).ids:
            is_marker = token_id in added_tokens and added_tokens[token_id].content.strip() != ""
            if token_id in self.declared_end_ids or (is_marker and token_id < self.vocabulary_rows):
                return token_id
        return None

    @cached_property
    def template_markers(self) -> list[str]:
        """The added tokens that the chat template writes round plain turns."""
        if self.template is None:
            return []
        added = self.backend.get_added_tokens_decoder()
        ids = self.backend.encode(self.template.plain_exchange + self.template.closing, add_special_tokens=False).ids
        markers = [added[token_id].content for token_id in ids if token_id in added and token_id < self.vocabulary_rows]
        return [marker for marker in dict.fromkeys(markers) if marker.strip()]

    @cached_property
    def special_ids(self) -> list[int]:
        added = self.backend.get_added_tokens_decoder()
        return [token_id for token_id, token in added.items() if token.special and token_id < self.vocabulary_rows]

    @cached_property
    def unknown_id(self) -> int | None:
        """The token for text that is not in the vocabulary. A tokenizer that works on bytes has none."""
        model = self.backend.model
        if isinstance(model, tokenizers.models.Unigram):  # It does not show this in Python.
            return json.loads(self.backend.to_str())["model"]["unk_id"]
        return self.backend.token_to_id(model.unk_token or "")

    @cached_property
    def digest(self) -> str:
        """A hash of all that decides the ids, for the key of the data cache."""
        described: list[Any] = [self.backend.to_str(), self.start_id, self.declared_end_ids, self.vocabulary_rows]
        if self.template is not None:
            described += [self.template.sources, self.template.tokens]
        described.append(self.backend.encode_special_tokens)  # The backend's description leaves it out.
        return hashlib.sha256(json.dumps(described).encode()).hexdigest()

    def with_template(self, template: ChatTemplate | None) -> "Tokenizer":
        return Tokenizer(
            self.backend,
            self.start_id,
            self.declared_end_ids,
            self.vocabulary_rows,
            template,
            self.pad_ids,
            self.options,
        )

    def with_tokens(self, tokens: Sequence[str]) -> "Tokenizer":
        """A copy that takes each of these texts as one token. It has rows for them, which the model must be given."""
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        backend.encode_special_tokens = self.backend.encode_special_tokens
        present = {token.content for token in backend.get_added_tokens_decoder().values()}
        # They are not special, so that a message may hold them, and decoding in other libraries keeps them.
        backend.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in tokens if text not in present])
        last_id = max(backend.token_to_id(text) or 0 for text in tokens)
        rows = max(self.vocabulary_rows, last_id + 1)
        return Tokenizer(backend, self.start_id, self.declared_end_ids, rows, self.template, self.pad_ids, self.options)

    def for_whole_texts(self) -> "Tokenizer":
        """A copy for an encoder-decoder, whose completions continue nothing, and so start as any text does."""
        other = copy.copy(self)
        other.completion_backend = self.backend
        other.completion_opening = tuple(self.opening)
        return other

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        """Encodes whole texts, with the special tokens that the tokenizer puts round them."""
        return [self.checked(encoding.ids) for encoding in self.backend.encode_batch_fast(list(texts))]

    def encode_within(self, texts: Sequence[str], limit: int, keep_end: bool = False) -> tuple[list[Ids], int]:
        """Like `encode`, but cuts each text to `limit` ids and keeps its special tokens. Also counts the cut texts."""
        encodings = self.backend.encode_batch_fast(list(texts), add_special_tokens=False)
        room = limit - self.backend.num_special_tokens_to_add(False)
        cut_count = sum(len(encoding) > room for encoding in encodings)
        for encoding in encodings:
            encoding.truncate(room, direction="left" if keep_end else "right")
        return [self.checked(self.backend.post_process(encoding).ids) for encoding in encodings], cut_count

    def encode_prompts(self, texts: Sequence[str]) -> list[Ids]:
        """Encodes what a causal model continues: with one start token if the model uses one, and no end token."""
        opening = self.opening
        prompts = []
        for encoding in self.backend.encode_batch_fast(list(texts), add_special_tokens=False):
            ids = encoding.ids
            if ids[: len(opening)] != opening:  # The text may spell its start token itself.
                ids = opening + ids
            if not ids and self.start_id is not None:
                ids = [self.start_id]
            prompts.append(self.checked(ids))
        return prompts

    def encode_completions(self, texts: Sequence[str]) -> list[Ids]:
        """Encodes texts that continue others, each with one end token.

        They are encoded apart from their prompts, so no token merges across the join, and none is added there.
        """
        encodings = self.completion_backend.encode_batch_fast(list(texts), add_special_tokens=False)
        return [self.ended(self.checked(encoding.ids)) for encoding in encodings]

    def decode_completions(self, rows: Sequence[Ids]) -> list[str]:
        """The text of each completion, without end tokens and padding. It keeps other marks that the model wrote."""
        # A config may name an ordinary token as its padding, and that is text.
        left_out = set(self.end_ids) | set(self.pad_ids).intersection(self.special_ids)
        left_out.update(self.completion_opening)
        kept = [[token_id for token_id in ids.tolist() if token_id not in left_out] for ids in rows]
        texts = self.completion_backend.decode_batch(kept, skip_special_tokens=False)
        if self.template is None or not self.template.knows_think_tags:
            return texts
        # Such a template puts an empty thought before each plain answer, and so the model learns to.
        return [_EMPTY_THOUGHT.sub("", text) for text in texts]

    def spell(self, ids: Ids) -> str:
        """The text of ids, with their special tokens."""
        return self.completion_backend.decode(ids.tolist(), skip_special_tokens=False)

    def ended(self, ids: Ids) -> Ids:
        """Appends the end token, unless the ids have one already or the model has none."""
        if not self.end_ids or self._has_end(ids):
            return ids
        return np.concatenate([ids, self._end])

    def cut_prompt(self, ids: Ids, limit: int) -> Ids:
        """Cuts a prompt from its left to `limit` ids, and keeps its start token."""
        if len(ids) <= limit:
            return ids
        head = 0
        if ids[: len(self.opening)].tolist() == self.opening:
            head = min(len(self.opening), limit - 1)
        tail = limit - head
        return np.concatenate([ids[:head], ids[len(ids) - tail :]])

    def cut_text(self, ids: Ids, limit: int) -> Ids:
        """Cuts a whole text from its right to `limit` ids, and keeps its end token."""
        if len(ids) <= limit:
            return ids
        closing_count = self.backend.num_special_tokens_to_add(False) - len(self.opening)
        tail = min(closing_count, limit - 1)
        head = limit - tail
        return np.concatenate([ids[:head], ids[len(ids) - tail :]])

    def checked(self, ids: Sequence[int]) -> Ids:
        """Makes an array of ids, and refuses one that the model has no embedding for."""
        if ids and max(ids) >= self.vocabulary_rows:
            largest = max(ids)
            raise BurnishError(
                f"The token {brief(self.backend.id_to_token(largest))} has id {largest}, but the model has only "
                f"{self.vocabulary_rows} embedding rows. Resize the model's embeddings, or use its own tokenizer."
            )
        return np.array(ids, np.int32)

    @cached_property
    def _end(self) -> Ids:
        return self.checked(self.end_ids[:1])

    def _has_end(self, ids: Ids) -> bool:
        return len(ids) > 0 and ids[-1] in self.end_ids

    @cached_property
    def completion_backend(self) -> tokenizers.Tokenizer:
        """The backend for text that continues other text.

        Many tokenizers put a space before a text, and strip it when they decode. That would change a completion.
        """
        description = json.loads(self.backend.to_str())
        stages = ["normalizer", "pre_tokenizer"]
        decoder = description["decoder"]
        if decoder and decoder["type"] != "ByteLevel":  # That one has the option, and ignores it.
            stages.append("decoder")
        rewritten = description | {stage: _without_leading_space(description[stage]) for stage in stages}
        if rewritten == description:  # Building another takes a large part of a second.
            return self.backend
        backend = tokenizers.Tokenizer.from_str(json.dumps(rewritten))
        backend.encode_special_tokens = self.backend.encode_special_tokens
        return backend


def _without_leading_space(step: Any) -> Any:
    """Rewrites a step of a tokenizer.json so that it neither adds a space at the start of a text nor strips one."""
    if isinstance(step, list):
        rewritten = [_without_leading_space(inner) for inner in step]
        return [inner for inner in rewritten if inner is not None]
    if not isinstance(step, dict):
        return step
    if step.get("type") in ("Prepend", "Strip"):
        return None
    overrides = {"add_prefix_space": False, "prepend_scheme": "never"}
    return {key: overrides.get(key, _without_leading_space(value)) for key, value in step.items()}


def load_tokenizer(checkpoint: Checkpoint, vocabulary_rows: int) -> Tokenizer:
    try:
        backend, options = build_backend(checkpoint)
    except BurnishError:
        raise
    except Exception as error:  # tokenizers raises nothing narrower.
        raise BurnishError(f"{checkpoint.name}: its tokenizer cannot be read: {error}.") from None
    config = checkpoint.json(CONFIG)
    configs = [_generation_config(checkpoint), config, config.get("text_config") or {}]

    def declared_ids(role: str) -> list[int]:
        """The ids that the tokenizer's files and the model's configs give a role, if the model has them."""
        token = named_token(checkpoint, role)
        ids = [backend.token_to_id(token)] if token else []
        ids += _configured_ids(configs, f"{role}_id")
        usable = [token_id for token_id in ids if token_id is not None and 0 <= token_id < vocabulary_rows]
        return list(dict.fromkeys(usable))

    end_ids = declared_ids("eos_token")
    start_ids = declared_ids("bos_token") or end_ids
    start_id = start_ids[0] if start_ids else None
    template = read_chat_template(checkpoint, options.named_tokens)
    return Tokenizer(backend, start_id, end_ids, vocabulary_rows, template, declared_ids("pad_token"), options)


def _generation_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Transformers never asks an encoder for one, so a cache that it filled cannot say that there is none."""
    filename = "generation_config.json"
    architectures = checkpoint.json(CONFIG).get("architectures") or []
    is_encoder = any("Bert" in name or "Roberta" in name or "MPNet" in name for name in map(str, architectures))
    if is_encoder and checkpoint.spare_file(filename) is None:
        return {}
    return checkpoint.json(filename)


def named_token(checkpoint: Checkpoint, role: str) -> str:
    """The token that the tokenizer's files name as, say, "mask_token". It is empty if they name none."""
    return TokenizerOptions.read(checkpoint).named_tokens.get(role, "")


def _configured_ids(configs: Sequence[dict[str, Any]], key: str) -> list[Any]:
    """The id or the ids in the first config that has the key."""
    for config in configs:
        value = config.get(key)
        if value is not None:
            return value if isinstance(value, list) else [value]
    return []
