"""The tables that a recipe names: files, Hub data sets, and rows handed over in Python."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from burnish.data.readers import ReadSettings, read_table
from burnish.data.table import Table, Tally
from burnish.errors import BurnishError
from burnish.recipe.keys import DATA_KEY, FROM_PYTHON, Keys


@dataclass(frozen=True)
class Inputs:
    objects: dict[str, Any] = field(default_factory=dict)
    """Rows from Python, by the name that stands for them in the recipe."""
    _opened: dict[str, Table] = field(default_factory=dict)

    def lift(self, value: Any, key: str = "") -> Any:
        """A recipe or overrides from Python, with each table in it taken out and a name left in its place."""
        if DATA_KEY.fullmatch(key) and not isinstance(value, str | os.PathLike | None):
            self.objects[FROM_PYTHON + key] = value
            return FROM_PYTHON + key
        if isinstance(value, Mapping):
            return {part: self.lift(item, f"{key}.{part}" if key else part) for part, item in value.items()}
        if key == "data.source" and isinstance(value, list | tuple):
            return [self.lift(item, f"{key}.{at}") for at, item in enumerate(value)]
        return value

    def table(self, name: str, options: ReadSettings) -> Table:
        """Each is opened once, since an iterator cannot be opened twice."""
        if name.startswith(FROM_PYTHON) and name not in self.objects:
            key = name.removeprefix(FROM_PYTHON)
            raise BurnishError(f"This run's {key} came from Python, and is not stored. Pass {key} again.")
        if name not in self._opened:
            self._opened[name] = read_table(self.objects.get(name, name), options)
        return self._opened[name]

    def digests(self, keys: Keys, options: ReadSettings, endless: bool) -> dict[str, str]:
        """The content of each table that the keys name. An endless one is known by its beginning."""
        found = {}
        for key, name in keys.items():
            if DATA_KEY.fullmatch(key):
                table, unending = self.table(name, options), endless and key != "data.eval"
                found[key] = (not unending and table.digest()) or _digest_rows(table, 100 if unending else None)
        return found

    def check_restartable(self) -> None:
        if not all(table.restartable for name, table in self._opened.items() if name != FROM_PYTHON + "data.eval"):
            raise BurnishError(
                "Cannot resume: an endless iterator cannot be taken back to where the run was. "
                "Pass a function that returns a fresh one, with the same rows each time."
            )


def _digest_rows(table: Table, most: int | None) -> str:
    digest = hashlib.sha256()
    for row in islice(table.rows(Tally()), most):
        digest.update(repr(dict(row.values)).encode())
    # An iterator has a digest of its own once it has been read through.
    return (most is None and table.digest()) or digest.hexdigest()
