"""Builds the rewards that a recipe's [[reward]] tables ask for: functions, metrics, classifiers and a discriminator."""

from collections.abc import Sequence

from burnish.errors import BurnishError, suggest
from burnish.mesh.products import Precision
from burnish.rl.classifier_reward import ClassifierReward
from burnish.rl.discriminator import Discriminator
from burnish.rl.function_reward import FunctionReward
from burnish.rl.metric_reward import METRICS, MetricReward
from burnish.rl.rewards import Reward, Scorer
from burnish.rl.settings import RewardSettings
from burnish.rl.toolbox import EnvironmentReward, Toolbox
from burnish.transformer.storage import Storage
from burnish.usercode import load_function


def build_rewards(
    tables: Sequence[RewardSettings],
    *,
    max_new_tokens: int,
    precision: Precision,
    discriminator: Discriminator,
    storage: Storage | None = None,
    toolbox: Toolbox | None = None,
) -> list[Reward]:
    """Imports the user's functions and opens the classifiers. `discriminator` serves a table that asks for one."""
    rewards: list[Reward] = []
    environment_class = None if toolbox is None else toolbox.environment_class
    if environment_class is not None and hasattr(environment_class, "get_reward"):
        rewards.append(Reward(environment_class.__name__, 1.0, EnvironmentReward(environment_class)))
    if not tables and not rewards:
        raise BurnishError(
            "Reward tuning needs a reward. Add a [[reward]] table with a classifier, a metric or a function, "
            "or pass reward.0.function=rewards.py:NAME. An environment may have a method get_reward instead."
        )
    if len([table for table in tables if table.discriminator]) > 1:
        raise BurnishError("A run has one discriminator. Remove the other [[reward]] tables that ask for it.")

    for index, table in enumerate(tables):
        name = table.name or _default_name(table)
        if any(name == earlier.name for earlier in rewards):
            name = f"{name}_{index}"

        scorer: Scorer
        if table.function:
            function = load_function(table.function, dict(toolbox.modules) if toolbox else None)
            scorer = FunctionReward(name, function, table.timeout, table.form)
        elif table.metric:
            _check_metric(table.metric, f"reward.{index}.metric")
            scorer = MetricReward(table.metric, table.pattern, max_new_tokens)
        elif table.discriminator:
            scorer = discriminator
        else:
            scorer = ClassifierReward(table, precision=precision, storage=storage)
        rewards.append(Reward(name, table.weight, scorer))
    return rewards


def _default_name(table: RewardSettings) -> str:
    if table.function:
        return table.function.rpartition(":")[2]
    return table.metric or table.kind


def _check_metric(metric: str, key: str) -> None:
    if metric not in METRICS:
        raise BurnishError(f'{key}: there is no "{metric}".{suggest(metric, METRICS)}')
