"""The parts of preference tuning for a method that needs no pairs: each row has one completion, marked good or bad.

KTO's loss compares a completion's log-ratio with a reference point, which takes a whole update to estimate. So
`prepare` finds that first, with no gradient, and the loss is then a sum over completions like any other.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from burnish.data.cells import cell_truth
from burnish.data.columns import KEEP, WEIGHT, Columns, Form
from burnish.data.conversation import weight_of
from burnish.data.dataset import Dataset, Record, keep_long_row
from burnish.data.exchanges import BESIDE_MESSAGES, BESIDE_PROMPT
from burnish.data.packing import Batch, Example, LengthBuckets, pack
from burnish.data.table import Row, Tally
from burnish.errors import BurnishError
from burnish.rl.preference_methods import PREFERENCE_LOSS, mean_log_ratio
from burnish.tasks.prompting import Prompting
from burnish.tasks.task import Draw, SpeltExample
from burnish.training.state import Evaluation, Loss, Models, Round, State, Update
from burnish.training.step import means, measure

VERDICT = "label"
"""The role that says whether a row's completion is good."""

# In a column such as "is_toxic", true would mean bad.
_EVAL_FORMS = (
    Form(("prompt", "completion", VERDICT), (*BESIDE_PROMPT, KEEP), named_only=(VERDICT,)),
    Form(("messages", VERDICT), ("completion", *BESIDE_MESSAGES, KEEP), named_only=(VERDICT,)),
)
LABELLED_FORMS = tuple(replace(form, optional=(*form.optional, WEIGHT)) for form in _EVAL_FORMS)


@dataclass(frozen=True)
class LabelledReader:
    prompting: Prompting

    forms = LABELLED_FORMS
    eval_forms = _EVAL_FORMS
    needed = ("completion", "messages", VERDICT)
    token_fields = ("prompt", "completion")

    @property
    def cache_key(self) -> Any:
        return [self.prompting.cache_key, VERDICT]

    def encode(self, rows: Sequence[Row], columns: Columns, tally: Tally) -> list[Record]:
        prompting = self.prompting
        if VERDICT not in columns.named:
            raise BurnishError(f"The role {VERDICT} is true or false, so it cannot have a template. Use data.columns.")
        readers = prompting.readers(rows, columns, tally)
        answers = []
        for reader in readers:
            references = reader.references()
            if len(references) != 1:
                raise BurnishError(
                    f"{reader.remarks.where}: has {len(references)} completions, but its label is about one. Give it "
                    "one completion, or end its conversation with a turn of the assistant whose weight is not 0."
                )
            answers += references
        prompts = prompting.prompts(readers)
        completions = prompting.encode_completions(prompts, answers)

        records = []
        for row, prompt, answer, completion in zip(rows, prompts, answers, completions, strict=True):
            is_good = cell_truth(row, columns.named[VERDICT])
            length = prompting.counted_length(len(prompt.ids), len(completion))
            if not keep_long_row(row, length, prompting.max_length, prompting.data, tally):
                continue
            tally["labelled good" if is_good else "labelled bad"] += 1
            prompt_ids, completion_ids = prompting.cut(prompt.ids, completion)
            records.append(
                {
                    "prompt": prompt_ids,
                    "completion": completion_ids,
                    "is_good": is_good,
                    "row": row.number,
                    "weight": columns.weight(row) * weight_of(answer),
                    "length": prompting.packed_length(len(prompt_ids), len(completion_ids)),
                }
            )
        return records

    def show(self, record: Record) -> str:
        spell = self.prompting.tokenizer.spell
        verdict = "good" if record["is_good"] else "bad"
        return f"{spell(record['prompt'])}⟦{spell(record['completion'])}⟧ is {verdict}"

    def spell(self, record: Record) -> list[SpeltExample]:
        spell = self.prompting.tokenizer.spell
        whole = spell(np.concatenate([record["prompt"], record["completion"]]))
        completion = [spell(record["completion"])]
        return [SpeltExample(whole, completion) if record["is_good"] else SpeltExample(whole, [], completion)]


@dataclass(frozen=True, kw_only=True)
class LabelledCompletions:
    """The objective and its evaluation."""

    prompting: Prompting
    loss: Loss
    eval_loss: Loss

    def prepare(self, state: State, draw: Draw) -> Round:
        reference_point = self._reference_point(state.models, [draw.records], draw.buckets)
        return Round(self.pack(draw, reference_point), metrics={"kl": reference_point})

    def pack(self, draw: Draw, reference_point: float = 0.0) -> list[Update]:
        examples = [self._example(record, record["weight"], reference_point) for record in draw.records]
        batches = pack(examples, draw.buckets, draw.key)
        return [Update([(self.loss, batch) for batch in batches], {PREFERENCE_LOSS: 1.0})]

    def evaluate(self, models: Models, dataset: Dataset, buckets: LengthBuckets) -> Evaluation:
        """The reference point is that of all the rows, so that eval.batch_size changes nothing."""
        reference_point = self._reference_point(models, dataset.batches(buckets.examples), buckets)
        batches = (
            (self.eval_loss, batch)
            for records in dataset.batches(buckets.examples)
            for batch in pack([self._example(record, 1.0, reference_point) for record in records], buckets)
        )
        terms = means(measure(batches, models))
        mean_loss = terms.pop(PREFERENCE_LOSS)
        return Evaluation({"loss": mean_loss, **terms, "kl": reference_point, "examples": len(dataset)})

    def _example(self, record: Record, weight: float, reference_point: float) -> Example:
        example = self.prompting.example(record["prompt"], record["completion"])
        values = {"weight": weight, "is_good": float(record["is_good"]), "reference_point": reference_point}
        return replace(example, values=values)

    def _reference_point(self, models: Models, batches: Iterable[Sequence[Record]], buckets: LengthBuckets) -> float:
        """The paper's estimate of the KL from the starting model: the mean log-ratio of mismatched pairs, or else 0."""
        packed = ((mean_log_ratio, batch) for batch in self._mismatched(batches, buckets))
        return max(0.0, means(measure(packed, models)).get("log_ratio", 0.0))

    def _mismatched(self, batches: Iterable[Sequence[Record]], buckets: LengthBuckets) -> Iterator[Batch]:
        """Each prompt with the completion of the row before it, and the first with that of the last."""

        def packed(pairs: Iterable[tuple[Record, Record]]) -> list[Batch]:
            cut = [self.prompting.cut(asked["prompt"], before["completion"]) for before, asked in pairs]
            examples = [replace(self.prompting.example(*ids), values={"weight": 1.0}) for ids in cut]
            return pack(examples, buckets.holding(examples))

        first = None
        pairs: list[tuple[Record, Record]] = []
        latest: list[Record] = []
        for records in batches:
            yield from packed(pairs)
            first = first or records[0]
            pairs = list(pairwise([*latest, *records]))
            latest = [records[-1]]
        if first is not None and first is not latest[0]:
            yield from packed([*pairs, (latest[0], first)])
