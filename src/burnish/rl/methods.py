"""The policy methods: how each samples, what its baseline and advantages are, and what its loss is.

A method is a function for its advantages, a `PolicyMethod`, and a line in `POLICY_METHODS` at the end of this file.
All other code asks the entry, and never tests the method's name.

NaN marks a completion that has no reward. It stays out of every baseline, and its advantage is NaN.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import jax
import numpy as np
from jaxtyping import Bool, Float

from burnish.data.packing import Batch
from burnish.decoding.sampling import Sampling
from burnish.losses import discounted_returns
from burnish.rl import text_ppo
from burnish.rl.policy_loss import Clipping, PolicyLoss
from burnish.rl.ppo_settings import PpoSettings
from burnish.rl.rollout import ByToken, Rewards, Rollout, masked_mean
from burnish.training.state import Loss, Metrics, Models

if TYPE_CHECKING:  # The settings take their defaults from this file's table.
    from burnish.rl.settings import PolicySettings

_DEVIATION_EPSILON = 1e-4
_FLOAT32_ROUNDING = 4 * np.finfo(np.float32).eps

_discounted_returns = jax.jit(discounted_returns, static_argnames="width")


@dataclass(frozen=True, kw_only=True)
class MethodConfig:
    """The part of a recipe that a method reads."""

    policy: "PolicySettings"
    ppo: PpoSettings
    sampling: Sampling
    max_new_tokens: int
    rollout_size: int
    """The completions that a round samples."""


@dataclass(frozen=True, kw_only=True)
class Experience:
    """What a round has gathered, for a method to estimate advantages from."""

    rollout: Rollout
    """For a method that `decodes_greedy`, each group ends with its prompt's greedy completion."""
    carry: Mapping[str, Any]
    """The running values that the method kept from the round before."""
    models: Models
    pack: Callable[[Mapping[str, ByToken]], list[Batch]]
    """Packs the samples into micro-batches with these arrays, leaving out the samples for which they are NaN."""


@dataclass(frozen=True)
class Estimates:
    per_token: Mapping[str, ByToken]
    """The "advantages", and whatever else the method's loss reads. A sample with no reward has a row of NaN."""
    carry: Mapping[str, Any] = field(default_factory=dict)
    metrics: Metrics = field(default_factory=dict)


Estimator = Callable[[MethodConfig, Experience], Estimates]


@dataclass(frozen=True, kw_only=True)
class PolicyMethod:
    # How it samples.
    group_size: int = 1
    """The default of policy.group_size."""
    compares_within_group: bool = False
    """Whether a sample's baseline comes from the other samples of its prompt, so that there must be some."""
    decodes_greedy: bool = False
    """Whether each prompt also gets its greedy completion, which is scored but not trained on."""

    # Its baseline and advantages.
    advantages: Estimator
    has_value_head: bool = False

    # Its loss.
    loss: Callable[[MethodConfig], Loss]
    kl_weight: float = 0.04
    """The default of policy.kl_weight."""
    reduction: Literal["token", "sequence"] = "token"
    """The default of policy.reduction."""
    minibatches: Callable[[PpoSettings, np.ndarray, Any], list[np.ndarray]] | None = None
    """Deals the indices of the samples into updates, given the round's key. Without it, [policy] does."""

    # Its settings.
    keys: tuple[str, ...] = ()
    """The recipe keys that it reads, of those that only some methods do."""
    check: Callable[[MethodConfig], None] | None = None
    """Refuses settings that it cannot train with."""


# What the methods share

_KEYS_OF_SEVERAL_UPDATES = ("policy.epochs", "policy.minibatches", "policy.clip", "policy.ratio")


def policy_gradient_loss(config: MethodConfig) -> Loss:
    """For each sampled token: -advantage * log p + kl_weight * KL - entropy_weight * entropy."""
    policy = config.policy
    low, high = policy.clip
    clipping = Clipping(low, high, by_sequence=policy.ratio == "sequence") if policy.clips else None
    return PolicyLoss(config.sampling, policy.kl_weight or None, policy.entropy_weight, clipping)


def from_rewards(advantages_of: Callable[[Rewards], Rewards]) -> Estimator:
    """Makes an estimator of a formula that needs nothing but the rewards, grouped by prompt."""

    def estimate(config: MethodConfig, experience: Experience) -> Estimates:
        advantages = [advantages_of(returns) for returns in _returns_by_position(config, experience.rollout)]
        return Estimates({"advantages": _for_each_token(config, experience.rollout, advantages)})

    return estimate


def _returns_by_position(config: MethodConfig, rollout: Rollout) -> Float[np.ndarray, "position prompt sample"]:
    """Where rewards come token by token, each position's return has a baseline of its own. Otherwise there is one."""
    rewards = rollout.rewards
    if not rollout.has_token_rewards:
        return rewards[None]
    token_rewards = np.nan_to_num(rollout.token_rewards(config.max_new_tokens))
    returns = np.asarray(_discounted_returns(token_rewards, discount=config.policy.discount))
    by_position = returns.T.reshape(config.max_new_tokens, *rewards.shape)
    return np.where(np.isnan(rewards), np.nan, by_position)


def _for_each_token(config: MethodConfig, rollout: Rollout, by_position: list[Rewards]) -> ByToken:
    """An advantage of a whole completion goes to each of its tokens, discounted by the tokens that follow."""
    advantages = np.reshape(by_position, (len(by_position), -1)).T
    if len(by_position) == config.max_new_tokens:
        return advantages
    lengths = rollout.first_samples(config.policy.samples_per_prompt).lengths
    spread = _discounted_returns(
        np.nan_to_num(advantages[:, 0]), lengths, discount=config.policy.discount, width=config.max_new_tokens
    )
    return np.where(np.isnan(advantages), np.nan, np.asarray(spread))


def flat_groups(rewards: Rewards) -> Bool[np.ndarray, " prompt"]:
    """The groups whose rewards differ by no more than float32 rounding."""
    filled = np.where(np.isnan(rewards), masked_mean(rewards, axis=1)[:, None], rewards)
    return np.ptp(filled, axis=1) <= _FLOAT32_ROUNDING * np.abs(filled).max(axis=1)


def centred(rewards: Rewards) -> Rewards:
    """Each reward less its group's mean. In a flat group that is exactly 0, so that no rounding is scaled up."""
    differences = rewards - masked_mean(rewards, axis=1)[:, None]
    scale = np.where(flat_groups(rewards), 0, 1).astype(rewards.dtype)  # A product keeps the NaNs.
    return differences * scale[:, None]


def _count_scored(rewards: Rewards) -> np.ndarray:
    return np.sum(~np.isnan(rewards), axis=1, keepdims=True)


def baseline_metrics(method: PolicyMethod, rewards: Rewards) -> Metrics:
    """The share of flat groups, and the greedy completions' reward where there are any."""
    metrics = {}
    if method.decodes_greedy:
        metrics["greedy_reward"] = float(masked_mean(rewards[:, -1]))
    # For a method that compares no samples of one prompt, the whole rollout is one group.
    groups = rewards if method.compares_within_group else rewards.reshape(1, -1)
    if groups.size > 1:
        metrics["flat_groups"] = float(flat_groups(groups).mean())
    return metrics


# GRPO: Shao et al. 2024, "DeepSeekMath: Pushing the Limits of Mathematical Reasoning in Open Language Models"


def grpo_advantages(rewards: Rewards) -> Rewards:
    """A_i = (r_i - mean(r)) / std(r), over the samples of one prompt."""
    differences = centred(rewards)
    degrees_of_freedom = np.maximum(_count_scored(rewards) - 1, 1)
    deviation = np.sqrt(np.nansum(differences**2, axis=1, keepdims=True) / degrees_of_freedom)
    return differences / (deviation + _DEVIATION_EPSILON)


def _estimate_within_groups(config: MethodConfig, experience: Experience) -> Estimates:
    """Dr. GRPO (Liu et al. 2025) leaves out the division, which favours prompts whose rewards hardly vary."""
    return from_rewards(grpo_advantages if config.policy.standardise else centred)(config, experience)


GRPO = PolicyMethod(
    group_size=4,
    compares_within_group=True,
    advantages=_estimate_within_groups,
    # Where a rollout gives one update, the paper's probability ratio is 1 and its clipping never acts. The KL is the
    # exact sum over the vocabulary, where the paper estimates it from the sampled token.
    loss=policy_gradient_loss,
    # Its advantages are of order 1. Those of the other methods are smaller, and so is their penalty.
    kl_weight=0.1,
    keys=(*_KEYS_OF_SEVERAL_UPDATES, "policy.standardise"),
)


# RLOO: Kool et al. 2019, "Buy 4 REINFORCE Samples, Get a Baseline for Free!"


def rloo_advantages(rewards: Rewards) -> Rewards:
    """A_i = r_i - mean(r_j for j != i), which for k samples of one prompt is (r_i - mean(r)) * k / (k - 1)."""
    count = _count_scored(rewards)
    return centred(rewards) * count / np.maximum(count - 1, 1)


RLOO = PolicyMethod(
    group_size=4,
    compares_within_group=True,
    advantages=from_rewards(rloo_advantages),
    loss=policy_gradient_loss,
    keys=_KEYS_OF_SEVERAL_UPDATES,
)


# Self-critical training: Rennie et al. 2017, "Self-critical Sequence Training for Image Captioning"


def self_critical_advantages(rewards: Rewards) -> Rewards:
    """A_i = r_i - r_greedy. The last of each group is the greedy completion, which gets no advantage."""
    return rewards[:, :-1] - rewards[:, -1:]


SELF_CRITICAL = PolicyMethod(
    decodes_greedy=True,
    advantages=from_rewards(self_critical_advantages),
    loss=policy_gradient_loss,
    reduction="sequence",
    keys=_KEYS_OF_SEVERAL_UPDATES,
)


# REINFORCE: Williams 1992, "Simple Statistical Gradient-Following Algorithms for Connectionist Reinforcement Learning"


def reinforce_advantages(rewards: Rewards, baseline: float | None, decay: float) -> tuple[Rewards, float | None]:
    """A_i = r_i - b, where b is a running mean of earlier rewards. It also gives the next value of b."""
    if np.isnan(rewards).all():
        return rewards, baseline
    mean = float(masked_mean(rewards))
    if baseline is None:
        baseline = mean  # Starting from zero would push every early sample up.
    return rewards - baseline, decay * baseline + (1 - decay) * mean


def _estimate_with_running_means(config: MethodConfig, experience: Experience) -> Estimates:
    baselines = experience.carry.get("baselines", [])
    by_position = []
    next_baselines = []
    for position, returns in enumerate(_returns_by_position(config, experience.rollout)):
        baseline = baselines[position] if position < len(baselines) else None
        advantages, next_baseline = reinforce_advantages(returns, baseline, config.policy.baseline_decay)
        by_position.append(advantages)
        next_baselines.append(next_baseline)
    per_token = {"advantages": _for_each_token(config, experience.rollout, by_position)}
    return Estimates(per_token, carry={"baselines": next_baselines})


REINFORCE = PolicyMethod(
    advantages=_estimate_with_running_means,
    loss=policy_gradient_loss,
    keys=(*_KEYS_OF_SEVERAL_UPDATES, "policy.baseline_decay"),
)


# PPO: Schulman et al. 2017, "Proximal Policy Optimization Algorithms", as Ziegler et al. 2019 apply it to text


def _ppo_loss(config: MethodConfig) -> text_ppo.PpoLoss:
    """For each sampled token: -min(ratio * A, clip(ratio) * A), and the error of the value head."""
    return text_ppo.PpoLoss(config.sampling, config.ppo, config.policy.entropy_weight)


def _estimate_with_value_head(config: MethodConfig, experience: Experience) -> Estimates:
    """A_t is the generalised advantage estimate of the rewards r_t - kl_weight * log(policy / reference)."""
    policy = config.policy
    rollout = experience.rollout
    kl_weight = experience.carry.get("kl_weight", policy.kl_weight)
    rewards = rollout.token_rewards(config.max_new_tokens)
    advantages, returns, metrics = text_ppo.estimate_advantages(
        loss=_ppo_loss(config),
        models=experience.models,
        batches=experience.pack({"rewards": rewards}),
        rewards=rewards,
        drawn=[episode.drawn for episode in rollout.episodes],
        discount=policy.discount,
        kl_weight=kl_weight,
    )
    if policy.kl_target and "kl" in metrics:
        kl_weight = text_ppo.adapted_kl_weight(kl_weight, metrics["kl"], policy.kl_target)
    per_token = {"advantages": advantages, "returns": returns, "log_probs": rollout.log_probs(config.max_new_tokens)}
    return Estimates(per_token, carry={"kl_weight": kl_weight}, metrics=metrics)


def _check_ppo(config: MethodConfig) -> None:
    text_ppo.check_minibatch_size(config.ppo, config.rollout_size)
    if config.policy.kl_weight:
        text_ppo.check_unfiltered(config.sampling)


PPO = PolicyMethod(
    advantages=_estimate_with_value_head,
    has_value_head=True,
    loss=_ppo_loss,
    minibatches=text_ppo.shuffled_minibatches,
    keys=("ppo", "policy.kl_target"),
    check=_check_ppo,
)


POLICY_METHODS: dict[str, PolicyMethod] = {
    "reinforce": REINFORCE,
    "self-critical": SELF_CRITICAL,
    "rloo": RLOO,
    "grpo": GRPO,
    "ppo": PPO,
}
