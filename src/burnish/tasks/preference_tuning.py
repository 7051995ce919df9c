"""The task `preference-tuning`: learning from pairs of a chosen and a rejected completion.

The method's entry in `rl/preference_methods.py` gives the loss, and says whether the model writes completions, as in
DPO, or scores them, as a reward model does. That decides the `PairFormat` in which the model reads a pair. A method
that needs no pairs, as KTO, has its parts in `labelled_completions.py`.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import numpy as np

from burnish.data.column_names import INPUT
from burnish.data.columns import KEEP, WEIGHT, Columns, Form
from burnish.data.conversation import Answer, Prompt, Remarks, weight_of
from burnish.data.dataset import Dataset, Record, keep_long_row
from burnish.data.exchanges import BESIDE_MESSAGES, BESIDE_PROMPT, ExchangeReader, with_conversations
from burnish.data.packing import Batch, Example, LengthBuckets, pack, side_by_side
from burnish.data.settings import DataSettings
from burnish.data.table import Row, Tally
from burnish.errors import BurnishError
from burnish.models.family import TRAINED_ON_ROLES
from burnish.models.loading import Pretrained
from burnish.models.model import HeadKind, Model
from burnish.rl.classifier_reward import READS_PROMPT, join_prompt, text_examples, text_logits
from burnish.rl.preference_methods import PREFERENCE_LOSS
from burnish.tasks.generating import Completer
from burnish.tasks.labelled_completions import LABELLED_FORMS, LabelledCompletions, LabelledReader
from burnish.tasks.labels import has_trained_head, with_outputs
from burnish.tasks.prompting import PROMPT_KEYS, Prompting, interpret_prompts, with_chat_noted
from burnish.tasks.scoring import with_padding
from burnish.tasks.settings import TaskSettings
from burnish.tasks.task import Draw, Prediction, Predictor, SpeltExample, Task, TaskKind, TaskObjective, TrainingColumns
from burnish.training.state import Evaluation, Loss, Models, Update
from burnish.training.step import means, measure

_SIDES = ("chosen", "rejected")
_EVAL_FORMS = (Form(_SIDES, ("prompt", "messages", *BESIDE_PROMPT, KEEP)),)
_TRAINING_FORMS = tuple(Form(form.required, (*form.optional, WEIGHT)) for form in _EVAL_FORMS)


# How a model reads a pair


class Pair(NamedTuple):
    prompt: Prompt
    chosen: Answer
    rejected: Answer
    remarks: Remarks


class PairFormat(Protocol):
    @property
    def is_chat(self) -> bool:
        """Whether even a plain prompt is read as a user's turn."""

    @property
    def token_fields(self) -> Sequence[str]: ...

    @property
    def cache_key(self) -> Any: ...

    def encode(self, row: Row, pair: Pair, tally: Tally) -> Record | None:
        """Gives the ids of the "chosen" and the "rejected" answer, or None for a row that is dropped as too long."""

    def example(self, record: Record, side: str) -> Example: ...

    def show(self, record: Record) -> str: ...

    def spell(self, record: Record) -> SpeltExample: ...


@dataclass(frozen=True)
class Continuations:
    """For a model that writes: each side continues the prompt, and its tokens are targets."""

    prompting: Prompting

    token_fields = ("prompt", *_SIDES)

    @property
    def is_chat(self) -> bool:
        return self.prompting.chat

    @property
    def cache_key(self) -> Any:
        return self.prompting.cache_key

    def encode(self, row: Row, pair: Pair, tally: Tally) -> Record | None:
        prompting = self.prompting
        (encoded,) = prompting.encode_prompts([(pair.prompt, pair.remarks)])
        chosen, rejected = prompting.encode_completions([encoded, encoded], [pair.chosen, pair.rejected])
        longer = max(chosen, rejected, key=len)
        length = prompting.counted_length(len(encoded.ids), len(longer))
        if not keep_long_row(row, length, prompting.max_length, prompting.data, tally):
            return None
        # Both follow the same prompt, so it is cut for the longer.
        prompt_ids, kept = prompting.cut(encoded.ids, longer)
        return {"prompt": prompt_ids, "chosen": chosen[: len(kept)], "rejected": rejected[: len(kept)]}

    def example(self, record: Record, side: str) -> Example:
        return self.prompting.example(record["prompt"], record[side])

    def show(self, record: Record) -> str:
        spell = self.prompting.tokenizer.spell
        return f"{spell(record['prompt'])}⟦{spell(record['chosen'])}⟧ rather than {spell(record['rejected'])}"

    def spell(self, record: Record) -> SpeltExample:
        spell = self.prompting.tokenizer.spell
        preferred = np.concatenate([record["prompt"], record["chosen"]])
        return SpeltExample(spell(preferred), [spell(record["chosen"])], [spell(record["rejected"])])


@dataclass(frozen=True)
class ScoredTexts:
    """For a model that scores: each side is one text with its prompt, as a classifier reward will later read it."""

    pretrained: Pretrained
    data: DataSettings
    max_length: int

    is_chat = False
    token_fields = _SIDES

    @property
    def cache_key(self) -> Any:
        return self.pretrained.config.values.get("pad_token_id")

    def encode(self, row: Row, pair: Pair, tally: Tally) -> Record | None:
        texts = [join_prompt(pair.prompt, answer) for answer in (pair.chosen, pair.rejected)]
        length = max(len(ids) for ids in self.pretrained.tokenizer.encode(texts))
        if not keep_long_row(row, length, self.max_length, self.data, tally):
            return None
        chosen, rejected = self.cut_examples(texts)
        return {"chosen": chosen.ids, "rejected": rejected.ids}

    def example(self, record: Record, side: str) -> Example:
        return Example(record[side])

    def show(self, record: Record) -> str:
        spell = self.pretrained.tokenizer.spell
        return f"⟦{spell(record['chosen'])}⟧ above {spell(record['rejected'])}"

    def spell(self, record: Record) -> SpeltExample:
        chosen = self.pretrained.tokenizer.spell(record["chosen"])
        return SpeltExample(chosen, [chosen], [self.pretrained.tokenizer.spell(record["rejected"])])

    def cut_examples(self, texts: Sequence[str]) -> list[Example]:
        """A long text keeps its end, where the completion is."""
        examples, _ = text_examples(self.pretrained, texts, self.max_length, keep_end=True)
        return examples


def _pair_example(pairs: PairFormat, record: Record, weight: float) -> Example:
    """The two sides are the segments of one example, so that they always share a micro-batch."""
    both = side_by_side([pairs.example(record, side) for side in _SIDES])
    return replace(both, values={"weight": weight})


# The parts of the task


@dataclass(frozen=True)
class PairReader:
    pairs: PairFormat
    is_literal: bool

    forms = _TRAINING_FORMS
    eval_forms = _EVAL_FORMS
    needed = _SIDES

    @property
    def cache_key(self) -> Any:
        return self.pairs.cache_key

    @property
    def token_fields(self) -> Sequence[str]:
        return self.pairs.token_fields

    def encode(self, rows: Sequence[Row], columns: Columns, tally: Tally) -> list[Record]:
        records = []
        for row in rows:
            reader = ExchangeReader(row, columns, tally, self.is_literal)
            pair = Pair(*reader.pair(as_chat=self.pairs.is_chat), reader.remarks)
            if weight_of(pair.chosen) == 0:
                tally["dropped with a weight of 0"] += 1
                continue
            record = self.pairs.encode(row, pair, tally)
            if record is None:
                continue
            if np.array_equal(record["chosen"], record["rejected"]):
                tally["dropped with both sides alike"] += 1
                continue
            length = max(_pair_example(self.pairs, record, 1.0).size)
            weight = columns.weight(row) * weight_of(pair.chosen)
            records.append(record | {"row": row.number, "weight": weight, "length": length})
        return records

    def show(self, record: Record) -> str:
        return self.pairs.show(record)

    def spell(self, record: Record) -> list[SpeltExample]:
        return [self.pairs.spell(record)]


def _pack_update(pairs: PairFormat, loss: Loss, draw: Draw) -> list[Update]:
    examples = [_pair_example(pairs, record, record["weight"]) for record in draw.records]
    batches = _pack_pairs(examples, draw.buckets, draw.key)
    return [Update([(loss, batch) for batch in batches], {PREFERENCE_LOSS: 1.0})]


def _evaluate(pairs: PairFormat, loss: Loss, models: Models, dataset: Dataset, buckets: LengthBuckets) -> Evaluation:
    def batches() -> Iterator[tuple[Loss, Batch]]:
        for records in dataset.batches(buckets.examples):
            examples = [_pair_example(pairs, record, 1.0) for record in records]
            for batch in _pack_pairs(examples, buckets):
                yield loss, batch

    terms = means(measure(batches(), models))
    mean_loss = terms.pop(PREFERENCE_LOSS)
    return Evaluation({"loss": mean_loss, **terms, "examples": len(dataset)})


def _pack_pairs(examples: Sequence[Example], buckets: LengthBuckets, key: Any = None) -> list[Batch]:
    return pack(examples, replace(buckets, segments=len(_SIDES)), key)


def _reward_predictor(settings: TaskSettings, scored: ScoredTexts) -> Predictor:
    def predict(model: Model, batches: Iterable[Sequence[Row]], columns: Columns, tally: Tally) -> Iterator[Prediction]:
        assert settings.train.micro_batch_tokens is not None
        for rows in batches:
            readers = [ExchangeReader(row, columns, tally, settings.data.literal) for row in rows]
            texts = [join_prompt(*reader.side("completion")) for reader in readers]
            for row, ids in zip(rows, scored.pretrained.tokenizer.encode(texts), strict=True):
                # Every row needs its prediction, so a long one is only counted or refused.
                keep_long_row(row, len(ids), scored.max_length, settings.data, tally)
            logits = text_logits(model, scored.cut_examples(texts), settings.train.micro_batch_tokens)
            for reward in logits[:, 0]:
                yield {"reward": float(reward)}

    def usage() -> str:
        return (
            "The model's one output is the reward of a prompt and its completion, joined with nothing between. A "
            "conversation is written as `role: content` lines, after a line `tools: JSON` for each tool. A thought "
            "stands in `<think>` tags, and a call in `<tool_call>` tags. A long text loses its start."
        )

    forms = (Form(("prompt", "completion"), BESIDE_PROMPT), Form(("messages", "completion"), BESIDE_MESSAGES))
    return Predictor(forms=forms, predict=predict, usage=usage)


def _build(settings: TaskSettings, pretrained: Pretrained) -> Task:
    method = settings.preference.entry
    task = _of_pairs(settings, pretrained) if method.paired else _of_labelled_completions(settings, pretrained)
    needs_copy = method.reads_reference and not pretrained.is_own_reference
    objective = replace(task.objective, trains_with_reference=needs_copy, evaluates_with_reference=needs_copy)
    if not method.generates:
        return replace(task, objective=objective)
    prompting = Prompting(settings.data, pretrained)
    completer = Completer(settings, prompting, prompting.decoder(settings.decode))
    return replace(task, objective=objective, preview=partial(completer.preview, itemgetter("prompt")))


def _of_labelled_completions(settings: TaskSettings, pretrained: Pretrained) -> Task:
    method = settings.preference.entry
    prompting = Prompting(settings.data, pretrained)
    labelled = LabelledCompletions(
        prompting=prompting, loss=method.loss(settings.preference), eval_loss=method.eval_loss(settings.preference)
    )
    return Task(
        reader=LabelledReader(prompting),
        objective=TaskObjective(
            rows_per_update=settings.train.batch_size, prepare=labelled.prepare, pack=labelled.pack
        ),
        evaluate=labelled.evaluate,
        predictor=Completer(settings, prompting, prompting.decoder(settings.decode)).as_predictor(),
    )


def _of_pairs(settings: TaskSettings, pretrained: Pretrained) -> Task:
    assert settings.data.max_length is not None
    method = settings.preference.entry
    pairs: PairFormat
    if method.generates:
        prompting = Prompting(settings.data, pretrained)
        pairs = Continuations(prompting)
        decoder = prompting.decoder(settings.decode)
        predictor = Completer(settings, prompting, decoder).as_predictor()
    else:
        pairs = ScoredTexts(pretrained, settings.data, settings.data.max_length)
        predictor = _reward_predictor(settings, pairs)

    pack_update = partial(_pack_update, pairs, method.loss(settings.preference))
    objective = TaskObjective(rows_per_update=settings.train.batch_size, pack=pack_update)
    evaluate = partial(_evaluate, pairs, method.eval_loss(settings.preference))
    reader = PairReader(pairs, settings.data.literal)
    return Task(reader=reader, objective=objective, evaluate=evaluate, predictor=predictor)


def _interpret(columns: Columns, settings: TaskSettings, pretrained: Pretrained) -> Columns:
    # A pair may do without a prompt, so the form was filled before synonyms such as "question" were tried.
    if "prompt" not in columns and "messages" not in columns:
        columns = columns.with_synonyms_of("prompt", INPUT, "messages")
    if settings.preference.entry.generates:
        return interpret_prompts(columns, settings, pretrained)
    # A reward model reads any conversation as lines of text.
    return with_conversations(columns, uses_template=True, is_literal=settings.data.literal)


def _configure(settings: TaskSettings, pretrained: Pretrained, training_columns: TrainingColumns) -> Pretrained:
    sources = _sources(training_columns, settings.preference.entry.paired)
    if not settings.preference.entry.generates:
        return _as_reward_model(settings, pretrained, will_train=bool(sources))
    return with_chat_noted(settings.data, pretrained, sources)


def _sources(training_columns: TrainingColumns, paired: bool) -> list[Columns]:
    """If the data is for the other kind of method, the refusal says so."""
    forms, other_forms = (_TRAINING_FORMS, LABELLED_FORMS) if paired else (LABELLED_FORMS, _TRAINING_FORMS)
    try:
        return training_columns(forms)
    except BurnishError as error:
        try:
            training_columns(other_forms)
        except BurnishError:
            raise error from None
        kind, method = ("labelled completions", "kto") if paired else ("pairs", "dpo")
        raise BurnishError(f"{error} To learn from {kind}, as it has, set preference.method={method}.") from None


def _as_reward_model(settings: TaskSettings, pretrained: Pretrained, will_train: bool) -> Pretrained:
    """Keeps a trained head that has one output, and otherwise gives the model a new one."""
    has_reward_head = has_trained_head(pretrained) and len(pretrained.config.labels) == 1
    if not has_reward_head and not will_train:
        raise BurnishError(f"{settings.model.name} is no reward model yet. Train it first, with data.train.")
    scoring = with_outputs(pretrained, ["reward"], "regression", new=not has_reward_head)
    return with_padding(scoring.configured({READS_PROMPT: True, TRAINED_ON_ROLES: None}))


def _check_training(settings: TaskSettings, pretrained: Pretrained) -> None:
    if not settings.preference.entry.paired and settings.train.batch_size < 2:
        raise BurnishError(
            f"{settings.preference.method} measures each prompt against another row's completion, so "
            "train.batch_size must be at least 2."
        )


def _head(settings: TaskSettings) -> HeadKind:
    return "generation" if settings.preference.entry.generates else "sequence"


def _learning_rate(settings: TaskSettings) -> float:
    """A policy should stay near its start, and a reward model has a new head to learn."""
    return 1e-5 if settings.preference.entry.generates else 5e-5


PREFERENCE_TUNING = TaskKind(
    summary="Teach a model to prefer the chosen completion of each pair, or those marked good.",
    metric="accuracy",
    head=_head,
    roles=("prompt", *_SIDES),
    required={"model.name": "distilbert/distilgpt2"},
    keys=(*PROMPT_KEYS, "decode", "preference"),
    defaults={"model.dropout": 0.0, "train.batch_size": 16},
    learning_rate=_learning_rate,
    most_epochs=1,
    build=_build,
    interpret=_interpret,
    configure=_configure,
    check_training=_check_training,
)
