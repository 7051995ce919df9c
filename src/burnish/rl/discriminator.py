"""A learnt reward, as in SeqGAN (Yu et al. 2017): a copy of the starting model learns to tell real text from samples.

It reads from left to right, and after each token gives the logit that the text so far is real.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from burnish.data.packing import Batch, Example, Ladder, pack, unpack_tokens
from burnish.data.table import Row
from burnish.data.tokenizer import Ids
from burnish.losses import Weighted, sigmoid_cross_entropy
from burnish.models.model import Model, TokenHead, outputs
from burnish.nn.primitives import Linear
from burnish.rl.rewards import Completions, Scores
from burnish.training.state import Models, Update

DISCRIMINATOR = "discriminator"

Pairs = Sequence[tuple[Ids, Ids]]


def discriminator_of(start: Model) -> Model[TokenHead]:
    return Model(start.body, TokenHead(Linear(DISCRIMINATOR, start.body.width, 1, ("embed", None), 0.0)))


@dataclass(frozen=True)
class Discriminator:
    example: Callable[..., Example]
    """Makes the example in which a completion follows a prompt."""
    longest: int
    """The most tokens in a sample. Real texts are cut to it, or their length would give them away."""
    memory: int = 0
    on_devices: bool = True

    def check(self, rows: Sequence[Row]) -> None:
        return

    def __call__(self, completions: Completions) -> Scores:
        model, pairs = (
            completions.models[DISCRIMINATOR],
            list(zip(completions.prompt_ids, completions.ids, strict=True)),
        )
        assert completions.ladder is not None
        batches = pack(self._examples(pairs, real=False), completions.ladder)
        logits = unpack_tokens(batches, [outputs(model, batch) for batch in batches])
        return Scores([own[-len(ids) :, 0] / self.longest for own, ids in zip(logits, completions.ids, strict=True)])

    def update(self, real: Pairs, sampled: Pairs, ladder: Ladder) -> Update:
        real = [(prompt, completion[: self.longest]) for prompt, completion in real]
        batches = pack(self._examples(real, real=True) + self._examples(sampled, real=False), ladder)
        return Update(
            [(_loss, batch) for batch in batches],
            {"real_loss": 1.0, "sampled_loss": 1.0},
            DISCRIMINATOR,
            prefix=DISCRIMINATOR,
        )

    def _examples(self, pairs: Pairs, real: bool) -> list[Example]:
        examples = []
        for prompt, completion in pairs:
            # A position that predicts a token has read only those before it, so one is added and the first is left out.
            ids = np.append(completion, np.int32(0))
            examples.append(self.example(prompt, ids, np.arange(len(ids)) > 0, real=float(real)))
        return examples


def _loss(models: Models, batch: Batch) -> dict[str, Weighted]:
    logits, read, real = models[DISCRIMINATOR](batch)[..., 0], batch.per_token["weights"], batch.per_token["real"]
    losses = sigmoid_cross_entropy(logits, real, reduction="none").total
    return {
        "real_loss": Weighted.where(read * real, losses),
        "sampled_loss": Weighted.where(read * (1 - real), losses),
        "accuracy": Weighted.where(read, jnp.equal(logits > 0, real > 0)),
    }
