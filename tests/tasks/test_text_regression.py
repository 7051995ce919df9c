import numpy as np
import pytest

import burnish
from burnish import BurnishError
from tests.tasks.scored import SMALL, opened, records_of, training_loss
from tests.tiny import write_bert

TASK = "text-regression"
ROWS = [{"text": text, "a": at, "b": -at / 2} for at, text in enumerate(["sad", "a bad day", "the park", "sad"])]


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    return write_bert(tmp_path_factory.mktemp("models") / "scorer", id2label={"0": "LABEL_0"})


@pytest.mark.parametrize("target", ["a", ["b", "a"]])
def test_each_prediction_meets_only_its_own_target(scorer, target):
    keys = {"task": TASK, "model.name": scorer, "data.train": ROWS, "data.columns.target": target}
    values = np.array(
        [each["value"] for each in burnish.predict(SMALL | keys, input=[{"text": r["text"]} for r in ROWS])]
    )
    true = np.array([row[target] if target == "a" else [row[name] for name in target] for row in ROWS])
    assert values.shape == true.shape
    error = pytest.approx(np.mean((values - true) ** 2), rel=1e-5)
    scores = burnish.evaluate(SMALL | keys | {"data.eval": ROWS})
    assert (scores["mse"], scores["examples"]) == (error, 4)
    assert training_loss(opened(TASK, scorer, ROWS, data__columns={"target": target})) == error
    if target == "a":
        assert burnish.evaluate(SMALL | keys | {"data.eval": ROWS, "eval.batch_size": 1}) == pytest.approx(scores, 1e-5)


def test_only_a_head_that_gave_as_many_numbers_is_kept(scorer, classifier_folder):
    def head(model, target):
        pretrained = opened(TASK, model, ROWS, data__columns={"target": target}).pretrained
        return pretrained.config.labels, pretrained.config.values["problem_type"], pretrained.new_output

    assert head(scorer, "a") == (["a"], "regression", False)
    assert head(scorer, ["b", "a"]) == head(classifier_folder, ["b", "a"]) == (["b", "a"], "regression", True)
    with pytest.raises(BurnishError, match="Use task=text-regression"):
        opened("text-classification", scorer, None)


def test_the_order_of_the_target_columns_is_not_lost_in_the_cache(scorer):
    def first_targets(order):
        setup = opened(TASK, scorer, ROWS, data__columns={"target": order})
        return setup.training_data(setup.recipe.data).take([2])[0]["target"].tolist()

    assert (first_targets(["a", "b"]), first_targets(["b", "a"])) == ([2, -1], [-1, 2])


def test_targets_may_be_a_list_in_one_column(scorer):
    rows = [{"text": "a", "target": [1, 2.5]}, {"text": "b", "target": "[-3, 4]"}]
    assert [record["target"].tolist() for record in records_of(opened(TASK, scorer, rows))] == [[1, 2.5], [-3, 4]]
    with pytest.raises(BurnishError, match="has 1 targets, but the model gives 2"):
        records_of(opened(TASK, scorer, [*rows, {"text": "c", "target": 5}]))


def test_large_targets_get_a_warning(scorer, caplog):
    opened(TASK, scorer, [{"text": "a", "price": 250_000}])
    assert '"price" are about 2.5e+05 in size' in caplog.text
