"""The manual's page of recipe keys, from the settings classes: `python -m tests.surface.reference docs/keys.md`."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from burnish.recipe.schema import Recipe
from burnish.recipe.template import toml_value
from burnish.recipe.validation import sections
from burnish.settings import Settings
from burnish.tasks.table import TASKS

_OPENING = """# Recipe keys

This page is written by `python -m tests.surface.reference docs/keys.md`, from the settings classes.
[Recipes](recipes.md) says how keys are set. A key with no default is unset, unless its meaning gives one.
"""


def page() -> str:
    return "\n".join([_OPENING, *_tables(), *_task_defaults()]) + "\n"


def choices(annotation: Any) -> list[Any]:
    """The words that a key takes, if it takes only some."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in choices(part)]


def _tables() -> Iterator[str]:
    every = dict(sections(Recipe))
    for prefix, section in every.items():
        name = prefix.removesuffix(".")
        yield "## " + (f"[[{name[:-2]}]]" if name.endswith(".0") else f"[{name}]" if name else "Top level") + "\n"
        first = next(other for other, same in every.items() if same is section)
        if first != prefix:
            yield f"Overrides [{first[:-1]}], and has the same keys.\n"
            continue
        if name:
            yield f"{_summary(section)} {_users(name)}".strip() + "\n"
        yield "| key | default | meaning |\n|---|---|---|"
        for key, field in section.model_fields.items():
            if f"{prefix}{key}." not in every and f"{prefix}{key}.0." not in every:
                meaning = " ".join(filter(None, [_meaning(prefix + key, field), _users(prefix + key)]))
                yield f"| `{key}` | {_default(field)} | {meaning} |"
        yield ""


def _summary(section: type[Settings]) -> str:
    assert section.__doc__, f"{section.__name__} has no docstring."
    return " ".join(section.__doc__.split())


def _meaning(key: str, field: FieldInfo) -> str:
    assert field.description, f"{key} has no docstring."
    words = ", ".join(f"`{each}`" for each in choices(field.annotation))
    text = " ".join(field.description.split()).replace("|", "\\|").replace("*", "\\*")
    takes_a_table = any(get_origin(kind) is dict for kind in get_args(field.annotation))
    return text + (f" One of {words}." if words and not takes_a_table else "")


def _default(field: FieldInfo) -> str:
    return "required" if field.is_required() else "" if field.default in (None, [], {}) else _code(field.default)


def _code(value: Any) -> str:
    return f"`{toml_value(value)}`"


def _users(key: str) -> str:
    users = [f"`{name}`" for name, kind in TASKS.items() if key in kind.keys]
    return f"For {', '.join(users)}." if users else ""


def _task_default(key: str, value: Any) -> str:
    """A default that depends on other keys is a function, whose docstring says how."""
    if callable(value):
        return f"`{key}` ({value.__doc__.lower().removesuffix('.')})"
    return f"`{key} = {toml_value(value)}`"


def _task_defaults() -> Iterator[str]:
    yield "## Defaults that a task changes\n\n| task | defaults |\n|---|---|"
    for name, kind in TASKS.items():
        own = [_task_default(key, value) for key, value in kind.defaults.items() if value is not None]
        yield f"| `{name}` | {', '.join(own) or 'none'} |"


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(page(), encoding="utf-8")
