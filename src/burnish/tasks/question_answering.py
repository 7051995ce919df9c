"""Extractive question answering: an answer is a span of the context (Devlin et al. 2019, section 4.2).

The head scores each token as the answer's start and as its end. A long context is read in windows, each behind the
question. A window that does not hold the whole answer is trained to point at its first token, which means "no answer".
"""

import logging
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from burnish.data.answers import START, locate, read_answers
from burnish.data.columns import WEIGHT, Columns, Form
from burnish.data.dataset import Dataset, Record
from burnish.data.packing import Batch, LengthBuckets
from burnish.data.pairs import bare_ids
from burnish.data.settings import DataSettings
from burnish.data.table import Row, Tally
from burnish.losses import Weighted
from burnish.metrics.answers import answer_scores
from burnish.models.loading import Pretrained
from burnish.models.model import Model
from burnish.tasks import scoring
from burnish.tasks.labels import has_trained_head, untrained_head_error
from burnish.tasks.settings import TaskSettings
from burnish.tasks.task import Draw, Prediction, Predictor, SpeltExample, Task, TaskKind, TaskObjective, TrainingColumns
from burnish.tasks.text_windows import ScoredWindow, TextWindow, WindowSplitter, score_windows, window_examples
from burnish.training.state import MODEL, Evaluation, Models, Update

logger = logging.getLogger(__name__)

_FORMS = (Form(("question", "context", "answers"), (START, WEIGHT)),)
_NEEDED = ("question", "context")
_INPUT_FORM = Form(_NEEDED)

# The entry of config.json by which a model says that it may give no answer. Transformers' pipelines use the name.
_MAY_ABSTAIN = "handle_impossible_answer"
# Transformers sizes this task's head by these entries, which a checkpoint that was a classifier still has.
_LABEL_ENTRIES = ("id2label", "label2id", "num_labels", "_num_labels", "problem_type")

# The head's two outputs.
_START_LOGIT = 0
_END_LOGIT = 1
# As a record's span, tokens that no window holds.
_NO_SPAN = (-1, -1)
# As a window's target, its first token for both start and end.
_NO_ANSWER = (0, 0)


# Reading


class QuestionReader:
    """Makes a record of the token ids of a question and its context, and of the answer's first and last token.

    It also keeps the context's text and the characters of each token, from which an answer is cut as it was written.
    """

    forms = _FORMS
    eval_forms = _FORMS
    needed = _NEEDED
    token_fields = ("question", "ids")

    def __init__(self, settings: TaskSettings, pretrained: Pretrained) -> None:
        self.settings = settings
        self.tokenizer = pretrained.tokenizer
        self.splitter = WindowSplitter(settings, self.tokenizer, text_count=2)
        self.longest_answer = settings.answer.max_length
        self.may_abstain = _may_abstain(settings, pretrained)

    @property
    def cache_key(self) -> Any:
        return [self.splitter.overlap, self.longest_answer]

    def encode(self, rows: Sequence[Row], columns: Columns, tally: Tally) -> list[Record]:
        records = []
        for row, record in self.encode_questions(rows, columns, tally):
            answers = read_answers(row, columns)
            span = _NO_SPAN
            if answers:
                start, end = locate(answers, record["context"], row.where, tally)
                span = _tokens_between(record, start, end)
            if not len(record["ids"]):
                tally["dropped with no target"] += 1
                continue

            record["row"] = row.number
            record["span"] = np.array(span, np.int32)
            record["references"] = [answer.text for answer in answers] or [""]
            record["weight"] = columns.weight(row)
            if answers:
                self._count_unreachable_answer(record, tally)
            else:
                tally["with no answer"] += 1
            records.append(record)
        return records

    def encode_questions(self, rows: Sequence[Row], columns: Columns, tally: Tally) -> Iterator[tuple[Row, Record]]:
        """The rows that are kept, each with a record that has no answer."""
        questions = bare_ids(self.tokenizer, [columns.text(row, "question").strip() for row in rows])
        contexts = self._encode_contexts([columns.text(row, "context") for row in rows])
        splitter = self.splitter
        for row, question, context in zip(rows, questions, contexts, strict=True):
            text_tokens = len(question) + len(context["ids"])
            if not splitter.keeps(row, text_tokens, tally):
                continue
            # A question may not take so much room that the windows hardly advance.
            question_room = max((splitter.room - splitter.overlap) // 2, splitter.room - len(context["ids"]))
            is_shortened = len(question) > question_room
            tally["with the question shortened"] += int(is_shortened)
            yield row, context | {"question": question[:question_room], "length": splitter.window_length(text_tokens)}

    def windows(self, record: Record) -> list[TextWindow]:
        return self.splitter.split(record["ids"], record["question"])

    def show(self, record: Record) -> str:
        """The first window that holds the answer, or else the first of all."""
        windows = self.windows(record)
        with_answer = [window for window in windows if _holds_answer(record, window)]
        window = (with_answer or windows)[0]
        first, last = _target(record, window)
        before, answer, after = map(self.tokenizer.spell, np.split(window.ids, [first, last + 1]))
        return f"{before} ⟦{answer.strip()}⟧ {after.lstrip()}".strip()

    def spell(self, record: Record) -> list[SpeltExample]:
        """An example for each window. One that lacks the answer has no target: it is trained to say so."""
        examples = []
        for window in self.windows(record):
            targets = []
            if _holds_answer(record, window):
                first, last = _target(record, window)
                targets.append(self.tokenizer.spell(window.ids[first : last + 1]).strip())
            examples.append(SpeltExample(self.tokenizer.spell(window.ids), targets))
        return examples

    def _encode_contexts(self, texts: Sequence[str]) -> list[Record]:
        """Many questions share a context, so each distinct one is tokenised once."""
        distinct = list(dict.fromkeys(texts))
        encodings = self.tokenizer.backend.encode_batch(distinct, add_special_tokens=False)
        by_text = {}
        for text, encoding in zip(distinct, encodings, strict=True):
            ids = self.tokenizer.checked(encoding.ids)
            starts, ends = np.array(encoding.offsets, np.int32).reshape(-1, 2).T
            by_text[text] = {"context": text, "ids": ids, "starts": starts, "ends": ends}
        return [by_text[text] for text in texts]

    def _count_unreachable_answer(self, record: Record, tally: Tally) -> None:
        first, last = record["span"]
        if not any(_holds_answer(record, window) for window in self.windows(record)):
            tally["with an answer that no window holds whole"] += 1
        elif last - first + 1 > self.longest_answer:
            tally["with an answer longer than answer.max_length"] += 1


def _may_abstain(settings: TaskSettings, pretrained: Pretrained) -> bool:
    if settings.answer.allow_empty is not None:
        return settings.answer.allow_empty
    return pretrained.config.get(_MAY_ABSTAIN, False)


def _tokens_between(record: Record, start: int, end: int) -> tuple[int, int]:
    """The first and the last token of the context that overlap these characters."""
    overlapping = np.flatnonzero((record["ends"] > start) & (record["starts"] < end))
    if not len(overlapping):
        return _NO_SPAN
    return overlapping[0], overlapping[-1]


def _holds_answer(record: Record, window: TextWindow) -> bool:
    first, last = record["span"]
    return window.seen.start <= first and last < window.seen.stop


def _target(record: Record, window: TextWindow) -> tuple[int, int]:
    """The positions in the window at which the start and the end should point."""
    if not _holds_answer(record, window):
        return _NO_ANSWER
    first, last = record["span"]
    return first + window.shift, last + window.shift


# Training


def _span_loss(models: Models, batch: Batch) -> dict[str, Weighted]:
    """The mean of the cross-entropies of start and end. Each window of a packed row has its own softmax."""
    logits = models[MODEL](batch).reshape(-1, 2)
    segment_count = batch.first.size + 1  # Padding is segment 0.
    log_probs = _segment_log_softmax(logits, batch.tokens.segments.reshape(-1), segment_count)
    return {"loss": Weighted.where(batch.per_token["targets"].reshape(-1, 2), -log_probs)}


def _segment_log_softmax(logits: Float[Array, "token 2"], segments: Array, count: int) -> Float[Array, "token 2"]:
    largest = jax.ops.segment_max(jax.lax.stop_gradient(logits), segments, count)
    shifted = logits - largest[segments]
    totals = jax.ops.segment_sum(jnp.exp(shifted), segments, count)
    return shifted - jnp.log(totals[segments])


def _pack(reader: QuestionReader, smoothing: float, draw: Draw) -> list[Update]:
    examples = []
    for record in draw.records:
        for window in reader.windows(record):
            length = len(window.ids)
            probabilities = np.full((length, 2), smoothing / length, np.float32)
            probabilities[_target(record, window), (_START_LOGIT, _END_LOGIT)] += 1 - smoothing
            # The start and the end each get half of the row's weight.
            examples.append(window.example({"targets": probabilities * record["weight"] / 2}))
    return scoring.pack_update(examples, _span_loss, draw)


# Evaluation and prediction


def _evaluate(reader: QuestionReader, models: Models, dataset: Dataset, buckets: LengthBuckets) -> Evaluation:
    answers = []
    references = []
    window_losses = []
    for records in dataset.batches(buckets.examples):
        windows = [reader.windows(record) for record in records]
        batches = scoring.pack_examples(window_examples(windows), buckets)
        for record, scored in zip(records, score_windows(models[MODEL], windows, batches), strict=True):
            answers.append(best_answer(reader, record, scored))
            references.append(record["references"])
            for window, logits in scored:
                log_probs = scoring.log_softmax(logits.T)
                window_losses.append(-log_probs[(_START_LOGIT, _END_LOGIT), _target(record, window)].mean())

    unanswerable = [texts for texts in references if not any(texts)]
    if unanswerable and not reader.may_abstain:
        logger.warning(
            "%d questions have no answer, but the model must give one. See answer.allow_empty.", len(unanswerable)
        )
    metrics = answer_scores(answers, references)
    return Evaluation(metrics | {"loss": float(np.mean(window_losses)), "examples": len(dataset)})


def _predict(
    reader: QuestionReader, model: Model, row_batches: Iterable[Sequence[Row]], columns: Columns, tally: Tally
) -> Iterator[Prediction]:
    for rows in row_batches:
        records = [record for _, record in reader.encode_questions(rows, columns, tally)]
        windows = [reader.windows(record) for record in records]
        batches = scoring.pack_for_prediction(window_examples(windows), reader.settings)
        for record, scored in zip(records, score_windows(model, windows, batches), strict=True):
            yield {"answer": best_answer(reader, record, scored)}


def best_answer(reader: QuestionReader, record: Record, scored: Sequence[ScoredWindow]) -> str:
    """The span with the largest sum of start and end logits in any window, unless every window prefers no answer."""
    context = record["context"]
    starts = record["starts"]
    ends = record["ends"]
    # An answer neither begins nor ends with a token of white space.
    is_blank = np.array([not context[start:end].strip() for start, end in zip(starts, ends, strict=True)], bool)

    answer = ""
    best_score = -np.inf
    if reader.may_abstain and scored:
        best_score = min(logits[0].sum() for _, logits in scored)

    for window, logits in scored:
        tokens = np.arange(window.seen.start, window.seen.stop)
        token_logits = np.where(is_blank[tokens, None], -np.inf, logits[tokens + window.shift])
        # Each turn scores all the spans whose last token is so far from their first.
        for distance in range(min(reader.longest_answer, len(tokens))):
            scores = token_logits[: len(tokens) - distance, _START_LOGIT] + token_logits[distance:, _END_LOGIT]
            if scores.max() > best_score:
                best_score = scores.max()
                first = tokens[scores.argmax()]
                answer = context[starts[first] : _after_marks(context, ends[first + distance])].strip()
    return answer


def _after_marks(text: str, end: int) -> int:
    """A tokenizer that strips accents leaves a word's last combining marks out of its offsets."""
    while end < len(text) and unicodedata.category(text[end]).startswith("M"):
        end += 1
    return end


def _usage(reader: QuestionReader) -> str:
    splitter = reader.splitter
    usage = (
        f'Tokenise as `tokenizer(question, context, truncation="only_second", max_length={splitter.max_length}, '
        f"stride={splitter.overlap}, return_overflowing_tokens=True, return_offsets_mapping=True)`. "
        f"The answer is the span of at most {reader.longest_answer} tokens of the context with the largest sum of its "
        "start and end logits."
    )
    if reader.may_abstain:
        usage += " If that sum is larger at the first token of every window, there is no answer."
    return usage + scoring.describe_templates(_INPUT_FORM, reader.settings.data)


# The task


def configure(settings: TaskSettings, pretrained: Pretrained, training_columns: TrainingColumns) -> Pretrained:
    """Notes whether the model may give no answer. By default it may if it is trained on questions that have none."""
    sources = training_columns(_FORMS)
    if not sources and not has_trained_head(pretrained):
        raise untrained_head_error(pretrained)

    if sources and settings.answer.allow_empty is None:
        may_abstain = any(_has_unanswerable_question(columns, settings.data) for columns in sources)
    else:
        may_abstain = _may_abstain(settings, pretrained)
    without_labels = dict.fromkeys(_LABEL_ENTRIES, None)
    return scoring.with_training_data(pretrained, sources).configured(without_labels | {_MAY_ABSTAIN: may_abstain})


def _has_unanswerable_question(columns: Columns, data: DataSettings) -> bool:
    rows = islice(scoring.surveyed_rows(columns, _NEEDED, data), data.limit)
    return any(not read_answers(row, columns) for row in rows)


def build(settings: TaskSettings, pretrained: Pretrained) -> Task:
    reader = QuestionReader(settings, pretrained)
    pack = partial(_pack, reader, settings.loss.label_smoothing)
    return Task(
        reader=reader,
        objective=TaskObjective(rows_per_update=settings.train.batch_size, pack=pack),
        evaluate=partial(_evaluate, reader),
        predictor=Predictor(forms=(_INPUT_FORM,), predict=partial(_predict, reader), usage=partial(_usage, reader)),
    )


QUESTION_ANSWERING = TaskKind(
    summary="Teach a model to find the answer to a question in a context.",
    head="span",
    roles=("question", "context", "answers"),
    metric="f1",
    required={"model.name": "distilbert/distilbert-base-uncased"},
    keys=("loss", "window", "answer"),
    defaults={"train.batch_size": 12},
    configure=configure,
    build=build,
)
