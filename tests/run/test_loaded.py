"""`burnish.load`."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import burnish
from tests import tiny
from tests.training.runs import PROMPTS, text_recipe

TEXTS = ["a good day", "the cat sat on the mat", "a bad day"]


def test_a_run_predicts_as_the_verb_does_with_nothing_loaded_or_compiled_anew(tmp_path, compilations):
    run = burnish.train(text_recipe(tmp_path)).folder
    expected = list(burnish.predict(run, input=PROMPTS))
    model = burnish.load(run)
    assert model.predict(PROMPTS) == expected

    shutil.rmtree(run)
    shutil.rmtree(tmp_path / "start")
    compilations.clear()
    assert model.predict(PROMPTS[:3]) == expected[:3]
    assert compilations == []


def test_threads_get_what_each_would_alone(gpt2_folder):
    model = burnish.load(gpt2_folder, {"decode": {"strategy": "sample", "max_new_tokens": 4}})
    prompts = [[str(number)] for number in range(16)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(model.predict, prompts))
    assert together == [model.predict(each) for each in prompts]
    assert len({each["completion"] for (each,) in together}) > 1


def test_a_bare_models_task_follows_from_its_config(classifier_folder):
    recipe = {"task": "text-classification", "model.name": classifier_folder}
    assert burnish.load(classifier_folder).predict(TEXTS) == list(burnish.predict(recipe, input=TEXTS))


def test_a_stated_task_comes_before_the_configs(tmp_path):
    model = burnish.load(tiny.write_bert(tmp_path / "encoder", "masked-lm"), {"task": "retrieval"})
    assert [len(each["embedding"]) for each in model.predict(TEXTS)] == [16] * 3


def test_a_config_that_names_no_task_asks_for_one(tmp_path):
    with pytest.raises(burnish.BurnishError, match="does not say what it is for"):
        burnish.load(tiny.write_bert(tmp_path / "encoder", architectures=["BertModel"]))


def test_a_bad_row_leaves_the_model_usable(classifier_folder):
    model = burnish.load(classifier_folder)
    with pytest.raises(burnish.BurnishError, match="text"):
        model.predict([{"text": "a day"}, {"text": None}])
    assert len(model.predict(TEXTS)) == 3


def test_no_rows_give_no_predictions_and_a_lone_text_is_no_list_of_rows(classifier_folder):
    model = burnish.load(classifier_folder)
    assert model.predict([]) == []
    with pytest.raises(burnish.BurnishError, match="in a list"):
        model.predict("a good day")
