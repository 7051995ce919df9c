"""The files beside this one are the public surface. A release may add lines to them, and never removes or changes one.

After a deliberate addition, run these tests with BURNISH_WRITE_SURFACE=1.
"""

import dataclasses
import inspect
import os
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import pytest
import typer

import burnish
from burnish.cli.main import app
from burnish.recipe.reference import choices
from burnish.recipe.schema import Recipe, sections
from burnish.settings import Settings
from burnish.tasks.table import TASKS
from tests.training.runs import read_rows

HERE = Path(__file__).parent
EXAMPLES = [
    pytest.param(recipe, marks=() if recipe.parent.name in ("text-classification", "control") else pytest.mark.slow)
    for recipe in sorted(HERE.parents[1].glob("examples/*/recipe.toml"))
]
# Users get these from Burnish, and do not construct them.
RECEIVED = {"Event", "Layer", "Pipeline", "Plan", "Result", "Vocabulary"}


def check(name, lines):
    file, text = HERE / f"{name}.txt", "".join(f"{line}\n" for line in lines)
    if os.environ.get("BURNISH_WRITE_SURFACE"):
        file.parent.mkdir(exist_ok=True)
        file.write_text(text)
    assert text == file.read_text()


def signature(function):
    def bare(each):
        plain = each.default is each.empty or isinstance(each.default, bool | int | float | str | tuple | None)
        return each.replace(annotation=each.empty, default=each.default if plain else ...)

    parameters = [bare(each) for each in inspect.signature(function).parameters.values() if each.name != "self"]
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def members(kind):
    if kind is burnish.nn.Layer:
        return ["init" + signature(kind.init), "n_in", "n_out"]
    if issubclass(kind, burnish.nn.Layer | Settings):
        return []
    fields = [each.name for each in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    own = {name: each for name, each in vars(kind).items() if name not in fields}
    found = [name for name, each in own.items() if isinstance(each, property)]
    methods = [name for name in own if not name.startswith("_") and inspect.isroutine(getattr(kind, name))]
    found += [name + signature(getattr(kind, name)) for name in methods]
    return [name for name in fields + found if not name.startswith("_")]


def python_names(module):
    for name in sorted(module.__all__):
        found, full = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.ismodule(found):
            yield from python_names(found)
        elif not inspect.isclass(found):
            yield full + signature(found)
        else:
            plain = name in RECEIVED or issubclass(found, Exception | Settings) or found is burnish.Callback
            yield full + ("" if plain else signature(found.__init__ if issubclass(found, eqx.Module) else found))
            yield from (f"{full}.{member}" for member in members(found))


def test_the_python_names_are_those_listed():
    check("python", python_names(burnish))


def test_the_commands_and_flags_are_those_listed():
    group = typer.main.get_command(app)
    commands = {"burnish": group} | {f"burnish {name}": each for name, each in group.commands.items()}
    flags = {
        name: [flag for each in one.params for flag in each.opts if flag[0] == "-"] for name, one in commands.items()
    }
    check("commands", (f"{name} {flag}".strip() for name in commands for flag in ["", *flags[name]]))


def test_the_recipe_keys_are_those_listed():
    lines = [f"task = {task}" for task in TASKS]
    for prefix, section in sections(Recipe):
        for name, field in section.model_fields.items():
            lines += [prefix + name, *(f"{prefix}{name} = {word}" for word in choices(field.annotation))]
    check("recipe", sorted(lines))


@pytest.mark.parametrize("recipe", EXAMPLES, ids=lambda path: path.parent.name)
def test_each_example_trains_and_its_output_keys_are_those_listed(recipe, tiny_hub, tmp_path):
    name = recipe.parent.name
    short = {"env.rollout_steps": 200, "env.count": 1, "train.env_steps": 200, "eval.episodes": 1}
    run = burnish.train(recipe, {"out": tmp_path} | (short if name == "control" else {"train.steps": 1})).folder
    rows = min(file for file in recipe.parent.iterdir() if file.suffix in (".csv", ".jsonl", ".txt"))
    written = {file.name: read_rows(file) for file in run.glob("*.jsonl")}
    written["predict"] = [next(burnish.predict(run, input=rows))]
    check(
        f"outputs/{name}",
        sorted({f"{where}: {key}" for where, lines in written.items() for line in lines for key in line}),
    )


@pytest.mark.slow
def test_a_type_checker_sees_the_public_names(tmp_path):
    program = "import burnish\nburnish.train().folder.upper()\nburnish.data.read('a').batch('b')\n"
    (tmp_path / "user.py").write_text(program)
    done = subprocess.run([sys.executable, "-m", "mypy", "user.py"], cwd=tmp_path, capture_output=True, text=True)
    assert '"Path" has no attribute "upper"' in done.stdout and 'expected "int"' in done.stdout
