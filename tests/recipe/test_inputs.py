from itertools import cycle

import pandas
import pyarrow
import pytest

import burnish
from tests.training.runs import PAIRS, Run, changed_between, log_of, text_recipe, write_rows

KEYS = {"train.steps": 3, "data.shuffle": False}


@pytest.fixture(scope="module")
def from_file(tmp_path_factory):
    recipe = text_recipe(tmp_path_factory.mktemp("inputs")) | KEYS
    return recipe, Run(recipe)


@pytest.mark.parametrize(
    "form", [list, iter, pandas.DataFrame, pyarrow.Table.from_pylist, lambda rows: lambda: iter(rows)]
)
def test_rows_from_python_train_as_their_file_does_and_resume(from_file, tmp_path, form):
    recipe, expected = from_file
    for steps in (2, 3):
        burnish.train(recipe, {"out": tmp_path, "data.train": form(PAIRS), "train.steps": steps}, resume=True)
    assert not changed_between(tmp_path / "model", expected.folder / "model")
    with pytest.raises(burnish.BurnishError, match="does not have the content"):
        burnish.train(recipe, {"out": tmp_path, "data.train": form(PAIRS[1:])}, resume=True)


def test_an_endless_source_resumes_only_from_a_factory(from_file, tmp_path):
    recipe = from_file[0] | {"out": tmp_path, "data.endless": True, "data.shuffle": None, "data.max_length": 13}
    burnish.train(recipe, {"data.train": cycle(PAIRS), "train.steps": 2})
    with pytest.raises(burnish.BurnishError, match="Pass a function"):
        burnish.train(recipe, {"data.train": cycle(PAIRS)}, resume=True)
    burnish.train(recipe, {"data.train": lambda: cycle(PAIRS)}, resume=True)
    assert [line["loss"] for line in log_of(tmp_path)] == pytest.approx(from_file[1].series("loss"), rel=1e-5)


def test_an_endless_source_whose_rows_are_all_too_long_is_an_error_and_not_a_hang(from_file, tmp_path, monkeypatch):
    monkeypatch.setattr("burnish.data.dataset._MOST_DROPPED", 40)
    keys = {"data.endless": True, "data.shuffle": None, "data.max_length": 8, "data.too_long": "drop"}
    with pytest.raises(burnish.BurnishError, match=r"40 of its rows in a row were dropped; \d+ dropped as too long"):
        burnish.train(from_file[0] | keys, {"out": tmp_path, "data.train": cycle(PAIRS)})


def test_a_glob_with_a_held_out_share_scores_the_same_rows_again_later(from_file, tmp_path):
    for part in range(2):
        write_rows(tmp_path / f"part{part}.jsonl", PAIRS[part::2] * 2)
    keys = {"out": tmp_path / "run", "data.train": tmp_path / "part*.jsonl", "data.eval_share": 0.5, "train.steps": 1}
    result = burnish.train(from_file[0], keys)
    assert (result.metrics["examples"], result.metrics["eval/examples"]) == (6, 6)
    assert burnish.evaluate(result.folder)["loss"] == pytest.approx(result.metrics["eval/loss"])


def test_predict_takes_a_list_of_texts(from_file):
    assert len(list(burnish.predict(from_file[1].folder, input=["12", "3"]))) == 2


def test_an_empty_cell_is_a_missing_value_that_is_named_or_dropped_and_counted(from_file, tmp_path, caplog):
    (tmp_path / "rows.csv").write_text("prompt,completion\n1,2\n3,\n,4\n")
    recipe = from_file[0] | {"data.eval": tmp_path / "rows.csv"}
    with pytest.raises(burnish.BurnishError, match=r'rows.csv, line 3: "completion" has no value'):
        burnish.evaluate(recipe)
    caplog.set_level("INFO")
    assert burnish.evaluate(recipe, {"data.missing": "drop"})["examples"] == 2
    assert "1 dropped with a missing value" in caplog.text
