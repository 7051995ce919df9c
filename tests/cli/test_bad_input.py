import json

import pytest

from tests.training.runs import reward_recipe, text_recipe, words


def message_of(outcome):
    """The one error of a refused command, which comes last."""
    assert (outcome.status, outcome.out) == (2, "")
    assert "Traceback" not in outcome.err
    *notices, message = outcome.err.splitlines()
    assert message.startswith("error: ")
    assert all(" examples with " in notice for notice in notices)
    return message


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("data.train=absent.csv", "absent.csv does not exist"),
        ("data.eval=absent.csv", "absent.csv does not exist"),
        ("data.train=", "needs data.train"),
        ("data.columns.prompt=promt", 'rows.jsonl has no column "promt"'),
        ("data.templates.prompt={topic}", 'rows.jsonl has no column "topic"'),
        ("model.name=./absent", "absent does not exist"),
        ("model.name=.", "holds no config.json"),
        ("train.stpes=3", 'Unknown recipe key "train.stpes"'),
        ("data.max_length=1", "no row with a target left; 6 dropped with no target"),
        ("data.max_length=65", "only 64 positions"),
        ("out=rows.jsonl", "is a file"),
    ],
)
def test_a_wrong_setting_gives_one_message_and_writes_nothing(command, tmp_path, setting, cause):
    assert cause in message_of(command("train", *words(text_recipe(tmp_path)), setting))
    assert not (tmp_path / "run").exists()


def test_an_unsupported_architecture_is_named_beside_the_supported(command, tmp_path):
    recipe = text_recipe(tmp_path)
    (recipe["model.name"] / "config.json").write_text(json.dumps({"model_type": "unheard-of"}))
    message = message_of(command("train", *words(recipe)))
    assert '"unheard-of"' in message and "gpt2" in message


def test_an_encoder_cannot_be_trained_to_generate(command, tmp_path, classifier_folder):
    outcome = command("train", *words(text_recipe(tmp_path)), f"model.name={classifier_folder}")
    assert "cannot generate text" in message_of(outcome)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("return 1 / 0", "raised ZeroDivisionError: division by zero (rewards.py, line 2)"),
        ("raise SystemExit(0)", "raised SystemExit"),
        ("return [1.0]", "must return a list of 16 values"),
        ("return [float('nan')] * 16", "gave nan"),
        ("return [float('inf')] * 16", "gave inf"),
    ],
)
def test_a_broken_reward_gives_one_message_and_no_update(command, tmp_path, body, cause):
    recipe = reward_recipe(tmp_path, reward=f"def reward(prompts, completions):\n    {body}\n")
    assert f'The reward "reward" {cause}' in message_of(command("train", *words(recipe)))
    assert not (tmp_path / "run" / "metrics.jsonl").exists()
    assert not (tmp_path / "run" / "model").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["train", "absent.toml"], "no recipe file or run folder at absent.toml"),
        (["evaluate", "."], "not a run folder"),
        (["predict", "--input", "rows.txt", "--output", "./rows.txt"], "which is an input"),
        (
            ["predict", "task=retrieval", "model.name=m", "search.candidates=c", "--input", "i", "--output", "c"],
            "would replace",
        ),
    ],
)
def test_a_wrong_argument_gives_one_message(command, arguments, cause):
    assert cause in message_of(command(*arguments))


def test_a_missing_input_gives_one_message(command, gpt2_folder):
    outcome = command("predict", "task=text-generation", f"model.name={gpt2_folder}", "--input", "absent.txt")
    assert "absent.txt does not exist" in message_of(outcome)


def test_evaluating_without_data_says_what_to_set(command, tmp_path):
    assert "data.eval" in message_of(command("evaluate", *words(text_recipe(tmp_path))))
