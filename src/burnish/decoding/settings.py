"""The section [decode] of a recipe."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from burnish.settings import Settings, Share, Texts

STRATEGY_OF = {
    **dict.fromkeys(("temperature", "top_k", "top_p", "min_p"), "sample"),
    **dict.fromkeys(("beams", "length_penalty"), "beam"),
}
"""The one strategy that reads each of these keys."""


class DecodeSettings(Settings):
    """How completions are generated. For BART, the checkpoint's generation config replaces these defaults."""

    strategy: Literal["greedy", "sample", "beam"] = "greedy"
    """Take the likeliest token, draw one, or search for the likeliest completion."""
    max_new_tokens: PositiveInt | None = None
    """The longest completion, with any tools' answers. Default: 64, with tools 256; at most half of data.max_length."""
    stop: Texts = []
    """A completion ends with the first of these texts that it writes."""
    temperature: PositiveFloat = 1.0
    """Divides the logits before sampling."""
    top_k: NonNegativeInt = 0
    """Sample among the k likeliest tokens and their ties; 0 is off."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample among the fewest likeliest tokens that hold this probability."""
    min_p: Share = 0.0
    """Sample among the tokens that are at least so many times as likely as the likeliest; 0 is off."""
    repetition_penalty: PositiveFloat = 1.0
    """Above 1, it lowers the logit of each token that has come before; a causal model's prompt counts too."""
    beams: PositiveInt = 4
    """How many completions of each prompt beam search keeps."""
    length_penalty: float = 1.0
    """Beam search divides a completion's log-probability by its length to this power. More favours longer ones."""
    min_new_tokens: NonNegativeInt | None = None
    """No end token comes before so many others. Not for sampling. Default: 0."""
    no_repeat_ngram_size: NonNegativeInt | None = None
    """No run of so many tokens comes twice; a causal model's prompt counts too. Not for sampling. Default: 0, off."""

    @field_validator("stop")
    @classmethod
    def _check_stop(cls, texts: list[str]) -> list[str]:
        if "" in texts:
            raise ValueError("an empty text would end every completion at once")
        return texts

    def idle_keys(self) -> dict[str, str]:
        idle = {
            key: f'it needs the strategy "{strategy}"'
            for key, strategy in STRATEGY_OF.items()
            if strategy != self.strategy
        }
        if self.strategy == "sample":
            # The losses score samples under the model's own distribution, which knows nothing of these.
            idle |= dict.fromkeys(
                ("min_new_tokens", "no_repeat_ngram_size"), 'it needs the strategy "greedy" or "beam"'
            )
        return idle
