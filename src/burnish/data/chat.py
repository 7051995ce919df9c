"""Conversations, as a row's cell holds them."""

from collections.abc import Mapping
from typing import Any

from burnish.data.cells import cell, cell_text, literal
from burnish.data.columns import Columns
from burnish.data.table import Row
from burnish.errors import BurnishError, brief, suggest

Message = dict[str, Any]
"""Has "role" and "content", both text. Other keys, such as "tool_calls", are left for the chat template."""

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant"}
_SHAREGPT = {"from": "role", "value": "content"}
_WANTED = '{"role": "user", "content": "Hello"}'


def read_messages(row: Row, columns: Columns) -> list[Message]:
    column = columns.named.get("messages", "messages")
    value = cell(row, column) if "messages" in columns.named else columns.text(row, "messages")
    listed = literal(value) if isinstance(value, str) else value
    if not isinstance(listed, list | tuple) or not listed:
        raise BurnishError(
            f'{row.where}: "{column}" should be a list of messages such as [{_WANTED}], but is {brief(value)}.'
        )
    return [_message(each, f'{row.where}, message {at} of "{column}"') for at, each in enumerate(listed, 1)]


def _message(given: Any, where: str) -> Message:
    if not isinstance(given, Mapping):
        raise BurnishError(f"{where}: should be like {_WANTED}, but is {brief(given)}.")
    # Parquet gives every message the keys of all the others, as nulls.
    message: Message = {_SHAREGPT.get(key, str(key)): value for key, value in given.items() if value is not None}
    if message.get("tool_calls"):
        message.setdefault("content", "")
    for key in ("role", "content"):
        if key not in message:
            raise BurnishError(f'{where}: has no "{key}". It should be like {_WANTED}, but is {brief(given)}.')
    role, content = str(message["role"]), message["content"]
    if role.lower() not in _ROLES:
        raise BurnishError(f"{where}: {brief(role)} is not a role.{suggest(role, _ROLES.values())}")
    parts = [_part(each, where) for each in content] if isinstance(content, list | tuple) else [content]
    text = "".join(cell_text(Row({"content": part}, where), "content") for part in parts)
    return message | {"role": _ROLES[role.lower()], "content": text}


def _part(part: Any, where: str) -> Any:
    if not isinstance(part, Mapping) or part.get("type", "text") != "text" or part.get("text") is None:
        raise BurnishError(
            f'{where}: its content has the part {brief(part)}. Only parts like {{"type": "text", "text": "Hello"}} '
            "can be read."
        )
    return part["text"]
