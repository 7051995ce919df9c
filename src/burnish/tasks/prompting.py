"""How rows become prompts, and a prompt with its completion an example: plain, as a chat, or behind an encoder.

This is the one place that knows the difference. The tasks that generate do not.

`data/exchanges.py` reads a row as prompts with their answers. In a chat, each turn of the assistant is the answer to
the messages before it, and `data/chat_encoding.py` gives the tokens of both. The answers' tokens are the loss mask.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from datetime import date
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jaxtyping import ArrayLike

from burnish.data.chat_encoding import ChatEncoder, RenderedPrompt
from burnish.data.chat_turns import NotWritten
from burnish.data.columns import Columns, Form
from burnish.data.conversation import (
    Answer,
    Conversation,
    Message,
    Prompt,
    Remarks,
    as_conversation,
    text_of,
    weight_of,
)
from burnish.data.exchanges import (
    BESIDE_MESSAGES,
    BESIDE_PROMPT,
    ExchangeReader,
    has_conversations,
    with_conversations,
)
from burnish.data.packing import Example
from burnish.data.settings import DataSettings
from burnish.data.table import Row, Tally
from burnish.data.thoughts import tag_left_open
from burnish.data.tokenizer import Ids, Tokenizer
from burnish.decoding.generate import Decoder
from burnish.decoding.generation_config import GenerationConfig
from burnish.decoding.settings import DecodeSettings
from burnish.errors import BurnishError
from burnish.models.loading import Pretrained
from burnish.tasks.continuation import continuation
from burnish.tasks.markdown import as_code, as_code_block
from burnish.tasks.settings import TaskSettings

logger = logging.getLogger(__name__)

PROMPT_KEYS = ("data.chat", "data.system", "data.chat_template", "data.template_options", "data.template_date")
"""The recipe keys that only the tasks with prompts read."""

PROMPT_FORMS = (Form(("prompt",), BESIDE_PROMPT), Form(("messages",), BESIDE_MESSAGES))
"""The forms in which a model can be asked for a completion."""

TRAINED_ON_MESSAGES = "trained_on_messages"
"""An entry of the model's config. Such a model gets plain prompts through its chat template too."""

_TOKENS_OF_A_TAG = 24

Rendered = TypeVar("Rendered")


class EncodedPrompt(NamedTuple):
    ids: Ids
    """They have not been cut to any limit."""
    raw: Prompt
    """As its row has it."""
    remarks: Remarks
    rendered: RenderedPrompt | None = None
    """None if it does not go through the chat template."""


class Turn(NamedTuple):
    """A prompt with a completion that the model is to learn."""

    prompt: EncodedPrompt
    completion: Ids
    text: str
    """The completion as its row has it."""
    weight: float = 1.0


def interpret_prompts(columns: Columns, settings: TaskSettings, pretrained: Pretrained) -> Columns:
    return with_conversations(columns, _chats(settings.data, pretrained), settings.data.literal)


def with_chat_noted(data: DataSettings, pretrained: Pretrained, sources: Sequence[Columns]) -> Pretrained:
    """Notes in the config that the model learns conversations, since prediction and export do not see the data."""
    if pretrained.tokenizer.template is None or not sources:
        return pretrained
    asked = [columns for columns in sources if "text" not in columns]
    if _asks_for_chat(data) and not asked:
        raise BurnishError(
            f"{sources[0].table.name} is read as whole texts, which do not go through the chat template. "
            "Remove data.chat, data.system and the keys of the template, or give prompts and completions."
        )

    if pretrained.config.get(TRAINED_ON_MESSAGES, False) or not asked:
        return pretrained
    if _asks_for_chat(data) or all(has_conversations(columns, data.literal) for columns in asked):
        return pretrained.configured({TRAINED_ON_MESSAGES: True})
    logger.info("The model has a chat template, but prompts are fed as they are. To use it, set data.chat=true.")
    return pretrained


def _asks_for_chat(data: DataSettings) -> bool:
    return data.chat or data.system is not None or data.chat_template is not None or bool(data.template_options)


def _chats(data: DataSettings, pretrained: Pretrained) -> bool:
    return _asks_for_chat(data) or pretrained.config.get(TRAINED_ON_MESSAGES, False)


def _offering(tools: Sequence[Message], prompt: Prompt, remarks: Remarks) -> Conversation:
    if isinstance(prompt, str):
        return replace(as_conversation(prompt), tools=tools, plain_prompt=prompt)
    if prompt.tools and list(prompt.tools) != list(tools):
        remarks.warn(
            "with tools of their own", "The model is shown those of [env] instead, since only they can be run."
        )
    return replace(prompt, tools=tools)


def _render_all(render: Callable[..., Rendered], calls: Iterable[tuple[Any, ...]]) -> list[Rendered]:
    """Calls `render` with each tuple of arguments. A refusal waits for the end, to say how many rows it concerns."""
    rendered = []
    refusals: dict[str, NotWritten] = {}
    for arguments in calls:
        try:
            rendered.append(render(*arguments))
        except NotWritten as refusal:
            refusals.setdefault(refusal.where, refusal)
    if refusals:
        first, *others = refusals.values()
        count = f" At least {len(refusals)} rows would lose something." if others else ""
        raise BurnishError(f"{first}{count}")
    return rendered


class Prompting:
    def __init__(self, data: DataSettings, pretrained: Pretrained) -> None:
        assert data.max_length is not None
        body = pretrained.shapes.body
        self.data = data
        self.max_length = data.max_length
        self.has_encoder = body.encoder is not None
        self.tokenizer = pretrained.tokenizer
        """The one that encodes and decodes completions."""
        if self.has_encoder:
            self.tokenizer = pretrained.tokenizer.for_whole_texts()
            self._decoder_start = np.array([body.start_id], np.int32)
        self._model_name = pretrained.checkpoint.name
        self._generation_config = GenerationConfig.of(pretrained)

        self.chat = _chats(data, pretrained)
        """Whether plain prompts go through the chat template. Messages always do."""
        if self.chat:
            self._check_can_chat("Tools, data.chat and data.system need")

    @property
    def cache_key(self) -> Any:
        """As JSON, the settings that decide the ids of a prompt."""
        return [self.chat, self.data.system, self.data.template_date]

    def decoder(self, settings: DecodeSettings) -> Decoder:
        """It starts and ends completions as this model's are."""
        return Decoder.of(settings, self.tokenizer, self._generation_config)

    # Reading rows

    def readers(self, rows: Sequence[Row], columns: Columns, tally: Tally) -> list[ExchangeReader]:
        return [ExchangeReader(row, columns, tally, self.data.literal) for row in rows]

    def prompts(self, readers: Sequence[ExchangeReader], tools: Sequence[Message] = ()) -> list[EncodedPrompt]:
        """A prompt for each row. That of a conversation stops before the assistant's turn, if one is last."""
        asked = [(reader.prompt(), reader.remarks) for reader in readers]
        if tools:
            asked = [(_offering(tools, prompt, remarks), remarks) for prompt, remarks in asked]
        return self.encode_prompts(asked)

    def turns(self, rows: Sequence[Row], columns: Columns, tally: Tally) -> list[list[Turn]]:
        """All that each row teaches: each of its completions, or each of the assistant's turns, with its prompt."""
        if "text" in columns:
            return self._whole_texts(rows, columns, tally)

        # All the rows go to the tokenizer in one call, which it spreads over the cores.
        asked = []
        answers = []
        counts = []
        for reader in self.readers(rows, columns, tally):
            exchanges = reader.exchanges()
            counts.append(len(exchanges))
            for prompt, answer in exchanges:
                asked.append((prompt, reader.remarks))
                answers.append(answer)
        prompts = self.encode_prompts(asked)
        completions = self.encode_completions(prompts, answers)
        turns = map(Turn, prompts, completions, map(text_of, answers), map(weight_of, answers))
        return [list(islice(turns, count)) for count in counts]

    def _whole_texts(self, rows: Sequence[Row], columns: Columns, tally: Tally) -> list[list[Turn]]:
        """A text is the completion of its own first token."""
        if self.has_encoder:
            raise BurnishError(
                f"{columns.table.name} is read as whole texts, but {self._model_name} is an encoder-decoder, which "
                "needs a prompt for its encoder and a completion for its decoder. Give both, or use a causal model."
            )
        texts = [columns.text(row, "text") for row in rows]
        turns = []
        for row, text, unended in zip(rows, texts, self.tokenizer.encode_prompts(texts), strict=True):
            ids = self.tokenizer.ended(unended)
            turns.append([Turn(EncodedPrompt(ids[:1], "", Remarks(row.where, tally)), ids[1:], text)])
        return turns

    # From texts to ids

    def encode_prompts(self, asked: Sequence[tuple[Prompt, Remarks]]) -> list[EncodedPrompt]:
        """If any of them is a conversation, all go through the chat template."""
        conversations = [remarks for prompt, remarks in asked if isinstance(prompt, Conversation)]
        if conversations:
            self._check_can_chat(f"{conversations[0].where}: messages need")
        rendered: Sequence[RenderedPrompt | None] = [None] * len(asked)
        if self.chat or conversations:
            chat = self._chat_encoder
            rendered = chat_prompts = _render_all(chat.render_prompt, asked)
            encoded = chat.encode_prompts(chat_prompts)
        elif self.has_encoder:
            encoded = self.tokenizer.encode([str(prompt) for prompt, _ in asked])
        else:
            encoded = self.tokenizer.encode_prompts([str(prompt) for prompt, _ in asked])

        prompts = []
        for ids, (prompt, remarks), text in zip(encoded, asked, rendered, strict=True):
            if len(ids) == 0:
                raise BurnishError(
                    f"{remarks.where}: the prompt is empty, and this model has no start token to begin from."
                )
            prompts.append(EncodedPrompt(ids, prompt, remarks, text))
        return prompts

    def encode_completions(self, prompts: Sequence[EncodedPrompt], answers: Sequence[Answer]) -> list[Ids]:
        """What the model must generate after each prompt to give that answer, up to and with its end token."""
        rendered = [prompt.rendered for prompt in prompts if prompt.rendered is not None]
        if rendered:
            chat = self._chat_encoder
            remarks = [prompt.remarks for prompt in prompts]
            texts = _render_all(chat.render_answer, zip(rendered, answers, remarks, strict=True))
            return chat.encode_answers(rendered, [prompt.ids for prompt in prompts], texts)
        texts = [text_of(answer) for answer in answers]
        if self.has_encoder:
            return [self.tokenizer.ended(ids) for ids in self.tokenizer.encode(texts)]
        return self.tokenizer.encode_completions(texts)

    @cached_property
    def chat_tokenizer(self) -> Tokenizer:
        """Its template takes today to be the run's own date."""
        tokenizer = self.tokenizer
        if tokenizer.template is not None and self.data.template_date is not None:
            today = date.fromisoformat(self.data.template_date)
            tokenizer = tokenizer.with_template(tokenizer.template.on_day(today))
        return tokenizer

    @cached_property
    def _chat_encoder(self) -> ChatEncoder:
        return ChatEncoder(self.chat_tokenizer, self.data.system)

    def _check_can_chat(self, subject: str) -> None:
        if self.has_encoder:
            fault = "is an encoder-decoder. Give it plain prompts"
        elif self.tokenizer.template is None:
            fault = "has no chat template. Set data.chat_template=chatml; or give it plain prompts"
        else:
            return
        raise BurnishError(
            f"{subject} a causal model with a chat template, but {self._model_name} {fault}, and write the "
            "format with data.templates.prompt."
        )

    # From ids to texts

    def texts_of(self, completions: Sequence[Ids], decoder: Decoder) -> list[str]:
        return [decoder.stop.cut(text) for text in self.tokenizer.decode_completions(completions)]

    def thought_opened(self, prompt: Ids, completion: Ids) -> str:
        """The tag that must go before a completion's text, to show that all of it is an unfinished thought."""
        return tag_left_open(self.tokenizer.spell(prompt[-_TOKENS_OF_A_TAG:]), self.tokenizer.spell(completion))

    # Lengths. In a causal model, prompt and completion share data.max_length. Behind an encoder, each has all of it.

    def counted_length(self, prompt_length: int, completion_length: int) -> int:
        """The tokens that count against data.max_length."""
        if self.has_encoder:
            return max(prompt_length, completion_length)
        return prompt_length + completion_length

    def packed_length(self, prompt_length: int, completion_length: int) -> int:
        """The positions that their example takes in a micro-batch, which is the "length" of their record."""
        if self.has_encoder:
            return max(prompt_length, completion_length)
        return prompt_length + completion_length - 1  # The last token is not fed.

    def room_beside(self, tokens: int) -> int:
        """The longest prompt that fits with a completion of that many tokens, and the other way round."""
        return self.max_length if self.has_encoder else self.max_length - tokens

    def prompt_room(self, max_new_tokens: int) -> int:
        """The longest prompt that leaves room for a whole completion. It refuses a limit that leaves none."""
        if self.counted_length(1, max_new_tokens) > self.max_length:
            fault = "is more than" if self.has_encoder else "leaves no room for a prompt in"
            raise BurnishError(
                f"max_new_tokens is {max_new_tokens}, which {fault} the {self.max_length} tokens of data.max_length. "
                "Lower the first, or raise the second."
            )
        return self.room_beside(max_new_tokens)

    def cut_prompt(self, ids: Ids, limit: int) -> Ids:
        """A prompt that is continued keeps its end. An encoder's keeps its start, where the instruction is."""
        if self.has_encoder:
            return self.tokenizer.cut_text(ids, limit)
        return self.tokenizer.cut_prompt(ids, limit)

    def cut(self, prompt: Ids, completion: Ids) -> tuple[Ids, Ids]:
        """Brings both within data.max_length.

        The prompt gives way first, but only down to half of it: an answer teaches nothing without its question.
        """
        if self.counted_length(len(prompt), len(completion)) <= self.max_length:
            return prompt, completion
        least_room = max(self.max_length // 2, len(self.tokenizer.opening) + 1)
        completion = completion[: max(0, self.room_beside(min(len(prompt), least_room)))]
        return self.cut_prompt(prompt, self.room_beside(len(completion))), completion

    # Examples and the model card

    def example(self, prompt: Ids, completion: Ids, weight: ArrayLike = 1.0, **per_target: ArrayLike) -> Example:
        """The example's targets are the completion, and they are its last positions."""
        if self.has_encoder:
            return replace(continuation(self._decoder_start, completion, weight, **per_target), source=prompt)
        return continuation(prompt, completion, weight, **per_target)

    def chosen_tokens(self, completion: Ids) -> np.ndarray:
        """For a sample, 1 at each token that the model chose, and 0 at a forced one, which is no action of a policy."""
        chosen = np.ones(len(completion))
        if self._generation_config.first_id is not None:
            chosen[0] = 0
        return chosen

    def usage(self) -> str:
        """The exact format of a prompt, for the model card."""
        tokenizer = self.tokenizer
        form = self.data.templates.get("prompt", "{prompt}")
        end_tokens = [as_code(str(tokenizer.backend.id_to_token(end_id))) for end_id in tokenizer.end_ids]
        end = " or ".join(end_tokens) if end_tokens else "the length limit"
        if self.has_encoder:
            return (
                f"The encoder reads a text of {_exact_form(form)}The tokenizer adds its special tokens. The decoder "
                f"starts from {as_code(tokenizer.spell(self._decoder_start))}, and the completion ends at {end}."
            )
        prompts = self._chat_usage(form) if self.chat else f"Prompts have {_exact_form(form)}"
        return f"{prompts}The completion follows at once, with nothing between, and ends at {end}."

    def _chat_usage(self, form: str) -> str:
        try:
            rendered = self._chat_encoder.render_prompt(form, Remarks("the model card", Tally()))
            single_turn = f"A single turn of a user then has {_exact_form(rendered.text)}"
        except BurnishError:  # The template may ask for more than one turn of a user.
            single_turn = ""
        system = ""
        if self.data.system is not None:
            system = ", which begin with the system message below if they have none"
        return (
            "Prompts go through the tokenizer's chat template: call `apply_chat_template` with "
            f"`add_generation_prompt=True` on the messages{system}. Add no special tokens. {single_turn}"
        )


def _exact_form(form: str) -> str:
    return f"exactly this form, with each field in braces filled in:\n\n{as_code_block(form)}\n\n"
