"""Chat, encoder-decoders and metrics of text, through whole runs."""

import json

import pytest

import burnish
from tests.tasks.test_prompting import talk
from tests.tiny import write_llama, write_t5
from tests.training.runs import PAIRS, VOWELS, Run, on_own_rows, read_rows, text_recipe, write_reward, write_rows

SWAPS = [{"prompt": pair, "completion": pair[::-1]} for pair in ["12", "34", "56", "14", "36", "52"]]
LEARNING = {"train.steps": 80, "optimizer.learning_rate": 2e-2, "eval.metrics": ["exact_match", "chrf"]}
SPY = """
import json, pathlib
def reward(prompts, completions, completion):
    pathlib.Path(__file__).with_name("seen.json").write_text(json.dumps([prompts, completion]))
    return [len(text) for text in completions]
"""


@pytest.fixture(scope="module")
def seq2seq(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seq2seq")
    return on_own_rows(text_recipe(folder, SWAPS)) | {"model.name": write_t5(folder / "t5")}


@pytest.fixture(scope="module")
def swapper(seq2seq):
    return Run(seq2seq | LEARNING)


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    rows = [{"messages": talk(digit, digit * 2)} for digit in "123456"]
    model = write_llama(folder / "llama", num_hidden_layers=1, eos_token_id=1)
    return on_own_rows(text_recipe(folder, rows)) | {"model.name": model}


def test_an_encoder_decoder_learns_and_its_generations_are_scored_and_logged(swapper):
    assert swapper.lines[-1]["eval/exact_match"] == swapper.lines[-1]["eval/chrf"] == 1
    samples = read_rows(swapper.folder / "samples.jsonl")
    assert [(each["prompt"], each["completion"]) for each in samples] == [tuple(row.values()) for row in SWAPS]


def test_rows_with_one_prompt_are_one_input_with_several_references_as_a_list_is(swapper, tmp_path):
    others = [row | {"completion": "99"} for row in SWAPS]
    apart = [*others, *SWAPS[:4]]
    listed = [row | {"completion": ["99", row["completion"]]} for row in SWAPS[:4]] + others[4:]
    scores = [
        burnish.evaluate(swapper.folder, {"data.eval": write_rows(tmp_path / "eval.jsonl", rows)})
        for rows in (apart, listed)
    ]
    assert scores[0]["exact_match"] == 4 / 6
    assert scores[0] == pytest.approx(scores[1] | {"examples": 10})


@pytest.mark.parametrize("strategy", ["sample", pytest.param("beam", marks=pytest.mark.slow)])
def test_the_scores_of_generations_are_the_same_for_any_batch_size(swapper, strategy):
    keys = {"eval.decode.strategy": strategy} | ({"eval.decode.temperature": 2.0} if strategy == "sample" else {})
    whole = burnish.evaluate(swapper.folder, keys)
    assert whole["chrf"] > 0
    assert burnish.evaluate(swapper.folder, keys | {"eval.batch_size": 4}) == pytest.approx(whole, rel=1e-3)


def test_a_model_trained_on_messages_answers_plain_prompts_as_a_chat_and_stops_at_the_end_of_its_turn(chat):
    run = Run(chat | LEARNING)
    assert run.lines[-1]["eval/exact_match"] == 1
    predictions = burnish.predict(run.folder, input=[{"prompt": digit} for digit in "654321"])
    assert [each["completion"] for each in predictions] == [digit * 2 for digit in "654321"]
    assert json.loads((run.folder / "model" / "generation_config.json").read_text())["eos_token_id"] == [1, 3]
    assert "<|turn|>user\n{prompt}<|end|>" in (run.folder / "model" / "README.md").read_text()


def test_a_weight_counts_as_repeating_the_row_and_only_in_training(tmp_path):
    weighted = [row | {"times": times} for row, times in zip(PAIRS, [3, 0, 1, 2, 0, 0], strict=True)]
    recipe = on_own_rows(text_recipe(tmp_path, weighted))
    repeated = [row for row in weighted for _ in range(row["times"])]
    run = Run(recipe | {"data.columns.weight": "times", "eval.at_start": True})
    assert run.series("loss")[0] == pytest.approx(burnish.evaluate(recipe, {"data.eval": repeated})["loss"], rel=1e-5)
    assert run.series("eval/loss")[0] == pytest.approx(burnish.evaluate(recipe)["loss"], rel=1e-5)


@pytest.mark.slow
def test_smoothing_moves_the_training_loss_in_proportion_and_not_the_evaluation(tmp_path):
    recipe = on_own_rows(text_recipe(tmp_path)) | {"eval.at_start": True}
    little, much = (Run(recipe | {"loss.label_smoothing": share}, str(share)) for share in (0.2, 0.6))
    plain = little.series("eval/loss")[0]
    assert much.series("eval/loss")[0] == plain != pytest.approx(much.series("loss")[0], abs=1e-3)
    assert much.series("loss")[0] - plain == pytest.approx(3 * (little.series("loss")[0] - plain), abs=1e-4)


def rewarded(recipe, source):
    function = write_reward(recipe["out"].with_name("rewards.py"), source)
    return recipe | {"task": "reward-tuning", "reward.0.function": function, "train.batch_size": 24}


@pytest.mark.slow
def test_a_reward_gets_the_messages_and_the_last_answer_as_the_reference(chat):
    keys = {"data.eval": None, "data.shuffle": False, "policy.group_size": 4, "policy.mle_weight": 1.0}
    run = Run(rewarded(chat, SPY) | keys, "spied")
    prompts, references = json.loads(run.folder.with_name("seen.json").read_text())
    assert (prompts[::4], references[::4]) == ([talk(digit) for digit in "123456"], [each * 2 for each in "123456"])
    assert run.series("loss")[0] == pytest.approx(burnish.evaluate(chat)["loss"], rel=1e-5)


def test_the_likelihood_term_needs_a_reference_in_each_conversation(chat):
    with pytest.raises(burnish.BurnishError, match=r"has no reference, which policy\.mle_weight needs"):
        burnish.plan(rewarded(chat, VOWELS) | {"data.train": [{"messages": talk("1")}], "policy.mle_weight": 0.5})


@pytest.mark.slow
@pytest.mark.parametrize("model", ["seq2seq", "chat"])
@pytest.mark.parametrize("method", ["reinforce", "self-critical", "rloo", "grpo"])
def test_each_method_raises_the_reward_from_no_divergence(request, model, method):
    keys = {"policy.method": method, "train.steps": 50, "optimizer.learning_rate": 2e-2, "policy.kl_weight": 0.02}
    run = Run(rewarded(request.getfixturevalue(model), VOWELS) | keys | {"eval.samples": 4}, method)
    before, after = run.series("eval/reward")
    assert after > before + 0.2
    assert run.series("kl")[0] == pytest.approx(0, abs=1e-6)
