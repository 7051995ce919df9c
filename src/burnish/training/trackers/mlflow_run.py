"""A run in MLflow. The library reads its own MLFLOW_* variables for the server and the credentials."""

import hashlib
import os
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any

from burnish.training.trackers.tracked_run import DEFAULT_PROJECT, Description, Ending, Line

_STATUSES: dict[Ending, str] = {"finished": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}
# MLflow chooses a run's id itself, so ours is a tag.
_ID_TAG = "burnish.id"
_CHANGED_PREFIX = "changed."
_REFUSED_IN_NAME = re.compile(r"[^\w.\- ]|^\.")
# MLflow allows 250 characters, and its file store needs a name that fits 255 bytes.
_MOST_BYTES_IN_NAME = 220
_MOST_CHARACTERS_IN_VALUE = 6000


class MlflowRun:
    def __init__(self, description: Description) -> None:
        from mlflow import MlflowClient

        self._client = MlflowClient()
        run = self._find_or_create(description)
        self._id = run.info.run_id
        self._record_settings(description.settings, run.data.params, run.data.tags)
        self.last_step = int(run.data.metrics.get("step", -1))
        # The server's address is left out, since it may hold a password.
        self.place = f"run {self._id} of experiment {run.info.experiment_id}"

    def log(self, lines: Sequence[Line]) -> None:
        from mlflow.entities import Metric

        milliseconds = int(time.time() * 1000)
        metrics = []
        for line in lines:
            # The library splits a long batch. With "step" last, a resume never takes half a line for a whole one.
            names = sorted(line, key=lambda name: name == "step")
            metrics += [Metric(accepted_name(name), float(line[name]), milliseconds, line["step"]) for name in names]
        self._client.log_batch(self._id, metrics=metrics, synchronous=True)

    def end(self, ending: Ending) -> None:
        self._client.set_terminated(self._id, _STATUSES[ending])

    def _find_or_create(self, description: Description) -> Any:
        experiment_id = self._experiment_id()
        found = self._client.search_runs([experiment_id], f"tags.`{_ID_TAG}` = '{description.id}'")
        if not found:
            return self._client.create_run(experiment_id, run_name=description.name, tags={_ID_TAG: description.id})
        self._client.update_run(found[0].info.run_id, status="RUNNING")
        return found[0]

    def _experiment_id(self) -> str:
        """The library's client does not read these two variables. Only its `start_run` does."""
        from mlflow.exceptions import MlflowException

        name = os.environ.get("MLFLOW_EXPERIMENT_NAME")
        given_id = os.environ.get("MLFLOW_EXPERIMENT_ID")
        if given_id and not name:
            return given_id
        name = name or DEFAULT_PROJECT
        if self._client.get_experiment_by_name(name) is None:
            try:
                return self._client.create_experiment(name)
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # Another run may have been quicker.
                    raise
        return self._client.get_experiment_by_name(name).experiment_id

    def _record_settings(self, settings: Mapping[str, Any], params: Mapping[str, str], tags: Mapping[str, str]) -> None:
        """A param can never be changed, so the value that a resume gives to one is kept in a tag."""
        from mlflow.entities import Param, RunTag

        new_params = []
        changes = []
        for key, value in settings.items():
            name = accepted_name(key)
            text = str(value)[:_MOST_CHARACTERS_IN_VALUE]
            if name not in params:
                new_params.append(Param(name, text))
            elif text != tags.get(_CHANGED_PREFIX + name, params[name]):
                changes.append(RunTag(_CHANGED_PREFIX + name, text))
        self._client.log_batch(self._id, params=new_params, tags=changes, synchronous=True)


def accepted_name(name: str) -> str:
    """The name of a metric or a setting, as every store of MLflow takes it."""
    # The file store makes a folder of each slash, so `reward` would clash with `reward/NAME`. A client cannot tell
    # which store a server has.
    dotted = name.replace("/", ".")
    plain = _REFUSED_IN_NAME.sub("_", dotted)
    short = plain.encode()[:_MOST_BYTES_IN_NAME].decode(errors="ignore")
    if short == dotted:
        return dotted
    # The digest keeps apart names that differ only in what was lost, as those of the classes C# and C+ do.
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()
    return f"{short}-{digest[:6]}"
