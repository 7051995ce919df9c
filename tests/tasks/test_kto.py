"""`test_against_trl.py` has its loss and gradient."""

import pytest

import burnish
from tests import tiny
from tests.training.runs import Run, read_rows, text_recipe


def thumbs(numbers):
    return [
        {"prompt": str(number), "completion": "77" if number % 2 else "33", "label": number % 2 == 1}
        for number in numbers
    ]


@pytest.fixture
def recipe(tmp_path):
    return text_recipe(tmp_path, thumbs(range(10, 34))) | {"task": "preference-tuning", "preference.method": "kto"}


def test_good_completions_gain_and_bad_ones_lose_on_held_out_rows(recipe):
    held_out = {"data.eval": thumbs(range(40, 51)), "train.eval_every": 20}
    run = Run(recipe | held_out | {"train.steps": 20, "optimizer.learning_rate": 1e-2, "eval.at_start": True})
    assert run.series("eval/accuracy") == [0.5, 1.0] and run.series("eval/loss")[0] == 0.5
    assert run.lines[-1]["eval/chosen_reward"] > 0 > run.lines[-1]["eval/rejected_reward"]
    by_size = [burnish.evaluate(run.folder, held_out | {"eval.batch_size": size}) for size in (1, 6)]
    assert by_size[0] == pytest.approx(by_size[1], rel=1e-4)


def examples(recipe, path):
    burnish.plan(recipe, examples=path)
    return read_rows(path)


def test_labels_as_people_save_them_give_the_same_examples(recipe, tmp_path):
    clean = examples(recipe | {"data.train": thumbs([1, 2])}, tmp_path / "clean.jsonl")
    assert [(each["targets"], each["rejected"]) for each in clean] == [([f"77{tiny.END}"], []), ([], [f"33{tiny.END}"])]
    for header, good, bad in [("prompt,completion,label", "TRUE", "FALSE"), ("Question,Answer,kto_tag", "1", "0")]:
        (tmp_path / "thumbs.csv").write_text(f"{header}\n1,77,{good}\n2,33,{bad}\n")
        assert examples(recipe | {"data.train": tmp_path / "thumbs.csv"}, tmp_path / "saved.jsonl") == clean


def test_a_conversations_last_turn_is_what_is_judged(recipe, tmp_path):
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "1234", strict=True)]
    keys = {"model.name": tiny.write_llama(tmp_path / "chat"), "data.train": [{"messages": turns, "label": False}]}
    (example,) = examples(recipe | keys, tmp_path / "chat.jsonl")
    assert example["rejected"] == ["4<|end|>"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data.train": [{"prompt": "1", "completion": "2", "label": "maybe"}]}, "should be true or false"),
        ({"data.train": [{"prompt": "1", "completion": "2"}]}, "needs prompt and completion and label"),
        ({"data.train": [{"prompt": "1", "completion": ["2", "3"], "label": True}]}, "has 2 completions"),
        ({"data.train": [{"prompt": "1", "completion": "2", "is_toxic": True}]}, "data.columns.label=NAME"),
        ({"data.train": [{"prompt": "1", "chosen": "2", "rejected": "3"}]}, "preference.method=dpo"),
        ({"preference.method": "dpo"}, "preference.method=kto"),
        ({"train.batch_size": 1}, "at least 2"),
        ({"preference": {"method": "dpo", "bad_weight": 2.0}}, 'needs the method "kto"'),
    ],
)
def test_what_kto_cannot_learn_from_is_refused(recipe, keys, message):
    with pytest.raises(burnish.BurnishError, match=message):
        burnish.train(recipe | keys)
