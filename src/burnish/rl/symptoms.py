"""A callback that watches a run's metrics, and warns in plain words of the usual ways in which RL goes wrong."""

import logging
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from burnish.training.events import Event
from burnish.training.state import Metrics

logger = logging.getLogger(__name__)

_UPDATES_IN_ROW = 5
# Once this share of a rollout's completions has ended, the model is taken to be one that ends its texts.
_SHARE_THAT_ENDS = 0.5


class _Symptom(NamedTuple):
    shows_in: Callable[[float], bool]
    message: str


# By the logged metric in which each shows.
_SYMPTOMS = {
    "flat_groups": _Symptom(
        lambda share: share > 0.5,
        "most groups have had the same reward for all their samples, and such a group teaches nothing. Unless the task "
        "is solved, check the reward, give partial credit, or raise decode.temperature or policy.group_size.",
    ),
    "kl": _Symptom(
        lambda nats: nats > 2,
        "the model has been more than 2 nats a token from where it started, and may be gaming the reward. Read "
        "samples.jsonl, and raise policy.kl_weight or lower the learning rate.",
    ),
    "distinct_pairs": _Symptom(
        lambda share: share < 0.15,
        "the completions have collapsed to repeats: under 15% of their token pairs are distinct. Raise "
        "policy.kl_weight or policy.entropy_weight, or lower the learning rate.",
    ),
    "ended": _Symptom(
        lambda share: share == 0,
        "every completion has run into the length limit. If they are meant to end, raise decode.max_new_tokens, or "
        "with tools, env.max_turns.",
    ),
    "tool_failures": _Symptom(
        lambda share: share > 0.9,
        "nearly every tool call has failed. Read the tools' answers in samples.jsonl. If the calls are malformed, "
        "teach their form with a few conversations first.",
    ),
    "tool_calls": _Symptom(
        lambda calls: calls == 0,
        "no sample has called a tool, so nothing can teach the model to. Teach the form of a call with a few "
        "conversations first, or raise decode.max_new_tokens.",
    ),
    "clipped_returns": _Symptom(
        lambda share: share > 0.5,
        "most returns have fallen outside the value head's buckets, so it cannot learn them. Raise ppo.bucket_width.",
    ),
}


class Symptoms:
    """A callback that warns once of each symptom that lasts."""

    def __init__(self, meant_to_end: bool = True) -> None:
        """A base model that continues a text is not meant to end within a few words, unless it is seen to."""
        self._meant_to_end = meant_to_end
        self._updates_in_row: Counter[str] = Counter()
        self._warned_of: set[str] = set()

    def __call__(self, event: Event) -> None:
        metrics = event.metrics
        if metrics.get("ended", 0) >= _SHARE_THAT_ENDS:
            self._meant_to_end = True

        for name in _SYMPTOMS:
            if self._shows(name, metrics):
                self._updates_in_row[name] += 1
            else:
                self._updates_in_row[name] = 0
            if self._updates_in_row[name] >= _UPDATES_IN_ROW:
                self._warn_once(name, f"For {_UPDATES_IN_ROW} updates")

        # Without a penalty, training reads no reference, and only evaluation measures the KL.
        if "kl" not in metrics and _SYMPTOMS["kl"].shows_in(metrics.get("eval/kl", 0)):
            self._warn_once("kl", "In evaluation")

    def _shows(self, name: str, metrics: Metrics) -> bool:
        if name == "distinct_pairs" and "tool_calls" in metrics:  # Every call repeats the form of one.
            return False
        if name == "ended" and not self._meant_to_end:
            return False
        return name in metrics and _SYMPTOMS[name].shows_in(metrics[name])

    def _warn_once(self, name: str, when: str) -> None:
        if name not in self._warned_of:
            self._warned_of.add(name)
            logger.warning("%s, %s", when, _SYMPTOMS[name].message)
