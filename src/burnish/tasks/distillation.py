"""The task `distillation`: a student learns a teacher's whole distribution over each next token.

The tokens are a row's own completions (Hinton et al. 2015), or the student's samples for its prompt (Agarwal et al.
2024, "On-Policy Distillation of Language Models"). Either way the loss is the exact divergence, found inside the
vocabulary loop, so neither model's logits are ever held whole.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from burnish.data.cells import is_null, is_null_or_empty
from burnish.data.columns import KEEP, WEIGHT, Columns, Form
from burnish.data.conversation import prompt_from_json, prompt_to_json, text_or_messages
from burnish.data.dataset import Dataset, Record, keep_long_row
from burnish.data.exchanges import BESIDE_MESSAGES, BESIDE_PROMPT, ExchangeReader, with_verdicts
from burnish.data.packing import Batch, Example, LengthBuckets, pack, power_of_two
from burnish.data.table import Row, Tally
from burnish.data.tokenizer import Ids
from burnish.decoding.generate import Decoder
from burnish.errors import BurnishError, brief
from burnish.losses import Weighted
from burnish.losses.softmax import log_probability, token_forward_kl, token_kl
from burnish.losses.vocabulary import vocabulary_loss
from burnish.models.loading import Pretrained, open_pretrained
from burnish.models.model import Model
from burnish.noise import fold, uniform
from burnish.rl.policy_loss import projection_of
from burnish.tasks.generating import Completer, row_keys
from burnish.tasks.prompting import PROMPT_KEYS, Prompting, interpret_prompts, with_chat_noted
from burnish.tasks.settings import TaskSettings
from burnish.tasks.task import Draw, SpeltExample, Task, TaskKind, TaskObjective, TrainingColumns
from burnish.tasks.text_generation import TextReader, examples_of, last_prompt, perplexity_of, text_reader
from burnish.training.state import MODEL, Evaluation, Models, Round, Sample, State, Update
from burnish.training.step import means, measure

TEACHER = "teacher"
"""Its name among a run's fixed models."""

_EVAL_FORMS = (
    Form(("prompt",), ("completion", *BESIDE_PROMPT, KEEP), gives_way=True),
    Form(("prompt", "completion"), (*BESIDE_PROMPT, KEEP)),
    Form(("text",), (KEEP,)),
    Form(("messages",), (*BESIDE_MESSAGES, KEEP)),
)
_TRAINING_FORMS = tuple(replace(form, optional=(*form.optional, WEIGHT)) for form in _EVAL_FORMS)
_SAMPLES_LOGGED = 4


# The losses

_DIVERGENCES = {"forward": token_forward_kl, "reverse": token_kl}


@dataclass(frozen=True)
class DistillationLoss:
    """KL(teacher || student) for each target if it is "forward", and KL(student || teacher) if it is "reverse"."""

    divergence: str
    temperature: float

    def __call__(self, models: Models, batch: Batch) -> dict[str, Weighted]:
        weights = batch.per_token["weights"]
        total, _ = _over_vocabulary(self.score, models, batch)
        return {"distillation_loss": Weighted(total, jnp.sum(weights))}

    def score(self, logits: Array, token: dict[str, Array], teacher: Array) -> tuple[Array, dict[str, Array]]:
        logits, teacher = _of_shared_tokens(logits / self.temperature, teacher / self.temperature)
        return token["weights"] * _DIVERGENCES[self.divergence](logits, teacher), {}


def _divergences(models: Models, batch: Batch) -> dict[str, Weighted]:
    """For evaluation: both directions at a temperature of 1, and the student's loss on the tokens of the file."""

    def score(logits: Array, token: dict[str, Array], teacher: Array) -> tuple[Array, dict[str, Array]]:
        shared = _of_shared_tokens(logits, teacher)
        forward = token_forward_kl(*shared)
        likelihood_loss = -log_probability(logits, token["targets"])
        return forward, {"kl": forward, "reverse_kl": token_kl(*shared), "likelihood_loss": likelihood_loss}

    _, values = _over_vocabulary(score, models, batch)
    is_target = batch.per_token["weights"] > 0
    return {
        "kl": Weighted.where(is_target, values["kl"]),
        "reverse_kl": Weighted.where(is_target, values["reverse_kl"]),
        "likelihood_loss": Weighted.where(is_target & (batch.per_token["sampled"] == 0), values["likelihood_loss"]),
    }


def _over_vocabulary(score: Any, models: Models, batch: Batch) -> tuple[Array, dict[str, Array]]:
    student = projection_of(models[MODEL], batch)
    teacher = projection_of(models[TEACHER], batch)
    return vocabulary_loss(score, student, batch.per_token["weights"] > 0, batch.per_token, [teacher])


def _of_shared_tokens(logits: Array, teacher: Array) -> tuple[Array, Array]:
    """Models of one family pad their tables to different sizes, with rows that stand for no token."""
    shared = min(logits.shape[-1], teacher.shape[-1])
    return logits[:, :shared], teacher[:, :shared]


# The teacher


def open_teacher(settings: TaskSettings, student: Pretrained) -> Pretrained:
    """It refuses a teacher whose distributions are not over the student's tokens."""
    name = settings.teacher.name
    if name is None:
        raise BurnishError("The recipe needs teacher.name. Set it in the file, or pass teacher.name=VALUE.")
    teacher = open_pretrained(name, "generation", settings.teacher.revision, dropout=0.0)
    _check_same_vocabulary(teacher, student, name)

    body = teacher.shapes.body
    student_body = student.shapes.body
    if (body.encoder is None) != (student_body.encoder is None) or body.start_id != student_body.start_id:
        raise BurnishError(
            f"The teacher {name} does not read a prompt as the student does. Both must be causal models, or "
            "encoder-decoders that start from the same token."
        )
    assert settings.data.max_length is not None
    if settings.data.max_length > body.max_length:
        raise BurnishError(
            f"data.max_length is {settings.data.max_length}, but the teacher {name} has only {body.max_length} "
            "positions. Lower it."
        )
    return replace(teacher, precision=student.precision, storage=settings.model.storage, frozen=True)


def _check_same_vocabulary(teacher: Pretrained, student: Pretrained, name: str) -> None:
    theirs = teacher.tokenizer.backend.get_vocab()
    ours = student.tokenizer.backend.get_vocab()
    if theirs == ours:
        return
    _, token = min((token_id, token) for token, token_id in set(ours.items()) ^ set(theirs.items()))
    raise BurnishError(
        f"The teacher {name} has another vocabulary than the student, so their distributions cannot be compared. "
        f"It has {len(theirs):,} tokens and the student {len(ours):,}, and they first differ at {brief(token)}. "
        "Choose a teacher of the student's family, or have it write completions with `burnish predict`, and "
        "train on those."
    )


# Reading rows


@dataclass(frozen=True, kw_only=True)
class DistillationReader:
    """A record has the row's own targets as text generation reads them, a prompt to sample from, or both."""

    settings: TaskSettings
    texts: TextReader

    forms = _TRAINING_FORMS
    eval_forms = _EVAL_FORMS
    needed = ("text", "messages")
    token_fields = ("ids",)

    @property
    def cache_key(self) -> Any:
        return [self.texts.cache_key, self.settings.decode.max_new_tokens, self.settings.teacher.sampled_share]

    def encode(self, rows: Sequence[Row], columns: Columns, tally: Tally) -> list[Record]:
        prompting = self.texts.prompting
        if "text" in columns:
            if self.settings.teacher.sampled_share > 0:
                raise BurnishError(
                    f"{columns.table.name} is read as whole texts, which have no prompt for the student to continue. "
                    "Remove teacher.sampled_share, or give prompts."
                )
            return [record | self._without_prompt() for record in self.texts.encode(rows, columns, tally)]

        # These readers' remarks are made again where a row's turns are read.
        readers = prompting.readers(rows, columns, Tally())
        answered = [row for row, reader in zip(rows, readers, strict=True) if _has_completion(row, reader, columns)]
        answered_numbers = {row.number for row in answered}
        with_targets = {record["row"]: record for record in self.texts.encode(answered, columns, tally)}

        records = []
        for row in rows:
            record = with_targets.get(row.number)
            if record is not None and self.settings.teacher.sampled_share == 0:
                records.append(record | self._without_prompt())
            elif record is not None or row.number not in answered_numbers:
                records += self._with_prompt(record, row, columns, tally)
        return records

    def _with_prompt(self, record: Record | None, row: Row, columns: Columns, tally: Tally) -> list[Record]:
        """`record` is None for a row with no completion. Such a row may be dropped as too long."""
        prompting = self.texts.prompting
        max_new_tokens = self.settings.decode.max_new_tokens
        assert max_new_tokens is not None
        room = prompting.prompt_room(max_new_tokens)
        (prompt,) = prompting.prompts(prompting.readers([row], columns, tally if record is None else Tally()))
        ids = prompting.cut_prompt(prompt.ids, room)
        if record is None:
            if not keep_long_row(row, len(prompt.ids), room, self.settings.data, tally):
                return []
            tally["with no completion, which the student always writes"] += 1
            record = {"ids": ids, "loss_mask": np.zeros(len(ids), bool), "sizes": [len(ids)], "length": 0}
            record |= {"row": row.number, "weight": columns.weight(row), "turn_weights": [1.0]}
        length = max(record["length"], prompting.packed_length(len(ids), max_new_tokens))
        return [record | {"length": length, "prompt": ids, "raw_prompt": prompt_to_json(prompt.raw)}]

    def _without_prompt(self) -> Record:
        return {"prompt": self.texts.prompting.tokenizer.checked([]), "raw_prompt": ""}

    def show(self, record: Record) -> str:
        shown = [self.texts.show(record)] if _has_targets(record) else []
        if len(record["prompt"]) > 0:
            prompt = self.texts.prompting.tokenizer.spell(record["prompt"])
            shown.append(f"{prompt}⟦a sample of up to {self.settings.decode.max_new_tokens} tokens⟧")
        return " or ".join(shown)

    def spell(self, record: Record) -> list[SpeltExample]:
        """Samples are drawn in training, so the only targets that are known beforehand are the row's own."""
        return self.texts.spell(record)


def _has_completion(row: Row, reader: ExchangeReader, columns: Columns) -> bool:
    is_missing = is_null if columns.table.has_nulls else is_null_or_empty
    if "completion" in columns.named and is_missing(row.values.get(columns.named["completion"])):
        return False
    return ("messages" in columns or "completion" in columns) and bool(reader.exchanges())


def _has_targets(record: Record) -> bool:
    return bool(np.any(record["loss_mask"]))


# Training and evaluation


@dataclass(frozen=True)
class Distillation:
    settings: TaskSettings
    prompting: Prompting
    decoder: Decoder

    @property
    def loss(self) -> DistillationLoss:
        return DistillationLoss(self.settings.teacher.divergence, self.settings.teacher.temperature)

    def prepare(self, state: State, draw: Draw) -> Round:
        sampled, given = self._parted(draw)
        keys = fold(draw.key, "samples", np.arange(len(sampled)))[:, None]
        batch_size = self.settings.train.batch_size
        capacity = math.ceil(self.settings.teacher.sampled_share * batch_size)
        if len(sampled) > capacity:  # Rows have no completions. Each size of batch is compiled, so there are few.
            capacity = min(power_of_two(len(sampled)), batch_size)
        completions = self._sample(state.models[MODEL], sampled, keys, capacity)
        metrics = {"completion_length": float(np.mean(list(map(len, completions))))} if completions else {}
        samples = self._logged(sampled, completions)[:_SAMPLES_LOGGED]
        return Round([self._update(draw, given, sampled, completions)], metrics=metrics, samples=samples)

    def pack_longest(self, draw: Draw) -> list[Update]:
        """One update as it would be if every sample ran to the limit. Only its shapes mean anything."""
        sampled, given = self._parted(draw)
        longest = np.zeros(self.decoder.max_new_tokens, np.int32)
        return [self._update(draw, given, sampled, [longest] * len(sampled))]

    def evaluate(self, models: Models, dataset: Dataset, buckets: LengthBuckets) -> Evaluation:
        """On a row's own completions, so that runs compare on the same tokens. A row with none gets a sample."""
        samples: list[Sample] = []

        def batches() -> Iterator[tuple[Any, Batch]]:
            for records in dataset.batches(self.settings.eval.batch_size):
                sampled = [record for record in records if not _has_targets(record)]
                keys = row_keys(self.settings.seed, len(samples), len(sampled))
                completions = self._sample(models[MODEL], sampled, keys, len(records))
                samples.extend(self._logged(sampled, completions))
                examples = self._examples(list(filter(_has_targets, records)), sampled, completions, weighted=False)
                yield from ((_divergences, batch) for batch in pack(examples, buckets))

        terms = measure(batches(), models)
        metrics = means(terms)
        likelihood_loss = metrics.pop("likelihood_loss")
        if terms["likelihood_loss"].weight:
            metrics["perplexity"] = perplexity_of(likelihood_loss)
        return Evaluation(metrics | {"examples": len(dataset)}, samples)

    def _parted(self, draw: Draw) -> tuple[list[Record], list[Record]]:
        """The records that the student completes, and those that keep their own completions."""
        answered = list(filter(_has_targets, draw.records))
        # The count is rounded at random, so that a share holds over a run however small its batches.
        exact = self.settings.teacher.sampled_share * len(answered)
        count = math.floor(exact + float(uniform(fold(draw.key, "share"))))
        order = np.argsort(fold(draw.key, "sampled", np.arange(len(answered))), kind="stable")
        unanswered = [record for record in draw.records if not _has_targets(record)]
        sampled = [answered[index] for index in sorted(order[:count])]
        return unanswered + sampled, [answered[index] for index in sorted(order[count:])]

    def _sample(self, model: Model, records: Sequence[Record], keys: np.ndarray, capacity: int) -> list[Ids]:
        if not records:
            return []
        return self.decoder(model, [record["prompt"] for record in records], keys, capacity=capacity).completions()

    def _update(
        self, draw: Draw, given: Sequence[Record], sampled: Sequence[Record], completions: Sequence[Ids]
    ) -> Update:
        batches = pack(self._examples(given, sampled, completions, weighted=True), draw.buckets, draw.key)
        return Update([(self.loss, batch) for batch in batches], {"distillation_loss": 1.0})

    def _examples(
        self, given: Sequence[Record], sampled: Sequence[Record], completions: Sequence[Ids], weighted: bool
    ) -> list[Example]:
        prompting = self.prompting
        examples = [example for record in given for example in examples_of(prompting, record, weighted, sampled=0.0)]
        for record, completion in zip(sampled, completions, strict=True):
            weights = prompting.chosen_tokens(completion) * (record["weight"] if weighted else 1.0)
            examples.append(prompting.example(record["prompt"], completion, weights, sampled=1.0))
        return examples

    def _logged(self, records: Sequence[Record], completions: Sequence[Ids]) -> list[Sample]:
        texts = self.prompting.texts_of(completions, self.decoder)
        prompts = [text_or_messages(prompt_from_json(record["raw_prompt"])) for record in records]
        return [{"prompt": prompt, "completion": text} for prompt, text in zip(prompts, texts, strict=True)]


def _build(settings: TaskSettings, pretrained: Pretrained) -> Task:
    prompting = Prompting(settings.data, pretrained)
    decoder = prompting.decoder(settings.decode)
    distillation = Distillation(settings, prompting, decoder)
    objective = TaskObjective(
        rows_per_update=settings.train.batch_size,
        prepare=distillation.prepare,
        pack=distillation.pack_longest,
        fixed={TEACHER: cache(partial(open_teacher, settings, pretrained))},
        decoded_rows=math.ceil(settings.teacher.sampled_share * settings.train.batch_size),
    )
    completer = Completer(settings, prompting, decoder)
    return Task(
        reader=DistillationReader(settings=settings, texts=text_reader(prompting, pretrained, has_metrics=False)),
        objective=objective,
        evaluate=distillation.evaluate,
        predictor=completer.as_predictor(),
        preview=partial(completer.preview, last_prompt),
    )


def _interpret(columns: Columns, settings: TaskSettings, pretrained: Pretrained) -> Columns:
    if "prompt" in columns and "completion" not in columns:
        columns = columns.with_synonyms_of("completion")
    return with_verdicts(interpret_prompts(columns, settings, pretrained))


def _configure(settings: TaskSettings, pretrained: Pretrained, training_columns: TrainingColumns) -> Pretrained:
    return with_chat_noted(settings.data, pretrained, training_columns(_TRAINING_FORMS))


DISTILLATION = TaskKind(
    summary="Teach a model to predict each token as a larger one does.",
    metric="kl",
    head="generation",
    roles=("prompt", "completion"),
    required={
        "model.name": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "teacher.name": "HuggingFaceTB/SmolLM2-360M-Instruct",
    },
    keys=(*PROMPT_KEYS, "decode", "teacher"),
    defaults={"model.dropout": 0.0, "decode.strategy": "sample", "eval.at_start": True},
    build=_build,
    interpret=_interpret,
    configure=_configure,
)
