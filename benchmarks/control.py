"""PPO in Gymnasium: its speed against Stable-Baselines3, or with the argument `returns` how well it learns."""

import sys
import tempfile
from pathlib import Path
from typing import Any

from harness import Side, Tick, serve, show, take_turns

COPIES, ROLLOUT_STEPS, MINIBATCH, EPOCHS = 8, 256, 128, 10
ROUNDS = 2
"""In one timed update."""
STEPS = ROUNDS * COPIES * ROLLOUT_STEPS
CARTPOLE = {"task": "control", "env.name": "CartPole-v1"}
RUNS: dict[str, tuple[Any, dict[str, Any]]] = {
    "cartpole": (CARTPOLE, {}),
    "distributional": (CARTPOLE, {"ppo.value_buckets": 64}),
    "pendulum": (Path(__file__).parents[1] / "examples" / "control" / "recipe.toml", {"train.eval_every": None}),
}


def ours(tick: Tick) -> None:
    import burnish

    sizes = {"env.count": COPIES, "env.rollout_steps": ROLLOUT_STEPS, "ppo.minibatch_size": MINIBATCH}
    keys = sizes | {"out": sys.argv[3], "ppo.epochs": EPOCHS, "train.env_steps": 100 * STEPS}
    burnish.train(CARTPOLE, keys, callbacks=[lambda event: event.step % ROUNDS or tick()])


def stable_baselines(tick: Tick, threads: int | None = None) -> None:
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    if threads:
        torch.set_num_threads(threads)
    # Its default networks are ours: two tanh layers of 64 for the actor, and two for the critic.
    environments = VecNormalize(make_vec_env(CARTPOLE["env.name"], COPIES, seed=0))
    model = PPO("MlpPolicy", environments, 1e-3, ROLLOUT_STEPS, MINIBATCH, EPOCHS, seed=0, device="cpu")
    while True:
        model.learn(STEPS, reset_num_timesteps=False)
        tick()


def returns(names: list[str]) -> None:
    import burnish

    for name in names or RUNS:
        recipe, keys = RUNS[name]
        for seed in range(3):
            with tempfile.TemporaryDirectory() as folder:
                last = burnish.train(recipe, keys | {"out": folder, "seed": seed, "eval.episodes": 32}).metrics
            print(f"{name}, seed {seed}: {last['eval/return']:.1f} after {last['env_steps']:,} steps", flush=True)


SIDES = {"Burnish": ours, "SB3": stable_baselines, "SB3 on one thread": lambda tick: stable_baselines(tick, 1)}

if __name__ == "__main__":
    if sys.argv[1:2] == ["returns"]:
        returns(sys.argv[2:])
    elif sys.argv[1:2] == ["--side"]:
        serve(SIDES[sys.argv[2]])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            sides = {name: Side([sys.executable, __file__, "--side", name, scratch], 2, [STEPS] * 5) for name in SIDES}
            take_turns(sides)
        print(f"PPO on CartPole-v1. An update here is {ROUNDS} rounds, or {STEPS:,} environment steps.")
        show({"Burnish": sides.pop("Burnish")}, sides)
