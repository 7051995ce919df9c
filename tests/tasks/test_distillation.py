import shutil
from dataclasses import replace

import numpy as np
import pytest

import burnish
from burnish.data.packing import Example
from burnish.models.loading import open_pretrained
from tests import tiny
from tests.models.outputs import our_logits
from tests.training.runs import PAIRS, PROMPTS, Run, changed_between, on_own_rows, read_rows, text_recipe
from tests.trainings import training_for


@pytest.fixture
def recipe(tmp_path):
    """The teacher is wider, and its table has more rows than there are tokens."""
    teacher = tiny.write_gpt2(tmp_path / "teacher", seed=1, n_layer=1, n_embd=32, vocab_size=340)
    return text_recipe(tmp_path) | {"task": "distillation", "teacher.name": teacher}


@pytest.mark.parametrize(
    "keys",
    [{}, {"sampled_share": 0.5}, {"sampled_share": 1.0, "divergence": "reverse"}],
    ids=["given", "mixed", "sampled"],
)
def test_the_divergence_falls(recipe, keys):
    run = Run(on_own_rows(recipe) | {"teacher": keys, "train.steps": 40, "optimizer.learning_rate": 2e-2})
    before, *_, after = run.series("eval/kl")
    assert after < 0.8 * before
    assert burnish.evaluate(run.folder, {"eval.batch_size": 4})["kl"] == pytest.approx(after, rel=1e-5)
    assert bool(run.series("completion_length")) == bool(keys)


def test_a_conversation_comes_before_a_prompt_that_stands_beside_it(recipe, tmp_path):
    turns = [{"role": "user", "content": "1"}, {"role": "assistant", "content": "2"}]
    keys = {"data.train": [{"prompt": "1", "prompt_id": "a", "messages": turns}], "data.chat_template": "chatml"}
    burnish.plan(recipe | keys, examples=tmp_path / "examples.jsonl")
    assert read_rows(tmp_path / "examples.jsonl")[0]["targets"] == [f"2{tiny.END}"]


def test_kl_is_from_the_teacher_to_the_student_on_the_completions(recipe):
    student, teacher = (open_pretrained(str(recipe[key]), "generation") for key in ("model.name", "teacher.name"))
    (ids,) = student.tokenizer.encode(["123456"])
    size = student.tokenizer.vocabulary_rows
    logits = [our_logits(each.load(), [Example(ids)])[3:, :size].astype(float) for each in (student, teacher)]
    log_p, log_q = (each - np.logaddexp.reduce(each, axis=1, keepdims=True) for each in logits)
    metrics = burnish.evaluate(recipe, {"data.eval": [{"prompt": "1234", "answer": "56"}]})
    assert metrics["kl"] == pytest.approx((np.exp(log_q) * (log_q - log_p)).sum(1).mean(), rel=1e-4)
    assert metrics["reverse_kl"] == pytest.approx((np.exp(log_p) * (log_p - log_q)).sum(1).mean(), rel=1e-4)


def test_the_share_holds_over_a_run_and_a_row_with_no_completion_is_always_sampled(recipe):
    rows = [*PAIRS[1:], {"prompt": "99", "completion": None}]
    training = training_for(recipe | {"data.train": rows, "teacher.sampled_share": 0.3, "train.steps": 40})
    state = training.step.with_fixed(training.step.initial_state(training.starting_models()))
    sampled = [
        [each["prompt"] for each in training.job.prepare(replace(state, step=step)).samples] for step in range(40)
    ]
    assert all("99" in prompts for prompts in sampled) and set(map(len, sampled)) == {2, 3}
    assert np.mean(list(map(len, sampled))) == pytest.approx(1 + 0.3 * 5, abs=0.2)


def test_prompts_alone_will_do_and_the_trained_student_needs_no_teacher(recipe):
    run = Run(on_own_rows(recipe | {"data.train": PROMPTS}))
    assert "eval/perplexity" not in run.lines[-1] and run.lines[-1]["eval/kl"] > 0
    assert {sample["split"] for sample in read_rows(run.folder / "samples.jsonl")} == {"train", "eval"}
    shutil.rmtree(recipe["teacher.name"])
    assert len(list(burnish.predict(run.folder, input=PROMPTS))) == 4
    assert (burnish.export(run.folder, run.folder.with_name("export")) / "model.safetensors").is_file()


def test_a_run_resumes_as_if_unbroken_but_not_with_another_teacher(recipe, tmp_path):
    recipe |= {"teacher.sampled_share": 0.5, "optimizer.learning_rate": 1e-2}
    whole = Run(recipe | {"train.steps": 4}, "whole")
    burnish.train(recipe | {"train.steps": 2})
    resumed = burnish.train(recipe | {"train.steps": 4}, resume=True).folder
    assert not changed_between(whole.folder / "model", resumed / "model")
    other = tiny.write_gpt2(tmp_path / "other", seed=2)
    with pytest.raises(burnish.BurnishError, match=r"teacher\.name"):
        burnish.train(recipe | {"train.steps": 5, "teacher.name": other}, resume=True)


@pytest.mark.slow
def test_an_encoder_decoder_with_lora_learns_from_a_quantised_teacher(recipe, tmp_path):
    student, teacher = (tiny.write_t5(tmp_path / f"t5-{seed}", seed) for seed in (0, 1))
    keys = {"model": {"name": student, "storage": "int8"}, "teacher": {"name": teacher, "sampled_share": 0.5}}
    keys |= {"lora.rank": 4, "train.steps": 30, "optimizer.learning_rate": 2e-2}
    before, *_, after = Run(on_own_rows(recipe) | keys).series("eval/kl")
    assert after < 0.9 * before


def test_what_cannot_be_distilled_is_refused_before_any_run(recipe, tmp_path):
    refusals = {
        "another vocabulary": {"teacher.name": tiny.write_llama(tmp_path / "llama")},
        "another vocabulary.*first differ at .<new>": {"model.add_tokens": ["<new>"]},
        "has only 32 positions": {"teacher.name": tiny.write_gpt2(tmp_path / "short", n_positions=32)},
        "needs teacher.name": {"teacher.name": None},
        "have no prompt": {"data.train": [{"text": "the cat"}], "teacher.sampled_share": 0.5},
    }
    for message, keys in refusals.items():
        with pytest.raises(burnish.BurnishError, match=message):
            burnish.train(recipe | keys)
    assert not (tmp_path / "run" / "run.json").exists()
