"""The task `text-generation`: supervised fine-tuning on texts, on completions of prompts, or on conversations.

`prompting.py` encodes a row as turns, each a prompt and a completion. `_with_loss_masks` joins the turns into
sequences in which only the completions are targets, and the loss is their likelihood.
"""

import json
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from burnish.data.columns import KEEP, WEIGHT, Columns, Form
from burnish.data.conversation import prompt_from_json, prompt_to_json, text_or_messages
from burnish.data.dataset import Dataset, Record, chunks, keep_long_row
from burnish.data.exchanges import BESIDE_MESSAGES, BESIDE_PROMPT, with_verdicts
from burnish.data.packing import Example, LengthBuckets, pack
from burnish.data.spelt_lists import count_spelt_lists
from burnish.data.table import Row, Tally
from burnish.data.thoughts import scored_part
from burnish.data.tokenizer import Ids, named_token
from burnish.errors import BurnishError
from burnish.metrics.text import TextMetric, text_metric
from burnish.models.loading import Pretrained
from burnish.models.marker_rows import with_markers_started
from burnish.models.model import Model
from burnish.tasks.continuation import Likelihood, likelihood
from burnish.tasks.generating import Completer, Completion
from burnish.tasks.prompting import PROMPT_KEYS, Prompting, Turn, interpret_prompts, with_chat_noted
from burnish.tasks.settings import TaskSettings
from burnish.tasks.task import Draw, SpeltExample, Task, TaskKind, TaskObjective, TrainingColumns
from burnish.training.state import MODEL, Evaluation, Models, Update
from burnish.training.step import means, measure

logger = logging.getLogger(__name__)

_EVAL_FORMS = (
    Form(("prompt", "completion"), (*BESIDE_PROMPT, KEEP)),
    Form(("text",), (KEEP,)),
    Form(("messages",), (*BESIDE_MESSAGES, KEEP)),
)
_TRAINING_FORMS = tuple(Form(form.required, (*form.optional, WEIGHT)) for form in _EVAL_FORMS)

# The perplexity of a larger loss would overflow a float.
_LARGEST_EXPONENT = 700
_OPENING_OF_A_TEXT = 16


class MaskedSequence(NamedTuple):
    ids: Ids
    loss_mask: np.ndarray
    """True for each token that is a target."""

    @property
    def prompt_length(self) -> int:
        """The number of tokens before the first target."""
        return int(self.loss_mask.argmax())


class CutTurn(NamedTuple):
    prompt: Ids
    completion: Ids
    weight: float


def _with_loss_masks(turns: Sequence[CutTurn]) -> list[MaskedSequence]:
    """Joins a row's turns, each a prompt and a completion, into sequences whose targets are the completions.

    A turn joins the one before it only if its prompt begins with those very ids. So each target follows exactly what
    generation would feed, even where a chat template rewrites earlier turns.
    """
    sequences: list[MaskedSequence] = []
    for prompt, completion, _ in turns:
        ids = np.concatenate([prompt, completion])
        loss_mask = np.arange(len(ids)) >= len(prompt)
        if sequences and _continues(prompt, sequences[-1].ids):
            earlier = sequences.pop()
            loss_mask[: len(earlier.ids)] = earlier.loss_mask
        sequences.append(MaskedSequence(ids, loss_mask))
    return sequences


def _continues(ids: Ids, prefix: Ids) -> bool:
    return len(ids) > len(prefix) and np.array_equal(ids[: len(prefix)], prefix)


def _end_to_end(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Most rows have one sequence, which needs no copy."""
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _sequences_of(record: Record) -> Iterator[MaskedSequence]:
    """A record keeps its row's sequences end to end."""
    boundaries = np.cumsum(record["sizes"])[:-1]
    return map(MaskedSequence, np.split(record["ids"], boundaries), np.split(record["loss_mask"], boundaries))


def last_prompt(record: Record) -> Ids:
    """What comes before a record's last stretch of targets. A whole text has one token there, and gives more."""
    *_, (ids, loss_mask) = _sequences_of(record)
    turn_starts = np.flatnonzero(loss_mask[1:] & ~loss_mask[:-1]) + 1
    if len(turn_starts) == 0:
        return ids
    return ids[: turn_starts[-1] if turn_starts[-1] > 1 else min(_OPENING_OF_A_TEXT, len(ids) // 2)]


@dataclass(frozen=True, kw_only=True)
class TextReader:
    prompting: Prompting
    has_metrics: bool
    """Whether evaluation generates from the records, which then keep a prompt and its references."""
    unknown_token: str

    forms = _TRAINING_FORMS
    needed = ("text", "completion", "messages")
    token_fields = ("ids",)

    @property
    def eval_forms(self) -> Sequence[Form]:
        if self.has_metrics:  # A whole text has no prompt to generate from.
            return [form for form in _EVAL_FORMS if "text" not in form.required]
        return _EVAL_FORMS

    @property
    def cache_key(self) -> Any:
        return [self.prompting.cache_key, self.has_metrics, self.unknown_token]

    def encode(self, rows: Sequence[Row], columns: Columns, tally: Tally) -> list[Record]:
        prompting = self.prompting
        if self.has_metrics and "text" in columns and prompting.data.eval is None:
            raise BurnishError(
                f"eval.metrics scores the completions of prompts, but {columns.table.name} is read as whole texts. "
                "Remove eval.metrics, or give prompts and completions."
            )
        if "text" in columns:
            count_spelt_lists(rows, columns, ["text"], prompting.data, tally)
        records = []
        for row, turns in zip(rows, prompting.turns(rows, columns, tally), strict=True):
            cut_turns = self._cut(turns)
            sequences = _with_loss_masks(cut_turns)
            if not sequences:
                tally["dropped with no target"] += 1
                continue
            longest = max(prompting.counted_length(len(turn.prompt.ids), len(turn.completion)) for turn in turns)
            if not keep_long_row(row, longest, prompting.max_length, prompting.data, tally):
                continue
            if self._has_unknown_target(turns):
                tally[f"with {self.unknown_token} among the targets, for a character that the tokenizer lacks"] += 1
            if any(space in turn.text.strip() for space in self._lost_white_space for turn in turns):
                tally.warn(
                    "with line breaks or tabs among the targets, which the tokenizer turns into spaces",
                    row.where,
                    "The model cannot learn to write them. Use a separator that is visible, or another model.",
                )

            record = self._record(sequences)
            record["row"] = row.number
            record["weight"] = columns.weight(row)
            record["turn_weights"] = [turn.weight for turn in cut_turns]
            if self.has_metrics:
                record |= _prompt_and_references(turns)
            records.append(record)
        return records

    def show(self, record: Record) -> str:
        return " and apart: ".join(self._show_sequence(sequence) for sequence in _sequences_of(record))

    def spell(self, record: Record) -> list[SpeltExample]:
        examples = []
        for sequence in _sequences_of(record):
            targets = [text for is_target, text in self._spans(sequence) if is_target]
            examples.append(SpeltExample(self.prompting.tokenizer.spell(sequence.ids), targets))
        return examples

    def _cut(self, turns: Sequence[Turn]) -> list[CutTurn]:
        """The turns within data.max_length, without those that have no prompt or no target left."""
        cut = [CutTurn(*self.prompting.cut(turn.prompt.ids, turn.completion), turn.weight) for turn in turns]
        return [turn for turn in cut if len(turn.prompt) > 0 and len(turn.completion) > 0]

    def _record(self, sequences: Sequence[MaskedSequence]) -> Record:
        lengths = []
        for sequence in sequences:
            prompt_length = sequence.prompt_length
            lengths.append(self.prompting.packed_length(prompt_length, len(sequence.ids) - prompt_length))
        return {
            "ids": _end_to_end([sequence.ids for sequence in sequences]),
            "loss_mask": _end_to_end([sequence.loss_mask for sequence in sequences]),
            "sizes": [len(sequence.ids) for sequence in sequences],
            "length": max(lengths),
        }

    @cached_property
    def _lost_white_space(self) -> list[str]:
        tokenizer = self.prompting.tokenizer
        probes = {space: tokenizer.encode_completions([f"a{space}b"])[0] for space in "\n\t"}
        return [space for space, ids in probes.items() if space not in tokenizer.spell(ids)]

    @cached_property
    def _unknown_id(self) -> int | None:
        """GPT-2 can write anything, and names its end token as unknown."""
        tokenizer = self.prompting.tokenizer
        unknown_id = tokenizer.backend.token_to_id(self.unknown_token)
        return None if unknown_id in tokenizer.end_ids else unknown_id

    def _has_unknown_target(self, turns: Sequence[Turn]) -> bool:
        """T5 cannot write "{" or "<", among others."""
        unknown_id = self._unknown_id
        if unknown_id is None:
            return False
        return any(unknown_id in turn.completion and self.unknown_token not in turn.text for turn in turns)

    def _show_sequence(self, sequence: MaskedSequence) -> str:
        return "".join(f"⟦{text}⟧" if is_target else text for is_target, text in self._spans(sequence))

    def _spans(self, sequence: MaskedSequence) -> Iterator[tuple[bool, str]]:
        """The text of each stretch of tokens that are all targets, or all not."""
        for is_target, indices in groupby(range(len(sequence.ids)), key=lambda index: sequence.loss_mask[index]):
            yield is_target, self.prompting.tokenizer.spell(sequence.ids[list(indices)])


def text_reader(prompting: Prompting, pretrained: Pretrained, has_metrics: bool) -> TextReader:
    unknown_token = named_token(pretrained.tokenizer_checkpoint, "unk_token") or "<unk>"
    return TextReader(prompting=prompting, has_metrics=has_metrics, unknown_token=unknown_token)


def _prompt_and_references(turns: Sequence[Turn]) -> Record:
    """The row's last prompt, which evaluation generates from, and the answers that the row has for it."""
    last = turns[-1].prompt
    references = [turn.text for turn in turns if turn.prompt.raw == last.raw]
    return {
        "prompt": last.ids,
        "raw_prompt": prompt_to_json(last.raw),
        "references": json.dumps(references),
    }


def examples_of(prompting: Prompting, record: Record, weighted: bool, **per_target: float) -> list[Example]:
    """An example for each of a record's sequences. The loss mask becomes the weights of its tokens."""
    turn_weights = iter(record["weight"] * np.asarray(record["turn_weights"]))
    examples = []
    for sequence in _sequences_of(record):
        start = sequence.prompt_length
        is_target = sequence.loss_mask[start:]
        weights = is_target.astype(np.float32)
        if weighted:
            # Each turn is one stretch of targets, since it joins another only after more of a prompt.
            begins_turn = is_target & ~sequence.loss_mask[start - 1 : -1]
            by_turn = np.fromiter(turn_weights, np.float32, count=begins_turn.sum())
            weights *= by_turn[np.cumsum(begins_turn) - 1]
        examples.append(prompting.example(sequence.ids[:start], sequence.ids[start:], weights, **per_target))
    return examples


@dataclass(frozen=True)
class TextGeneration:
    """The objective: the likelihood of the targets."""

    prompting: Prompting
    loss: Likelihood

    def pack(self, draw: Draw) -> list[Update]:
        """Packs the drawn records into one update."""
        examples = []
        for record in draw.records:
            examples += examples_of(self.prompting, record, weighted=True)
        batches = pack(examples, draw.buckets, draw.key)
        return [Update([(self.loss, batch) for batch in batches], {"likelihood_loss": 1.0})]


def perplexity_of(loss: float) -> float:
    return math.exp(min(loss, _LARGEST_EXPONENT))


@dataclass(frozen=True)
class TextEvaluator:
    """Measures the loss, without weights or smoothing. With eval.metrics, it also generates and scores the texts."""

    completer: Completer
    metrics: Mapping[str, TextMetric]

    def __call__(self, models: Models, dataset: Dataset, buckets: LengthBuckets) -> Evaluation:
        generated = self._generate_and_score(models[MODEL], dataset) if self.metrics else Evaluation({})
        batches = (
            (likelihood, batch)
            for records in dataset.batches(buckets.examples)
            for batch in pack(self._unweighted_examples(records), buckets)
        )
        loss = means(measure(batches, models))["likelihood_loss"]
        metrics = {"loss": loss, "perplexity": perplexity_of(loss), **generated.metrics, "examples": len(dataset)}
        return Evaluation(metrics, generated.samples)

    def _unweighted_examples(self, records: Sequence[Record]) -> list[Example]:
        prompting = self.completer.prompting
        return [example for record in records for example in examples_of(prompting, record, weighted=False)]

    def _generate_and_score(self, model: Model, dataset: Dataset) -> Evaluation:
        """Decodes each distinct prompt once, and scores it against the references of all its rows."""
        batch_size = self.completer.settings.eval.batch_size
        prompts: dict[str, Ids] = {}
        references: dict[str, list[str]] = {}
        for records in dataset.batches(batch_size):
            for record in records:
                prompts[record["raw_prompt"]] = record["prompt"]
                references.setdefault(record["raw_prompt"], []).extend(json.loads(record["references"]))

        room = self.completer.prompt_room
        too_long = [prompt for prompt in prompts.values() if len(prompt) > room]
        if too_long:
            logger.warning("Evaluation shortens %d prompts to %d tokens, to generate from them.", len(too_long), room)

        completions: list[Completion] = []
        for batch in chunks(prompts.values(), batch_size):
            completions += self.completer.complete(model, batch, start=len(completions))
        samples = [
            {
                "prompt": text_or_messages(prompt_from_json(raw_prompt)),
                "completion": completion.text,
                "references": references[raw_prompt],
            }
            for raw_prompt, completion in zip(prompts, completions, strict=True)
        ]
        texts = [completion.opened + completion.text for completion in completions]
        answers = list(map(scored_part, texts, references.values()))
        scores = {name: metric.corpus(answers, list(references.values())) for name, metric in self.metrics.items()}
        return Evaluation(scores, samples)


def _build(settings: TaskSettings, pretrained: Pretrained) -> Task:
    prompting = Prompting(settings.data, pretrained)
    metrics = {name: text_metric(name, "eval.metrics") for name in settings.eval.metrics}
    objective = TextGeneration(prompting, Likelihood(settings.loss.label_smoothing))
    start = None
    if prompting.chat:
        start = partial(with_markers_started, tokenizer=pretrained.tokenizer, added_ids=pretrained.new_rows)
    completer = Completer(settings, prompting, prompting.decoder(settings.decode))
    return Task(
        reader=text_reader(prompting, pretrained, has_metrics=bool(metrics)),
        objective=TaskObjective(rows_per_update=settings.train.batch_size, pack=objective.pack, start=start),
        evaluate=TextEvaluator(Completer(settings, prompting, prompting.decoder(settings.eval.decode)), metrics),
        predictor=completer.as_predictor(),
        preview=partial(completer.preview, last_prompt),
    )


def _interpret(columns: Columns, settings: TaskSettings, pretrained: Pretrained) -> Columns:
    return with_verdicts(interpret_prompts(columns, settings, pretrained))


def _configure(settings: TaskSettings, pretrained: Pretrained, training_columns: TrainingColumns) -> Pretrained:
    return with_chat_noted(settings.data, pretrained, training_columns(_TRAINING_FORMS))


def _check_training(settings: TaskSettings, pretrained: Pretrained) -> None:
    """An evaluation that has no room to generate should fail now, and not after the training before it."""
    if settings.eval.metrics:
        assert settings.eval.decode.max_new_tokens is not None
        Prompting(settings.data, pretrained).prompt_room(settings.eval.decode.max_new_tokens)


TEXT_GENERATION = TaskKind(
    summary="Teach a model to write texts, the completions of prompts, or an assistant's turns.",
    metric="loss",
    learning_rate=1.5e-4,
    most_epochs=2,
    head="generation",
    roles=("prompt", "completion"),
    required={"model.name": "distilbert/distilgpt2"},
    keys=(*PROMPT_KEYS, "decode", "loss", "eval.metrics", "eval.decode"),
    build=_build,
    interpret=_interpret,
    configure=_configure,
    check_training=_check_training,
)
