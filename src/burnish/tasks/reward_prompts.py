"""What reward tuning reads: a row's prompt, the columns that its rewards get, and its references if any are needed."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from burnish.data.columns import KEEP, Columns, Form
from burnish.data.conversation import Answer, prompt_from_json, prompt_to_json, text_of
from burnish.data.dataset import Record, keep_long_row
from burnish.data.exchanges import BESIDE_MESSAGES, BESIDE_PROMPT, ExchangeReader
from burnish.data.table import Row, Tally
from burnish.data.tokenizer import Ids
from burnish.errors import BurnishError
from burnish.rl.discriminator import DISCRIMINATOR
from burnish.rl.episode import Prompt
from burnish.rl.metric_reward import REFERENCE_METRICS, can_score
from burnish.rl.rewards import Reward
from burnish.rl.settings import RewardSettings
from burnish.tasks.episodes import Player
from burnish.tasks.prompting import EncodedPrompt
from burnish.tasks.settings import TaskSettings
from burnish.tasks.task import SpeltExample

LoadRewards = Callable[[], Sequence[Reward]]
"""Loads the rewards when first called. Prediction and export never call it, so they work without them."""

# A conversation needs no column of references, since its last turn can be one.
_CONVERSATIONS = Form(("messages",), ("completion", *BESIDE_MESSAGES, KEEP))
_FORMS = (Form(("prompt",), ("completion", *BESIDE_PROMPT, KEEP)), _CONVERSATIONS)
_FORMS_WITH_REFERENCES = (Form(("prompt", "completion"), (*BESIDE_PROMPT, KEEP)), _CONVERSATIONS)
# An environment may write the whole prompt from the row's columns, so none of those is guessed to be a part of one.
_FORMS_WITH_ENVIRONMENT = (Form((), ("prompt", "messages", "completion", *BESIDE_MESSAGES, KEEP)),)


def forms_for(settings: TaskSettings, with_references: bool) -> Sequence[Form]:
    if settings.env.name is not None:
        return _FORMS_WITH_ENVIRONMENT
    return _FORMS_WITH_REFERENCES if with_references else _FORMS


def beside_environment(columns: Columns, with_references: bool) -> Columns:
    """Finds the references by their synonyms too. The other columns are for `reset`, so none gets a warning."""
    has_prompt = "prompt" in columns or "messages" in columns or "prompt" in columns.declined
    if columns.table.columns == ("text",) and not has_prompt:
        raise BurnishError(
            f'{columns.table.name} has only a "text", which may be the prompt or a secret of the environment. For '
            'the first, give it in a column named "prompt". For the second, set data.columns.prompt=[].'
        )
    if with_references and "completion" not in columns:
        columns = columns.with_synonyms_of("completion")
    return replace(columns.with_advice(dict.fromkeys(columns.unused)), unused_go_to="the environment and rewards")


@dataclass(frozen=True, kw_only=True)
class ReferenceUse:
    """What reads a row's reference completions."""

    trains_on_tokens: bool
    """Whether the likelihood loss or a discriminator learns from the first of them."""
    metrics: Sequence[str]
    """The metric rewards that compare a sample with their texts."""

    @staticmethod
    def of(settings: TaskSettings) -> "ReferenceUse":
        return ReferenceUse(
            trains_on_tokens=settings.policy.mle_weight > 0 or discriminator_table(settings) is not None,
            metrics=[table.metric for table in settings.reward if table.metric and table.metric in REFERENCE_METRICS],
        )

    @property
    def is_needed(self) -> bool:
        return self.trains_on_tokens or bool(self.metrics)


def discriminator_table(settings: TaskSettings) -> RewardSettings | None:
    return next((table for table in settings.reward if table.discriminator), None)


class PromptReader:
    """Reads a row's prompt, the columns that rewards get, and its references if anything needs them."""

    token_fields = ("prompt", "reference")

    def __init__(self, settings: TaskSettings, player: Player, load_rewards: LoadRewards) -> None:
        assert settings.decode.max_new_tokens is not None
        assert settings.eval.decode.max_new_tokens is not None
        self.prompting = player.prompting
        self._player = player
        self._settings = settings
        self._load_rewards = load_rewards
        self._references = ReferenceUse.of(settings)
        # One record serves both training and evaluation, so its prompt leaves room for the longer completion.
        self._most_new_tokens = max(settings.decode.max_new_tokens, settings.eval.decode.max_new_tokens)

        self.forms = forms_for(settings, self._references.is_needed)
        self.eval_forms = forms_for(settings, bool(self._references.metrics))
        self.needed = ("messages", "completion") if self._references.is_needed else ("messages",)

    @property
    def cache_key(self) -> Any:
        settings = self._settings
        limits = [settings.decode.max_new_tokens, settings.eval.decode.max_new_tokens]
        # Encoding has each reward check the rows, so another reward must see them again.
        rewards = [[table.classifier, table.label_column, table.function, table.metric] for table in settings.reward]
        tools = [self._player.tools, settings.env.name]
        return [self.prompting.cache_key, limits, self._references.trains_on_tokens, rewards, tools]

    def encode(self, rows: Sequence[Row], columns: Columns, tally: Tally) -> list[Record]:
        if not rows:
            return []
        prompting = self.prompting
        room = prompting.prompt_room(self._most_new_tokens)
        readers = prompting.readers(rows, columns, tally)
        prompts = prompting.prompts(readers, self._player.tools)
        reward_rows = [row_for_rewards(self._settings, *pair, columns) for pair in zip(rows, readers, strict=True)]
        for reward in self._load_rewards():
            reward.scorer.check(reward_rows)
        self._player.check(Prompt(prompts[0].ids, prompts[0].raw, reward_rows[0]))  # All rows have the same columns.
        answers_of_rows = [self._answers(reader, columns) for reader in readers]
        references = self._encode_references(prompts, answers_of_rows)

        records = []
        for row, prompt, answers, reference in zip(reward_rows, prompts, answers_of_rows, references, strict=True):
            if not keep_long_row(row, len(prompt.ids), room, self._settings.data, tally):
                continue
            prompt_ids = prompting.cut_prompt(prompt.ids, room)
            reference_ids = reference[: prompting.room_beside(len(prompt_ids))]
            if len(reference_ids) < len(reference):
                tally["with a shortened reference"] += 1
            reference_texts = [text_of(answer) for answer in answers]
            self._count_unused_references(reference_texts, tally)

            longest_completion = max(self._most_new_tokens, len(reference_ids))
            records.append(
                {
                    "prompt": prompt_ids,
                    "reference": reference_ids,
                    "raw_prompt": prompt_to_json(prompt.raw),
                    "columns": json.dumps(row.values, default=str),
                    "references": json.dumps(reference_texts if self._references.metrics else []),
                    "where": row.where,
                    "row": row.number,
                    "length": prompting.packed_length(len(prompt_ids), longest_completion),
                }
            )
        return records

    def show(self, record: Record) -> str:
        spell = self.prompting.tokenizer.spell
        shown = f"{spell(record['prompt'])}⟦a sample of up to {self._settings.decode.max_new_tokens} tokens⟧"
        if self._settings.env.name is not None:
            shown += ", once the environment's reset has added its text to the last message"
        if len(record["reference"]) > 0:
            shown += f" or ⟦{spell(record['reference'])}⟧"
        return shown

    def spell(self, record: Record) -> list[SpeltExample]:
        """Samples are drawn in training, so the only target that is known beforehand is a reference."""
        spell = self.prompting.tokenizer.spell
        targets = [spell(record["reference"])] if len(record["reference"]) > 0 else []
        return [SpeltExample(spell(np.concatenate([record["prompt"], record["reference"]])), targets)]

    def _answers(self, reader: ExchangeReader, columns: Columns) -> list[Answer]:
        """The row's references, if anything reads them. Evaluation data may have none, unless a metric does."""
        can_have_answers = "completion" in columns or "messages" in columns
        if not self._references.is_needed or not (can_have_answers or self._references.metrics):
            return []
        answers = reader.references() if can_have_answers else []
        if not answers:
            raise BurnishError(
                f"{reader.remarks.where}: has no reference, which {self._what_needs_references()} needs. Give it a "
                "completion, or end its conversation with a turn of the assistant whose weight is not 0."
            )
        return answers

    def _what_needs_references(self) -> str:
        if self._settings.policy.mle_weight:
            return "policy.mle_weight"
        if self._references.metrics:
            return f"the reward {self._references.metrics[0]}"
        return f"the reward {DISCRIMINATOR}"

    def _encode_references(
        self, prompts: Sequence[EncodedPrompt], answers_of_rows: Sequence[Sequence[Answer]]
    ) -> list[Ids]:
        """The ids of each row's first reference, which are empty unless training reads them."""
        if self._references.trains_on_tokens and all(answers_of_rows):
            return self.prompting.encode_completions(prompts, [answers[0] for answers in answers_of_rows])
        return [self.prompting.tokenizer.checked([])] * len(prompts)

    def _count_unused_references(self, texts: Sequence[str], tally: Tally) -> None:
        for metric in dict.fromkeys(self._references.metrics):
            if not any(can_score(metric, text) for text in texts):
                tally[f"with no reference that {metric} can score"] += 1
        if self._references.trains_on_tokens and len(texts) > 1:
            tally["with further references that only metrics read"] += 1


def prompt_of(record: Record) -> Prompt:
    return Prompt(
        ids=record["prompt"],
        raw=prompt_from_json(record["raw_prompt"]),
        row=Row(json.loads(record["columns"]), record["where"]),
        references=json.loads(record["references"]),
    )


def row_for_rewards(settings: TaskSettings, row: Row, reader: ExchangeReader, columns: Columns) -> Row:
    """Rewards get a row without its prompt, and with a conversation's last answer as "completion".

    An environment's `reset` may ask for any column by its name, so beside one, the row keeps them all.
    """
    left_out = (columns.named.get("prompt"), columns.named.get("messages")) if settings.env.name is None else ()
    values = {name: row.values.get(name) for name in columns.table.columns if name not in left_out}
    if "messages" in columns and "completion" not in columns:
        answers = reader.references()
        values.setdefault("completion", text_of(answers[0]) if answers else None)
    return Row(values, row.where, number=row.number)
