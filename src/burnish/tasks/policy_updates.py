"""Turns a scored rollout into the updates of a round of reward tuning, for any method in `rl/methods.py`.

The method gives the advantages and the loss. This file makes examples of the samples, lets those of one prompt share
its tokens, packs them into micro-batches, and adds the likelihood of the references where policy.mle_weight asks.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from burnish.data.dataset import Record
from burnish.data.packing import Batch, Example, pack, sharing
from burnish.data.tokenizer import Ids
from burnish.models.model import Model
from burnish.rl.episode import Episode
from burnish.rl.methods import Experience, MethodConfig, baseline_metrics
from burnish.rl.policy_loss import scored_log_probs
from burnish.rl.rollout import ByToken, Rollout
from burnish.tasks.continuation import likelihood
from burnish.tasks.prompting import Prompting
from burnish.tasks.task import Draw
from burnish.training.state import MODEL, Loss, Round, State, Update
from burnish.weights import Flat, changed

# The samples that share a prompt have at most this many tokens together, or twice the prompt's if that is more.
# More would make rows so wide that attention costs more than the sharing saves.
_SHARED_TOKENS = 192


class _Sample(NamedTuple):
    group: int
    """The index of its record."""
    prompt: Ids
    example: Example
    is_left_out: bool = False
    """Whether it was cut, and policy.drop_cut gives it no loss."""


def _weight_of(samples: Sequence[_Sample]) -> float:
    return sum(float(sample.example.per_token["weights"].sum()) for sample in samples)


def episode_example(
    prompting: Prompting, episode: Episode, by_sequence: bool = False, **per_own_token: np.ndarray | float
) -> Example:
    """Only the tokens that the model chose have weights. With `by_sequence`, those add up to 1."""
    weights = prompting.chosen_tokens(episode.ids) * episode.drawn
    if by_sequence:
        weights /= max(1, weights.sum())
    per_token = {name: np.zeros(len(episode.ids)) for name in per_own_token}
    for name, values in per_own_token.items():
        per_token[name][episode.drawn] = values
    return prompting.example(episode.prompt.ids, episode.ids, weights, **per_token)


class PolicyUpdates:
    def __init__(self, config: MethodConfig, prompting: Prompting) -> None:
        self._config = config
        self._policy = config.policy
        self._prompting = prompting
        self._method = config.policy.entry
        self._loss = self._method.loss(config)
        self._group_size = config.policy.samples_per_prompt
        # An encoder reads the prompt apart from the completions, and a method's own minibatches part a group.
        can_share = not prompting.has_encoder and self._method.minibatches is None
        self._most_sharers = self._group_size if can_share else 1

    def round(self, state: State, draw: Draw, rollout: Rollout) -> Round:
        """The rollout has the samples of each drawn record, and its greedy completion if the method decodes one."""
        method = self._method
        episodes = rollout.first_samples(self._group_size).episodes

        def pack_samples(per_token: Mapping[str, ByToken]) -> list[Batch]:
            examples = [sample.example for sample in self._samples(episodes, per_token)]
            return pack(examples, draw.buckets.holding(examples))

        experience = Experience(rollout=rollout, carry=state.carry, models=state.models, pack=pack_samples)
        estimates = method.advantages(self._config, experience)
        samples = self._samples(episodes, estimates.per_token)

        if method.minibatches is None:
            updates = self._epochs(state.models[MODEL], samples, draw)
        else:
            minibatches = method.minibatches(self._config.ppo, np.arange(len(samples)), draw.key)
            updates = [self._minibatch_update([samples[index] for index in indices], draw) for indices in minibatches]
        return Round(updates, estimates.carry, estimates.metrics | baseline_metrics(method, rollout.rewards))

    def pack_longest(self, draw: Draw) -> list[Update]:
        """One update as it would be if every sample ran to the limit. Only its shapes mean anything."""
        longest = np.zeros(self._config.max_new_tokens, np.int32)
        groups = self._dealt_groups(draw)[0]
        samples = []
        for group in groups:
            prompt = draw.records[group]["prompt"]
            example = self._prompting.example(prompt, longest, advantages=1.0, returns=0.0, log_probs=0.0)
            samples += [_Sample(group, prompt, example)] * self._group_size
        return [self._update(samples[: self._config.ppo.minibatch_size], groups, draw)]

    def packed_lengths(self, lengths: np.ndarray) -> np.ndarray:
        """A record's length allows for one sample. Further ones that share its prompt add their own tokens."""
        shared_lengths = lengths - self._config.max_new_tokens
        return shared_lengths + self._room_for_sharers(shared_lengths)

    def _samples(self, episodes: Sequence[Episode], per_token: Mapping[str, ByToken]) -> list[_Sample]:
        """One for each episode whose arrays are not NaN."""
        samples = []
        for index, episode in enumerate(episodes):
            arrays = {name: values[index, : len(episode.own_ids)] for name, values in per_token.items()}
            if any(np.isnan(array[0]) for array in arrays.values()):
                continue
            example = episode_example(self._prompting, episode, self._policy.reduction == "sequence", **arrays)
            is_left_out = self._policy.drop_cut and not episode.ended
            samples.append(_Sample(index // self._group_size, episode.prompt.ids, example, is_left_out))
        return samples

    # From samples to updates

    def _epochs(self, model: Model, samples: Sequence[_Sample], draw: Draw) -> list[Update]:
        updates = []
        for groups in self._dealt_groups(draw):
            update = self._update([sample for sample in samples if sample.group in groups], groups, draw)
            if self._policy.clips:
                update = self._with_old_log_probs(update, Flat.of(model))
            updates.append(update)
        return updates * self._policy.epochs

    def _dealt_groups(self, draw: Draw) -> list[list[int]]:
        """The groups of each minibatch. The short last round of an epoch may have too few for all."""
        dealt = np.array_split(np.arange(len(draw.records)), self._policy.minibatches)
        return [groups.tolist() for groups in dealt if len(groups) > 0]

    def _with_old_log_probs(self, update: Update, model: Flat) -> Update:
        """They are scored as the loss will score them, so that each ratio of a round's first update is exactly 1."""
        batches = []
        for loss, batch in update.batches:
            if loss is self._loss:
                log_probs = np.asarray(scored_log_probs(self._config.sampling, model, batch))
                batch = changed(batch, per_token=batch.per_token | {"log_probs": log_probs})
            batches.append((loss, batch))
        return replace(update, batches=batches)

    def _minibatch_update(self, samples: Sequence[_Sample], draw: Draw) -> Update:
        return self._update(samples, sorted({sample.group for sample in samples}), draw)

    def _update(self, samples: Sequence[_Sample], groups: Sequence[int], draw: Draw) -> Update:
        """(1 - w) * the method's loss on the samples + w * the likelihood loss on their groups' references."""
        mle_weight = self._policy.mle_weight
        batches: list[tuple[Loss, Any]] = []
        if mle_weight < 1:
            batches += [(self._loss, batch) for batch in self._pack_samples(samples, draw)]
        if mle_weight > 0:
            records: list[Record] = [draw.records[group] for group in groups]
            references = [self._prompting.example(record["prompt"], record["reference"]) for record in records]
            batches += [(likelihood, batch) for batch in pack(references, draw.buckets)]

        coefficients = {"policy_loss": 1 - mle_weight, "likelihood_loss": mle_weight}
        if self._method.has_value_head:
            coefficients["value_loss"] = (1 - mle_weight) * self._config.ppo.value_weight
        return Update(batches, coefficients)

    def _pack_samples(self, samples: Sequence[_Sample], draw: Draw) -> list[Batch]:
        """Each token's "divisor" is its share of what the update's loss is divided by."""
        computed = self._with_a_gradient([sample for sample in samples if not sample.is_left_out])
        examples = list(self._share_prompts(computed))
        # An example has a segment for its shared prompt, and one for each sample.
        segmented = replace(draw.buckets.holding(examples), segments=self._most_sharers + 1)
        scale = np.float32(self._divisor(samples) / (_weight_of(computed) or 1))
        return [
            changed(batch, per_token=batch.per_token | {"divisor": scale * batch.per_token["weights"]})
            for batch in pack(examples, segmented)
        ]

    def _divisor(self, samples: Sequence[_Sample]) -> float:
        """A sample that is left out has no tokens, but still counts among the completions, as it does in TRL."""
        if self._policy.reduction == "token":
            return _weight_of([sample for sample in samples if not sample.is_left_out])
        if self._policy.reduction == "sequence":
            return sum(_weight_of([sample]) > 0 for sample in samples)
        return len(samples) * self._config.max_new_tokens

    def _with_a_gradient(self, samples: Sequence[_Sample]) -> Sequence[_Sample]:
        """Without a penalty, a bonus or a value head, an advantage of zero gives no gradient, and need not be computed.

        If that leaves no sample, one stays, so that the optimizer takes its step as ever.
        """
        if self._policy.kl_weight or self._policy.entropy_weight or self._method.has_value_head:
            return samples
        return [sample for sample in samples if sample.example.per_token["advantages"].any()] or samples[:1]

    # Sharing prompts

    def _share_prompts(self, samples: Sequence[_Sample]) -> Iterator[Example]:
        """Joins the samples of one prompt, so that the model reads the prompt once for several of them."""
        if self._most_sharers == 1:
            yield from (sample.example for sample in samples)
            return
        # An environment may have told the samples of one group different things.
        for _, alike in groupby(samples, key=lambda sample: (sample.group, sample.prompt.tobytes())):
            first, *others = alike
            shared_length = len(first.prompt) - 1  # The prompt's last token predicts a target, so each has its own.
            room = self._room_for_sharers(shared_length)
            sharers = [first.example]
            for sample in others:
                if sum(len(example.ids) - shared_length for example in [*sharers, sample.example]) > room:
                    yield sharing(sharers, shared_length)
                    sharers = []
                sharers.append(sample.example)
            yield sharing(sharers, shared_length)

    def _room_for_sharers(self, shared_length: Any) -> Any:
        """The tokens that may follow one reading of a prompt of this length, or of each in an array of lengths."""
        longest = self._config.max_new_tokens
        return np.clip(np.maximum(2 * shared_length, _SHARED_TOKENS), longest, self._most_sharers * longest)
