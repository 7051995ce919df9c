"""What a reward is, and how several are called, checked and added up.

Each kind of reward is a `Scorer` in a file of its own, and `reward_kinds.py` builds them from the recipe.
"""

import math
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Float

from burnish.data.conversation import Prompt
from burnish.data.packing import LengthBuckets
from burnish.data.table import Row
from burnish.data.thoughts import split_thought
from burnish.data.tokenizer import Ids
from burnish.errors import BurnishError, brief, listing
from burnish.mesh import hosts
from burnish.rl.episode import Episode
from burnish.training.state import Metrics, Models

_LARGEST_TOTAL = float(np.finfo(np.float32).max)


class TrainerState(NamedTuple):
    """How far the run is, under the names that TRL's rewards read."""

    global_step: int = sys.maxsize
    max_steps: int = sys.maxsize
    """Evaluation keeps the defaults, so that it always scores as at the end of a run, and its figures compare."""


@dataclass(frozen=True)
class Completions:
    """What a reward scores. Each sequence has one entry for each completion."""

    prompts: Sequence[Prompt]
    texts: Sequence[str]
    rows: Sequence[Row]
    references: Sequence[Sequence[str]] = ()
    prompt_ids: Sequence[Ids] = ()
    ids: Sequence[Ids] = ()
    """The model's own tokens. They include the end token, if one came."""
    episodes: Sequence[Episode] = ()
    spell: Callable[[Ids], str] = str
    """Gives the text of some ids, special tokens included."""
    models: Models = field(default_factory=dict)
    """The run's models, among which a learnt reward finds its own."""
    buckets: LengthBuckets | None = None
    """The run's shapes. A reward that runs a model keeps to their budget, which is what fits in memory."""
    group_size: int = 1
    """So many completions in a row have the same prompt."""
    trainer_state: TrainerState = field(default_factory=TrainerState)

    @staticmethod
    def of(episodes: Sequence[Episode], **others: Any) -> "Completions":
        prompts = [episode.prompt for episode in episodes]
        return Completions(
            prompts=[prompt.raw for prompt in prompts],
            texts=[episode.text for episode in episodes],
            rows=[prompt.row for prompt in prompts],
            references=[prompt.references for prompt in prompts],
            prompt_ids=[prompt.ids for prompt in prompts],
            ids=[episode.own_ids for episode in episodes],
            episodes=episodes,
            **others,
        )

    @property
    def whole_texts(self) -> list[str]:
        """The texts, each after the tag of any thought that its prompt began and that it never ends."""
        return [episode.opened + episode.text for episode in self.episodes] or list(self.texts)

    @property
    def answers(self) -> list[str]:
        """The texts without their thoughts."""
        return [answer for _, answer in map(split_thought, self.whole_texts)]

    @property
    def environments(self) -> list[Any]:
        return [episode.tool_use and episode.tool_use.environment for episode in self.episodes]

    def own_share(self) -> "Completions":
        """The whole groups that this host scores."""
        groups = hosts.own_share(len(self.texts) // self.group_size)
        share = slice(groups.start * self.group_size, groups.stop * self.group_size)
        return replace(
            self,
            prompts=self.prompts[share],
            texts=self.texts[share],
            rows=self.rows[share],
            references=self.references[share],
            prompt_ids=self.prompt_ids[share],
            ids=self.ids[share],
            episodes=self.episodes[share],
        )


class Scores(NamedTuple):
    values: Any
    """For each completion a number, None, or a number for each of its tokens. They have not been checked yet."""
    truncated: int = 0
    """How many inputs had to be cut to be scored."""
    figures: dict[str, list[float]] = {}
    """By name, what a function has asked to have logged."""
    notes: dict[str, list[Any]] = {}
    """By name, what it has asked to have logged beside each completion."""


class Scorer(Protocol):
    @property
    def model_bytes(self) -> int:
        """The size, on each device, of any model that it keeps."""

    @property
    def runs_on_mesh(self) -> bool:
        """Whether the mesh splits its work. Otherwise each host calls it on its own share of the completions."""

    def check(self, rows: Sequence[Row]) -> None:
        """Refuses, before training, rows that could not be scored."""

    def __call__(self, completions: Completions) -> Scores: ...


@dataclass(frozen=True)
class Reward:
    name: str
    weight: float
    scorer: Scorer


@dataclass(frozen=True)
class TotalRewards:
    total: Float[np.ndarray, " completion"]
    """The weighted sum of the rewards that gave a number, and NaN where none did."""
    by_name: Mapping[str, Float[np.ndarray, " completion"]]
    """Each reward before its weight."""
    by_token: Mapping[int, Float[np.ndarray, " token"]]
    """By a completion's index, the part of its total that was given token by token."""
    logged: Metrics
    """Each reward's time, its count of truncated inputs, and its own figures."""
    notes: Mapping[str, Sequence[Any]]


def total_rewards(rewards: Sequence[Reward], completions: Completions) -> TotalRewards:
    by_name = {}
    by_token: dict[int, np.ndarray] = {}
    logged = {}
    notes: dict[str, list[Any]] = {}
    for reward in rewards:
        started = time.monotonic()
        if reward.scorer.runs_on_mesh:
            scores = _call(reward, completions)
        else:
            scores = _call_on_each_host(reward, completions)

        by_name[reward.name] = np.array([value.sum() for value in scores.values])
        for index, value in enumerate(scores.values):
            if value.ndim > 0:
                by_token[index] = by_token.get(index, 0) + reward.weight * value
        logged[f"reward_seconds/{reward.name}"] = round(time.monotonic() - started, 4)
        logged[f"reward_truncated/{reward.name}"] = scores.truncated
        logged |= {f"reward/{reward.name}/{name}": float(np.mean(values)) for name, values in scores.figures.items()}
        notes |= scores.notes
    with hosts.each_alone():  # Every host finds the same fault, and this lets them save together.
        total = _weighted_sum(rewards, by_name, completions)
    return TotalRewards(total, by_name, by_token, logged, notes)


def _weighted_sum(rewards: Sequence[Reward], by_name: Mapping[str, np.ndarray], completions: Completions) -> np.ndarray:
    # A reward with no weight is only logged, so its number does not make a completion count.
    counted = [reward for reward in rewards if reward.weight] or rewards
    with np.errstate(over="ignore"):
        weighted = np.array([reward.weight * by_name[reward.name] for reward in counted])
        is_too_large = np.nansum(np.abs(weighted), axis=0) > _LARGEST_TOTAL
    if is_too_large.any():
        index = int(is_too_large.argmax())
        parts = listing(f'{by_name[reward.name][index]:g} from "{reward.name}"' for reward in counted)
        raise BurnishError(
            f"The rewards of a completion of {completions.rows[index].where} are too large: {parts}. "
            f"With their weights, they must add up to a finite number in float32, below {_LARGEST_TOTAL:.1e}."
        )
    is_unscored = np.isnan(weighted).all(axis=0)
    return np.where(is_unscored, np.nan, np.nansum(weighted, axis=0))


def _call(reward: Reward, completions: Completions) -> Scores:
    """Gives an array for each completion: a scalar, which is NaN for None, or one number for each token."""
    scores = reward.scorer(completions)
    with hosts.each_alone():
        values = _checked_list(reward.name, scores.values, len(completions.texts))
        arrays = [_checked_value(reward.name, value, completions, index) for index, value in enumerate(values)]
    return scores._replace(values=arrays)


def _call_on_each_host(reward: Reward, completions: Completions) -> Scores:
    """Each host scores its share, and all of them get all the scores."""
    share = completions.own_share()
    with hosts.each_alone():
        scores = _call(reward, share) if share.texts else Scores([])
    own = scores._replace(values=[value.tolist() for value in scores.values])
    shares = [Scores(*fields) for fields in hosts.gather(own)]

    figures: dict[str, list[float]] = {}
    notes: dict[str, list[Any]] = {name: [] for share in shares for name in share.notes}
    for each in shares:
        for name, values in each.figures.items():
            figures.setdefault(name, []).extend(values)
        for name, values in notes.items():
            values += each.notes.get(name, [None] * len(each.values))
    arrays = [np.array(value) for each in shares for value in each.values]
    return Scores(arrays, sum(each.truncated for each in shares), figures, notes)


def _checked_list(name: str, returned: Any, count: int) -> Sequence[Any]:
    values = _as_python(returned)
    if not isinstance(values, list | tuple):
        came = brief(values)
    elif len(values) != count:
        came = f"{len(values)}: {brief(values)}"
    else:
        return values
    raise BurnishError(f'The reward "{name}" must return a list of {count} values, one a completion, but gave {came}.')


def _checked_value(name: str, returned: Any, completions: Completions, index: int) -> np.ndarray:
    value = _as_python(returned)
    if value is None:
        return np.array(np.nan)

    token_count = len(completions.ids[index]) if completions.ids else 0
    if isinstance(value, list | tuple):
        is_valid = all(map(_is_finite_number, value)) and len(value) == token_count
    else:
        is_valid = _is_finite_number(value)
    if not is_valid:
        raise BurnishError(
            f'The reward "{name}" gave {brief(value)} for the completion {brief(completions.texts[index])} of '
            f"{completions.rows[index].where}. It must give a finite number, one for each of the {token_count} tokens, "
            "or None where it does not apply."
        )
    return np.array(value, float)


def _as_python(value: Any) -> Any:
    """An array of any library becomes lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def _is_finite_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError):  # It is no number, or one that no float can hold.
        return False
