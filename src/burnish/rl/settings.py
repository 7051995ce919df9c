"""The recipe's [policy], [preference] and [[reward]] tables. What depends on a method comes from the method's entry."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from burnish.rl.methods import POLICY_METHODS, PolicyMethod
from burnish.rl.preference_methods import PREFERENCE_METHODS, PreferenceMethod
from burnish.settings import Decay, Settings, Share, Text

if TYPE_CHECKING:  # A type checker cannot read the choices from a table.
    PolicyMethodName = str
    PreferenceMethodName = str
else:
    PolicyMethodName = Literal[*POLICY_METHODS]
    PreferenceMethodName = Literal[*PREFERENCE_METHODS]

_DEFAULT_POLICY_METHOD = "grpo"

# The key that chooses each kind of reward, and the keys that only that kind reads.
_KEYS_OF_KIND = {
    "classifier": ("revision", "label", "label_column", "include_prompt"),
    "function": ("timeout", "form"),
    "metric": ("pattern",),
    "discriminator": ("learning_rate", "warmup_steps"),
}


def methods_that_read(key: str, methods: Mapping[str, PolicyMethod | PreferenceMethod] = POLICY_METHODS) -> str:
    """Their names in quotes, for the message that refuses the key with another method."""
    return " or ".join(f'"{name}"' for name, method in methods.items() if key in method.keys)


def _as_pair(value: object) -> object:
    return list(value) if isinstance(value, list | tuple) else [value, value]


class PolicySettings(Settings):
    """How rewards become a loss."""

    method: PolicyMethodName = _DEFAULT_POLICY_METHOD
    """The baseline: a running mean, the greedy completion, the rest of the group, the whole group, or a value head."""
    group_size: PositiveInt | None = None
    """Samples for each prompt. Default: 4 for rloo and grpo, else 1."""
    kl_weight: NonNegativeFloat | None = None
    """The penalty for each nat of KL from the starting model. Default: 0.1 for grpo, else 0.04."""
    kl_target: PositiveFloat | None = None
    """Nats a token. With it, PPO moves kl_weight by up to 2% a step, to hold the KL there."""
    entropy_weight: NonNegativeFloat = 0.0
    """The bonus for each nat of entropy."""
    mle_weight: Share = 0.0
    """w in (1 - w) * policy loss + w * likelihood loss on the rows' reference completions."""
    reduction: Literal["token", "sequence", "constant"] | None = None
    """A mean over tokens, over completions, or over all that the limit allows. Default: sequence for self-critical."""
    standardise: bool = True
    """Divide a sample's advantage by the deviation of its group's rewards."""
    drop_cut: bool = False
    """Give no loss to a completion that ran into a limit. Its reward still counts in the baseline."""
    epochs: PositiveInt = 1
    """Passes over each rollout."""
    minibatches: PositiveInt = 1
    """The updates in a pass, each with whole groups."""
    clip: Annotated[list[PositiveFloat], BeforeValidator(_as_pair), Field(min_length=2, max_length=2)] = [0.2, 0.2]
    """How far below and above 1 a probability ratio may move before it stops paying. One number serves for both."""
    ratio: Literal["token", "sequence"] = "token"
    """Whether each token has its own probability ratio, or the geometric mean of those in its completion."""
    discount: Share = 1.0
    """A token's advantage is multiplied by this for each token that follows it."""
    baseline_decay: Decay = 0.9
    """How slowly the running baseline of reinforce moves."""

    @property
    def entry(self) -> PolicyMethod:
        """The method's entry in the table of methods."""
        return POLICY_METHODS[self.method]

    @property
    def samples_per_prompt(self) -> int:
        return self.group_size or 1

    @property
    def clips(self) -> bool:
        """Whether a rollout gives several updates, so that the later ones learn from an earlier policy's samples."""
        return self.epochs * self.minibatches > 1

    @model_validator(mode="before")
    @classmethod
    def _with_defaults_of_method(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        entry = POLICY_METHODS.get(str(given.get("method", _DEFAULT_POLICY_METHOD)))
        if entry is None:
            return given  # The check of the key itself refuses the name.
        return {"group_size": entry.group_size, "kl_weight": entry.kl_weight, "reduction": entry.reduction} | given

    @model_validator(mode="after")
    def _check_group(self) -> Self:
        if self.entry.compares_within_group and self.group_size == 1:
            raise ValueError(f"{self.method} compares the samples of one prompt, so group_size must be at least 2")
        return self

    def idle_keys(self) -> dict[str, str]:
        idle = _keys_of_other_methods("policy", self.entry, POLICY_METHODS)
        if "kl_target" in idle or not self.kl_weight:
            adapting = methods_that_read("policy.kl_target")
            idle["kl_target"] = f"it needs the method {adapting}, and a kl_weight to start from"
        if not self.clips:
            idle = dict.fromkeys(("clip", "ratio"), "it needs policy.epochs or policy.minibatches above 1") | idle
        return idle


class PreferenceSettings(Settings):
    """What is learnt from pairs of a chosen and a rejected completion, or from completions marked good or bad."""

    method: PreferenceMethodName = "dpo"
    """Teach the model to write the chosen one, to write good ones, or to score the chosen one higher."""
    beta: PositiveFloat = 0.1
    """A reward is beta times the log-ratio to the starting model, so a larger one keeps the model closer."""
    good_weight: PositiveFloat = 1.0
    """The factor of a good completion's loss. Raise it where those are few."""
    bad_weight: PositiveFloat = 1.0
    """The factor of a bad completion's loss."""

    @property
    def entry(self) -> PreferenceMethod:
        """The method's entry in the table of methods."""
        return PREFERENCE_METHODS[self.method]

    def idle_keys(self) -> dict[str, str]:
        return _keys_of_other_methods("preference", self.entry, PREFERENCE_METHODS)


def _keys_of_other_methods(
    section: str, chosen: PolicyMethod | PreferenceMethod, methods: Mapping[str, PolicyMethod | PreferenceMethod]
) -> dict[str, str]:
    """The keys of a section that the chosen method does not read, each with the reason."""
    idle = {}
    for method in methods.values():
        for key in method.keys:
            if key.startswith(f"{section}.") and key not in chosen.keys:
                idle[key.removeprefix(f"{section}.")] = f"it needs the method {methods_that_read(key, methods)}"
    return idle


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
    form: Literal["text", "messages"] | None = None
    """For a function written for TRL: whether its prompts and completions are texts or lists of messages."""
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
        (kind,) = self._kinds_given()
        return kind

    def _kinds_given(self) -> list[str]:
        return [kind for kind in _KEYS_OF_KIND if getattr(self, kind)]

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if len(self._kinds_given()) != 1:
            raise ValueError("a reward needs exactly one of classifier, function, metric and discriminator")
        if self.label is not None and self.label_column is not None:
            raise ValueError("give label or label_column, not both")
        needs_pattern = self.metric == "regex"
        has_pattern = self.pattern is not None
        if self.metric and needs_pattern != has_pattern:
            raise ValueError('the metric "regex" needs a pattern, and no other takes one')
        try:
            re.compile(self.pattern or "")
        except re.error as error:
            raise ValueError(f"the pattern is not a regular expression: {error}") from None
        return self

    def idle_keys(self) -> dict[str, str]:
        idle: dict[str, str] = {}
        for kind, keys in _KEYS_OF_KIND.items():
            if kind != self.kind:
                idle |= dict.fromkeys(keys, f"it needs a {kind}")
        return idle
