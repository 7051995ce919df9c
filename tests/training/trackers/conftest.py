import os

import pytest


@pytest.fixture(autouse=True)
def local_trackers(tmp_path, monkeypatch):
    """Every tracker writes under `tmp_path`, has none of the user's credentials, and reports to nobody."""
    for name in list(os.environ):
        if name.startswith(("WANDB_", "MLFLOW_", "TRACKIO_", "DATABRICKS_")):
            monkeypatch.delenv(name)
    variables = {
        "HOME": tmp_path,
        "NETRC": tmp_path / "netrc",
        "DO_NOT_TRACK": "true",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_DIR": tmp_path,
        "WANDB_CONFIG_DIR": tmp_path / "wandb-config",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "TRACKIO_DIR": tmp_path / "trackio",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.chdir(tmp_path)  # MLflow's default store is here.


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """These runs end before a tracker has started, which on a busy machine takes longer than a run would wait."""
    for name in ("_SECONDS_OF_SILENCE", "_SECONDS_TO_STOP"):
        monkeypatch.setattr(f"burnish.training.trackers.tracking.{name}", 120)
