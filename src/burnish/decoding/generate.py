"""`Decoder`, which turns prompts into completions.

It pads the prompts to one of a few shapes, and hands them to `token_loop.py` or to `beam.py`. Both drive the model
through the compiled programs of `steps.py`. No gradient passes through any of it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import ArrayLike, Int, UInt32

from burnish.data.tokenizer import Ids, Tokenizer
from burnish.decoding.beam import Beam, search
from burnish.decoding.constraints import Constraints
from burnish.decoding.generation_config import GenerationConfig
from burnish.decoding.sampling import Sampling
from burnish.decoding.settings import DecodeSettings
from burnish.decoding.steps import for_decoding, padded_width
from burnish.decoding.stop import StopTexts
from burnish.decoding.token_loop import Generation, Replier, TokenLoop
from burnish.errors import BurnishError
from burnish.mesh.layout import ways
from burnish.models.model import LanguageModel
from burnish.transformer.body import Transformer

# Shorter prompts are padded to this, so that they share one compiled program.
_NARROWEST_PROMPTS = 8
_WIDEST_COARSE = 128
_NOTHING_STATED = GenerationConfig()
_UNCONSTRAINED = Constraints()
_NO_STOP = StopTexts()


@dataclass(frozen=True)
class Decoder:
    """A way to decode. With neither `sampling` nor `beam`, it is greedy."""

    max_new_tokens: int
    end_ids: tuple[int, ...]
    sampling: Sampling | None = None
    beam: Beam | None = None
    constraints: Constraints = _UNCONSTRAINED
    stop: StopTexts = _NO_STOP

    @staticmethod
    def of(settings: DecodeSettings, tokenizer: Tokenizer, stated: GenerationConfig = _NOTHING_STATED) -> "Decoder":
        """Of `stated`, it takes what [decode] has no key for. The rest is in the settings already."""
        assert settings.max_new_tokens is not None
        penalty = settings.repetition_penalty
        sampling = None
        beam = None
        if settings.strategy == "sample":
            sampling = Sampling(settings.temperature, settings.top_k, settings.top_p, settings.min_p, penalty)
            # A sample that runs into the limit gets no end token, which reward tuning would take for its own choice.
            constraints = Constraints(first_id=stated.first_id, repetition_penalty=penalty)
        else:
            constraints = Constraints(
                first_id=stated.first_id,
                last_ids=stated.last_ids,
                min_new_tokens=settings.min_new_tokens or 0,
                no_repeat_ngram_size=settings.no_repeat_ngram_size or 0,
                repetition_penalty=penalty,
            )
        if settings.strategy == "beam":
            beam = Beam(settings.beams, settings.length_penalty, stated.early_stopping)
        stop = StopTexts(tuple(settings.stop), tokenizer.spell)
        return Decoder(settings.max_new_tokens, tokenizer.end_ids, sampling, beam, constraints, stop)

    def __call__(
        self,
        model: LanguageModel,
        prompts: Sequence[Ids],
        keys: UInt32[np.ndarray, "prompt sample"],
        greedy: ArrayLike = False,
        capacity: int | None = None,
        replier: Replier | None = None,
        watch: Callable[[Ids], None] | None = None,
    ) -> Generation:
        """One completion for each random key, those of one prompt side by side. A prompt is read once for all of them.

        `greedy` marks the samples of each prompt that take the likeliest token instead. Empty prompts are added up to
        `capacity`, so that a short batch needs no compilation of its own. Beam search gives each key of a prompt
        the one best completion, and takes no `replier` and no `watch`.
        """
        prompt_count, samples = keys.shape
        padded_count = max(capacity or 0, prompt_count)
        padded_count += -padded_count % ways("batch")  # Each device gets as many prompts.
        ids, lengths = self._pad(prompts, padded_count, model.body)
        padding = ((0, padded_count - prompt_count), (0, 0))
        padded_keys = np.pad(keys, padding)
        is_greedy = np.pad(np.broadcast_to(greedy, keys.shape), padding)

        if model.body.encoder is None:
            context = self.constraints.context(ids, lengths)
        else:
            context = self.constraints.context(np.full_like(ids[:, :1], model.body.start_id), np.ones_like(lengths))

        flat_model = for_decoding(model)
        if self.beam is None:
            loop = TokenLoop(
                max_new_tokens=self.max_new_tokens,
                end_ids=self.end_ids,
                sampling=self.sampling,
                constraints=self.constraints,
                stop=self.stop,
                replier=replier,
                watch=watch,
            )
            generation = loop(flat_model, ids, lengths, context, padded_keys.ravel(), is_greedy.ravel())
        else:
            assert replier is None
            best = search(
                self.beam, self.constraints, self.max_new_tokens, self.end_ids, flat_model, ids, lengths, context
            )
            generation = Generation(*(array.repeat(samples, axis=0) for array in self._stopped(*best)))
        if self.constraints.last_ids:  # An end token in the last place was not the model's choice.
            generation = generation._replace(ended=generation.ended & (generation.lengths < self.max_new_tokens))
        return Generation(*(array[: prompt_count * samples] for array in generation))

    def _stopped(self, ids: np.ndarray, lengths: np.ndarray, log_probs: np.ndarray, ended: np.ndarray) -> Generation:
        """Beam search knows nothing of stop texts, so its best completions are cut at them afterwards."""
        lengths = lengths.copy()
        ended = ended.copy()
        for row in range(len(ids)) if self.stop.texts else ():
            if length := self.stop.first_length(ids[row, : lengths[row]]):
                lengths[row] = length
                ended[row] = True
        drawn = np.arange(ids.shape[1]) < lengths[:, None]
        return Generation(np.where(drawn, ids, 0), lengths, log_probs, ended, drawn)

    def _pad(
        self, prompts: Sequence[Ids], padded_count: int, body: Transformer
    ) -> tuple[Int[np.ndarray, "prompt time"], Int[np.ndarray, " prompt"]]:
        """The prompts as one array, padded on the right, and their lengths. The rows that are added have length 0."""
        lengths = np.array([len(prompt) for prompt in prompts], np.int32)
        max_length = body.max_length
        # An encoder has positions of its own, so its prompt need leave none for the completion.
        room = max_length - self.max_new_tokens if body.encoder is None else max_length
        if lengths.min() < 1 or lengths.max() > room:
            raise BurnishError(
                f"A prompt needs between 1 and {room} tokens, to leave {self.max_new_tokens} of the model's "
                f"{max_length} positions for its completion, but got {lengths.min()} to {lengths.max()}."
            )
        width = padded_width(int(lengths.max()), _NARROWEST_PROMPTS, _WIDEST_COARSE)
        ids = np.zeros((padded_count, min(width, room)), np.int32)
        for index, prompt in enumerate(prompts):
            ids[index, : len(prompt)] = prompt
        return ids, np.pad(lengths, (0, padded_count - len(prompts)))
