import numpy as np
import pytest

import burnish
from burnish.data.table import Row
from burnish.rl.classifier_reward import ClassifierReward
from burnish.rl.rewards import Completions
from burnish.rl.settings import RewardSettings
from tests.training.runs import PROMPTS, on_own_rows, reward_recipe

TEXTS = ["a good day", "the dog ran", ""]


@pytest.fixture
def score(classifier_folder):
    def call(prompts, texts, **settings):
        reward = ClassifierReward(RewardSettings(classifier=str(classifier_folder), **settings), 512)
        return reward(Completions(prompts, texts, [Row({}, "row")] * len(texts)))

    return call


@pytest.fixture
def recipe(tmp_path, classifier_folder):
    rows = [row | {"mood": mood} for row, mood in zip(PROMPTS, ["good", "bad", "Good", "bad"], strict=True)]
    classifier = {"reward.0.function": None, "reward.0.classifier": classifier_folder}
    return on_own_rows(reward_recipe(tmp_path, rows)) | classifier


def test_the_completion_is_scored_alone_unless_told_otherwise(score):
    alone = score([""] * 3, TEXTS, label="good").values
    joined = score([""] * 3, ["a sad cat " + text for text in TEXTS], label="good").values
    assert np.abs(np.subtract(alone, joined)).min() > 1e-4
    assert score(["a sad cat "] * 3, TEXTS, label="good").values == alone
    assert score(["a sad cat "] * 3, TEXTS, label="good", include_prompt=True).values == joined


def test_a_long_prompt_is_cut_before_the_completion_and_counted(score):
    scores = score(["cat " * 100] * 2, TEXTS[:2], label="good", include_prompt=True)
    assert scores.truncated == 2
    assert scores.values == score([""] * 2, ["cat " * 59 + text for text in TEXTS[:2]], label="good").values


def test_a_label_column_picks_the_label_of_each_row(recipe):
    def rewards(overrides):
        events = []
        burnish.train(recipe, overrides, overwrite=True, callbacks=[events.append])
        return np.array([sample["reward"] for sample in events[0].samples])

    good, chosen = rewards({"reward.0.label": "good"}), rewards({"reward.0.label_column": "mood"})
    assert np.abs(good - 0.5).max() > 0.05
    np.testing.assert_allclose(chosen, np.where(np.repeat([1, 0, 1, 0], 4), good, 1 - good), atol=1e-6)


@pytest.mark.peer
def test_the_reward_is_the_labels_probability_in_transformers(score, classifier_folder):
    transformers = pytest.importorskip("transformers")
    inputs = transformers.AutoTokenizer.from_pretrained(classifier_folder)(TEXTS, padding=True, return_tensors="pt")
    logits = transformers.AutoModelForSequenceClassification.from_pretrained(classifier_folder)(**inputs).logits
    assert score([""] * 3, TEXTS, label="good").values == pytest.approx(logits.softmax(-1)[:, 1].tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({}, "needs a label to reward.*bad, good"),
        ({"reward.0.label": "goood"}, 'Did you mean "good"'),
        ({"reward.0.label_column": "mod"}, 'no column "mod".*Did you mean "mood"'),
        ({"reward.0.label_column": "prompt", "data.columns.prompt": "mood"}, 'line 1: "1" is not a label'),
        ({"reward.0.label": "good", "reward.0.label_column": "mood"}, "not both"),
    ],
)
def test_a_wrong_label_is_refused_before_anything_is_written(recipe, overrides, message):
    with pytest.raises(burnish.BurnishError, match=message):
        burnish.train(recipe, overrides)
    assert not recipe["out"].exists()
