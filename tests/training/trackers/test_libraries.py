"""The real libraries, with their local stores and offline modes."""

import json
import math
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import jax.numpy as jnp
import psutil
import pytest

from burnish.training.trackers.mlflow_run import accepted_name
from tests.training.runs import read_rows, text_recipe, words
from tests.training.trackers.runs import at_step, distance, mistake, sigterm, trainer, warnings_in
from tests.training.trackers.stores import READERS, in_mlflow, in_trackio, in_wandb

ALL = list(READERS)
ODD_NAMES = ["reward", "reward/brevity", "f1/C#", "f1/C+", "../up", "time", "é" * 300]


def losses_in(out):
    return [(line["step"], line["loss"]) for line in read_rows(out / "metrics.jsonl")]


def with_odd_terms(model, batch):
    return {"distance": distance(model, batch)} | {name: jnp.float32(at) for at, name in enumerate(ODD_NAMES)}


def test_a_stopped_and_resumed_run_is_one_tracked_run_with_each_step_once(tmp_path, caplog):
    out = tmp_path / "first-try"
    with pytest.raises(KeyboardInterrupt):
        trainer(out, ALL, {"checkpoint.every": 2}, callbacks=at_step(3, sigterm)).run()
    (stopped,) = in_mlflow(tmp_path)
    assert (stopped.status, stopped.series("loss")) == ("KILLED", losses_in(out))

    shutil.rmtree(out / "checkpoints" / "3")  # So step 3 is made again, as after a kill.
    moved = out.rename(tmp_path / "moved")
    trainer(moved, ALL, {"train.steps": 7}, resume=True).run()

    assert warnings_in(caplog) == []
    (wandb,), (mlflow,), (trackio,) = (read(tmp_path) for read in READERS.values())
    assert len(losses_in(moved)) == 7
    for stored in (wandb, mlflow, trackio):
        assert stored.series("loss") == losses_in(moved)
        assert stored.project == "burnish"
    tracked_id = json.loads((moved / "run.json").read_text())["tracked"]["id"]
    assert (wandb.name, mlflow.name, trackio.name) == ("first-try", "first-try", f"first-try-{tracked_id[:6]}")
    assert (wandb.status, mlflow.status) == (0, "FINISHED")
    assert wandb.settings["train.steps"] == trackio.settings["train.steps"] == 7
    assert mlflow.settings["train.steps"] == "6"
    assert [(key, value) for key, value in mlflow.tags.items() if "changed" in key] == [("changed.train.steps", "7")]


def test_names_that_mlflow_would_refuse_are_kept_apart_and_others_stay_readable():
    assert [accepted_name(name) for name in ("reward", "eval/f1/größe 2")] == ["reward", "eval.f1.größe 2"]
    odd = ["f1/C#", "f1/C+", "f1/C_", "x" * 300, "x" * 301]
    assert len({accepted_name(name) for name in odd}) == len(odd)


@pytest.mark.slow
def test_a_failed_run_and_the_one_that_overwrites_it_are_two_in_the_users_project(tmp_path, monkeypatch, caplog):
    for name in ("WANDB_PROJECT", "MLFLOW_EXPERIMENT_NAME", "TRACKIO_PROJECT"):
        monkeypatch.setenv(name, "mine")
    out = tmp_path / "run"
    with pytest.raises(ZeroDivisionError):
        trainer(out, ALL, callbacks=at_step(2, mistake)).run()
    trainer(out, ALL, loss=with_odd_terms, overwrite=True).run()

    assert warnings_in(caplog) == []
    stored = {name: read(tmp_path) for name, read in READERS.items()}
    for first, second in stored.values():
        assert (len(first.series("loss")), second.series("loss")) == (2, losses_in(out))
        assert first.project == second.project == "mine"
    assert [run.status for run in stored["wandb"] + stored["mlflow"]] == [1, 0, "FAILED", "FINISHED"]
    for value, name in enumerate(ODD_NAMES):
        assert stored["mlflow"][1].series(accepted_name(name))[0] == (1, value)
    assert stored["trackio"][1].series("time_")[0] == (1, ODD_NAMES.index("time"))


@pytest.mark.slow
def test_mlflows_file_store_takes_every_name(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "files").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    trainer(tmp_path / "run", "mlflow", loss=with_odd_terms).run()
    assert warnings_in(caplog) == []
    (metrics,) = tmp_path.glob("files/*/*/metrics")
    for value, name in enumerate(ODD_NAMES):
        assert (metrics / accepted_name(name)).read_text().split()[1:3] == [f"{value}.0", "1"]


@pytest.mark.slow
def test_a_value_that_is_not_finite_is_stored_as_nan(tmp_path, caplog):
    def with_infinity(model, batch):
        return {"distance": distance(model, batch), "ratio": jnp.float32(jnp.inf)}

    trainer(tmp_path / "run", ALL, loss=with_infinity, coefficients={"distance": 1}).run()
    assert warnings_in(caplog) == []
    for read in READERS.values():
        values = [value for _, value in read(tmp_path)[0].series("ratio")]
        assert len(values) == 6 and all(math.isnan(float(value)) for value in values)


@pytest.mark.slow
def test_a_server_that_refuses_or_a_missing_login_is_one_warning_each(tmp_path, monkeypatch, caplog):
    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(401)

        do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
        monkeypatch.setenv("WANDB_BASE_URL", address)
        monkeypatch.setenv("WANDB_MODE", "online")
        metrics = trainer(tmp_path / "run", ["mlflow", "wandb"]).run()
        server.shutdown()
    of_mlflow, of_wandb = sorted(warnings_in(caplog))
    assert metrics["step"] == 6
    assert "MLflow" in of_mlflow and "401" in of_mlflow
    assert "Weights & Biases" in of_wandb and "login" in of_wandb


@pytest.mark.slow
def test_a_failure_that_trackio_catches_itself_is_reported(tmp_path, caplog):
    (tmp_path / "trackio").mkdir()
    (tmp_path / "trackio" / "burnish.db").write_text("This is not a database.")
    trainer(tmp_path / "run", "trackio").run()
    (warning,) = warnings_in(caplog)
    assert "Trackio" in warning and "not a database" in warning


@pytest.mark.slow
def test_wandb_can_be_switched_off_by_its_own_variable(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    trainer(tmp_path / "run", "wandb").run()
    assert warnings_in(caplog) == [] and not list(tmp_path.rglob("*.wandb"))


@pytest.mark.slow
def test_the_command_is_killed_and_then_stopped_and_its_trackers_have_each_step_once(tmp_path):
    recipe = text_recipe(tmp_path) | {"train.steps": 1_000_000, "train.trackers": json.dumps(ALL)}
    recipe |= {"train.log_every": 10, "checkpoint.every": 100}
    out = recipe["out"]

    def launch_until(condition):
        command = [sys.executable, "-m", "burnish", "train", *words(recipe), "--resume"]
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)
        while not condition():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
        return process

    def last_step():
        return (out / "metrics.jsonl").read_text().count("\n") * 10

    killed = launch_until(lambda: (out / "checkpoints" / "100").exists() and last_step() % 100 in range(30, 70))
    workers = psutil.Process(killed.pid).children()
    killed.kill()
    killed.communicate()
    while any(worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE for worker in workers):
        time.sleep(0.1)
    assert in_mlflow(tmp_path)[0].status == "FAILED"

    killed_at = last_step()
    stopped = launch_until(lambda: last_step() > killed_at + 50)
    os.killpg(stopped.pid, signal.SIGTERM)
    _, printed = stopped.communicate()
    assert stopped.returncode == 143 and "has failed" not in printed
    (wandb,), (mlflow,), (trackio,) = in_wandb(tmp_path), in_mlflow(tmp_path), in_trackio(tmp_path)
    assert wandb.series("loss") == mlflow.series("loss") == trackio.series("loss") == losses_in(out)
    assert (wandb.status, mlflow.status) == (255, "KILLED")
