"""Generates the completions of prompts, for prediction and for evaluation. Every task that writes text uses it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from burnish.data.columns import Columns
from burnish.data.dataset import Dataset, Record, keep_long_row
from burnish.data.packing import power_of_two
from burnish.data.table import Row, Tally
from burnish.data.tokenizer import Ids
from burnish.data.unused import count_unused
from burnish.decoding.generate import Decoder
from burnish.models.model import Model
from burnish.noise import fold
from burnish.tasks.prompting import PROMPT_FORMS, Prompting
from burnish.tasks.settings import TaskSettings
from burnish.tasks.task import Prediction, Predictor
from burnish.training.state import Sample

_PROMPTS_PREVIEWED = 4
_TOKENS_PREVIEWED = 64
_RECORDS_SURVEYED = 64


def row_keys(seed: int, start: int, rows: int, samples: int = 1) -> np.ndarray:
    """Sampling keys [row, sample] that depend on a row's place in its file, and not on the batch or the step."""
    places = np.arange(start, start + rows)
    return fold(seed, "rows", places[:, None], np.arange(samples)[None, :])


def capacity_for(rows: int, start: int, batch_size: int) -> int:
    """Each size of batch is compiled. So a last one is padded like those before, and a first to a power of two."""
    return batch_size if start > 0 else min(batch_size, power_of_two(rows))


def finish_of(ended: bool) -> str:
    return "stop" if ended else "length"


class Completion(NamedTuple):
    text: str
    ended: bool
    """False if it ran into `max_new_tokens`."""
    opened: str = ""
    """The tag with which a thought was begun for the model, if `text` never ends it."""


@dataclass(frozen=True)
class Completer:
    """Writes one completion for each prompt."""

    settings: TaskSettings
    prompting: Prompting
    decoder: Decoder

    @property
    def prompt_room(self) -> int:
        return self.prompting.prompt_room(self.decoder.max_new_tokens)

    def complete(self, model: Model, prompts: Sequence[Ids], start: int) -> list[Completion]:
        """The completions of one batch of prompts, which are cut to fit. `start` counts the prompts before these."""
        room = self.prompt_room
        prompts = [self.prompting.cut_prompt(prompt, room) for prompt in prompts]
        keys = row_keys(self.settings.seed, start, len(prompts))
        capacity = capacity_for(len(prompts), start, self.settings.eval.batch_size)
        generation = self.decoder(model, prompts, keys, capacity=capacity)
        all_ids = generation.completions()
        texts = self.prompting.texts_of(all_ids, self.decoder)
        opened = map(self.prompting.thought_opened, prompts, all_ids)
        return list(map(Completion, texts, generation.ended.tolist(), opened))

    def predict(
        self, model: Model, batches: Iterable[Sequence[Row]], columns: Columns, tally: Tally
    ) -> Iterator[Prediction]:
        start = 0
        for rows in batches:
            room = self.prompt_room
            count_unused(rows, columns, tally, only_parts_of_prompt=True)
            readers = self.prompting.readers(rows, columns, tally)
            prompts = [prompt.ids for prompt in self.prompting.prompts(readers)]
            for row, prompt in zip(rows, prompts, strict=True):
                # Every row needs its prediction, so a long one is only counted or refused.
                keep_long_row(row, len(prompt), room, self.settings.data, tally)
            for completion in self.complete(model, prompts, start):
                yield {"completion": completion.text, "finish": finish_of(completion.ended)}
            start += len(rows)

    def preview(self, prompt_of: Callable[[Record], Ids], model: Model, dataset: Dataset) -> list[Sample]:
        """What the model writes for the first few records, for the report. It is empty if there is no room to write."""
        new_tokens = min(self.decoder.max_new_tokens, _TOKENS_PREVIEWED)
        if self.prompting.counted_length(1, new_tokens) > self.prompting.max_length:
            return []
        briefly = replace(self, decoder=replace(self.decoder, max_new_tokens=new_tokens))
        records = next(iter(dataset.batches(_RECORDS_SURVEYED)))
        distinct = {tuple(prompt.tolist()): prompt for prompt in map(prompt_of, records)}
        prompts = list(distinct.values())[: min(_PROMPTS_PREVIEWED, self.settings.eval.batch_size)]
        completions = briefly.complete(model, prompts, start=0)
        return [
            {"prompt": self.prompting.tokenizer.spell(prompt), "completion": completion.text}
            for prompt, completion in zip(prompts, completions, strict=True)
        ]

    def as_predictor(self) -> Predictor:
        return Predictor(forms=PROMPT_FORMS, predict=self.predict, usage=self.prompting.usage)
