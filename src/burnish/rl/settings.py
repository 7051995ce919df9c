import re
from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from burnish.settings import Decay, Settings, Share, Text

GROUP_METHODS = ("rloo", "grpo")
_KEYS_OF_KIND = {
    "classifier": ("revision", "label", "label_column", "include_prompt"),
    "function": ("timeout",),
    "metric": ("pattern",),
    "discriminator": ("learning_rate", "warmup_steps"),
}


class PolicySettings(Settings):
    """How rewards become a loss."""

    method: Literal["reinforce", "self-critical", "rloo", "grpo", "ppo"] = "grpo"
    """The baseline: a running mean, the greedy completion, the rest of the group, the whole group, or a value head."""
    group_size: PositiveInt | None = None
    """Samples for each prompt. Default: 4 for rloo and grpo, else 1."""
    kl_weight: NonNegativeFloat | None = None
    """The penalty for each nat of KL from the starting model. Default: 0.1 for grpo, else 0.04."""
    kl_target: PositiveFloat | None = None
    """Nats a token. With it, PPO moves kl_weight by up to 2% an update, to hold the KL there."""
    entropy_weight: NonNegativeFloat = 0.0
    """The bonus for each nat of entropy."""
    mle_weight: Share = 0.0
    """w in (1 - w) * policy loss + w * likelihood loss on the rows' reference completions."""
    reduction: Literal["token", "sequence"] | None = None
    """Whether every sampled token or every completion weighs the same. Default: sequence for self-critical."""
    discount: Share = 1.0
    """A token's advantage is multiplied by this for each token that follows it."""
    baseline_decay: Decay = 0.9
    """How slowly the running baseline of reinforce moves."""

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_method(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        method = given.get("method", "grpo")
        return {
            "group_size": 4 if method in GROUP_METHODS else 1,
            # Only grpo scales its advantages to order 1. The others' are smaller, so the penalty must be too.
            "kl_weight": 0.1 if method == "grpo" else 0.04,
            "reduction": "sequence" if method == "self-critical" else "token",
        } | given

    @model_validator(mode="after")
    def _check_group(self) -> "PolicySettings":
        if self.method in GROUP_METHODS and self.group_size == 1:
            raise ValueError(f"{self.method} compares the samples of one prompt, so group_size must be at least 2")
        return self

    def idle_keys(self) -> dict[str, str]:
        idle = {} if self.method == "reinforce" else {"baseline_decay": 'it needs the method "reinforce"'}
        adapts = self.method == "ppo" and self.kl_weight
        return idle | ({} if adapts else {"kl_target": 'it needs the method "ppo", and a kl_weight to start from'})


class RewardSettings(Settings):
    """One reward. Several add up, by weight."""

    classifier: Text | None = None
    """A Hub id or a folder. The reward is the probability of a label, or the output of a model that has only one."""
    function: Text | None = None
    """A Python function f(prompts, completions, **columns), as "rewards.py:name" or "package.module:name"."""
    metric: Text | None = None
    """Against the row's completion: rouge1, rouge2, rougeL, bleu, chrf, exact_match, final-number. Or regex, length."""
    discriminator: bool = False
    """Train a copy of the starting model to tell the rows' completions from samples, and reward fooling it."""
    name: Text | None = None
    """Its name in the logs. Default: the function's, the metric's, or the kind."""
    weight: float = 1.0
    """Its factor in the sum."""
    timeout: PositiveFloat | None = None
    """Stop the run, saved, if one call of the function takes more seconds than this."""
    revision: Text | None = None
    """The branch, tag or commit of the classifier."""
    label: Text | None = None
    """The classifier's label to reward."""
    label_column: Text | None = None
    """The column that names, for each row, the label to reward."""
    include_prompt: bool | None = None
    """Whether the classifier reads the prompt before the completion. Default: if preference tuning trained it."""
    pattern: Text | None = None
    """For the metric regex: the reward is 1 if a search of the completion finds this, and 0 otherwise."""
    learning_rate: PositiveFloat = 1e-4
    """The discriminator's."""
    warmup_steps: NonNegativeInt = 10
    """The first so many steps train the discriminator alone."""

    @property
    def kind(self) -> str:
        return next(kind for kind in _KEYS_OF_KIND if getattr(self, kind))

    @model_validator(mode="after")
    def _check_kind(self) -> "RewardSettings":
        if sum(bool(getattr(self, kind)) for kind in _KEYS_OF_KIND) != 1:
            raise ValueError("a reward needs exactly one of classifier, function, metric and discriminator")
        if self.label is not None and self.label_column is not None:
            raise ValueError("give label or label_column, not both")
        if self.metric and (self.metric == "regex") != (self.pattern is not None):
            raise ValueError('the metric "regex" needs a pattern, and no other takes one')
        try:
            re.compile(self.pattern or "")
        except re.error as error:
            raise ValueError(f"the pattern is not a regular expression: {error}") from None
        return self

    def idle_keys(self) -> dict[str, str]:
        others = {kind: keys for kind, keys in _KEYS_OF_KIND.items() if kind != self.kind}
        return {key: f"it needs a {kind}" for kind, keys in others.items() for key in keys}
