"""Copies of a Gymnasium environment that step together, and its spaces as the vectors that a network reads and gives.

Gymnasium's vector environments reset by themselves, in one of three ways. Here a reset is a call of its own, so the
last observation of an episode and the first of the next are never confused.
"""

import json
import math
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from burnish.data.cells import cell
from burnish.data.table import Row
from burnish.errors import BurnishError, brief
from burnish.rl.env_settings import EnvSettings
from burnish.usercode import call, load_function, reporting_failure


def _gymnasium() -> ModuleType:
    """Gymnasium is an optional dependency, so it is imported on first use."""
    try:
        import gymnasium
    except ImportError:
        raise BurnishError('The task control needs Gymnasium: pip install "burnish[control]"') from None
    return gymnasium


class Transition(NamedTuple):
    """What one step gave, with a row for each copy that took it."""

    observations: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    ended: np.ndarray
    """Whether the episode terminated or was truncated, as by a time limit."""


class Environments:
    """Copies of one environment, numbered from 0. A copy is made when it is first reset."""

    def __init__(self, settings: EnvSettings) -> None:
        if settings.name is None:
            raise BurnishError("The recipe needs env.name. Set it in the file, or pass env.name=CartPole-v1.")
        self.name = settings.name
        self._options = settings.options
        self._source_file = self.name.rpartition(":")[0]
        self._make: Callable[..., Any] = partial(_gymnasium().make, self.name, disable_env_checker=True)
        if self._source_file.endswith(".py"):
            self._make = load_function(self.name)
        self._copies: list[Any] = []
        weakref.finalize(self, _close_all, self._copies)

        first = self._copy(0)
        self.observations = Observations(first.observation_space, self.name)
        self.actions = Actions(first.action_space, self.name)
        self.time_limit: int | None = None if first.spec is None else first.spec.max_episode_steps

    def reset(self, copies: Sequence[int], seeds: Sequence[int]) -> np.ndarray:
        """Starts an episode in each of these copies, and gives their first observations, flat."""
        environments = [self._copy(index) for index in copies]
        with reporting_failure(f"A reset of {self.name} failed:", self._source_file):
            pairs = zip(environments, seeds, strict=True)
            observations = self.observations.flat([environment.reset(seed=int(seed))[0] for environment, seed in pairs])
        return self._checked_finite("an observation", observations)

    def step(self, copies: Sequence[int], actions: np.ndarray) -> Transition:
        """Takes one action in each of these copies. One whose episode ends stays so until it is reset."""
        with reporting_failure(f"A step of {self.name} failed:", self._source_file):
            pairs = zip(copies, self.actions.for_environment(actions), strict=True)
            results = [self._copies[index].step(action) for index, action in pairs]
            observations, rewards, terminated, truncated, _ = zip(*results, strict=True)
            transition = Transition(
                observations=self.observations.flat(observations),
                rewards=np.array(rewards, np.float64).reshape(len(results)),
                terminated=np.array(terminated, bool),
                ended=np.logical_or(terminated, truncated),
            )
        self._checked_finite("an observation", transition.observations)
        self._checked_finite("a reward", transition.rewards)
        return transition

    def _copy(self, index: int) -> Any:
        while len(self._copies) <= index:
            self._copies.append(self._new_copy())
        return self._copies[index]

    def _new_copy(self) -> Any:
        failure = f'Cannot make the environment "{self.name}". Check env.name and env.options.'
        made = call(partial(self._make, **self._options), failure, self._source_file)
        is_reused = any(made is copy for copy in self._copies)
        if is_reused or not isinstance(made, _gymnasium().Env):
            raise BurnishError(f"{self.name} should return a new gymnasium.Env each time, but gave {brief(made)}.")
        return made

    def _checked_finite(self, what: str, rows: np.ndarray) -> np.ndarray:
        if not np.isfinite(rows).all():
            bad_row = next(row for row in rows if not np.isfinite(row).all())
            raise BurnishError(f"{self.name} gave {what} that is not finite: {brief(bad_row.tolist())}. Mend it there.")
        return rows


def _close_all(copies: list[Any]) -> None:
    for copy in copies:
        copy.close()


class Observations:
    """An observation space, whose members a network reads as flat vectors of `size` numbers."""

    def __init__(self, space: Any, environment: str) -> None:
        self.space = space
        self._spaces = _gymnasium().spaces
        try:
            self.size: int = self._spaces.flatdim(space)
        except (ValueError, NotImplementedError):
            raise BurnishError(
                f"{environment} has the observation space {brief(space, 100)}, which is not a fixed number of numbers. "
                "Wrap it so that it is a Box, a Discrete, or a Dict or Tuple of such spaces."
            ) from None

    def flat(self, observations: Sequence[Any]) -> np.ndarray:
        """A row for each observation. Discrete parts are one-hot."""
        if not isinstance(self.space, self._spaces.Box):
            observations = [self._spaces.flatten(self.space, observation) for observation in observations]
        return np.array(observations, np.float64).reshape(len(observations), self.size)

    def read(self, row: Row, column: str) -> np.ndarray:
        """The flat observation in a table's cell, which holds it as JSON, parsed or not."""
        value = cell(row, column)
        try:
            parsed = json.loads(value) if isinstance(value, str) else value
            (flat,) = self.flat([self._as_member(self.space, parsed)])
        except (ValueError, TypeError, KeyError, IndexError, OverflowError):
            raise BurnishError(
                f'{row.where}: "{column}" is {brief(value)}, but should be an observation of {brief(self.space, 200)}, '
                f"which has {self.size} numbers when flat. Write it as JSON."
            ) from None
        if not np.isfinite(flat).all():
            raise BurnishError(f'{row.where}: "{column}" should hold only finite numbers, but is {brief(value)}.')
        return flat

    def _as_member(self, space: Any, value: Any) -> Any:
        """A JSON value, as an environment with this space would have given it."""
        if isinstance(space, self._spaces.Dict):
            return {key: self._as_member(subspace, value[key]) for key, subspace in space.items()}
        if isinstance(space, self._spaces.Tuple):
            return tuple(self._as_member(subspace, item) for subspace, item in zip(space, value, strict=True))
        numbers = np.array(value, np.float64).reshape(space.shape)
        if isinstance(space, self._spaces.Box):
            return numbers  # Environments overstep their own bounds, so those are not held against a row.

        # The other spaces are discrete.
        are_whole = np.all(np.isfinite(numbers) & (numbers == numbers.round()))
        if not are_whole or numbers.astype(space.dtype) not in space:
            raise ValueError
        return numbers.astype(space.dtype)[()]  # The index turns an array without axes into a scalar.


class Actions:
    """An action space. A policy has `size` outputs for it: a logit for each action, or a mean for each dimension."""

    def __init__(self, space: Any, environment: str) -> None:
        spaces = _gymnasium().spaces
        self.space = space
        self.continuous = isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating)
        if not self.continuous and not isinstance(space, spaces.Discrete):
            raise BurnishError(
                f"{environment} has the action space {brief(space, 100)}, but only Discrete and a Box of floats are "
                "supported. Wrap it in a gymnasium.ActionWrapper that takes one of those."
            )
        self.size = math.prod(space.shape) if self.continuous else int(space.n)

    def likeliest(self, outputs: np.ndarray) -> np.ndarray:
        return outputs if self.continuous else outputs.argmax(-1)

    def noise(self, random: np.random.Generator, shape: tuple[int, ...], log_deviation: Any) -> np.ndarray:
        """Noise that, added to a policy's outputs, makes the likeliest action a sample of that policy.

        For discrete actions this is the Gumbel-max trick.
        """
        shape = (*shape, self.size)
        if self.continuous:
            return random.standard_normal(shape, np.float32) * np.exp(np.asarray(log_deviation))
        return random.gumbel(size=shape)

    def for_environment(self, actions: np.ndarray) -> Sequence[Any]:
        """The actions as members of the space. They are clipped only here, since a probability is that of the draw."""
        if not self.continuous:
            return (actions + self.space.start).tolist()
        shaped = actions.reshape(-1, *self.space.shape)
        clipped = shaped.clip(self.space.low, self.space.high)
        return list(clipped.astype(self.space.dtype))
