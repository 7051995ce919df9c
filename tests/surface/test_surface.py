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
from burnish.learner.schedules import FACTORS
from burnish.losses.weighted import Reduction
from burnish.metrics.text import TEXT_METRICS
from burnish.recipe.schema import Recipe
from burnish.recipe.validation import sections
from burnish.rl.metric_reward import METRICS
from burnish.settings import Settings
from burnish.tasks.table import TASKS
from tests.surface.reference import choices
from tests.training.runs import PAIRS, read_rows

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples"
SHORT = {"env.rollout_steps": 200, "env.count": 1, "train.env_steps": 200, "eval.episodes": 1}
SOURCES = [{"train": EXAMPLES / "seq2seq" / "train.csv", "name": name} for name in "ab"]
THUMBS = [row | {"label": index % 2} for index, row in enumerate(PAIRS)]
TOOLS = {
    "model.name": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "data.chat_template": "chatml",
    "data.max_length": 512,
    "env.tools": f"{EXAMPLES / 'calculator' / 'tools.py'}:calculator",
}
# An example, and the keys that change its outputs.
RUNS = {recipe.parent.name: (recipe.parent.name, {}) for recipe in sorted(EXAMPLES.glob("*/recipe.toml"))} | {
    "search": ("retrieval", {"retrieval.method": "sigmoid", "search.candidates": EXAMPLES / "retrieval" / "pairs.csv"}),
    "several-labels": ("text-classification", {"data.label_separator": ","}),
    "reward-model": ("preference-tuning", {"preference.method": "reward-model"}),
    "ppo": ("reward-tuning", {"policy.method": "ppo", "ppo.value_buckets": 2}),
    "self-critical": ("reward-tuning", {"policy.method": "self-critical"}),
    "discriminator": (
        "text-generation",
        {"task": "reward-tuning", "reward": [{"discriminator": True, "warmup_steps": 0}]},
    ),
    "kto": ("preference-tuning", {"preference.method": "kto", "data.train": THUMBS, "data.eval": THUMBS}),
    "tools": ("reward-tuning", TOOLS | {"policy.epochs": 2}),
    "learner": (
        "seq2seq",
        {"data.train": None, "data.source": SOURCES, "optimizer": {"l1": 0.1, "l2": 0.1, "tracker": {}}},
    ),
}
# Users get these from Burnish, and do not construct them.
RECEIVED = {"Event", "Layer", "LoadedModel", "Pipeline", "Plan", "Result", "Sweep", "Trial", "Vocabulary"}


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
    names = ["burnish.__version__"] * hasattr(burnish, "__version__") + list(python_names(burnish))
    check("python", names + [f"reduction = {word}" for word in choices(Reduction)])


def test_the_commands_and_flags_are_those_listed():
    group = typer.main.get_command(app)
    commands = {"burnish": group} | {f"burnish {name}": each for name, each in group.commands.items()}
    flags = {
        name: [flag for each in one.params for flag in each.opts if flag[0] == "-"] for name, one in commands.items()
    }
    check("commands", (f"{name} {flag}".strip() for name in commands for flag in ["", *flags[name]]))


def test_the_recipe_keys_are_those_listed():
    words = {"task": TASKS, "reward.0.metric": METRICS, "eval.metrics": TEXT_METRICS, "optimizer.schedule": FACTORS}
    lines = [f"{key} = {word}" for key, known in words.items() for word in known]
    for prefix, section in sections(Recipe):
        for name, field in section.model_fields.items():
            lines += [prefix + name, *(f"{prefix}{name} = {word}" for word in choices(field.annotation))]
    check("recipe", sorted(set(lines)))


def keys_in(line):
    """With those of the objects in a list."""
    nested = [(key, value[0]) for key, value in line.items() if value and isinstance(value, list)]
    return [*line, *(f"{key}[].{name}" for key, first in nested if isinstance(first, dict) for name in first)]


@pytest.mark.end_to_end
@pytest.mark.parametrize("name", RUNS)
def test_each_example_trains_and_its_output_keys_are_those_listed(name, tiny_hub, tmp_path):
    folder, keys = EXAMPLES / RUNS[name][0], RUNS[name][1] | (SHORT if name == "control" else {"train.steps": 1})
    run = burnish.train(folder / "recipe.toml", keys | {"out": tmp_path}).folder
    rows = min(file for file in folder.iterdir() if file.suffix in (".csv", ".jsonl", ".txt"))
    written = {file.name: read_rows(file) for file in run.glob("*.jsonl")}
    written["predict"] = [next(burnish.predict(run, input=PAIRS if name == "reward-model" else rows))]
    found = {f"{where}: {key}" for where, lines in written.items() for line in lines for key in keys_in(line)}
    check(f"outputs/{name}", sorted(found))


@pytest.mark.end_to_end
def test_a_type_checker_sees_the_public_names(tmp_path):
    program = "import burnish\nburnish.train().folder.upper()\nburnish.data.read('a').batch('b')\n"
    (tmp_path / "user.py").write_text(program)
    done = subprocess.run([sys.executable, "-m", "mypy", "user.py"], cwd=tmp_path, capture_output=True, text=True)
    assert '"Path" has no attribute "upper"' in done.stdout and 'expected "int"' in done.stdout
