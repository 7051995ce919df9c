"""A rollout: the episodes that were played for some prompts, with their rewards.

`score_episodes` makes one. A method in `methods.py` then turns it into advantages. Every array here that has an entry
for each token has the model's own tokens alone, so no method needs to know of tools.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from burnish.data import conversation
from burnish.data.tokenizer import Ids
from burnish.rl.episode import Episode, ToolUse
from burnish.rl.rewards import Completions, Reward, total_rewards
from burnish.rl.toolbox import FAILURES
from burnish.training.state import Metrics, Sample

Rewards = Float[np.ndarray, "prompt sample"]
ByToken = Float[np.ndarray, "completion time"]


class Completion(NamedTuple):
    """An episode that has been scored."""

    episode: Episode
    reward: float
    """The weighted sum of the rewards that gave a number, or NaN if none did."""
    rewards_by_name: Mapping[str, float]
    token_rewards: np.ndarray | None = None
    """The part of the reward that was given token by token."""
    notes: Mapping[str, Any] = {}
    """What reward functions have asked to have logged beside it."""


@dataclass(frozen=True)
class Rollout:
    groups: Sequence[Sequence[Completion]]
    """The completions of each prompt."""
    logged: Metrics = field(default_factory=dict)
    """Each reward's time, its count of truncated inputs, and its own figures."""

    @staticmethod
    def join(rollouts: Sequence["Rollout"]) -> "Rollout":
        return Rollout([group for rollout in rollouts for group in rollout.groups])

    def first_samples(self, count: int) -> "Rollout":
        """The same rollout with only so many completions of each prompt, which leaves out a greedy one."""
        return Rollout([group[:count] for group in self.groups], self.logged)

    @property
    def completions(self) -> list[Completion]:
        """All of them, group after group. Every array with an entry for each completion has this order."""
        return [completion for group in self.groups for completion in group]

    @property
    def episodes(self) -> list[Episode]:
        return [completion.episode for completion in self.completions]

    @property
    def rewards(self) -> Rewards:
        return np.array([[completion.reward for completion in group] for group in self.groups])

    @property
    def lengths(self) -> np.ndarray:
        return np.array([len(episode.own_ids) for episode in self.episodes])

    @property
    def has_token_rewards(self) -> bool:
        return any(completion.token_rewards is not None for completion in self.completions)

    def token_rewards(self, width: int) -> ByToken:
        """A reward for a whole completion falls on its last token. A completion with no reward has a row of NaN."""
        rewards = np.zeros((self.rewards.size, width))
        for row, completion, length in zip(rewards, self.completions, self.lengths, strict=True):
            if completion.token_rewards is not None:
                row[:length] = completion.token_rewards
            row[length - 1] += completion.reward - row.sum()
        is_unscored = np.isnan(self.rewards).reshape(-1, 1)
        return np.where(is_unscored, np.nan, rewards)

    def log_probs(self, width: int) -> ByToken:
        return np.stack([np.pad(episode.log_probs, (0, width - len(episode.log_probs))) for episode in self.episodes])

    def id_pairs(self) -> list[tuple[Ids, Ids]]:
        """For each completion, the ids of its prompt and those that follow."""
        return [(episode.prompt.ids, episode.ids) for episode in self.episodes]

    def metrics(self) -> Metrics:
        completions = self.completions
        episodes = self.episodes
        metrics = {"reward": _mean_reward(self.rewards)}
        for name in completions[0].rewards_by_name:
            rewards = np.array([completion.rewards_by_name[name] for completion in completions])
            metrics[f"reward/{name}"] = _mean_reward(rewards)
        return metrics | {
            "unscored": int(np.isnan(self.rewards).sum()),
            "completion_length": float(np.mean(self.lengths)),
            "ended": float(np.mean([episode.ended for episode in episodes])),
            "distinct_pairs": _share_of_distinct_bigrams(episodes),
            **_tool_metrics([episode.tool_use for episode in episodes if episode.tool_use is not None]),
            **self.logged,
        }

    def samples(self) -> list[Sample]:
        """The completions as samples.jsonl has them."""
        samples = []
        for episode, reward, _, _, notes in self.completions:
            sample = {"prompt": conversation.text_or_messages(episode.prompt.raw), **episode.described()}
            sample["reward"] = reward
            if notes:
                sample["notes"] = notes
            samples.append(sample)
        return samples


def score_episodes(completions: Completions, rewards: Sequence[Reward]) -> Rollout:
    """Calls each reward once, on all the completions."""
    scored = total_rewards(rewards, completions)
    flat = [
        Completion(
            episode=episode,
            reward=float(scored.total[index]),
            rewards_by_name={name: float(values[index]) for name, values in scored.by_name.items()},
            token_rewards=scored.by_token.get(index),
            notes={name: values[index] for name, values in scored.notes.items()},
        )
        for index, episode in enumerate(completions.episodes)
    ]
    size = completions.group_size
    return Rollout([flat[start : start + size] for start in range(0, len(flat), size)], scored.logged)


def masked_mean(values: np.ndarray, axis: int | None = None) -> np.ndarray:
    """The mean of the values that are not NaN, and 0 if there are none."""
    count = np.sum(~np.isnan(values), axis)
    return np.nansum(values, axis) / np.maximum(count, 1)


def _mean_reward(rewards: np.ndarray) -> float:
    if np.isnan(rewards).all():
        return np.nan  # Among negative rewards, a zero would look like the best.
    return float(masked_mean(rewards))


def _share_of_distinct_bigrams(episodes: Sequence[Episode]) -> float:
    bigrams = [bigram for episode in episodes for bigram in pairwise(episode.own_ids.tolist())]
    if not bigrams:
        return 1.0
    return len(set(bigrams)) / len(bigrams)


def _tool_metrics(uses: Sequence[ToolUse]) -> Metrics:
    if not uses:
        return {}
    calls = sum(use.calls for use in uses)
    failures = [failure for use in uses for failure in use.failures]
    turns = sum(turn["role"] == "assistant" for use in uses for turn in use.turns)
    return {
        "turns": turns / len(uses),
        "tool_calls": calls / len(uses),
        "tool_failures": len(failures) / max(calls, 1),
        **{f"tool_failures/{failure}": failures.count(failure) for failure in FAILURES},
    }
