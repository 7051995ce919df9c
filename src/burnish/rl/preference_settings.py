from typing import Literal

from pydantic import PositiveFloat

from burnish.settings import Settings


class PreferenceSettings(Settings):
    """What is learnt from pairs of a chosen and a rejected completion."""

    method: Literal["dpo", "reward-model"] = "dpo"
    """Teach the model to write the chosen one, or to score it higher, for use as a classifier reward."""
    beta: PositiveFloat = 0.1
    """DPO's reward is beta times the log-ratio to the starting model, so a larger one keeps the model closer."""

    def idle_keys(self) -> dict[str, str]:
        return {} if self.method == "dpo" else {"beta": 'it needs the method "dpo"'}
