import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from burnish.recipe.reading import read_recipe
from burnish.rl.toolbox import Toolbox
from tests.mesh.jobs import logged
from tests.training.runs import read_rows

PLACES = Path(__file__).parents[1] / "examples" / "places.py"
STATES = {"NV": (39, -117), "TX": (31, -99), "ME": (45, -69)}


@pytest.fixture
def places(tmp_path, monkeypatch, capsys):
    """Runs the example in a scratch folder, and gives the error that it prints."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [str(PLACES), *map(str, arguments)])
        runpy.run_path(str(PLACES), run_name="__main__")
        return float(capsys.readouterr().out.split()[-1])

    return run


@pytest.mark.end_to_end
def test_places_learns_its_own_rows_and_then_a_folder_in_the_same_place(places, tmp_path):
    assert places() < 1
    # Each dev place is 3 degrees north of its twin: half of 3 squared shows that dev.csv is what is scored.
    for name, north in (("train", 0), ("dev", 3)):
        rows = [f"Salem {state},{latitude + north},{longitude}\n" for state, (latitude, longitude) in STATES.items()]
        (tmp_path / f"{name}.csv").write_text("place,latitude,longitude\n" + "".join(rows))
    assert places(tmp_path) == pytest.approx(4.5, abs=0.2)


@pytest.mark.end_to_end
def test_a_task_a_reward_and_an_optimizer_come_from_outside(tiny_hub, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(PLACES.with_name("extending.py")), run_name="__main__")
    assert re.search(r"\{'stars': [1-5]\} \{'stars': [1-5]\}\nvariety: \d", capsys.readouterr().out)
    losses = logged(tmp_path / "runs" / "stars", "loss")
    assert np.mean(losses[-10:]) < np.mean(losses[:10])


@pytest.mark.parametrize("script", sorted(PLACES.parent.rglob("*.py")), ids=lambda path: path.name)
def test_examples_import_public_names_only(script):
    imported = re.findall(r"(?m)^\s*(?:from|import) (burnish[\w.]*)", script.read_text())
    assert set(imported) <= {"burnish", "burnish.data", "burnish.learner", "burnish.losses", "burnish.nn"}


@pytest.mark.parametrize("script", ["calculator/problems.py", "guessing/games.py"])
def test_the_lessons_show_the_schema_that_tuning_will(script, tmp_path, monkeypatch):
    script = PLACES.parent / script
    monkeypatch.chdir(tmp_path)
    subprocess.run([sys.executable, "-B", script], check=True)
    assert read_recipe(script.with_name("teach.toml")).data.train.endswith("lessons.jsonl")
    schemas = Toolbox(read_recipe(script.with_name("tune.toml")).env).schemas
    assert json.dumps(read_rows(tmp_path / "lessons.jsonl")[0]["tools"]) == json.dumps(schemas)


@pytest.mark.hub
@pytest.mark.parametrize("recipe", sorted(PLACES.parent.glob("*/recipe.toml")), ids=lambda path: path.parent.name)
def test_each_recipe_trains_as_it_stands(recipe, command, tmp_path):
    assert command("train", recipe, f"out={tmp_path / 'run'}").status == 0
    assert any((tmp_path / "run" / "model").glob("*.safetensors"))
