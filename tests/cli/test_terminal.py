"""What the command shows is text, in any locale, and no signal gets past it."""

import gc
import io
import json
import logging
import os
import signal
import sys
import time

import pytest

import burnish
from burnish.run import verbs
from burnish.training.state import Evaluation

AWKWARD = "\x1b[31m \x9b2J \r \u202e café ⟦中⟧ 🙂"
OBEYED = set("\x1b\x9b\r\u202e")


def test_control_characters_are_escaped_in_errors_notices_and_results(command, monkeypatch):
    def plan(*_, **__):
        logging.getLogger("burnish.data").warning("label %s", AWKWARD)
        return AWKWARD

    def evaluate(*_):
        raise OSError(AWKWARD)

    monkeypatch.setattr(verbs, "plan", plan)
    monkeypatch.setattr(verbs, "whole_evaluation", evaluate)
    planned = command("plan")
    for shown in (planned.out, planned.err, command("evaluate").err, str(burnish.BurnishError(AWKWARD))):
        assert r"\x1b[31m" in shown and "café ⟦中⟧ 🙂" in shown
        assert not OBEYED & set(shown)


@pytest.mark.parametrize("encoding", ["ascii", "latin-1", "utf-8"])
def test_any_encoding_shows_a_plan_and_keeps_the_values_of_json(command, monkeypatch, encoding):
    def shown_by(*arguments):
        stream = io.TextIOWrapper(io.BytesIO(), encoding)
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", stream)
            assert command(*arguments).status == 0
        stream.seek(0)
        return stream.read()

    monkeypatch.setattr(verbs, "plan", lambda *_, **__: AWKWARD)
    monkeypatch.setattr(verbs, "predict", lambda *_, **__: [{"completion": AWKWARD}])
    assert ("⟦中⟧" if encoding == "utf-8" else r"[[\u4e2d]]") in shown_by("plan")
    line = shown_by("predict", "--input", "rows.txt")
    assert json.loads(line) == {"completion": AWKWARD}
    assert not OBEYED & set(line)


def test_what_other_code_writes_goes_to_standard_error(capfd, monkeypatch):
    from burnish.cli.main import main

    def evaluate(*_):
        sys.stdout.write("from Python\n")
        os.write(1, b"[Gloo] Rank 0\n")
        return Evaluation({"loss": 1.0})

    monkeypatch.setattr(verbs, "whole_evaluation", evaluate)
    for name in ("handlers", "propagate"):
        monkeypatch.setattr(logging.getLogger("burnish"), name, getattr(logging.getLogger("burnish"), name))
    with pytest.raises(SystemExit):
        main(["evaluate", "--json"])
    assert capfd.readouterr() == ('{"loss": 1.0}\n', "from Python\n[Gloo] Rank 0\n")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_a_garbage_collection_still_ends_the_command(command, monkeypatch, number):
    def signal_once(*_):
        gc.callbacks.remove(signal_once)
        signal.raise_signal(number)

    def train(*_, **__):
        gc.callbacks.append(signal_once)
        gc.collect(0)
        time.sleep(5)
        raise burnish.BurnishError("The signal was lost.")

    monkeypatch.setattr(verbs, "train", train)
    assert command("train") == (128 + number, "", "")
