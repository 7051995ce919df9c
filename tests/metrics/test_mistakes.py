"""A classifier's and a tagger's mistakes, from the counts to the terminal and the report."""

import json
from collections import Counter

import numpy as np
import pytest
from sklearn.metrics import precision_recall_fscore_support

import burnish
from burnish.metrics.entities import entities
from burnish.metrics.mistakes import MistakeCounts
from tests import tiny
from tests.training.runs import read_rows, write_rows

WORDS = " ".join(tiny.CORPUS).replace(",", "").replace(".", "").split()


def test_the_figures_by_class_are_scikit_learns():
    true, predicted = np.random.default_rng(0).choice(list("abcde"), (2, 200))
    counts = MistakeCounts()
    for wanted, chosen in zip(true, predicted, strict=True):
        counts.add([wanted], [chosen])
    tables = counts.tables()

    classes = sorted(tables["classes"], key=lambda figures: figures["label"])
    ours = [[figures[name] for figures in classes] for name in ("precision", "recall", "f1", "support")]
    np.testing.assert_allclose(ours, precision_recall_fscore_support(true, predicted))
    confused = Counter(pair for pair in zip(true, predicted, strict=True) if pair[0] != pair[1])
    assert [
        ((each["true"], each["predicted"]), each["count"]) for each in tables["confusions"]
    ] == confused.most_common()


def test_among_several_labels_one_that_is_only_missed_is_confused_with_nothing():
    counts = MistakeCounts()
    counts.add(["a", "b"], ["a"])
    assert counts.tables()["confusions"] == [{"true": "b", "predicted": None, "count": 1}]


def test_only_the_twenty_worst_rows_are_kept():
    counts = MistakeCounts()
    for row in np.random.default_rng(0).permutation(50).tolist():
        counts.add_wrong_row(row, "text", ["a"], ["b"], loss=float(row))
    assert [each["row"] for each in counts.tables()["worst"]] == list(range(49, 29, -1))


def test_a_classifiers_worst_rows_are_those_that_it_predicts_wrongly(command, classifier_folder, tmp_path):
    rows = [{"text": f"The {word}\x1b[2J", "label": ["bad", "good"][n % 2]} for n, word in enumerate(WORDS[:12])]
    file = write_rows(tmp_path / "rows.jsonl", rows)
    recipe = {"task": "text-classification", "model.name": classifier_folder, "data": {"train": file, "eval": file}}
    run = burnish.train(recipe | {"train.steps": 2, "train.eval_every": 1, "out": tmp_path / "run"}).folder

    outcome = command("evaluate", run, "--mistakes", "mistakes.json")
    written = json.loads((tmp_path / "mistakes.json").read_text())
    wrong = [
        (-np.log(each["scores"][row["label"]]), number, row["text"])
        for number, (row, each) in enumerate(zip(rows, burnish.predict(run, input=rows), strict=True), 1)
        if each["label"] != row["label"]
    ]
    wrong.sort(key=lambda each: -each[0])
    assert wrong and [(each["row"], each["text"]) for each in written["worst"]] == [each[1:] for each in wrong]
    assert [each["loss"] for each in written["worst"]] == pytest.approx([each[0] for each in wrong], abs=1e-4)

    assert read_rows(run / "report.mistakes.jsonl")[-1]["classes"] == written["classes"]
    for shown in (outcome.err, (run / "report.html").read_text(encoding="utf-8")):
        assert all(title in shown for title in ("Figures by class", "Commonest confusions", "Worst rows"))
    assert "\x1b" not in outcome.err and "Worst" not in outcome.out


def test_a_taggers_classes_are_its_kinds_of_entity(tmp_path):
    names = ["O", "B-PER", "I-PER", "B-LOC"]
    model = tiny.write_bert(tmp_path / "tagger", "token", id2label=dict(enumerate(names)))
    tags = ["B-PER", "I-PER", "O", "B-LOC"]
    rows = [{"tokens": WORDS[start : start + 4], "tags": tags} for start in range(8)]
    recipe = {"task": "token-classification", "model.name": model, "data.eval": rows}
    scores = burnish.evaluate(recipe, mistakes=tmp_path / "mistakes.json")
    written = json.loads((tmp_path / "mistakes.json").read_text())

    assert {each["label"]: each["support"] for each in written["classes"]} == {"PER": 8, "LOC": 8}
    assert np.mean([each["recall"] for each in written["classes"]]) == pytest.approx(scores["recall"])
    predicted = [entities(each["tags"]) for each in burnish.predict(recipe, input=rows)]
    assert {each["row"] for each in written["worst"]} == {
        number for number, found in enumerate(predicted, 1) if found != entities(tags)
    }
