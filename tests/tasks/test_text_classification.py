import json
import math

import numpy as np
import pytest

import burnish
from burnish import BurnishError
from burnish.data.table import Tally
from burnish.recipe.inputs import Inputs
from burnish.recipe.reading import read_recipe
from burnish.rl.classifier_reward import ClassifierReward
from burnish.rl.rewards import Completions
from burnish.rl.settings import RewardSettings
from burnish.run.setup import set_up
from tests.tasks.scored import SMALL, opened, records_of, training_loss
from tests.tiny import write_bert, write_gpt2, write_llama, write_roberta
from tests.training.runs import write_rows

TASK = "text-classification"
ROWS = [
    {"text": f"{first} {word}", "label": label}
    for first in ("the", "a good")
    for word, label in (("dog", "pet"), ("cat", "pet"), ("park", "place"), ("ball", "toy"))
]


@pytest.fixture(scope="module")
def run(tmp_path_factory, gpt2_folder):
    """A decoder, whose training file is gone."""
    folder = tmp_path_factory.mktemp("classification")
    rows = write_rows(folder / "rows.jsonl", ROWS)
    trained = burnish.train(
        SMALL | {"task": TASK, "model.name": gpt2_folder, "data.train": rows, "out": folder / "run"}
    )
    rows.unlink()
    return trained.folder


def test_it_learns_and_predicts_named_labels_with_their_probabilities(run):
    *predictions, empty = burnish.predict(run, input=[{"text": row["text"]} for row in [*ROWS[:7], {"text": ""}]])
    assert [each["label"] for each in predictions] == [row["label"] for row in ROWS[:7]]
    assert list(empty["scores"]) == ["pet", "place", "toy"] and sum(empty["scores"].values()) == pytest.approx(1)
    config = json.loads((run / "model" / "config.json").read_text())
    assert (config["label2id"], config["pad_token_id"]) == ({"pet": 0, "place": 1, "toy": 2}, 0)


@pytest.mark.parametrize("size", [8, 3])
def test_every_row_counts_once_for_any_batch_size(run, size):
    rows = ROWS + [row | {"label": "toy"} for row in ROWS[:2]]
    scores = burnish.evaluate(run, {"data.eval": rows, "eval.batch_size": size})
    predictions = burnish.predict(run, input=ROWS + ROWS[:2]) if size == 8 else None
    loss = scores.pop("loss")
    commonest = {"commonest/accuracy": 0.4, "commonest/f1": (4 / 7 + 0 + 0) / 3}
    assert scores == pytest.approx({"accuracy": 0.8, "f1": (4 / 5 + 1 + 2 / 3) / 3, "examples": 10} | commonest)
    if predictions:
        losses = [-math.log(each["scores"][row["label"]]) for each, row in zip(predictions, rows, strict=True)]
        assert loss == pytest.approx(np.mean(losses), rel=1e-5)


def test_an_unseen_label_in_evaluation_is_named(run):
    with pytest.raises(BurnishError, match=r'label "plaec" is not one of the model\'s 3 labels\. Did you mean "place"'):
        burnish.evaluate(run, {"data.eval": [{"text": "a", "label": "plaec"}]})


def test_the_export_serves_as_a_reward(run):
    reward = ClassifierReward(RewardSettings(classifier=str(run / "model"), label="toy"), 32)
    wanted = [list(each["scores"].values()) for each in burnish.predict(run, input=ROWS)]
    texts = Completions(prompts=(), texts=[row["text"] for row in ROWS], rows=())
    np.testing.assert_allclose(reward.probabilities(texts)[0], wanted, atol=1e-5)


@pytest.mark.parametrize("labels", [["good", "bad", "bad"], [["good"], [], ["bad", "good"]]])
def test_the_loss_follows_from_the_scores_with_weights_and_smoothing(classifier_folder, labels):
    rows = [
        {"text": text, "text_pair": "a cat", "label": label, "trust": trust}
        for text, label, trust in zip(("a good day", "sad", "the park"), labels, (1, 3, 0), strict=True)
    ]
    recipe = SMALL | {"task": TASK, "model.name": classifier_folder, "data.train": rows}
    predictions = list(burnish.predict(recipe, input=rows))
    scores = np.array([list(each["scores"].values()) for each in predictions])
    marks = np.array([[name in np.atleast_1d(label).tolist() for name in ("bad", "good")] for label in labels])

    def losses(wanted):
        if isinstance(labels[0], str):
            return -(wanted * np.log(scores)).sum(1)
        return -(wanted * np.log(scores) + (1 - wanted) * np.log1p(-scores)).mean(1)

    setup = opened(TASK, classifier_folder, rows, data__columns={"weight": "trust"}, loss__label_smoothing=0.2)
    assert training_loss(setup) == pytest.approx(np.average(losses(0.8 * marks + 0.1), weights=[1, 3, 0]), rel=1e-5)
    plain = burnish.evaluate(recipe, {"data.eval": rows, "data.columns.weight": "trust", "loss.label_smoothing": 0.2})
    assert plain["loss"] == pytest.approx(losses(marks).mean(), rel=1e-5)
    if not isinstance(labels[0], str):
        for each in predictions:
            assert each["label"] == [name for name, score in each["scores"].items() if score > 0.5]


def test_a_long_pair_is_cut_between_its_special_tokens_and_counted(classifier_folder):
    rows, tally = [{"text": "1 2 3 4 5 6", "text_pair": "a cat", "label": "good"}], Tally()
    setup = opened(TASK, classifier_folder, rows, data__max_length=8)
    assert setup.task.reader.show(*records_of(setup, tally)) == "[CLS] 1 2 3 [SEP] a cat [SEP] ⟦good⟧"
    assert tally == {"shortened": 1}


@pytest.mark.peer
@pytest.mark.slow
@pytest.mark.parametrize("write", [write_bert, write_roberta, write_gpt2, write_llama])
@pytest.mark.parametrize("task", [TASK, "text-regression"])
def test_transformers_predicts_the_same_from_the_export(write, task, tmp_path):
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    rows = [row | {"text_pair": " in the park" * (at % 3 + 1), "target": at} for at, row in enumerate(ROWS)]
    keys = {"task": task, "model.name": write(tmp_path / "start"), "data.train": rows, "data.max_length": 10}
    run = burnish.train(SMALL | keys | {"train.steps": 2, "out": tmp_path / "run"}).folder
    tokenizer = AutoTokenizer.from_pretrained(run / "model")
    model = AutoModelForSequenceClassification.from_pretrained(run / "model")
    if tokenizer.pad_token is None:
        tokenizer.pad_token_id = model.config.pad_token_id
    texts = ([row[role] for row in rows] for role in ("text", "text_pair"))
    with torch.no_grad():
        logits = model(**tokenizer(*texts, truncation=True, max_length=10, padding=True, return_tensors="pt")).logits
    ours = list(burnish.predict(run, input=rows))
    if task == TASK:
        assert [each["label"] for each in ours] == [model.config.id2label[at] for at in logits.argmax(1).tolist()]
        np.testing.assert_allclose([list(each["scores"].values()) for each in ours], logits.softmax(1), atol=1e-4)
    else:
        np.testing.assert_allclose([each["value"] for each in ours], logits[:, 0], atol=1e-4)


def test_single_texts_are_reported_to_a_model_that_learnt_pairs(classifier_folder):
    pairs = [{"premise": "a", "hypothesis": "b", "label": "good"}]
    setup = opened(TASK, classifier_folder, pairs, data__eval=[{"text": "a", "second": "b", "label": "good"}])
    columns, tally = setup.evaluation_columns(), Tally()
    records_of(setup, tally)
    setup.encode(list(columns.table.rows(tally)), columns, tally)
    assert tally == {"read as text, although the model was trained on text and text_pair": 1}
    assert "`tokenizer(text, text_pair, truncation" in setup.task.predictor.usage()


def test_a_new_head_for_several_labels_starts_at_their_frequencies(classifier_folder):
    rows = [{"text": "the cat", "label": labels} for labels in (["0", "1"], ["0"], ["0"], [])]
    inputs = Inputs()
    recipe = {"task": "text-classification", "model.name": classifier_folder, "data.label_names": ["a", "b", "c"]}
    model = set_up(read_recipe(inputs.lift(recipe | {"data.train": rows})), inputs).pretrained.load()
    np.testing.assert_allclose(np.exp(model.head.output.bias.value), [4 / 2, 2 / 4, 1 / 5], rtol=1e-6)
