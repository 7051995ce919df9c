"""Run folders that a released format wrote. They must open for good, so a failure here is never mended in them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import burnish
from burnish.training.folder import FORMAT
from tests.formats.keep import STEPS, STOPPED_AT, own_model, own_trainer
from tests.mesh.jobs import logged
from tests.training.runs import changed_between

pytestmark = pytest.mark.end_to_end

HERE = Path(__file__).parent
FORMATS = range(1, FORMAT + 1)
RUNS = [(version, name) for version in FORMATS for name in json.loads((HERE / f"{version}/losses.json").read_text())]


@pytest.fixture
def kept(version, tmp_path):
    return shutil.copytree(HERE / str(version), tmp_path / "kept")


def unbroken_losses(kept, name):
    return pytest.approx(json.loads((kept / "losses.json").read_text())[name], rel=1e-3, abs=1e-5)


SCORES = {
    "labels": "loss",
    "rewards": "kl",
    "control": "return",
    "llama-lora": "loss",
    "bert": "loss",
    "t5": "loss",
    "retrieval": "mrr",
    "grpo": "kl",
    "ppo": "kl",
    "dpo": "loss",
    "nf4-lora": "loss",
    "int8-rewards": "kl",
    "bfloat16-lora": "loss",
    "distillation": "kl",
    "kto": "loss",
    "thresholds": "f1",
    "episodes": "reward",
}


@pytest.mark.parametrize(("version", "name"), [run for run in RUNS if run[1] != "own"])
def test_a_kept_run_resumes_evaluates_and_exports(kept, name):
    score = SCORES[name]
    run = kept / name
    assert logged(run, "step")[-1] == STOPPED_AT
    early = burnish.export(run, kept / "early")
    result = burnish.train(run, resume=True)
    assert logged(run, "loss") == unbroken_losses(kept, name)
    assert burnish.evaluate(run)[score] == pytest.approx(result.metrics[f"eval/{score}"], rel=1e-3)
    before, after = (load_file(folder / "model.safetensors") for folder in (early, run / "model"))
    assert before.keys() == after.keys() and any(not np.array_equal(before[key], after[key]) for key in before)


@pytest.mark.parametrize("version", FORMATS)
def test_a_kept_run_of_a_model_of_ones_own_resumes_and_loads(kept):
    trainer, x = own_trainer(kept / "own", resume=True), np.ones((2, 3), np.float32)
    assert trainer.step == STOPPED_AT
    trainer.run()
    assert logged(kept / "own", "loss") == unbroken_losses(kept, "own")
    np.testing.assert_allclose(burnish.load_weights(own_model().init(x), kept / "own")(x), trainer.model(x))


@pytest.mark.parametrize("version", [1])
def test_a_lora_run_of_format_1_needs_no_starting_model_for_its_own_steps_even_once_it_is_resumed(kept):
    run = kept / "llama-lora"
    (kept / "start-llama").rename(kept / "elsewhere")
    early = burnish.export(run, kept / "early")
    burnish.export(run, kept / "adapter", adapter=True)
    loss = burnish.evaluate(run)["loss"]
    assert 0 < abs(burnish.evaluate(run, {"model.storage": "int8"})["loss"] - loss) < 0.05

    burnish.train(run, {"model.name": kept / "elsewhere"}, resume=True)
    assert json.loads((run / "run.json").read_text())["burnish_format"] == FORMAT
    assert f"format = {FORMAT}" in (run / "recipe.toml").read_text()
    shutil.rmtree(kept / "elsewhere")
    assert not changed_between(burnish.export(run, kept / "again", step=STOPPED_AT), early)
    with pytest.raises(burnish.BurnishError, match="needs the base model"):
        burnish.export(run, kept / "late", step=STEPS)
