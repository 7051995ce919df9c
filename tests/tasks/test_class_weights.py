import numpy as np
import pytest

import burnish
from burnish import BurnishError
from burnish.losses.class_weighted import class_weighted_cross_entropy, positive_weighted_cross_entropy
from burnish.recipe.reading import read_recipe
from burnish.tasks.task import Draw
from burnish.training.state import MODEL
from burnish.training.step import means, measure
from tests.tasks.scored import SMALL, opened, training_loss

TASK = "text-classification"
TEXTS = ["a good day", "sad", "the park", "a cat"]


def rows_with(labels):
    return [{"text": text, "label": label} for text, label in zip(TEXTS, labels, strict=True)]


def update_of(setup):
    """All the training records, drawn as a run draws them."""
    data = setup.training_data(setup.recipe.data)
    (update,) = setup.task.objective.pack(Draw(next(data.batches(8)), setup.buckets(np.array([64]), 8), None, data))
    return update


def weights_of(setup):
    loss, _ = update_of(setup).batches[0]
    return dict(zip(setup.task.reader.labels.names, loss.class_weights, strict=True))


@pytest.mark.peer
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_the_losses_of_two_micro_batches_add_up_to_pytorchs(smoothing):
    import torch
    from torch.nn import functional

    random = np.random.default_rng(0)
    logits = random.normal(size=(6, 3)).astype(np.float32)
    labels = np.array([0, 0, 0, 1, 2, 2])
    marks = (1 - smoothing) * (random.random((6, 3)) < 0.4) + smoothing / 2
    by_class = [0.5, 2.0, 7.0]
    halves = (slice(0, 3), slice(3, 6))

    first, second = (
        class_weighted_cross_entropy(logits[at], labels[at], by_class, np.ones(3), smoothing) for at in halves
    )
    theirs = functional.cross_entropy(*map(torch.tensor, (logits, labels, by_class)), label_smoothing=smoothing)
    assert (first + second).mean == pytest.approx(theirs.item(), rel=1e-5)

    first, second = (positive_weighted_cross_entropy(logits[at], marks[at], by_class, np.ones(3)) for at in halves)
    theirs = functional.binary_cross_entropy_with_logits(
        *map(torch.tensor, (logits, marks)), pos_weight=torch.tensor(by_class)
    )
    assert (first + second).mean == pytest.approx(theirs.item(), rel=1e-5)


def test_a_class_that_weighs_three_is_its_rows_three_times_over(classifier_folder):
    rows = rows_with(["good", "bad", "bad", "bad"])
    repeated = training_loss(opened(TASK, classifier_folder, rows + [rows[0]] * 2))
    for weights in ({"GOOD": 3}, "balanced"):
        setup = opened(TASK, classifier_folder, rows, loss__class_weights=weights)
        loss = means(measure(update_of(setup).batches, {MODEL: setup.pretrained.load()}))["loss"]
        assert loss == pytest.approx(repeated, rel=1e-5)


def test_with_several_labels_only_the_positives_are_weighted_and_evaluation_is_not(classifier_folder):
    rows = rows_with([["good"], [], ["bad", "good"], []])
    recipe = SMALL | {"task": TASK, "model.name": classifier_folder, "data.train": rows, "loss.class_weights.bad": 4}
    scores = np.array([list(each["scores"].values()) for each in burnish.predict(recipe, input=rows)])
    marks = np.array([[name in row["label"] for name in ("bad", "good")] for row in rows])
    losses = -np.log(np.where(marks, scores, 1 - scores))

    setup = opened(TASK, classifier_folder, rows, loss__class_weights={"bad": 4})
    assert training_loss(setup) == pytest.approx((losses * np.where(marks, [4, 1], 1)).mean(), rel=1e-5)
    assert burnish.evaluate(recipe, {"data.eval": rows})["loss"] == pytest.approx(losses.mean(), rel=1e-5)


def test_balanced_counts_only_the_rows_that_are_trained_on(classifier_folder):
    rows = rows_with([["a"], [], ["a", "b"], []]) * 2
    keys = {"loss__class_weights": "balanced", "data__eval_share": 0.25, "data__label_names": ["a", "b", "unused"]}
    setup = opened(TASK, classifier_folder, rows, **keys)
    trained_on = next(setup.training_data(setup.recipe.data).batches(8))
    a, b = (sum(label in record["labels"] for record in trained_on) for label in (0, 1))
    assert weights_of(setup) == pytest.approx({"a": (6 - a) / a, "b": (6 - b) / b, "unused": 1})
    assert setup.pretrained.output_bias == (0, 0, 0)


def test_a_tagger_weights_its_words(classifier_folder):
    rows = [{"tokens": ["the", "cat", "sat", "on", "123"], "tags": ["O", "PET", "O", "O", "-100"]}]
    setup = opened("token-classification", classifier_folder, rows, loss__class_weights="balanced")
    assert weights_of(setup) == pytest.approx({"O": 2 / 3, "PET": 2})
    terms = measure(update_of(setup).batches, {MODEL: setup.pretrained.load()})
    assert terms["loss"].weight == pytest.approx(3 * 2 / 3 + 2)


@pytest.mark.parametrize("table", [{"1": 5.0}, {"v1.2": 2.0, "two words": 3.0}])
def test_any_label_can_be_a_key_and_comes_back_from_a_stored_recipe(table, tmp_path):
    recipe = read_recipe({"task": TASK, "model.name": "some/model", "loss.class_weights": table})
    (tmp_path / "stored.toml").write_text(recipe.toml())
    assert read_recipe(tmp_path / "stored.toml").loss.class_weights == table


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"loss__class_weights": {"godo": 2}}, r'loss\.class_weights: label "godo" is not one .* Did you mean "good"'),
        ({"loss__class_weights": {"good": 2, "1": 3}}, '"good" and "1", which are one label'),
        ({"loss__class_weights": {"good": 0}}, 'the weight of "good" is 0, but should be a number above 0'),
        ({"loss__class_weights": [1, 2]}, r'loss\.class_weights: got \[1, 2\], but wanted "balanced" or a table'),
        ({"loss__class_weights": "balanced", "data__endless": True}, "endless data cannot be counted"),
        ({"loss__class_weights": {"good": 2}, "task": "multiple-choice"}, "multiple-choice does not use it"),
    ],
)
def test_weights_that_cannot_apply_are_refused(classifier_folder, keys, message):
    keys = dict(keys)
    with pytest.raises(BurnishError, match=message):
        opened(keys.pop("task", TASK), classifier_folder, rows_with(["good", "bad"] * 2), **keys)
