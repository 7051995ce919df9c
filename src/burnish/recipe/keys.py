"""Recipes as flat tables of dotted keys, the form in which files, defaults and overrides are merged."""

import glob
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from burnish.data.readers import HUB_PREFIX
from burnish.errors import BurnishError
from burnish.hub import looks_like_path

Keys = dict[str, Any]

DATA_KEY = re.compile(r"data\.(train|eval|source\.\d+\.train)")
FROM_PYTHON = "python:"
"""Begins the name that stands, in a recipe, for rows that were handed over in Python."""

_FOLDERS = ("out", "data.cache")
_FILES = ("data.label_names", "model.word_vectors", "search.candidates")
_MODELS = re.compile(r"model\.name|reward\.\d+\.classifier")
_FUNCTIONS = re.compile(r"task|reward\.\d+\.function|optimizer\.(adjuster|after_update)|env\.name|agent\.network")
# Their values are text even where they read as TOML, as the template "{}" and the folder 1e-4 do.
_VERBATIM = re.compile(
    r"out|mesh\.(shape|layout|coordinator)|reward\.\d+\.pattern"
    r"|data\.(system|label_separator)|data\.(source\.\d+\.)?(templates|columns)\..*"
)


def flatten(value: Any, key: str = "") -> Keys:
    if isinstance(value, list | tuple) and value and all(isinstance(item, Mapping) for item in value):
        value = dict(enumerate(value))
    # An empty table is dropped, unless having it at all turns something on, as [optimizer.pruning] does.
    if isinstance(value, Mapping) and (value or not key.endswith(("optimizer.pruning", "optimizer.tracker", "lora"))):
        prefix = f"{key}." if key else ""
        return {name: leaf for part, item in value.items() for name, leaf in flatten(item, f"{prefix}{part}").items()}
    return {key: os.fspath(value) if isinstance(value, os.PathLike) else value}


def nest(keys: Keys) -> dict[str, Any]:
    tables: dict[str, Any] = {}
    for key, value in keys.items():
        *parents, last = key.split(".")
        table = tables
        for depth, part in enumerate(parents):
            table = table.setdefault(part, {})
            if not isinstance(table, dict):
                raise BurnishError(f"{'.'.join(parents[: depth + 1])} is given both a value and the key {key}.")
        table[last] = table.get(last, {}) if value == {} else value
    return _with_lists(tables)


def _with_lists(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if value and all(part.isdecimal() for part in value):
        return [_with_lists(value[part]) for part in sorted(value, key=int)]
    return {part: _with_lists(item) for part, item in value.items()}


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
    # Python's spellings of a truth value and of a fraction, which TOML lacks.
    toml = value.lower() if value in ("True", "False") else f"0{value}" if re.fullmatch(r"\.\d+", value) else value
    try:
        parsed = tomllib.loads(f"value = {toml}")["value"]
    except tomllib.TOMLDecodeError:
        return key, value
    listed = ".columns." in key and isinstance(parsed, list)
    return key, value if _VERBATIM.fullmatch(key) and not (listed or isinstance(parsed, str)) else parsed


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


def locate(keys: Keys, base: Path, former_base: Path | None = None) -> Keys:
    """The keys, with the paths among them made absolute from `base`.

    If `base` was moved from `former_base`, a file that is gone is looked for where it would be had it moved too.
    """

    def located(key: str, value: Any) -> Any:
        if isinstance(value, str) and _MODELS.fullmatch(key) and (base / value).exists():
            value = str(base.absolute() / value)
        if (path := path_in(key, value)) is None:
            return value
        found = Path(os.path.normpath(base.absolute() / os.path.expanduser(path)))  # noqa: PTH111  (pathlib raises)
        if former_base is not None and not _exists(found):
            moved = Path(os.path.normpath(base.absolute() / os.path.relpath(found, former_base)))
            found = moved if _exists(moved) else found
        return f"{found}:{value.rpartition(':')[2]}" if _FUNCTIONS.fullmatch(key) else str(found)

    return {key: located(key, value) for key, value in keys.items()}


def _exists(path: Path) -> bool:
    return path.exists() or bool(glob.glob(str(path)))  # noqa: PTH207  (the whole path may be a pattern)
