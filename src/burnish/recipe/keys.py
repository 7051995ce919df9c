"""Recipes as flat tables of dotted keys, the form in which files, defaults and overrides are merged."""

import glob
import logging
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from burnish.data.readers import HUB_PREFIX
from burnish.disk import local_path
from burnish.errors import BurnishError
from burnish.hub import looks_like_path

logger = logging.getLogger(__name__)

Keys = dict[str, Any]

DATA_KEY = re.compile(r"data\.(train|eval|source\.\d+\.train)")
FROM_PYTHON = "python:"
"""Begins the name that stands, in a recipe, for rows that were handed over in Python."""

# Having one of these tables at all turns something on, so they are kept even when empty.
_SWITCHES = ("optimizer.pruning", "optimizer.tracker", "lora")
# The keys in this table are labels, which may hold dots or be numbers.
_BY_LABEL = "loss.class_weights"
# The keys whose values can be paths.
_FOLDERS = ("out", "data.cache")
_FILES = ("data.label_names", "model.word_vectors", "search.candidates")
_MODELS = re.compile(r"model\.(name|base)|teacher\.name|reward\.\d+\.classifier|data\.chat_template")
_FUNCTIONS = re.compile(
    r"task|reward\.\d+\.function|optimizer\.(adjuster|after_update)|env\.(name|tools)|agent\.network"
)
# Their values are text even where they read as TOML, as the template "{}" and the folder 1e-4 do.
_VERBATIM = re.compile(
    r"out|(eval\.)?decode\.stop|mesh\.(shape|layout|coordinator)|reward\.\d+\.pattern"
    r"|data\.(system|label_separator)|data\.(source\.\d+\.)?(templates|columns)\..*"
)
# Their own syntax gives a backslash its meaning.
_WITH_OWN_ESCAPES = re.compile(r"reward\.\d+\.pattern|data\.delimiter")
_ESCAPE = re.compile(r"\\[nrt]")
# A text in quotes, or one character. An apostrophe within a word opens no quotes.
_TOKEN_OF_VALUES = re.compile(r"""(?<!\w)(?:"(?:[^"\\]|\\.)*"|'[^']*')|.""", re.DOTALL)


def flatten(value: Any, key: str = "") -> Keys:
    """Nested tables by dotted key, under `key`. The tables of a list are numbered, as in reward.0.function."""
    if isinstance(value, list | tuple) and value and all(isinstance(item, Mapping) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, os.PathLike):
        return {key: os.fspath(value)}
    if not isinstance(value, Mapping) or (not value and key.endswith(_SWITCHES)):
        return {key: value}
    prefix = f"{key}." if key else ""
    keys: Keys = {}
    for part, item in value.items():
        keys |= flatten(item, f"{prefix}{part}")
    return keys


def nest(keys: Keys) -> dict[str, Any]:
    """The inverse of `flatten`."""
    tables: dict[str, Any] = {}
    for key, value in keys.items():
        *parents, last = _parts(key)
        table = tables
        for depth, part in enumerate(parents):
            table = table.setdefault(part, {})
            if not isinstance(table, dict):
                raise BurnishError(f"{'.'.join(parents[: depth + 1])} is given both a value and the key {key}.")
        if value == {}:  # An empty table must not wipe out keys that were set in it.
            table.setdefault(last, {})
        else:
            table[last] = value
    return _with_lists(tables)


def _parts(key: str) -> list[str]:
    if within(key, _BY_LABEL):
        return key.split(".", _BY_LABEL.count(".") + 1)
    return key.split(".")


def _with_lists(value: Any, prefix: str = "") -> Any:
    """Turns each table whose keys are all numbers into a list."""
    if not isinstance(value, dict) or prefix == f"{_BY_LABEL}.":
        return value
    if value and all(part.isdecimal() for part in value):
        return [_with_lists(value[part], f"{prefix}{part}.") for part in sorted(value, key=int)]
    return {part: _with_lists(item, f"{prefix}{part}.") for part, item in value.items()}


def within(key: str, parent: str) -> bool:
    return key == parent or key.startswith(f"{parent}.")


def parse_override(text: str) -> tuple[str, Any]:
    """`key=value`, where the value is TOML or else a bare string. `key=` gives None, which unsets the key."""
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise BurnishError(f'"{text}" should be a setting of the form key=value.')
    key = key.strip()
    if not value:
        return key, None
    try:
        parsed = tomllib.loads(f"value = {_as_toml(value)}")["value"]
    except tomllib.TOMLDecodeError:
        return key, value
    is_list_of_texts = (".columns." in key or key.endswith(".stop")) and isinstance(parsed, list)
    if _VERBATIM.fullmatch(key) and not isinstance(parsed, str) and not is_list_of_texts:
        return key, value
    return key, parsed


def parse_alternatives(text: str) -> tuple[str, list[Any]]:
    """`key=one,another`. A comma within brackets or quotes belongs to its value, as in `policy.clip=0.2,[0.2,0.28]`."""
    key, equals, values = text.partition("=")
    if not equals or not key.strip() or not values:
        raise BurnishError(f'"{text}" should give a key and the values to try, as in KEY=ONE,ANOTHER.')
    pieces = [""]
    depth = 0
    for token in _TOKEN_OF_VALUES.findall(values):
        depth += (token in "[{") - (token in "]}")
        if token == "," and depth == 0:
            pieces.append("")
        else:
            pieces[-1] += token
    return key.strip(), [parse_override(f"{key}={piece.strip()}")[1] for piece in pieces]


def warn_of_bare_escape(override: str) -> None:
    r"""A bare string keeps its backslashes. It must, since a prompt may as well hold LaTeX's \neq or \times."""
    key, value = parse_override(override)
    is_bare = value == override.partition("=")[2]
    if not is_bare or _WITH_OWN_ESCAPES.fullmatch(key) or path_in(key, value):
        return
    if escape := _ESCAPE.search(value):
        logger.warning(
            "In %s, %s stays a backslash and a letter. For a line break or a tab, put the value in double quotes that "
            "reach Burnish, as in '%s=\"%s\"'. In single quotes, it stays as it is without this warning.",
            key,
            escape[0],
            key,
            value,
        )


def _as_toml(value: str) -> str:
    """Mends Python's spellings of a truth value and of a fraction, which TOML lacks."""
    if value in ("True", "False"):
        return value.lower()
    if re.fullmatch(r"\.\d+", value):
        return f"0{value}"
    return value


def path_in(key: str, value: Any) -> Path | None:
    """The file or folder that a key names, if it names one."""
    if not isinstance(value, str):
        return None
    if DATA_KEY.fullmatch(key):
        return None if value.startswith((FROM_PYTHON, HUB_PREFIX)) else Path(value)
    if key in _FOLDERS + _FILES or (_MODELS.fullmatch(key) and looks_like_path(value)):
        return Path(value)
    home = value.rpartition(":")[0]
    return Path(home) if _FUNCTIONS.fullmatch(key) and home.endswith(".py") else None


def values_of(value: Any) -> list[Any]:
    """The items of a list, such as that of env.tools, and otherwise the one value."""
    return list(value) if isinstance(value, list | tuple) else [value]


def paths_in(key: str, value: Any) -> list[Path]:
    return [path for item in values_of(value) if (path := path_in(key, item))]


def function_names(value: Any) -> list[str]:
    """Each "file.py:name" without its file, which may move."""
    return [str(item).rpartition(":")[2] for item in values_of(value)]


def locate(keys: Keys, base: Path, former_base: Path | None = None) -> Keys:
    """The keys, with the paths among them made absolute from `base`.

    If `base` was moved from `former_base`, a file that is gone is looked for where it would be had it moved too.
    """

    def located(key: str, value: Any) -> Any:
        if isinstance(value, list | tuple) and _FUNCTIONS.fullmatch(key):
            return [located(key, item) for item in value]
        if isinstance(value, str) and _MODELS.fullmatch(key) and (base / value).exists():
            value = str(base.absolute() / value)
        path = path_in(key, value)
        if path is None:
            return value
        local_path(value, key)
        found = Path(os.path.normpath(base.absolute() / os.path.expanduser(path)))  # noqa: PTH111  (pathlib raises)
        if former_base is not None and not _exists(found):
            moved = Path(os.path.normpath(base.absolute() / os.path.relpath(found, former_base)))
            if _exists(moved):
                found = moved
        if _FUNCTIONS.fullmatch(key):
            function_name = value.rpartition(":")[2]
            return f"{found}:{function_name}"
        return str(found)

    return {key: located(key, value) for key, value in keys.items()}


def _exists(path: Path) -> bool:
    return path.exists() or bool(glob.glob(str(path)))  # noqa: PTH207  (the whole path may be a pattern)
