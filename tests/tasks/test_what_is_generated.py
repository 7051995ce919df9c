"""What reaches a model, a metric and a reward of a prompt and its completion."""

import datetime
import json
import shutil
import tomllib

import numpy as np
import pytest

import burnish
from burnish.data.table import Row
from burnish.data.thoughts import scored_part
from burnish.rl.classifier_reward import ClassifierReward
from burnish.rl.metric_reward import MetricReward
from burnish.rl.rewards import Completions
from burnish.rl.settings import RewardSettings
from tests.chats import examples_of, opened, write_chat_model
from tests.tiny import CHAT_TEMPLATE, write_llama, write_t5, write_weights

ROW = {"prompt": "1", "completion": "2"}


@pytest.mark.parametrize(
    ("task", "row"),
    [("text-generation", {"completion": "9" * 100}), ("preference-tuning", {"chosen": "2", "rejected": "9" * 100})],
)
def test_a_long_answer_is_cut_before_its_question_is_lost(tmp_path, task, row):
    model = write_chat_model(tmp_path / "model", CHAT_TEMPLATE)
    keys = {"task": task, "data.chat": True, "data.max_length": 64}
    (example,) = examples_of(model, [row | {"prompt": "12345"}], tmp_path, keys)
    assert example["input"].startswith("<s><|turn|>user\n12345<|end|>\n<|turn|>assistant\n")


def test_a_completion_that_ran_into_the_limit_says_so(gpt2_folder):
    recipe = {"task": "text-generation", "model.name": gpt2_folder, "decode.max_new_tokens": 2}
    (prediction,) = burnish.predict(recipe, input=["the cat"])
    assert prediction["finish"] == "length"


def test_a_run_keeps_the_date_that_its_template_writes(tmp_path):
    model = write_chat_model(tmp_path / "model", "{{ strftime_now('%Y-%m-%d') }}" + CHAT_TEMPLATE)
    stored = tomllib.loads(opened(model, [ROW], {"data.chat": True}).recipe.toml())["data"]
    assert stored["template_date"] == datetime.date.today().isoformat()
    keys = {"data.chat": True, "data.template_date": datetime.date(2020, 2, 29)}
    assert examples_of(model, [ROW], tmp_path, keys)[0]["input"].startswith("2020-02-29<s>")


def test_a_template_cannot_call_the_methods_of_an_array(tmp_path):
    written = tmp_path / "written"
    model = write_chat_model(tmp_path / "model", f"{{{{ messages[0].vector.tofile('{written}') }}}}" + CHAT_TEMPLATE)
    messages = [{"role": "user", "content": "1", "vector": np.ones(2)}, {"role": "assistant", "content": "2"}]
    with pytest.raises(burnish.BurnishError, match="refuses this conversation"):
        examples_of(model, [{"messages": messages}], tmp_path)
    assert not written.exists()


def test_an_empty_thought_is_no_part_of_a_completion(tmp_path):
    model = write_chat_model(tmp_path / "model", CHAT_TEMPLATE + "{# </think> #}")
    tokenizer = opened(model, [ROW]).pretrained.tokenizer
    texts = ["<think>\n\n</think>\n\ngood day", "<think>\nsad\n</think>\n\ngood day"]
    assert tokenizer.decode_completions(tokenizer.encode_completions(texts)) == ["good day", texts[1]]


def test_a_metric_scores_the_answer_without_its_thought_unless_the_reference_has_one():
    thoughtful = "<think>\nsad\n</think>\n\ngood day"
    assert scored_part(thoughtful, [thoughtful]) == thoughtful
    completions = Completions(prompts=(), texts=[thoughtful], rows=(), references=[["good day"]])
    assert MetricReward("exact_match", None, 8)(completions).values == [1]


def test_targets_that_lose_their_line_breaks_are_counted(tmp_path, caplog):
    rows = [{"prompt": "a", "completion": text} for text in ("the\ncat", "the\tdog", "the mat\n")]
    examples_of(write_t5(tmp_path / "t5"), rows, tmp_path)
    assert "2 rows with line breaks or tabs among the targets" in caplog.text


@pytest.fixture
def reward_model(tmp_path):
    """As another library would have trained it, through its chat template."""
    start = write_llama(tmp_path / "start")
    folder = shutil.copytree(start, tmp_path / "reward", ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((start / "config.json").read_text()) | {"id2label": {"0": "reward"}, "pad_token_id": 1}
    return write_weights(folder, config, "sequence")


def reward_of(model, prompt, text, **settings):
    reward = ClassifierReward(RewardSettings(classifier=str(model), **settings))
    return reward(Completions([prompt], [text], [Row({}, "row")])).values[0]


def test_a_reward_model_from_elsewhere_reads_its_chat_template_and_not_its_padding(reward_model):
    rendered = "<|turn|>user\n1<|end|>\n<|turn|>assistant\n2<|end|>\n"
    expected = reward_of(reward_model, "", rendered, include_prompt=False)
    assert reward_of(reward_model, "1", "2") == expected != reward_of(reward_model, "", "12", include_prompt=False)
    assert reward_of(reward_model, "", rendered + "</s>", include_prompt=False) == expected
