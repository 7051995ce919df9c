"""The code in the manual runs, its recipes are valid, and its links lead somewhere."""

import re
import shlex
import shutil
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

import burnish
from burnish.recipe.keys import flatten
from burnish.recipe.reading import read_recipe
from tests.surface.reference import page as reference_page
from tests.training.runs import write_rows

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
WALKS = sorted(ROOT.glob("docs/walks/*.md"))  # test_walks.py runs their commands, on the real models.
PAIRS = [("the cat", "sat on the mat"), ("the dog", "ran"), ("a good", "day"), ("we play", "football")] * 3
RECIPE = """
task = "text-generation"
model.name = "distilbert/distilgpt2"
data.train = "pairs.csv"
data.eval = "pairs.csv"
decode.max_new_tokens = 4
train.steps = 2
"""


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```$", page.read_text(encoding="utf-8"))


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("burnish ")]


def links(page):
    """Each link within the repository, as the file that it leads to and an anchor, which may be empty."""
    text = re.sub(r"(?s)```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"))
    found = re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text)
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def name_of(page):
    return str(page.relative_to(ROOT)).removeprefix("docs/")


def pages_with(find):
    return pytest.mark.parametrize("page", [page for page in PAGES if find(page)], ids=name_of)


@pytest.fixture
def desk(tiny_hub, tmp_path, monkeypatch):
    """The files that the manual speaks of."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    Path("recipe.toml").write_text(RECIPE)
    Path("pairs.csv").write_text("question,answer\n" + "".join(f"{one},{other}\n" for one, other in PAIRS))
    tickets = "".join(f"{one},{at % 2},{one},{other},{'AB'[at % 2]}\n" for at, (one, other) in enumerate(PAIRS))
    for name in ("tickets.csv", "new-tickets.csv"):
        Path(name).write_text("text,label,Subject,Description,Category\n" + tickets)
    for name in ("prompts.txt", "texts.txt", "questions.txt", "answers.txt", "new.txt"):
        Path(name).write_text("the cat\nthe dog\n")
    write_rows(Path("pairs.jsonl"), [{"prompt": one, "chosen": other, "rejected": "no"} for one, other in PAIRS])
    write_rows(
        Path("chats.jsonl"),
        [
            {"messages": [{"role": "user", "content": one}, {"role": "assistant", "content": other}]}
            for one, other in PAIRS
        ],
    )
    thumbs = [{"prompt": one, "completion": other, "label": at % 2} for at, (one, other) in enumerate(PAIRS)]
    write_rows(Path("thumbs.jsonl"), thumbs)
    write_rows(Path("observations.jsonl"), [{"observation": [0.0, 0.1, 0.0, -0.2]}])


def test_the_key_reference_is_what_the_settings_classes_give():
    assert (ROOT / "docs" / "keys.md").read_text(encoding="utf-8") == reference_page()


def test_each_key_of_the_reference_stands_on_one_line():
    rows = [line for line in reference_page().splitlines() if line.startswith("|")]
    assert [row for row in rows if not row.endswith("|")] == []


@pytest.mark.parametrize("page", [*PAGES, *sorted(ROOT.glob("examples/*/README.md"))], ids=name_of)
def test_links_lead_to_a_file_and_a_heading(page):
    for target, anchor in links(page):
        assert target.exists(), target
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8")) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], target


@pytest.mark.parametrize("page", PAGES[1:], ids=name_of)
def test_the_readme_leads_to_each_page_and_a_topic_to_its_reference(page):
    is_reference = page.parent.name == "reference"
    leading = ROOT / "docs" / page.name if is_reference else ROOT / "README.md"
    assert page in [target for target, _ in links(leading)]


@pages_with(lambda page: blocks(page, "toml"))
def test_recipes_and_parts_of_recipes_are_valid(page):
    for block in blocks(page, "toml"):
        keys = flatten(tomllib.loads(block))
        task = "reward-tuning" if any(key.startswith(("reward.", "policy.")) for key in keys) else "text-generation"
        assert read_recipe({"task": task, "model.name": "any"} | keys).task == keys.get("task", task)


@pytest.mark.end_to_end
@pages_with(lambda page: blocks(page, "python"))
def test_the_python_runs(page, desk):
    frame, logged = [{"prompt": one, "completion": other} for one, other in PAIRS], []
    names = {
        "burnish": burnish,
        "frame": frame,
        "tracker": SimpleNamespace(log=lambda *given, **_: logged.append(given)),
    }
    given = set(names)
    for block in blocks(page, "python"):
        if "from peft" in block:
            pytest.importorskip("peft")
            keys = {"task": "text-classification", "model.name": "distilbert/distilbert-base-uncased", "lora.rank": 2}
            run = burnish.train(keys | {"data.train": "tickets.csv", "train.steps": 1}).folder
            names |= {"folder": burnish.export(run, "adapter", adapter=True), "name": run / "model"}
        exec(compile(block, page.name, "exec"), names)
    assert set(names) - given - {"__builtins__"} or list(Path().glob("runs/*/model/config.json"))


def test_the_tracker_example_gives_no_name_that_is_both_a_file_and_a_folder():
    """MLflow's file store keeps each metric in a file of its name."""
    logged = {}

    def train(recipe, callbacks):
        callbacks[0](SimpleNamespace(step=1, metrics={"reward": 1.0, "reward/brevity": 2.0}))

    (block,) = blocks(ROOT / "docs" / "trackers.md", "python")
    tracker = SimpleNamespace(log=lambda metrics, step: logged.update(metrics))
    exec(block, {"burnish": SimpleNamespace(train=train), "tracker": tracker})
    assert len(logged) == 2 and not any("/" in name for name in logged)


@pytest.mark.end_to_end
@pages_with(lambda page: commands(page) and page not in WALKS)
def test_the_commands_run(page, desk, command):
    for block in blocks(page, "python"):
        if saved := re.match(r"# (\w+\.py)\n", block):
            Path(saved[1]).write_text(block)
    for words in commands(page):
        short = ["train.env_steps=2048", "ppo.epochs=1"] if "task=control" in words else ["train.steps=1"]
        outcome = command(*words, *(short if words[0] in ("train", "demo") else ()))
        assert outcome.status == 0, (words, outcome.err)
