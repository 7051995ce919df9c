"""What a GPU is asked to compute, read from the program that JAX would give it."""

import re
from dataclasses import replace

import jax
import numpy as np
import pytest

from burnish.data.packing import Ladder, pack
from burnish.models.loading import open_pretrained
from burnish.tasks.continuation import continuation, likelihood
from burnish.training.state import MODEL


@pytest.fixture
def products(gpt2_folder, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    (batch,) = pack([continuation(np.arange(3), np.arange(4))], Ladder.fit(8, 1, 8))

    def of_a_gradient(precision):
        model = replace(open_pretrained(str(gpt2_folder), "generation"), precision=precision).shapes
        gradient = jax.jit(jax.grad(lambda model: likelihood({MODEL: model}, batch)["likelihood_loss"].total))
        program = gradient.trace(model).lower(lowering_platforms=("cuda",)).as_text()
        found = re.findall(r"stablehlo\.dot_general.*", program)
        assert len(found) > 12
        return found

    return of_a_gradient


def test_float32_is_not_rounded_to_fewer_digits_unless_the_user_asks(products):
    assert [each for each in products("float32") if "HIGHEST" not in each] == []
    with jax.default_matmul_precision("tensorfloat32"):
        assert [each for each in products("float32") if "HIGHEST" in each] == []


def test_in_bfloat16_the_gradients_products_are_narrow_too(products):
    assert [
        each for each in products("bfloat16") if not re.search(r"\(tensor<\w+xbf16>, tensor<\w+xbf16>\)", each)
    ] == []
