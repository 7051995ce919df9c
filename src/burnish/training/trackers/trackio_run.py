"""A run in Trackio. The library reads its own TRACKIO_* variables for the folder, the server or the Space."""

import os
import warnings
from collections.abc import Sequence
from typing import Any

from burnish.errors import BurnishError
from burnish.training.trackers.tracked_run import DEFAULT_PROJECT, Description, Ending, Line


class TrackioRun:
    def __init__(self, description: Description) -> None:
        import trackio

        # The library catches its own failures, and makes warnings of them.
        self._failures: list[str] = []
        warnings.simplefilter("ignore")
        warnings.filterwarnings("default", category=UserWarning, module="trackio")
        warnings.showwarning = self._note_failure

        # It has no variable for the project, so this one is Burnish's.
        project = os.environ.get("TRACKIO_PROJECT") or DEFAULT_PROJECT
        # It resumes by name alone, so the name must tell apart runs whose folders are named alike.
        name = f"{description.name}-{description.id[:6]}"
        self._run = trackio.init(project=project, name=name, config=description.settings, resume="allow", embed=False)
        self._reserved_names = trackio.utils.RESERVED_KEYS
        # No public name gives this for a local store, a server and a Space alike.
        self.last_step = self._run._next_step - 1
        self.place = f"run {name} of project {project}"

    def log(self, lines: Sequence[Line]) -> None:
        for line in lines:
            metrics = {self._accepted_name(name): value for name, value in line.items() if name != "step"}
            self._run.log(metrics, step=line["step"])

    def end(self, ending: Ending) -> None:
        """Trackio keeps no record of how a run ended."""
        self._run.finish()
        if self._failures:
            raise BurnishError(self._failures[0])

    def _accepted_name(self, name: str) -> str:
        return f"{name}_" if name in self._reserved_names else name

    def _note_failure(self, message: Warning | str, *_where: Any, **_options: Any) -> None:
        self._failures.append(str(message))
