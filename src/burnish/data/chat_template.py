"""A checkpoint's chat template, rendered as Transformers renders it, and what it writes for an assistant's turn."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from burnish.errors import BurnishError, brief
from burnish.hub import Checkpoint

TEMPLATE_FILE = "chat_template.jinja"

Messages = Sequence[Mapping[str, Any]]

_QUESTION = {"role": "user", "content": "What follows an answer?"}
_ANSWER = {"role": "assistant", "content": "Whatever follows this."}


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    tokens: Mapping[str, str]
    """The special tokens that it may name, such as bos_token."""

    def prompt(self, messages: Messages, where: str) -> str:
        """The text that a model reads before it answers."""
        return self._render(messages, True, where)

    def answer(self, messages: Messages, reply: Mapping[str, Any], where: str) -> str:
        """The text that follows `prompt(messages)` when `reply` is the answer, with whatever closes the turn.

        The reply is rendered as the last turn, since templates may rewrite the earlier ones.
        """
        # Mistral's template moves the system message once the question is answered, but writes any answer alike.
        for before in (messages, [_QUESTION]):
            prompt, whole = self.prompt(before, where), self._render([*before, reply], False, where)
            if whole.startswith(prompt):
                break
        else:
            raise BurnishError(
                f"{where}: the model's chat template asks for an answer with {brief(prompt[-40:])}, but does not "
                f"write an answered turn that way, so the tokens to learn cannot be told. {_WAY_OUT}"
            )
        if "".join(reply["content"].split()) not in "".join(whole.split()):
            raise BurnishError(
                f"{where}: the model's chat template leaves out or changes a part of the answer "
                f"{brief(reply['content'])}, which would then not be learnt. {_WAY_OUT}"
            )
        return whole[len(prompt) :]

    @cached_property
    def closing(self) -> str:
        """What it writes after the content of a last answer."""
        with suppress(BurnishError):  # A template that cannot be used is refused only to those who use it.
            _, found, after = self._render([_QUESTION, _ANSWER], False, "").rpartition(_ANSWER["content"])
            return after if found else ""
        return ""

    def _render(self, messages: Messages, asking: bool, where: str) -> str:
        try:
            return self._compiled.render(
                messages=list(messages), add_generation_prompt=asking, tools=None, documents=None, **self.tokens
            )
        except jinja2.TemplateSyntaxError as error:
            raise BurnishError(
                f"The model's chat template is not valid Jinja, at its line {error.lineno}: {error.message} {_WAY_OUT}"
            ) from None
        except Exception as error:  # A template is a program, and can fail in any way.
            raise BurnishError(f"{where}: the model's chat template refuses this conversation: {error}") from None

    @cached_property
    def _compiled(self) -> jinja2.Template:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        # The clock is read once, so that a prompt and its answer cannot fall on two sides of midnight.
        environment.globals.update(raise_exception=_refuse, strftime_now=datetime.now().strftime)
        return environment.from_string(self.source)


_WAY_OUT = f"Give the model's folder another {TEMPLATE_FILE}, or write plain prompts with data.templates.prompt."


class _Generation(jinja2.ext.Extension):
    """Passes over the {% generation %} marks by which some templates tell Transformers what to learn."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML, and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def load_chat_template(checkpoint: Checkpoint, stated: Any, tokens: Mapping[str, str]) -> ChatTemplate | None:
    """`stated` is what tokenizer_config.json has: a template, or a list of named ones. A file comes before it."""
    if path := checkpoint.file(TEMPLATE_FILE):
        stated = path.read_text(encoding="utf-8-sig")
    if isinstance(stated, list):
        stated = {each["name"]: each["template"] for each in stated}
    source = stated.get("default") if isinstance(stated, dict) else stated
    return ChatTemplate(source, tokens) if source else None
