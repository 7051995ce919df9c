from typing import Any

from pydantic import PositiveInt

from burnish.settings import Settings, Text


class EnvSettings(Settings):
    """The environment, and how much of it a round sees."""

    name: Text | None = None
    """A Gymnasium id, or a Python function that returns an environment, as "file.py:name"."""
    options: dict[str, Any] = {}
    """Keyword arguments for gymnasium.make, such as max_episode_steps, or for the function."""
    count: PositiveInt = 8
    """Copies of the environment that step together."""
    rollout_steps: PositiveInt = 256
    """The steps that each copy takes between one round of updates and the next."""

    @property
    def rollout_size(self) -> int:
        return self.count * self.rollout_steps


class AgentSettings(Settings):
    """What acts in the environment."""

    network: Text | None = None
    """A Python function that returns a burnish.nn model, as "file.py:name". Default: two tanh layers of 64."""
    normalise_observations: bool = True
    """Give each number of an observation zero mean and unit deviation, by running statistics."""
    normalise_rewards: bool = True
    """Divide rewards by the running root mean square of discounted returns. Logged returns stay as they came."""
