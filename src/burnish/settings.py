"""The base of every recipe section. Each folder owns the section for its own part."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _as_text(value: Any) -> Any:
    return str(value) if type(value) is int else value


def _as_list(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple) else [value]


ONE_OR_SEVERAL = BeforeValidator(_as_list)
"""Lets a single value stand for a list of one."""
# `label=1` on the command line is a TOML integer, but means the label "1".
Text = Annotated[str, BeforeValidator(_as_text)]
Texts = Annotated[list[Text], ONE_OR_SEVERAL]
Share = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]


class Settings(BaseModel):
    """A typed, closed table of a recipe. The docstring under each key is its documentation."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    def idle_keys(self) -> dict[str, str]:
        """The keys that have no effect given the others, each with the reason. Setting one is an error."""
        return {}

    def with_unset(self, **defaults: Any) -> Self:
        """A copy in which each of these keys that is None has the value given."""
        return self.model_copy(update={key: value for key, value in defaults.items() if getattr(self, key) is None})
