"""On fixed tokens, GRPO's options, distillation and KTO give TRL's loss and gradient."""

from dataclasses import replace

import numpy as np
import pytest

from burnish.models.loading import open_pretrained
from burnish.tasks.episodes import Player
from burnish.training.state import MODEL
from burnish.training.step import means
from burnish.weights import weights_of, with_weights
from tests import tiny
from tests.trainings import training_for

pytestmark = pytest.mark.peer
torch = pytest.importorskip("torch")
trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")
transformers = pytest.importorskip("transformers")

ON_CPU = {"bf16": False, "use_cpu": True, "report_to": "none", "gradient_checkpointing": False}


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    return tiny.write_llama(tmp_path_factory.mktemp("trl") / "start", num_hidden_layers=1)


def moved(model, scale=0.03):
    """As after a few updates."""
    random = np.random.default_rng(0)
    weights = weights_of(model)
    noise = {name: random.normal(0, scale, value.shape).astype(np.float32) for name, value in weights.items()}
    return with_weights(model, {name: value + noise[name] for name, value in weights.items()})


def in_torch(folder, model=None):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    if model is not None:
        theirs.load_state_dict({name: torch.tensor(np.array(value)) for name, value in weights_of(model).items()})
    return theirs


def tokenizer_of(folder):
    return transformers.AutoTokenizer.from_pretrained(folder, pad_token="</s>")


def assert_same(step, state, update, loss, model):
    gradients, terms = step.gradient(state, update)
    (name,) = [name for name, factor in update.coefficients.items() if factor]
    assert means(terms)[name] == pytest.approx(loss.item(), rel=1e-4, abs=1e-6)
    loss.backward()
    for name, parameter in model.named_parameters():
        assert parameter.grad.abs().max() > 1e-6
        np.testing.assert_allclose(
            gradients[name], parameter.grad, atol=1e-4 * parameter.grad.abs().max(), err_msg=name
        )
    return means(terms)


GRPO_OPTIONS = {
    "two clips": ({"clip": [0.2, 0.28]}, {"loss_type": "dapo", "epsilon_high": 0.28}),
    "a mean over completions": ({"reduction": "sequence"}, {"loss_type": "grpo"}),
    "DAPO": (
        {"clip": [0.2, 0.28], "drop_cut": True},
        {"loss_type": "dapo", "epsilon_high": 0.28, "mask_truncated_completions": True},
    ),
    "Dr. GRPO": ({"reduction": "constant", "standardise": False}, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    "GSPO": (
        {"ratio": "sequence", "reduction": "sequence", "clip": [0.03, 0.04]},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.03, "epsilon_high": 0.04},
    ),
    "all at once": (
        {"ratio": "sequence", "reduction": "constant", "clip": 0.03, "drop_cut": True},
        {
            "loss_type": "dr_grpo",
            "importance_sampling_level": "sequence",
            "epsilon": 0.03,
            "mask_truncated_completions": True,
        },
    ),
    "cut completions in a mean over them": (
        {"reduction": "sequence", "drop_cut": True},
        {"loss_type": "grpo", "mask_truncated_completions": True},
    ),
}
# The third group is flat. A completion with no end token is cut, since the limit is 6.
COMPLETIONS = [[9, 1], [20, 21, 22, 23, 24, 25], [30, 31, 32, 1], [1], [40, 41, 1], [50, 51, 52, 53, 54, 55]]
COMPLETIONS += [[60, 61, 62, 63, 1], [70, 1], [80, 1], [81, 1], [82, 1], [83, 1]]


@pytest.mark.parametrize("name", GRPO_OPTIONS)
def test_grpo(start, tmp_path, monkeypatch, name):
    ours, theirs = GRPO_OPTIONS[name]
    prompts = ["the cat", "a good day is", "we"]
    play = Player.play

    def fixed(*given):
        episodes = zip(play(*given), map(np.int32, COMPLETIONS), strict=True)
        return [
            replace(each, ids=ids, drawn=ids > 0, log_probs=0.0 * ids, ended=ids[-1] == 1) for each, ids in episodes
        ]

    monkeypatch.setattr(Player, "play", fixed)
    training = training_for(
        {
            "task": "reward-tuning",
            "model.name": start,
            "data": {"train": [{"prompt": prompt} for prompt in prompts], "shuffle": False},
            "decode": {"max_new_tokens": 6, "temperature": 0.9},
            "reward.0.metric": "length",
            "train": {"batch_size": 12, "micro_batch_tokens": 64},
            "policy": {"epochs": 2, "kl_weight": 0.0} | ours,
        }
    )
    state = training.step.initial_state(training.starting_models())
    first, second = training.job.prepare(state).updates
    assert means(training.step.gradient(state, first)[1])["update_kl"] < 1e-9

    config = trl.GRPOConfig(
        tmp_path,
        num_generations=4,
        per_device_train_batch_size=12,
        num_iterations=2,
        max_completion_length=6,
        temperature=0.9,
        **theirs,
        **ON_CPU,
    )
    rows = [{"prompt": prompt} for prompt in prompts for _ in range(4)]
    trainer = trl.GRPOTrainer(
        in_torch(start),
        lambda completion_ids, **_: [len(ids) / 6 for ids in completion_ids],
        config,
        datasets.Dataset.from_list(rows),
        processing_class=tokenizer_of(start),
    )
    trainer._generate_single_turn = lambda *_, **__: (COMPLETIONS, None, None)
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    inputs = trainer._generate_and_score_completions(rows)

    later = moved(state.models[MODEL])
    trainer.model.load_state_dict(in_torch(start, later).state_dict())
    loss = trainer._compute_loss(trainer.model, inputs)
    terms = assert_same(training.step, replace(state, models={MODEL: later}), second, loss, trainer.model)
    assert 0 < terms["clip_fraction"] < 1


ROWS = [("the cat", " sat on the mat"), ("a good day is", " a great day"), ("we", " play"), ("the dog ran", " in")]


@pytest.mark.parametrize(("divergence", "temperature"), [("forward", 1.0), ("reverse", 1.0), ("forward", 2.0)])
def test_distillation(start, tmp_path, divergence, temperature):
    from trl.experimental.gkd import GKDTrainer

    teacher = tiny.write_llama(tmp_path / "teacher", seed=1, hidden_size=32)
    rows = [{"prompt": prompt, "completion": completion} for prompt, completion in ROWS]
    keys = {"teacher": {"name": teacher, "divergence": divergence, "temperature": temperature}}
    training = training_for({"task": "distillation", "model.name": start, "data.train": rows} | keys)
    state = training.step.initial_state(training.starting_models())
    (update,) = training.job.prepare(training.step.with_fixed(state)).updates

    student, larger, tokenizer = in_torch(start), in_torch(teacher).requires_grad_(False), tokenizer_of(start)
    logits = []
    for prompt, completion in ROWS:
        asked = tokenizer.encode(prompt)
        ids = torch.tensor([asked + tokenizer.encode(completion, add_special_tokens=False)])
        logits.append([model(ids).logits[0, len(asked) - 1 :] for model in (student, larger)])
    both = [torch.cat(side) for side in zip(*logits, strict=True)]
    loss = GKDTrainer.generalized_jsd_loss(*both, beta=float(divergence == "reverse"), temperature=temperature)
    assert_same(training.step, state, update, loss, student)


def test_kto(start, tmp_path):
    rows = [
        {"prompt": one, "completion": other, "label": label}
        for (one, other), label in zip(ROWS, [True, False, True, True], strict=True)
    ]
    keys = {"preference": {"method": "kto", "beta": 0.3, "bad_weight": 2.0}, "data": {"train": rows, "shuffle": False}}
    training = training_for({"task": "preference-tuning", "model.name": start, "train.micro_batch_tokens": 16} | keys)
    # Another random model would be likelier for no completion, and the reference point would be clamped to 0.
    model = moved(open_pretrained(str(start), "generation").load())
    model = with_weights(model, {"model.norm.weight": 0.7 * weights_of(model)["model.norm.weight"]})
    state = training.step.initial_state({MODEL: model})
    prepared = training.job.prepare(training.step.with_fixed(state))

    config = trl.KTOConfig(tmp_path, beta=0.3, undesirable_weight=2.0, per_device_train_batch_size=4, **ON_CPU)
    table = datasets.Dataset.from_list(rows)
    trainer = trl.KTOTrainer(
        in_torch(start, model),
        in_torch(start),
        config,
        train_dataset=table,
        eval_dataset=table,
        processing_class=tokenizer_of(start),
    )
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.eval_dataset)))
    (kl,) = [value for metrics in trainer._metrics.values() for value in metrics["kl"]]
    assert kl > 0.1 and prepared.metrics["kl"] == pytest.approx(kl, rel=1e-4)
    assert_same(training.step, state, prepared.updates[0], loss, trainer.model)
