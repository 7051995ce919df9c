"""Follows each walk of the manual in a copy of `examples/`, on the real models.

What each command printed is kept in the test's folder, under `outputs/`. The pages quote those files, so to renew a
page, run `pytest -m slow tests/test_walks.py -k NAME --basetemp FOLDER`.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.test_manual import ROOT, WALKS, blocks
from tests.training.runs import read_rows

# For each walk: its last run, a metric, and whether training should raise it.
LEARNT = {
    "tickets": ("runs/tickets", "eval/accuracy", True),
    "chat": ("runs/bicycles", "eval/loss", False),
    "tool": ("runs/tuned", "eval/reward", True),
    "distil": ("runs/student", "eval/kl", False),
    "search": ("runs/help-desk", "eval/recall_at_1", True),
}


def shell_commands(page):
    return "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()


def users_environment():
    """It finds this Python and its `burnish` first, and lacks the flags with which tests compile slow programs."""
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    return environment | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def run(line, folder, output):
    shell = ["bash", "-o", "pipefail", "-c", line]
    with output.open("w", encoding="utf-8") as file:
        print(f"$ {line}", file=file, flush=True)
        streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": subprocess.STDOUT}
        finished = subprocess.run(shell, cwd=folder, env=users_environment(), **streams)
    assert finished.returncode == 0, output.read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("page", WALKS, ids=lambda page: page.stem)
def test_the_commands_of_a_walk_run_and_its_model_learns(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("runs"))
    (tmp_path / "outputs").mkdir()
    folder = tmp_path
    left_out = []
    for number, line in enumerate(shell_commands(page)):
        program, _, rest = line.partition(" ")
        if program == "cd":
            folder = folder / rest
        elif program.startswith("llama-") and not shutil.which(program):
            left_out.append(program)
        else:
            run(line, folder, tmp_path / "outputs" / f"{number}.txt")

    run_folder, metric, should_rise = LEARNT[page.stem]
    before, *_, after = [row[metric] for row in read_rows(folder / run_folder / "metrics.jsonl") if metric in row]
    assert after > before if should_rise else after < before
    if left_out:
        pytest.skip(f"All else ran, but {left_out[0]} of llama.cpp is not on PATH.")
