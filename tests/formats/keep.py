"""Writes the run folders that stand for today's format: `python -m tests.formats.keep SCRATCH_FOLDER`.

Run it once for each new format version. Those of a released version are never written again.
Each run is stopped half way, and its losses when it is not stopped are kept beside it.
"""

import json
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np

import burnish
from burnish import losses, nn
from burnish.training.folder import FORMAT
from tests.tiny import write_gpt2
from tests.training.runs import PAIRS, PROMPTS, VOWELS, read_rows, write_reward, write_rows

STEPS, STOPPED_AT = 4, 2


def own_model():
    return nn.Serial(nn.Dense(4), nn.BatchNorm(), nn.Dropout(0.1), nn.Dense(1))


def own_trainer(out, **options):
    def loss(model, batch):
        return losses.squared_error(model(batch["x"]), batch["y"])

    x = np.arange(12, dtype=np.float32).reshape(4, 3) ** 2 / 100
    batches = [{"x": x, "y": x[:, :1]}]
    objective = burnish.Objective(loss, batches, optimizer={"learning_rate": 0.05})
    return burnish.Trainer(own_model(), objective, {"train.steps": STEPS}, out=out, eval=batches, **options)


def recipes(home):
    model = write_gpt2(home / "start", n_layer=1, n_embd=8, n_positions=16)
    pairs, prompts = write_rows(home / "pairs.jsonl", PAIRS), write_rows(home / "prompts.jsonl", PROMPTS)
    text = {"model.name": model, "train.steps": STEPS, "decode.max_new_tokens": 4, "optimizer.learning_rate": 0.01}
    return {
        "labels": text
        | {
            "task": "text-generation",
            "data": {"train": pairs, "eval": pairs},
            "train.batch_size": 4,
            "optimizer": {"average_decay": 0.9, "tracker": {}, "pruning": {}},
        },
        "rewards": text
        | {
            "task": "reward-tuning",
            "data": {"train": prompts, "eval": prompts},
            "train.batch_size": 4,
            "lora.rank": 2,
            "policy": {"method": "ppo", "kl_target": 0.1},
            "reward.0.function": write_reward(home / "rewards.py", VOWELS),
        },
        "control": {
            "task": "control",
            "env": {"name": "CartPole-v1", "count": 2, "rollout_steps": 4, "options": {"max_episode_steps": 4}},
            "ppo": {"minibatch_size": 8, "epochs": 2},
            "train.env_steps": 8 * STEPS,
            "eval.episodes": 2,
        },
    }


class Stop(Exception):
    pass


def stop(event):
    if event.step == STOPPED_AT:
        raise Stop


def main(scratch):
    home, expected = scratch / "kept", {}
    keys = recipes(home)

    def train(name, out, **options):
        return (
            own_trainer(out, **options).run() if name == "own" else burnish.train(keys[name], {"out": out}, **options)
        )

    for name in (*keys, "own"):
        with suppress(Stop):
            train(name, home / name, callbacks=[stop])
        train(name, scratch / name)
        expected[name] = [line["loss"] for line in read_rows(scratch / name / "metrics.jsonl") if "loss" in line]
        for events in (home / name / "tensorboard").iterdir():  # Their names hold that of the machine.
            events.rename(events.with_name(".".join([*events.name.split(".")[:4], "kept"])))
    (home / "losses.json").write_text(json.dumps(expected, indent=1) + "\n")
    shutil.copytree(home, Path(__file__).parent / str(FORMAT))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
