"""Four devices against one."""

import re
import shutil
import tempfile
import tomllib
from pathlib import Path
from unittest.mock import patch

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tomli_w
from jax.experimental.compilation_cache import compilation_cache
from safetensors.numpy import load_file

import burnish
from burnish.decoding import token_loop
from burnish.decoding.generate import Decoder
from burnish.decoding.sampling import Sampling
from burnish.mesh.cluster import open_layout, working
from burnish.mesh.compiler import OPTIONS
from burnish.mesh.settings import MeshSettings
from burnish.models.loading import open_pretrained
from burnish.recipe.inputs import Inputs
from burnish.recipe.reading import read_recipe
from burnish.run.task_job import build_task_training
from burnish.training.folder import RunFolder
from burnish.training.state import MODEL
from burnish.weights import Quantised, weights_of
from tests import tiny
from tests.mesh.jobs import call_with_four_devices, logged, write_recipe
from tests.trainings import first_update

pytestmark = pytest.mark.end_to_end

KINDS = ("decoder", "encoder", "encoder-decoder", "rewards", "retrieval")
LAYOUTS = ("data:4", "fsdp:4", "model:4", "fsdp:2;model:2")


def assert_close(one, other):
    for ours, theirs in zip(jax.tree.leaves(one), jax.tree.leaves(other), strict=True):
        assert ours == (theirs if isinstance(ours, str) else pytest.approx(theirs, abs=1e-4))


def compare_with_one_device(recipe, *shapes):
    found = {}
    for at, shape in enumerate(["data:1", *shapes]):
        out = Path(recipe).with_name(f"run-{at}")
        last = burnish.train(recipe, {"out": out, "mesh.shape": shape}).metrics
        scores = {key: value for key, value in last.items() if key.startswith("eval/") and "seconds" not in key}
        predictions = list(burnish.predict(out, input=out.with_name("rows.jsonl")))
        scores.pop("eval/perplexity", None)  # It magnifies the loss's rounding.
        found[shape] = [logged(out, "loss"), scores, predictions]
        assert len(set(found[shape][0])) == last["step"] and len(predictions) == 14
        assert_close(found[shape], found["data:1"])


def test_a_mixed_layout_trains_evaluates_and_predicts_as_one_device_does(tmp_path):
    call_with_four_devices(compare_with_one_device, write_recipe(tmp_path / "job", "decoder", steps=3), LAYOUTS[-1])


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_every_layout_gives_one_devices_results_for_ten_updates(tmp_path, kind):
    call_with_four_devices(compare_with_one_device, write_recipe(tmp_path / "job", kind), *LAYOUTS)


@pytest.mark.slow
def test_lora_on_grouped_heads_gives_one_devices_results(tmp_path):
    call_with_four_devices(compare_with_one_device, write_recipe(tmp_path / "job", "lora"), "data:2;model:2")


def compare_quantised(recipe, *shapes):
    compare_with_one_device(recipe, *shapes)
    fully = read_recipe(recipe, ["mesh.shape=fsdp:4"])
    with working(open_layout(fully.mesh)):
        _, state, _ = begun(fully)
        matrices = [each for each in weights_of(state.models[MODEL]).values() if isinstance(each, Quantised)]
        assert len(matrices) == 9
        assert all(4 * each.codes.addressable_shards[0].data.size == each.codes.size for each in matrices)


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["int8", "nf4"])
def test_a_quantised_base_is_split_and_gives_one_devices_results_in_every_layout(tmp_path, storage):
    recipe = write_recipe(tmp_path / "job", "lora", steps=3)
    tiny.write_llama(tmp_path / "wide", num_hidden_layers=1, num_key_value_heads=4, hidden_size=128)
    keys = tomllib.loads(recipe.read_text()) | {"model": {"name": str(tmp_path / "wide"), "storage": storage}}
    recipe.write_text(tomli_w.dumps(keys))
    call_with_four_devices(compare_quantised, recipe, *LAYOUTS)


def begun(recipe):
    return first_update(build_task_training(recipe, Inputs()))


def inspect_placement(recipe):
    fully = read_recipe(recipe, ["mesh.shape=fsdp:4"])
    with working(open_layout(fully.mesh)):
        step, state, update = begun(fully)
        loaded = jax.tree.leaves((state.models, state.learners))
        assert sum(each.addressable_shards[0].data.size for each in loaded) < 0.3 * sum(each.size for each in loaded)
        places = [each.sharding for each in loaded]
        state = step(state, update)[0]
        assert [each.sharding for each in jax.tree.leaves((state.models, state.learners))] == places

    tensor = read_recipe(recipe, ["mesh.shape=model:4"])
    with working(open_layout(tensor.mesh)):
        step, state, update = begun(tensor)
        with tempfile.TemporaryDirectory() as folder, patch.dict(OPTIONS, xla_dump_to=folder):
            jax.config.update("jax_enable_compilation_cache", False)
            compilation_cache.reset_cache()
            state = step(state, update)[0]
            text = "\n".join(file.read_text() for file in Path(folder).glob("*after_optimizations.txt"))
        weights = weights_of(state.models[MODEL])
        split = [each for each in weights.values() if each.ndim == 2 and not each.is_fully_replicated]
        assert len(split) >= 5 and "all-reduce" in text
        # No device ever holds one whole, by gathering or in any other way.
        shapes = {tuple(sorted(map(int, each))) for each in re.findall(r"f32\[(\d+),(\d+)\]", text)}
        assert not shapes & {tuple(sorted(each.shape)) for each in split}


@pytest.mark.parametrize("kind", ["decoder", pytest.param("encoder-decoder", marks=pytest.mark.slow)])
def test_fully_sharded_state_is_spread_and_tensor_parallelism_gathers_no_weight(tmp_path, kind):
    sizes = {
        "decoder": "n_embd = 36, n_inner = 52, n_positions = 68",
        "encoder-decoder": "d_model = 36, d_ff = 52, d_kv = 11",
    }
    recipe = write_recipe(tmp_path / "job", kind)
    # Sizes that no activation shares.
    recipe.write_text(
        recipe.read_text().replace("[model]", f'[model]\nweights = "random"\nconfig = {{ {sizes[kind]} }}')
    )
    call_with_four_devices(inspect_placement, recipe)


def restore_elsewhere(recipe):
    def train(name, shape):
        return burnish.train(recipe, {"out": folder / name, "mesh.shape": shape, "checkpoint.every": 2}, resume=True)

    folder = Path(recipe).parent
    train("whole", "data:2;model:2")
    for shape in ("data:1", "fsdp:4"):
        copy = RunFolder(Path(shutil.copytree(folder / "whole", folder / shape.replace(":", ""))))
        burnish.export(copy.path, copy.path / "exported", step=4)
        saved, exported = (load_file(copy.path / name / "model.safetensors") for name in ("model", "exported"))
        assert all(np.array_equal(saved[name], exported[name]) for name in saved)
        shutil.rmtree(copy.checkpoints.folder(4))
        copy.update(finished=None)
        train(copy.path.name, shape)
        assert_close(logged(copy.path, "loss"), logged(folder / "whole", "loss"))
        assert logged(copy.path, "seconds")[2] != logged(folder / "whole", "seconds")[2]


@pytest.mark.slow
def test_a_checkpoint_of_one_mesh_goes_on_under_another(tmp_path):
    recipe = write_recipe(tmp_path / "job", "decoder", steps=4)
    call_with_four_devices(restore_elsewhere, recipe)
    assert burnish.evaluate(recipe.with_name("whole"))["examples"] == 5  # Here its stored mesh is not at hand.


def train_own_model(folder):
    def loss(model, batch):
        return jnp.square(jax.vmap(model)(batch["x"])[:, 0] - batch["x"].sum(1)).mean()

    batches = [{"x": np.random.default_rng(at).random((8 - at, 4), np.float32)} for at in (0, 1)]
    model, found = eqx.nn.MLP(4, 1, 8, 1, key=jax.random.key(0)), []
    for mesh in ({"shape": "data:1"}, {"shape": "fsdp:4"}, {}):
        out, objective = Path(folder, str(len(found))), burnish.Objective(loss, batches)
        trainer = burnish.Trainer(model, objective, {"train.steps": 3, "mesh": mesh}, out=out, eval=batches)
        trainer.run()
        found.append([logged(out, "loss"), trainer.evaluate(), np.ravel(trainer.model.layers[0].weight).tolist()])
        assert_close(found[-1], found[0])


@pytest.mark.slow
def test_a_users_own_model_trains_on_a_mesh(tmp_path):
    call_with_four_devices(train_own_model, tmp_path)


def decode_while_rows_end(folder):
    prompts = [np.arange(1 + at) for at in range(8)]
    keys = np.arange(64, dtype=np.uint32).reshape(8, 8)
    decoder = Decoder(24, tuple(range(0, 300, 5)), Sampling())
    alone = decoder(open_pretrained(folder, "generation").load(), prompts, keys)
    shards, read = [], token_loop.read_tokens

    def noting(model, cache, tokens, counts):
        shards.append((len(tokens), cache.states[0].keys.addressable_shards[0].data.shape[:2]))
        return read(model, cache, tokens, counts)

    with working(open_layout(MeshSettings(shape="data:2;model:2"))), patch.object(token_loop, "read_tokens", noting):
        split = decoder(open_pretrained(folder, "generation").load(), prompts, keys)
    np.testing.assert_array_equal(split.ids, alone.ids)
    assert set(shards) == {(64, (32, 1)), (32, (16, 1)), (16, (8, 1))}


@pytest.mark.slow
def test_the_cache_stays_split_as_rows_leave_it(gpt2_folder):
    call_with_four_devices(decode_while_rows_end, gpt2_folder)
