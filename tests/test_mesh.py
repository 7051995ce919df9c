import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec

from burnish.data.packing import Example, Ladder, Shape, pack
from burnish.mesh import Layout, named
from burnish.models.loading import open_pretrained
from burnish.nn.weights import declared, with_weights


def layout(*shape):
    mesh = jax.make_mesh(shape, ("data", "model"), (AxisType.Auto,) * 2)
    return Layout(mesh, {"batch": "data", "heads": "model", "mlp": "model"})


def test_dimensions_map_to_their_axes_and_the_rest_stay_whole():
    assert layout(1, 1).sharding(("batch", None, "embed", "mlp")).spec == PartitionSpec("data", None, None, "model")


def test_names_bind_only_while_a_layout_is_active_even_in_a_function_traced_before():
    function = jax.jit(lambda array: named(array, "batch", "mlp"))

    def constrained():
        return "sharding_constraint" in str(function.trace(np.ones((2, 2))).jaxpr)

    assert not constrained()
    with pytest.raises(KeyError), layout(1, 1).active():
        assert constrained()
        raise KeyError
    assert not constrained()


def compare_four_devices_with_one(folder):
    model = open_pretrained(folder, "generation").load()
    (batch,) = pack([Example(np.arange(length)) for length in (8, 5, 3)], Ladder((Shape(2, 8),), 16, 3), key=1)
    forward = jax.jit(lambda model, tokens: model.body(tokens))
    whole, four = forward(model, batch.tokens), layout(2, 2)
    with four.active():
        placed = {each.name: jax.device_put(each.value, four.sharding(each.dims)) for each in declared(model)}
        split = forward(with_weights(model, placed), batch.tokens)
    assert [shard.data.shape for shard in split.addressable_shards] == [(1, 8, 16)] * 4
    assert placed["transformer.h.0.mlp.c_fc.weight"].addressable_shards[0].data.shape == (32, 16)
    np.testing.assert_allclose(split, whole, atol=1e-5)


def test_a_model_split_over_four_devices_gives_what_it_gives_on_one(gpt2_folder):
    # The count of devices is fixed when JAX starts, so this needs a process of its own.
    code = f"from tests.test_mesh import compare_four_devices_with_one as compare; compare({str(gpt2_folder)!r})"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    subprocess.run([sys.executable, "-c", code], env=environment, cwd=Path(__file__).parents[1], check=True)
