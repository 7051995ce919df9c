"""The task `control`, as a recipe sees it."""

from collections.abc import Mapping
from typing import Any

from burnish.models.settings import ModelSettings
from burnish.rl.env_settings import KEYS_OF_TOOLS
from burnish.rl.settings import PolicySettings
from burnish.tasks.task import EnvironmentKind

# Normalised returns have a root mean square of about 1.
_LARGEST_RETURN = 5.0


def _bucket_width(keys: Mapping[str, Any]) -> float:
    """10 over `ppo.value_buckets`."""
    buckets = keys.get("ppo.value_buckets")
    return 2 * _LARGEST_RETURN / (buckets if isinstance(buckets, int) and buckets > 0 else 1)


CONTROL = EnvironmentKind(
    metric="return",
    summary="Teach an agent to act in a Gymnasium environment, by PPO.",
    required={"env.name": "CartPole-v1", "train.env_steps": 100_000},
    keys=("env", "agent", "train.env_steps", "eval.episodes", "policy", "ppo"),
    unused=(
        *(f"model.{key}" for key in ModelSettings.model_fields if key != "name"),
        *("lora", "data", "mesh", "train.memory_gib", "eval.batch_size", *KEYS_OF_TOOLS),
        *(f"train.{key}" for key in ("steps", "epochs", "batch_size", "micro_batch_tokens", "precision", "remat")),
        *(f"policy.{key}" for key in PolicySettings.model_fields if key not in ("discount", "entropy_weight")),
    ),
    defaults={
        "optimizer.learning_rate": 1e-3,
        "optimizer.schedule": "linear_decay",
        "policy.discount": 0.99,
        "ppo.epochs": 10,
        "ppo.minibatch_size": 128,
        "ppo.bucket_width": _bucket_width,
    },
)
