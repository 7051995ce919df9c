"""Writes the run folders that stand for today's format: `python -m tests.formats.keep SCRATCH_FOLDER`.

Run it with the release that the format belongs to. It adds the runs that are missing, and writes none again.
Each run is stopped half way, and its losses when it is not stopped are kept beside it, in losses.json. That file says
which runs a format has. Those of format 1 cover the tasks and families, so later ones cover only what they changed.
"""

import json
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import load_file, save_file

import burnish
from burnish import losses, nn
from burnish.training.folder import FORMAT
from tests.tiny import CORPUS, write_bert, write_gpt2, write_llama
from tests.tools import game_recipe
from tests.training.runs import PAIRS, PROMPTS, VOWELS, read_rows, write_reward, write_rows

STEPS, STOPPED_AT = 4, 2
TEXTS = [{"text": text[:length], "label": label} for text in CORPUS for length, label in ((14, "bad"), (30, "good"))]


def own_model():
    return nn.Serial(nn.Dense(4), nn.BatchNorm(), nn.Dropout(0.1), nn.Dense(1))


def own_trainer(out, **options):
    def loss(model, batch):
        return losses.squared_error(model(batch["x"]), batch["y"])

    x = np.arange(12, dtype=np.float32).reshape(4, 3) ** 2 / 100
    batches = [{"x": x, "y": x[:, :1]}]
    objective = burnish.Objective(loss, batches, optimizer={"learning_rate": 0.05})
    return burnish.Trainer(own_model(), objective, {"train.steps": STEPS}, out=out, eval=batches, **options)


def short_recipe(task, model, rows):
    training = {"train.steps": STEPS, "train.batch_size": 4, "optimizer.learning_rate": 0.01}
    return {"task": task, "model.name": model, "data": {"train": rows, "eval": rows}} | training


def recipes(home):
    model = write_gpt2(home / "start", n_layer=1, n_embd=8, n_positions=16)
    pairs = write_rows(home / "pairs.jsonl", PAIRS)
    text = {"model.name": model, "train.steps": STEPS, "decode.max_new_tokens": 4, "optimizer.learning_rate": 0.01}
    whole_models = {
        "labels": text
        | {
            "task": "text-generation",
            "data": {"train": pairs, "eval": pairs},
            "train.batch_size": 4,
            "optimizer": {"average_decay": 0.9, "tracker": {}, "pruning": {}},
        },
        "control": {
            "task": "control",
            "env": {"name": "CartPole-v1", "count": 2, "rollout_steps": 4, "options": {"max_episode_steps": 4}},
            "ppo": {"minibatch_size": 8, "epochs": 2},
            "train.env_steps": 8 * STEPS,
            "eval.episodes": 2,
        },
    }
    return whole_models | lora_recipes(home) | method_recipes(home)


def lora_recipes(home):
    """Models of two layers, with dropout where the task allows it: each layer's masks are seeded by its own names."""
    narrow = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2}
    llama = write_llama(home / "start-llama", **narrow, num_key_value_heads=1)
    bert = in_bfloat16(write_bert(home / "start-bert", **narrow))
    texts = write_rows(home / "texts.jsonl", TEXTS)
    prompts = write_rows(home / "prompts.jsonl", PROMPTS)

    def recipe(task, model, rows):
        return short_recipe(task, model, rows) | {"lora.rank": 2}

    rewarded = {
        "decode.max_new_tokens": 4,
        "policy": {"method": "ppo", "kl_target": 0.1},
        "reward.0.function": write_reward(home / "rewards.py", VOWELS),
    }
    with_dropout = recipe("text-generation", llama, home / "pairs.jsonl") | {"model.dropout": 0.2}
    return {
        "nf4-lora": with_dropout | {"model.storage": "nf4"},
        "int8-rewards": recipe("reward-tuning", llama, prompts) | rewarded | {"model.storage": "int8"},
        "bfloat16-lora": recipe("text-classification", bert, texts),
    }


def method_recipes(home):
    """Ways to learn that format 1 lacks. They use the files that `recipes` and `lora_recipes` have written."""
    teacher = write_gpt2(home / "teacher", seed=1, n_layer=1, n_embd=8, n_positions=16)
    thumbs = write_rows(home / "thumbs.jsonl", [row | {"label": index % 2} for index, row in enumerate(PAIRS)])
    tags = [[row["label"]] if index % 3 else [row["label"], "rare"] for index, row in enumerate(TEXTS)]
    tagged = write_rows(home / "tagged.jsonl", [row | {"label": each} for row, each in zip(TEXTS, tags, strict=True)])

    taught = {"teacher": {"name": teacher, "sampled_share": 0.5}, "decode.max_new_tokens": 4}
    # The thresholds are chosen at an evaluation, so there is one before the run stops.
    with_thresholds = {"loss.class_weights": "balanced", "train.eval_every": STOPPED_AT - 1}
    game = game_recipe(home / "game")
    played = {"train.steps": STEPS, "optimizer.learning_rate": 0.01, "policy.epochs": 2}
    return {
        "distillation": short_recipe("distillation", home / "start", home / "pairs.jsonl") | taught,
        "kto": short_recipe("preference-tuning", home / "start", thumbs) | {"preference.method": "kto"},
        "thresholds": short_recipe("text-classification", home / "start-bert", tagged) | with_thresholds,
        "episodes": game | played | {"data.eval": game["data.train"]},
    }


def in_bfloat16(model):
    """Rewrites a model folder as most of those on the Hub are."""
    weights = load_file(model / "model.safetensors")
    save_file({name: weight.astype(jnp.bfloat16) for name, weight in weights.items()}, model / "model.safetensors")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    return model


class Stop(Exception):
    pass


def stop(event):
    if event.step == STOPPED_AT:
        raise Stop


def main(scratch):
    home = scratch / "kept"
    target = Path(__file__).parent / str(FORMAT)
    expected = json.loads((target / "losses.json").read_text()) if target.exists() else {}
    keys = recipes(home)

    def train(name, out, **options):
        return (
            own_trainer(out, **options).run() if name == "own" else burnish.train(keys[name], {"out": out}, **options)
        )

    for name in (*keys, "own"):
        if name in expected:
            continue
        with suppress(Stop):
            train(name, home / name, callbacks=[stop])
        train(name, scratch / name)
        expected[name] = [line["loss"] for line in read_rows(scratch / name / "metrics.jsonl") if "loss" in line]
        for events in (home / name / "tensorboard").iterdir():  # Their names hold that of the machine.
            events.rename(events.with_name(".".join([*events.name.split(".")[:4], "kept"])))
    shutil.copytree(home, target, dirs_exist_ok=True, copy_function=copy_if_new)
    (target / "losses.json").write_text(json.dumps(expected, indent=1) + "\n")


def copy_if_new(source, target):
    if not Path(target).exists():
        shutil.copy(source, target)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
