"""The recipe's [env] table, which reward tuning with tools and agents in Gymnasium both read."""

from typing import Any

from pydantic import PositiveFloat, PositiveInt

from burnish.settings import Settings, Text, Texts

KEYS_OF_TOOLS = ("env.tools", "env.max_turns", "env.timeout")
"""The keys that only reward tuning reads."""
KEYS_OF_AGENTS = ("env.count", "env.rollout_steps")


class EnvSettings(Settings):
    """What a language model can call, or what an agent acts in."""

    name: Text | None = None
    """For reward tuning a class, as "file.py:Name". For control a Gymnasium id, or a function that returns one."""
    options: dict[str, Any] = {}
    """Keyword arguments for the class or the function, or for gymnasium.make, such as max_episode_steps."""
    tools: Texts | None = None
    """Python functions with type hints and a docstring, each as "file.py:name"."""
    max_turns: PositiveInt = 8
    """The most turns that the model has in an episode. The calls of its last are not run."""
    timeout: PositiveFloat = 30.0
    """After so many seconds, a call is answered with an error."""
    count: PositiveInt = 8
    """Copies of the environment that step together."""
    rollout_steps: PositiveInt = 256
    """The steps that each copy takes between one round of updates and the next."""

    @property
    def rollout_size(self) -> int:
        return self.count * self.rollout_steps

    @property
    def has_tools(self) -> bool:
        return bool(self.tools) or self.name is not None

    def idle_keys(self) -> dict[str, str]:
        idle = {}
        if self.name is None:
            idle["options"] = "it needs env.name"
        if not self.has_tools:
            idle |= dict.fromkeys(("max_turns", "timeout"), "it needs env.tools or env.name")
        return idle
