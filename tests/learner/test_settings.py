import tomllib
from typing import get_args

import pytest
import tomli_w
from pydantic import ValidationError

from burnish.learner import OptimizerSettings, PruningSettings
from burnish.learner.optimizers import OPTIMIZERS
from burnish.learner.patterns import is_embedding
from burnish.learner.schedules import SCHEMES


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"clip_tensor_norm": 1, "name": "lion", "beta1": 0.5, "schedule": "decay_every*two_constants"},
        {"schedule": "legacy", "decay_scheme": "piecewise", "boundaries": [3], "multiples": [0.5]},
        {"tracker": {}, "pruning": {}, "group": [{"pattern": "bias", "name": "sgd"}], "freeze": "wte"},
    ],
)
def test_resolved_settings_survive_a_recipe_file(keys):
    settings = OptimizerSettings.model_validate(keys).resolved(100)
    text = tomli_w.dumps(settings.model_dump(exclude_none=True, exclude=set(settings.idle_keys())))
    assert OptimizerSettings.model_validate(tomllib.loads(text)) == settings == settings.resolved(100)


def test_keys_without_an_effect_are_idle():
    idle = OptimizerSettings.model_validate({"schedule": "rsqrt_decay", "group": [{"pattern": "a"}]}).idle_keys()
    assert {"decay_steps", "decay_scheme", "nesterov", "group.0.nesterov", "unregularised"} <= set(idle)
    assert not {"warmup_steps", "beta2", "group.0.beta2"} & set(idle)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"schedule": "linear_warmup*linear_decy"}, 'Did you mean "linear_decay"'),
        ({"boundaries": [5, 3], "multiples": [1, 1]}, "boundaries must rise"),
        ({"pruning": {"start_step": 5, "end_step": 3}}, "comes after"),
        ({"pruning": {"initial_sparsity": 0.9}}, "is above"),
    ],
)
def test_contradictions_are_refused(keys, message):
    with pytest.raises(ValidationError, match=message):
        OptimizerSettings.model_validate(keys)


def test_pruning_ends_within_a_run_of_any_length():
    for steps in range(1, 50):
        for keys in ({}, {"start_step": steps - 1}, {"end_step": 0}):
            pruning = PruningSettings(**keys).resolved(steps)
            assert 0 <= pruning.start_step <= pruning.end_step < steps


def test_the_choices_are_those_of_the_tables():
    assert get_args(OptimizerSettings.model_fields["name"].annotation) == tuple(OPTIMIZERS)
    assert get_args(OptimizerSettings.model_fields["decay_scheme"].annotation) == tuple(SCHEMES)


def test_embeddings_are_told_by_name():
    tables = ["transformer.wpe.weight", "bert.embeddings.word_embeddings.weight", "shared.weight", "lm_head.weight"]
    assert all(map(is_embedding, tables))
    assert not any(map(is_embedding, ["transformer.h.5.attn.c_attn.weight", "decoder.block.0.layer.0.q.weight"]))
