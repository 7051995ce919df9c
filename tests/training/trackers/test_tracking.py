"""When tracking begins and ends, and what a bad tracker cannot do. A stand-in for W&B's library plays the tracker."""

import gc
import json
import subprocess
import sys
import threading
import time

import psutil
import pytest

import burnish
from burnish import BurnishError
from burnish.training.trackers import tracking
from tests.control.recipes import RECIPE as CONTROL
from tests.mesh.jobs import finish, start_hosts, write_recipe
from tests.training.runs import log_of, on_own_rows, read_rows, snapshot, text_recipe, words
from tests.training.trackers.runs import at_step, ctrl_c, mistake, sigterm, trainer, warnings_in

STAND_IN = """
import json, os, signal, time
from types import SimpleNamespace

Settings = dict

def setup():
    return SimpleNamespace(settings=SimpleNamespace(project=None, run_name=None))

def called(name, **details):
    with open({record!r}, "a") as file:
        print(json.dumps(dict(call=name, pid=os.getpid(), **details)), file=file)
    print("The library chatters.")
    if name == {bad_call!r}:
        {misdeed}

def init(id, config, **_):
    called("init", id=id, config=config)
    return SimpleNamespace(
        settings=SimpleNamespace(sync_dir="."), offline=False, step=0, url="a page",
        log=lambda metrics, step, commit: called("log", line=dict(metrics, step=step)),
        finish=lambda exit_code: called("finish", exit_code=exit_code),
    )
"""


class Library:
    def __init__(self, folder):
        self._module = folder / "wandb.py"
        self._record = folder / "calls.jsonl"
        self._record.touch()
        self.misbehave(None, "pass")

    def misbehave(self, bad_call, misdeed):
        self._module.write_text(STAND_IN.format(record=str(self._record), bad_call=bad_call, misdeed=misdeed))

    def given(self, call, detail):
        return [each[detail] for each in read_rows(self._record) if each["call"] == call]

    @property
    def steps(self):
        return [line["step"] for line in self.given("log", "line")]


@pytest.fixture
def library(tmp_path, monkeypatch):
    folder = tmp_path / "library"
    folder.mkdir()
    library = Library(folder)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.delitem(sys.modules, "wandb", raising=False)  # Another test may have imported the real one.
    return library


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["text", "control"])
def test_a_recipe_sends_its_settings_and_its_log_and_only_training_needs_the_tracker(
    kind, library, command, tmp_path, out, monkeypatch
):
    if kind == "text":
        recipe = on_own_rows(text_recipe(tmp_path)) | {"train.steps": 5, "eval.at_start": True}
    else:
        recipe = CONTROL | {"out": out, "train.env_steps": 32 * 5, "eval.at_start": True}
    outcome = command("train", *words(recipe), "train.trackers=wandb", "train.log_every=2")
    assert outcome.status == 0 and "Tracking in Weights & Biases: a page" in outcome.err
    assert library.steps == [0, 2, 4, 5]
    assert library.given("log", "line") == read_rows(out / "metrics.jsonl")
    assert library.given("init", "config") == [json.loads((out / "run.json").read_text())["settings"]]
    assert "wandb" not in sys.modules

    monkeypatch.setitem(sys.modules, "wandb", None)
    burnish.evaluate(out)
    burnish.export(out, tmp_path / "exported")
    burnish.train(out, resume=True)
    assert library.given("finish", "exit_code") == [0]


@pytest.mark.slow
def test_a_tracker_that_failed_gets_the_log_when_the_finished_run_is_resumed(library, tmp_path, out):
    library.misbehave("init", "raise ConnectionError")
    burnish.train(text_recipe(tmp_path) | {"train.steps": 2, "train.trackers": "wandb"})
    assert library.steps == []
    library.misbehave(None, "pass")
    burnish.train(out, resume=True)
    assert (library.steps, library.given("finish", "exit_code")) == ([1, 2], [0])


@pytest.mark.parametrize(
    ("action", "raised", "exit_code"),
    [(sigterm, KeyboardInterrupt, 255), (ctrl_c, KeyboardInterrupt, 255), (mistake, ZeroDivisionError, 1)],
)
def test_the_tracker_is_told_why_a_run_ends_early(action, raised, exit_code, library, out):
    stopped = trainer(out, "wandb", callbacks=at_step(2, action))
    with pytest.raises(raised):
        stopped.run()
    assert (library.steps, library.given("finish", "exit_code")) == ([1, 2], [exit_code])


def test_a_trainers_stretches_share_one_opening_and_a_name_given_twice_counts_once(library, out):
    stretched = trainer(out, ["wandb", "wandb"])
    for steps in (2, 2, None, None):
        stretched.run(steps)
    assert (library.steps, library.given("finish", "exit_code")) == ([1, 2, 3, 4, 5, 6], [0])


@pytest.mark.slow
def test_a_trainer_that_is_superseded_or_dropped_ends_its_tracked_run(library, out):
    first = trainer(out, "wandb")
    first.run(2)
    second = trainer(out, "wandb", resume=True)
    second.run(1)
    assert library.given("finish", "exit_code") == [255]
    del second
    gc.collect()
    assert library.given("finish", "exit_code") == [255, 255]
    assert len(set(library.given("init", "id"))) == 1, "A resume that finds no checkpoint is still the same run."


def test_a_tracker_that_is_added_on_a_resume_gets_the_whole_log_and_the_id_lasts_until_an_overwrite(library, out):
    trainer(out, [], {"train.steps": 2}).run()
    manifest = json.loads((out / "run.json").read_text())
    del manifest["settings"]["train.trackers"]  # As in a run from before there was that key.
    (out / "run.json").write_text(json.dumps(manifest))
    trainer(out, "wandb", {"train.steps": 3}, resume=True).run()
    assert library.given("log", "line") == read_rows(out / "metrics.jsonl")

    trainer(out, [], {"train.steps": 4}, resume=True).run()
    trainer(out, "wandb", {"train.steps": 5}, resume=True).run()
    trainer(out, "wandb", overwrite=True).run()
    first, resumed, overwritten = library.given("init", "id")
    assert first == resumed != overwritten


@pytest.mark.parametrize(
    ("bad_call", "misdeed", "reason"),
    [
        ("init", "raise OSError('no such server')", "no such server"),
        pytest.param("init", "input('Your key: ')", "EOF when reading a line", marks=pytest.mark.slow),
        ("log", "raise OSError('too many requests')", "too many requests"),
        pytest.param("log", "os._exit(3)", "ended with status 3", marks=pytest.mark.slow),
        pytest.param(
            "log",
            "assert signal.alarm(0); signal.raise_signal(signal.SIGALRM)",
            "did not answer for 300 seconds",
            marks=pytest.mark.slow,
        ),
        ("finish", "raise OSError('upload failed')", "upload failed"),
    ],
)
def test_a_tracker_that_fails_warns_once_and_changes_nothing(bad_call, misdeed, reason, library, out, caplog):
    library.misbehave(bad_call, misdeed)
    trainer(out, "wandb").run()
    (warning,) = warnings_in(caplog)
    assert "Weights & Biases" in warning and reason in warning
    untracked = out.with_name("untracked")
    trainer(untracked, []).run()
    assert log_of(out) == log_of(untracked)
    assert snapshot(out / "model") == snapshot(untracked / "model")


def test_a_tracker_that_hangs_holds_up_neither_the_steps_nor_the_end(library, out, caplog, monkeypatch):
    monkeypatch.setattr(tracking, "_SECONDS_OF_SILENCE", 0.2)
    library.misbehave("log", "time.sleep(1000)")
    hanging = trainer(out, "wandb", {"train.steps": 800})  # Its lines are more than a pipe holds.
    hanging.run(1)
    wait_until(lambda: library.steps)
    assert hanging.run()["step"] == 800
    (warning,) = warnings_in(caplog)
    assert "had not answered when the run ended" in warning
    assert not psutil.pid_exists(*library.given("init", "pid"))


@pytest.mark.slow
@pytest.mark.parametrize(("stop", "seconds_to_stop"), [(ctrl_c, 1000), (sigterm, 0.2)])
def test_a_signal_cuts_short_the_wait_for_a_tracker(stop, seconds_to_stop, library, out, monkeypatch):
    monkeypatch.setattr(tracking, "_SECONDS_TO_STOP", seconds_to_stop)
    library.misbehave("finish", "time.sleep(1000)")
    stopped_at = []

    def stop_when_it_hangs():
        wait_until(lambda: library.given("finish", "pid"))
        stopped_at.append(time.monotonic())
        stop()

    threading.Thread(target=stop_when_it_hangs, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        trainer(out, "wandb").run()
    assert time.monotonic() - stopped_at[0] < 10
    assert (out / "model" / "model.safetensors").exists()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_tracker_that_is_not_installed_is_refused_before_a_run_is_replaced(out, tmp_path, monkeypatch):
    trainer(out, []).run()
    before = snapshot(out)
    (tmp_path / "wandb").mkdir()  # What the library leaves behind is not the library.
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    for library in ("wandb", "mlflow"):  # Another test may have imported it.
        monkeypatch.delitem(sys.modules, library, raising=False)
    with pytest.raises(BurnishError, match=r'pip install "burnish\[wandb,mlflow\]"'):
        trainer(out, ["wandb", "mlflow"], overwrite=True)
    assert snapshot(out) == before


def test_an_unknown_tracker_is_refused_with_the_known_ones(out):
    with pytest.raises(BurnishError, match=r"train\.trackers.*'comet'.*'wandb', 'mlflow' or 'trackio'"):
        trainer(out, "comet")


@pytest.mark.slow
def test_a_script_that_exits_before_the_last_step_ends_its_tracked_run(library, out):
    script = f"""
import sys
sys.path[:0] = {sys.path!r}
from tests.training.trackers.runs import trainer
unfinished = trainer({str(out)!r}, "wandb")
unfinished.run(2)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert (library.steps, library.given("finish", "exit_code")) == ([1, 2], [255])


@pytest.mark.slow
def test_of_two_hosts_only_one_tracks(library, tmp_path, out):
    recipe = write_recipe(tmp_path / "job", "decoder", steps=2)
    module_path = ":".join(sys.path)
    hosts = start_hosts("train", recipe, f"out={out}", "train.trackers=wandb", PYTHONPATH=module_path)
    assert [status for _, _, status in finish(hosts)] == [0, 0]
    assert library.given("log", "line") == read_rows(out / "metrics.jsonl")
    assert library.given("finish", "exit_code") == [0]
