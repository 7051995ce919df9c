"""Thresholds belong to one step's weights, wherever those go."""

import json
import shutil
import signal

import numpy as np
import pytest

import burnish
from burnish import BurnishError
from burnish.errors import Interrupted
from burnish.metrics.classes import ClassCounts
from burnish.metrics.thresholds import choose_thresholds, cross_fitted_decisions
from burnish.run.task_job import TaskJob
from tests.tasks.scored import SMALL, opened
from tests.training.runs import log_of, write_rows

NAMES = ["pet", "place", "toy"]
LABELS = {"dog": ["pet"], "cat": ["pet", "toy"], "park": ["place"], "day": []}
ROWS = [
    {"text": f"{first} {word}", "label": labels}
    for first in ("the", "a", "a good", "sad")
    for word, labels in LABELS.items()
]
TRUE = np.array([[name in row["label"] for name in NAMES] for row in ROWS])


@pytest.fixture(scope="module")
def recipe(tmp_path_factory, gpt2_folder):
    """Step 2 is the best, step 3 is saved without an evaluation, and the model is an adapter with averaged weights."""
    rows = write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", ROWS)
    return SMALL | {
        "task": "text-classification",
        "model.name": gpt2_folder,
        "data.train": rows,
        "data.eval": rows,
        "lora": {"rank": 2, "merge": False},
        "optimizer.average_decay": 0.5,
        "train.steps": 4,
        "train.eval_every": 2,
        "checkpoint": {"every": 3, "best": "loss", "best_is": "highest", "export": "best"},
    }


@pytest.fixture(scope="module")
def run(recipe, tmp_path_factory):
    return burnish.train(recipe | {"out": tmp_path_factory.mktemp("thresholds")}).folder


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def predicted(source):
    """The logits, and which labels were given."""
    predictions = burnish.load(source).predict(ROWS)
    scores = np.array([list(each["scores"].values()) for each in predictions])
    return np.log(scores / (1 - scores)), np.array([[name in each["label"] for name in NAMES] for each in predictions])


def test_each_export_has_the_thresholds_of_its_own_weights_and_applies_them(run, tmp_path):
    exports = [run / "model", burnish.export(run, tmp_path / "3", step=3)]
    exports.append(burnish.export(run, tmp_path / "4", step=4, adapter=True))
    stored = [config_in(folder)["label_thresholds"] for folder in exports]
    assert len(set(map(tuple, stored))) == 3
    for folder, thresholds in zip(exports, stored, strict=True):
        logits, chosen = predicted(folder)
        assert thresholds == choose_thresholds(logits, TRUE).tolist()
        np.testing.assert_array_equal(chosen, 1 / (1 + np.exp(-logits)) > thresholds)
        assert "config.label_thresholds" in (folder / "README.md").read_text()


def test_a_run_logs_cross_fitted_scores_and_evaluate_applies_what_is_stored(run, caplog):
    logits, chosen = predicted(run)
    assert (chosen != (logits > 0)).any()
    logged = log_of(run)[1]
    assert logged["eval/f1"] == ClassCounts.of(cross_fitted_decisions(logits, TRUE), TRUE).macro_f1
    assert logged["eval/f1_at_half"] == ClassCounts.of(logits > 0, TRUE).macro_f1
    assert "eval/f1" not in log_of(run)[2]

    wrong = [row | {"label": ["toy"]} for row in ROWS]
    scores = burnish.evaluate(run, {"data.eval": wrong})
    assert scores["f1"] == ClassCounts.of(chosen, np.tile([False, False, True], (16, 1))).macro_f1
    assert "chosen on these rows" not in caplog.text
    assert burnish.evaluate(run)["f1"] == ClassCounts.of(chosen, TRUE).macro_f1
    assert "chosen on these rows" in caplog.text


def test_a_run_that_is_stopped_while_it_evaluates_its_best_step_ends_the_same(recipe, run, tmp_path, caplog):
    out = tmp_path / "run"
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(TaskJob, "evaluate", lambda *_: signal.raise_signal(signal.SIGTERM))
        burnish.train(recipe | {"out": out, "eval.at_start": False})
    assert "label_thresholds" not in config_in(burnish.export(out, tmp_path / "early", adapter=True))
    assert "stopped before it chose thresholds for step 2" in caplog.text

    burnish.train(out, resume=True)
    assert log_of(out) == log_of(run)
    assert config_in(out / "model") == config_in(run / "model")
    np.testing.assert_array_equal(predicted(out)[1], predicted(run)[1])


def test_further_training_drops_the_thresholds_that_it_started_with(run, tmp_path):
    keys = {"task": "text-classification", "model.name": run / "model", "data.train": ROWS, "train.steps": 1}
    further = burnish.train(SMALL | keys | {"out": tmp_path / "run"}).folder
    for folder in (further / "model", further / "checkpoints" / "1" / "description"):
        assert "label_thresholds" not in config_in(folder)
    assert "above 0.5" in (further / "model" / "README.md").read_text()

    other_labels = opened("text-classification", run / "model", [{"text": "a", "label": ["new"]}])
    assert other_labels.task.reader.thresholds is None


@pytest.mark.parametrize("thresholds", [[0.5], [0.5, 0.5, 2], {"pet": 0.5}])
def test_thresholds_that_were_edited_wrongly_are_refused(run, tmp_path, thresholds):
    folder = shutil.copytree(run / "model", tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(config_in(folder) | {"label_thresholds": thresholds}))
    with pytest.raises(BurnishError, match="wanted a list of 3 numbers from 0 to 1"):
        burnish.load(folder)


@pytest.mark.peer
@pytest.mark.slow
def test_transformers_gives_the_same_labels_as_the_card_says(run, tmp_path):
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    folder = burnish.export(run, tmp_path / "merged")
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    logits = torch.cat([model(**tokenizer(row["text"], return_tensors="pt")).logits for row in ROWS])
    applies = logits.sigmoid() > torch.tensor(model.config.label_thresholds)
    np.testing.assert_array_equal(applies, predicted(run)[1])
