"""The Modelfile from which Ollama makes a model of the GGUF file.

Ollama's templates are Go's, and not Jinja. One is written only for a chat template that puts fixed texts round each
turn. Those are read off a made-up conversation, and checked on others.
"""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass

from burnish.data.chat_template import ChatTemplate
from burnish.data.conversation import Conversation, message
from burnish.data.settings import DataSettings, template_fields, with_fields_as
from burnish.data.tokenizer import Tokenizer
from burnish.errors import BurnishError, brief
from burnish.models.gguf.writer import GGUF_FILE

logger = logging.getLogger(__name__)

MODELFILE = "Modelfile"

_MARK = "\ue000"
"""Stands for the content of a message. No template writes it by itself."""
_EARLY_END = re.compile(r'"""\s*[\r\n]')
_ROLES_TO_CHECK = (
    ["user"],
    ["system", "user"],
    ["user", "assistant", "user"],
    ["system", "user", "assistant", "user", "assistant", "user"],
)


@dataclass(frozen=True)
class Frames:
    """The fixed texts of a chat template."""

    before_system: str
    after_system: str
    without_system: str
    """What comes before the first question if there is no system message."""
    after_question: str
    after_answer: str

    def render(self, roles: Sequence[str], contents: Sequence[str]) -> str:
        """A prompt, as Ollama renders it with `go_template`."""
        after = {"system": self.after_system, "user": self.after_question, "assistant": self.after_answer}
        start = self.before_system if roles[0] == "system" else self.without_system
        return start + "".join(content + after[role] for role, content in zip(roles, contents, strict=True))

    def go_template(self) -> str:
        # Ollama joins all system messages in .System, and neighbouring turns of one role in one message.
        system = _go_text(self.before_system) + "{{ .System }}" + _go_text(self.after_system)
        return "\n".join(
            [
                "{{ if .System }}" + system,
                "{{- else }}" + _go_text(self.without_system) + "{{ end }}",
                "{{- range .Messages }}",
                '{{- if eq .Role "user" }}{{ .Content }}' + _go_text(self.after_question),
                '{{- else if eq .Role "assistant" }}{{ .Content }}' + _go_text(self.after_answer) + "{{ end }}",
                "{{- end }}",
            ]
        )


def modelfile_text(
    tokenizer: Tokenizer, opening: str, chats: bool, data: DataSettings, stop_texts: Sequence[str], has_tools: bool
) -> str:
    """`opening` is the token that Ollama puts before a prompt by itself."""
    lines = [f"FROM ./{GGUF_FILE}"]
    form = data.templates.get("prompt", "{prompt}")
    if with_fields_as(form, _MARK) != _MARK and (chats or len(set(template_fields(form))) > 1):
        logger.warning("The %s lacks data.templates.prompt, so write each prompt in that form yourself.", MODELFILE)
        form = "{prompt}"
    if not chats:
        # Without this, Ollama would take a chat template that the model was not trained with.
        fixed_texts = with_fields_as(form, _MARK).split(_MARK)
        lines += _instruction("TEMPLATE", "{{ .Prompt }}".join(map(_go_text, fixed_texts)))
    elif not has_tools and (frames := frames_of(tokenizer.template, opening)):
        lines += _instruction("TEMPLATE", frames.go_template())
    else:
        logger.warning(
            "The %s has no TEMPLATE, since the run's prompts are more than fixed texts round each turn. Ollama "
            "then chooses one itself, so check its prompts. llama.cpp follows the template in %s.",
            MODELFILE,
            GGUF_FILE,
        )
    if data.system is not None:
        lines += _instruction("SYSTEM", data.system)
    end_tokens = [str(tokenizer.backend.id_to_token(end_id)) for end_id in tokenizer.end_ids]
    for text in dict.fromkeys([*end_tokens, *stop_texts]):
        lines += _instruction("PARAMETER stop", text)
    return "\n".join(lines) + "\n"


def frames_of(template: ChatTemplate | None, opening: str) -> Frames | None:
    """None unless the template's prompts are just the messages, between fixed texts."""
    if template is None or template.writes_date:
        return None

    def prompt(roles: Sequence[str], contents: Sequence[str]) -> str:
        messages = [message(role, content) for role, content in zip(roles, contents, strict=True)]
        return template.render(Conversation(messages), MODELFILE, add_generation_prompt=True).removeprefix(opening)

    try:
        with_system = prompt(["system", "user"], [_MARK] * 2).split(_MARK)
        without = prompt(["user", "assistant", "user"], [_MARK] * 3).split(_MARK)
        if len(with_system) != 3 or len(without) != 4:
            return None
        frames = Frames(*with_system[:2], *without[:3])
        for roles in _ROLES_TO_CHECK:
            # Some templates trim a message, or leave out an earlier thought.
            contents = [f" <think>{index}</think> {role}\n" for index, role in enumerate(roles)]
            if prompt(roles, contents) != frames.render(roles, contents):
                return None
    except BurnishError:  # It refuses a system message.
        return None
    return frames


def _go_text(text: str) -> str:
    """As a string constant, in which neither braces nor white space mean anything."""
    if not text:
        return ""
    return '{{ "' + "".join(map(_go_character, text)) + '" }}'


def _go_character(character: str) -> str:
    escapes = {"\n": r"\n", '"': r"\"", "\\": r"\\"}
    if character in escapes:
        return escapes[character]
    return character if character.isprintable() else rf"\U{ord(character):08x}"


def _instruction(name: str, value: str) -> list[str]:
    """A Modelfile has no escapes. Three quotes at a line's end close a value, and unprintable characters are lost."""
    is_printable = all(character.isprintable() or character in "\t\r\n" for character in value)
    if is_printable and not _EARLY_END.search(value):
        return [f'{name} """{value}"""']
    logger.warning(
        "The %s leaves out %s %s, which its syntax cannot spell. Pass that with each request to Ollama.",
        MODELFILE,
        name,
        brief(value),
    )
    return []
