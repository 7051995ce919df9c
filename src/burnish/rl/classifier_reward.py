"""A text classifier or a reward model as a reward.

Preference tuning trains reward models with the functions here, so such a model reads a text in training exactly as it
does when it serves as a reward.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from jaxtyping import Float

from burnish.data.cells import cell_text
from burnish.data.chat_encoding import ChatEncoder
from burnish.data.chat_template import tagged
from burnish.data.columns import find_column
from burnish.data.conversation import THOUGHT, Answer, Message, Prompt, as_conversation, as_message
from burnish.data.packing import Example, LengthBuckets, pack, power_of_two, unpack
from burnish.data.table import Row
from burnish.data.tokenizer import Ids
from burnish.errors import BurnishError, listing, suggest
from burnish.mesh.layout import ways
from burnish.mesh.products import Precision
from burnish.models.family import TRAINED_ON_ROLES
from burnish.models.loading import Pretrained, open_pretrained
from burnish.models.model import Model, SequenceHead, outputs
from burnish.rl.rewards import Completions, Scores
from burnish.rl.settings import RewardSettings
from burnish.transformer.splitting import bytes_a_device
from burnish.transformer.storage import Storage
from burnish.weights import weights_of

READS_PROMPT = "reads_prompt"
"""An entry of the config of a model that was trained on prompts with their completions."""

# Sizes are rounded up to these, and then to powers of two, so that the rollouts of a run share a few shapes.
_LEAST_WIDTH = 64
_LEAST_EXAMPLES = 32
_BUDGET_OUTSIDE_A_RUN = 2048


def join_prompt(prompt: Prompt, answer: Answer) -> str:
    """The one text that a classifier reads. It needs no chat template, since most classifiers have none."""
    if isinstance(prompt, str) and isinstance(answer, str):
        return prompt + answer
    conversation = as_conversation(prompt).then(as_message(answer))
    lines = [f"tools: {_as_json(tool['function'])}" for tool in conversation.tools]
    lines += [f"{message['role']}: {_whole_text(message)}" for message in conversation.messages]
    return "\n".join(lines)


def _whole_text(message: Message) -> str:
    """A message with its thought and its calls, in the tags in which most models write them."""
    parts = [message["content"]] if message["content"] else []
    parts += [f"<tool_call>\n{_as_json(call['function'])}\n</tool_call>" for call in message.get("tool_calls", ())]
    text = "\n".join(parts)
    return tagged(message[THOUGHT], text) if THOUGHT in message else text


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def text_examples(
    pretrained: Pretrained, texts: Sequence[str], limit: int, keep_end: bool
) -> tuple[list[Example], int]:
    """Gives an example for each text, and the number of texts that had to be cut."""
    encoded, truncated = pretrained.tokenizer.encode_within(texts, limit, keep_end)
    return [_scored_example(pretrained, ids) for ids in encoded], truncated


def _scored_example(pretrained: Pretrained, ids: Ids) -> Example:
    tokenizer = pretrained.tokenizer
    if len(ids) == 0:  # The head needs a token to read.
        return Example(tokenizer.checked([tokenizer.start_id or 0]))
    # Transformers takes a decoder's final pad tokens for padding, and scores the token before them.
    pad_id = pretrained.config.values.get("pad_token_id") if pretrained.shapes.body.causal else None
    length = len(ids)
    while length > 1 and ids[length - 1] == pad_id:
        length -= 1
    return Example(ids[:length])


def _reads_chats(pretrained: Pretrained) -> bool:
    """Whether it is a reward model from elsewhere that has a chat template, and so was trained through it."""
    is_ours = any(key in pretrained.config.values for key in (READS_PROMPT, TRAINED_ON_ROLES))
    return pretrained.tokenizer.template is not None and len(pretrained.config.labels) == 1 and not is_ours


def text_logits(
    model: Model[SequenceHead], examples: Sequence[Example], budget: int
) -> Float[np.ndarray, "text label"]:
    """`budget` is the tokens of a micro-batch on each part of the mesh's batch axis."""
    longest = max(len(example.ids) for example in examples)
    width = max(_LEAST_WIDTH, power_of_two(longest))
    slots = max(_LEAST_EXAMPLES, power_of_two(len(examples)))
    batches = pack(examples, LengthBuckets.fit(width, slots, budget))
    by_segment = np.stack(unpack(batches, [outputs(model, batch) for batch in batches]))
    return by_segment[:, 0]


class ClassifierReward:
    runs_on_mesh = True

    def __init__(
        self,
        settings: RewardSettings,
        budget: int = _BUDGET_OUTSIDE_A_RUN,
        precision: Precision = "float32",
        storage: Storage | None = None,
    ) -> None:
        """`budget` serves only for texts that come without buckets. A run's completions always bring theirs."""
        assert settings.classifier is not None
        pretrained = open_pretrained(settings.classifier, "sequence", settings.revision)
        self._settings = settings
        self._budget = budget
        self._pretrained = replace(pretrained, precision=precision, storage=storage, frozen=True)
        self._labels = pretrained.config.labels
        self._chat = ChatEncoder(pretrained.tokenizer, system=None) if _reads_chats(pretrained) else None
        self._include_prompt = pretrained.config.get(READS_PROMPT, False) or self._chat is not None
        if settings.include_prompt is not None:
            self._include_prompt = settings.include_prompt

        shapes = self._pretrained.shapes
        self.model_bytes = bytes_a_device(weights_of(shapes), shapes)

        if settings.label is not None:
            self._index_of(settings.label, "reward.label")
        elif settings.label_column is None and len(self._labels) > 1:
            raise BurnishError(
                f"The classifier {settings.classifier} needs a label to reward, or a label_column. "
                f"Its labels: {listing(self._labels)}."
            )

    @cached_property
    def _model(self) -> Model[SequenceHead]:
        """The weights are loaded by the first score, since a plan needs only their size."""
        return self._pretrained.load()

    def check(self, rows: Sequence[Row]) -> None:
        for row in rows:
            self._rewarded_label(row)

    def __call__(self, completions: Completions) -> Scores:
        probabilities, truncated = self.probabilities(completions)
        labels = [self._rewarded_label(row) for row in completions.rows]
        return Scores([by_label[label] for by_label, label in zip(probabilities, labels, strict=True)], truncated)

    def _examples(self, completions: Completions) -> tuple[list[Example], int]:
        """Also counts the texts that were cut. After a prompt, a text keeps its end, which is the completion."""
        pretrained = self._pretrained
        limit = pretrained.usual_length
        if not self._include_prompt:
            return text_examples(pretrained, completions.answers, limit, keep_end=False)
        exchanges = list(zip(completions.prompts, completions.answers, strict=True))
        if self._chat is None:
            return text_examples(pretrained, [join_prompt(*exchange) for exchange in exchanges], limit, keep_end=True)
        where = f"the reward model {self._settings.classifier}"
        encoded = [self._chat.encode_whole(prompt, text, where) for prompt, text in exchanges]
        examples = [_scored_example(pretrained, pretrained.tokenizer.cut_prompt(ids, limit)) for ids in encoded]
        return examples, sum(len(ids) > limit for ids in encoded)

    def probabilities(self, completions: Completions) -> tuple[list[np.ndarray], int]:
        """Gives each text's probability of each label, or a regression's outputs, and the number of texts cut."""
        pretrained = self._pretrained
        examples, truncated = self._examples(completions)
        buckets = completions.buckets
        budget = self._budget if buckets is None else buckets.budget // ways("batch")
        logits = text_logits(self._model, examples, budget)

        problem_type = pretrained.config.get("problem_type", "")
        if len(self._labels) == 1 or problem_type == "regression":
            return list(logits), truncated
        if problem_type == "multi_label_classification":
            log_totals = np.logaddexp(0, logits)  # A sigmoid for each label.
        else:
            log_totals = np.logaddexp.reduce(logits, axis=-1, keepdims=True)  # A softmax over the labels.
        return list(np.exp(logits - log_totals)), truncated

    def _rewarded_label(self, row: Row) -> int:
        settings = self._settings
        if settings.label_column is not None:
            column = find_column(row.where, row.values, settings.label_column, "a reward's label_column")
            return self._index_of(cell_text(row, column), row.where)
        if settings.label is not None:
            return self._index_of(settings.label, "reward.label")
        return 0

    def _index_of(self, label: str, where: str) -> int:
        """Case and surrounding spaces do not matter, unless they alone tell two labels apart."""
        if label in self._labels:
            return self._labels.index(label)
        folded = label.strip().casefold()
        matches = [index for index, known in enumerate(self._labels) if known.casefold() == folded]
        if len(matches) != 1:
            raise BurnishError(
                f'{where}: "{label}" is not a label of {self._settings.classifier}.{suggest(label, self._labels)}'
            )
        return matches[0]
