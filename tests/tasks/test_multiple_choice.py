import numpy as np
import pytest

import burnish
from burnish import BurnishError
from burnish.data.table import Tally
from burnish.tasks.task import Draw
from tests.tasks.scored import SMALL, opened, records_of, training_loss
from tests.tiny import write_bert

TASK = "multiple-choice"
ROWS = [
    {"question": "a", "choices": ["cat", "good"], "label": 1},
    {"question": "the", "choices": ["good", "sad", "a dog"], "label": 0},
    {"question": "we", "choices": ["mat", "sad", "ran", "good"], "label": 3},
]


@pytest.fixture(scope="module")
def chooser(tmp_path_factory):
    return write_bert(tmp_path_factory.mktemp("models") / "chooser", "choice")


@pytest.fixture
def recipe(chooser):
    return SMALL | {"task": TASK, "model.name": chooser}


def test_the_loss_covers_only_a_rows_own_choices(recipe, chooser):
    predictions = list(burnish.predict(recipe, input=ROWS))
    logs = [np.log(each["scores"]) for each in predictions]
    assert [len(each) for each in logs] == [2, 3, 4]
    plain = np.array([-each[row["label"]] for each, row in zip(logs, ROWS, strict=True)])
    accuracy = np.mean([each["choice"] == row["label"] for each, row in zip(predictions, ROWS, strict=True)])
    for size in (8, 2):
        scores = burnish.evaluate(recipe, {"data.eval": ROWS, "eval.batch_size": size})
        expected = {"accuracy": accuracy, "loss": plain.mean(), "examples": 3, "commonest/accuracy": 1 / 3}
        assert scores == pytest.approx(expected, rel=1e-5)
    rows = [row | {"trust": at + 1} for at, row in enumerate(ROWS)]
    setup = opened(TASK, chooser, rows, loss__label_smoothing=0.3, data__columns={"weight": "trust"})
    smoothed = 0.7 * plain - 0.3 * np.array([each.mean() for each in logs])
    assert training_loss(setup) == pytest.approx(np.average(smoothed, weights=[1, 2, 3]), rel=1e-5)


LONG = {"context": "0 " * 95 + "1 2 3 4 5", "question": "we play", "choices": ["ball", "in the park"], "label": 1}


def test_only_the_context_is_cut_and_alike_for_all_choices(chooser):
    setup, tally = opened(TASK, chooser, [LONG], data__max_length=12), Tally()
    shown = "[CLS] 2 3 4 5 [SEP] we play ball [SEP] | ⟦[CLS] 2 3 4 5 [SEP] we play in the park [SEP]⟧"
    assert (setup.task.reader.show(*records_of(setup, tally)), tally) == (shown, {"shortened": 1})


def test_a_choice_that_cannot_fit_is_cut_and_counted(chooser):
    tally = Tally()
    (record,) = records_of(opened(TASK, chooser, [LONG], data__max_length=7), tally)
    assert max(record["segments"]) == 7 and tally["cut even in the question or a choice"] == 1


def test_reordering_the_choices_reorders_their_scores(recipe):
    rows = [LONG | {"choices": order} for order in (["ball", "a b c", "cat"], ["cat", "a b c", "ball"])]
    first, second = burnish.predict(recipe, {"data.max_length": 12}, input=rows)
    assert first["scores"] == pytest.approx(second["scores"][::-1], abs=1e-6)
    assert first["scores"] != pytest.approx(second["scores"], abs=1e-3)


def test_choices_in_columns_may_end_early(chooser, tmp_path):
    (tmp_path / "rows.csv").write_text("question,x,y,z,label\na,cat,good,,1.0\nthe,good,sad,a dog,0\n")
    setup = opened(TASK, chooser, tmp_path / "rows.csv", data__columns={"choices": ["x", "y", "z"]})
    listed = records_of(opened(TASK, chooser, ROWS[:2]))
    assert list(map(setup.task.reader.show, records_of(setup))) == list(map(setup.task.reader.show, listed))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (ROWS[0] | {"label": 2}, 'the label is "2", but should be the place of the right choice, from 0 to 1'),
        (ROWS[0] | {"label": -2}, "from 0 to 1"),
        (ROWS[0] | {"choices": ["a"]}, "has 1 choices"),
        (ROWS[0] | {"choices": ["a", "", "b"]}, "choice 1 is empty"),
        (ROWS[0] | {"choices": "a, b"}, "should be a list of choices"),
        ({"stem": "a", "choices": ["a", "b"], "label": 0}, "needs a context or a question"),
    ],
)
def test_a_faulty_row_is_named(chooser, row, message):
    with pytest.raises(BurnishError, match=message):
        records_of(opened(TASK, chooser, [row]))


@pytest.mark.peer
@pytest.mark.slow
def test_it_learns_a_planted_signal_and_transformers_agrees(recipe, classifier_folder, tmp_path):
    import torch
    from transformers import AutoModelForMultipleChoice, AutoTokenizer

    rows = [row | {"context": "a day"} for row in ROWS]
    run = burnish.train(recipe | {"model.name": classifier_folder, "data.train": rows, "out": tmp_path / "run"}).folder
    tokenizer = AutoTokenizer.from_pretrained(run / "model")
    model = AutoModelForMultipleChoice.from_pretrained(run / "model")
    for row, ours in zip(rows, burnish.predict(run, input=rows), strict=True):
        seconds = [f"{row['question']} {choice}" for choice in row["choices"]]
        fed = tokenizer([row["context"]] * len(seconds), seconds, padding=True, return_tensors="pt")
        with torch.no_grad():
            logits = model(**{name: array[None] for name, array in fed.items()}).logits[0]
        np.testing.assert_allclose(np.log(ours["scores"]), logits.log_softmax(0), atol=1e-3)
        assert ours["choice"] == row["label"]


def test_endless_rows_may_be_longer_over_all_their_choices_than_the_limit_for_each(chooser):
    rows = [LONG | {"choices": list("abcd")}]
    setup = opened(TASK, chooser, lambda: iter(rows * 99), data__endless=True, data__max_length=64)
    stream = setup.training_data(setup.recipe.data)
    # The budget that fits in memory is only known after the task has been built.
    buckets = setup.with_micro_batch(256).buckets(stream.lengths, 8)
    (update,) = setup.task.objective.pack(Draw(stream.draw(0, 2, 0, False), buckets, None))
    assert [np.count_nonzero(batch.tokens.segments) for _, batch in update.batches] == [4 * 64, 4 * 64]


def test_the_card_names_the_texts_that_training_had(chooser):
    setup = opened(TASK, chooser, ROWS, data__templates={"question": "{question}?"})
    assert "`tokenizer(question, choice)`. `question` is built as `'{question}?'`." in setup.task.predictor.usage()
