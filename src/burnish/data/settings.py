"""The keys of a recipe's `[data]` table. The docstring under each key is its entry in the manual."""

import re
from collections.abc import Mapping
from datetime import date
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from burnish.data.readers.settings import ReadSettings
from burnish.settings import Settings, Text, Texts

TEMPLATE_FIELD = re.compile(r"\{\{|\}\}|\{(?P<name>[^{}]*)\}")
"""In a template, a doubled brace stands for one brace, and {name} for a column."""

_SHARE_KEYS = ("weight", "final_weight", "steps")
_SHARE_KEYS_BY_MIX = {
    "constant": ("weight",),
    "exponential": ("weight", "final_weight"),
    "sigmoid": ("weight", "final_weight"),
    "round-robin": (),
    "sequential": ("steps",),
}


def with_fields_as(template: str, text: str) -> str:
    """A template with this text in each of its fields."""
    return TEMPLATE_FIELD.sub(lambda match: match[0][0] if match["name"] is None else text, template)


def template_fields(template: str) -> list[str]:
    return [match["name"] for match in TEMPLATE_FIELD.finditer(template) if match["name"] is not None]


def stated_names(columns: Mapping[str, str | list[str]], templates: Mapping[str, str]) -> list[str]:
    """Every column or path that these keys of a recipe name."""
    stated = []
    for names in columns.values():
        stated += [names] if isinstance(names, str) else names
    for template in templates.values():
        stated += template_fields(template)
    return stated


def _iso_date(value: object) -> str:
    """TOML reads a date without quotes as a date, and a run's manifest needs it as text."""
    return date.fromisoformat(str(value)).isoformat()


class MixSettings(Settings):
    """How updates are shared out among several sources."""

    mix: Literal["constant", "exponential", "sigmoid", "round-robin", "sequential"] = "constant"
    """How each update's source is chosen: by weights, fixed or moving to their final ones; in turn; or in order."""
    mix_rate: PositiveFloat | None = None
    """The weights move as exp(-mix_rate * step)."""

    @property
    def scheduled(self) -> bool:
        """Whether the weights change in the course of a run."""
        return self.mix in ("exponential", "sigmoid")

    def idle_keys(self) -> dict[str, str]:
        if self.scheduled:
            return {}
        return {"mix_rate": f'the mix is "{self.mix}"'}

    def idle_share_keys(self) -> dict[str, str]:
        """The keys of a source that this mix does not read, each with the reason."""
        used = _SHARE_KEYS_BY_MIX[self.mix]
        return {key: f'the mix is "{self.mix}"' for key in _SHARE_KEYS if key not in used}


class ShareSettings(Settings):
    """One source's part in a mix."""

    weight: NonNegativeFloat = 1.0
    """Its share of the updates, relative to the others."""
    final_weight: NonNegativeFloat | None = None
    """The weight that a scheduled mix moves to."""
    steps: PositiveInt | None = None
    """Its number of updates in a sequential mix. The last source goes on to the end."""
    mask: Texts = []
    """Patterns for the only weights that its updates may change."""


class SourceSettings(ShareSettings):
    """One of several training files. An update draws all its examples from one."""

    train: Text
    """The file."""
    name: Text | None = None
    """Its name in the logs. Default: the file's."""
    columns: dict[str, Text | list[Text]] = {}
    """Replaces data.columns for this file."""
    templates: dict[str, Text] = {}
    """Replaces data.templates for this file."""
    limit: PositiveInt | None = None
    """Replaces data.limit for this file."""


class DataSettings(MixSettings, ReadSettings):
    """The files to learn from, and how to read them."""

    train: Text | None = None
    """The training file, a glob of several, or hf://datasets/OWNER/NAME:SPLIT."""
    eval: Text | None = None
    """The evaluation file."""
    eval_share: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Without an evaluation file: hold out this share of the training examples, chosen by the seed."""
    columns: dict[str, Text | list[Text]] = {}
    """role = a column or a path into one; a list where a role takes several; [] for none. Default: found unaided."""
    templates: dict[str, Text] = {}
    """role = text built from columns, such as "{emotion}: {opening}". Used in prediction too."""
    chat: bool = False
    """Put each plain prompt through the model's chat template, as a user's turn. `messages` always go through it."""
    system: Text | None = None
    """A system message for each conversation that has none. It turns `chat` on."""
    chat_template: Text | None = None
    """In place of the model's: "chatml", a .jinja file, or another checkpoint. It turns `chat` on, and is exported."""
    template_options: dict[str, Any] = {}
    """Variables for the chat template, such as enable_thinking = false. A row's own chat_template_kwargs come first.
    They turn `chat` on."""
    template_date: Annotated[str, BeforeValidator(_iso_date)] | None = None
    """The day that a chat template takes for today, such as "2026-03-01". Default: the day on which the run began."""
    literal: bool = False
    """Take a cell or a message that spells messages, parts or a list of texts, in JSON or Python, for plain text."""
    label_names: list[Text] | Text | None = None
    """The labels in order: a list, or a file with one a line. Labels that are numbers then count from 0 in it."""
    label_separator: Text | None = None
    """What stands between the labels of a row that can have several, such as ","."""
    unlabelled: Texts | None = None
    """The values that stand for no label, such as -1 or "?". Their rows, or words, are left out. [] says none does."""
    max_length: PositiveInt | None = None
    """The most tokens in an example, prompt and completion together. Default: the model's limit."""
    too_long: Literal["cut", "drop", "error"] = "cut"
    """What happens to a longer example. A prompt is cut from its left, to keep the targets."""
    missing: Literal["error", "drop"] = "error"
    """What happens to a row with a null, or an empty cell, where a value is needed."""
    limit: PositiveInt | None = None
    """Read only the first rows of the training data."""
    eval_limit: PositiveInt | None = None
    """Read only the first rows of the evaluation data."""
    shuffle: bool = True
    """Shuffle the training examples anew in each epoch."""
    endless: bool = False
    """The training rows have no end, as from a generator. They are tokenised as needed, in their own order."""
    cache: bool | Text = True
    """The folder for tokenised data. true is ~/.cache/burnish, and false keeps nothing after the run."""
    source: list[SourceSettings] = []
    """Several training files, in place of `train`."""

    def idle_keys(self) -> dict[str, str]:
        idle: dict[str, str] = {}
        if self.source:
            idle |= super().idle_keys()
        if self.endless:
            idle |= dict.fromkeys(("eval_share", "shuffle", "limit"), "the data is endless")

        if self.eval is not None:
            idle["eval_share"] = "data.eval names an evaluation file"
        elif self.eval_share is None:
            idle["eval_limit"] = "there is no evaluation data"

        if self.source:
            for index in range(len(self.source)):
                idle |= {f"source.{index}.{key}": reason for key, reason in self.idle_share_keys().items()}
            idle |= dict.fromkeys(("train", "eval_share"), "there is a [[data.source]]")
        else:
            idle |= dict.fromkeys(("mix", "mix_rate"), "there is no [[data.source]]")
        return idle

    @property
    def evaluates(self) -> bool:
        return self.eval is not None or self.eval_share is not None

    @property
    def wanted_columns(self) -> list[str]:
        names = stated_names(self.columns, self.templates)
        for source in self.source:
            names += stated_names(source.columns, source.templates)
        return names

    def of_source(self, source: SourceSettings) -> "DataSettings":
        """The settings with which to read one of the sources."""
        changes: dict[str, Any] = {"train": source.train, "limit": source.limit or self.limit}
        # A role may move from a column to a template, so a source that states either replaces both.
        if source.columns or source.templates:
            changes["columns"] = source.columns
            changes["templates"] = source.templates
        return self.model_copy(update=changes)
