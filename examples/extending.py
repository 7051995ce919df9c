"""A task, a reward and an optimizer from outside the package, through its public names alone.

    python examples/extending.py

The task needs no script: `burnish train task=examples/extending.py:stars model.name=... data.train=reviews.csv`.
The reviews are model-written, and only enough to show the format.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import burnish

REVIEWS = {
    "Cold soup, and a rude waiter.": 1,
    "We waited an hour and left hungry.": 1,
    "The fish was dry and the room was loud.": 2,
    "Fine for a quick lunch, nothing more.": 3,
    "Some dishes were good and some were not.": 3,
    "Good bread and friendly staff.": 4,
    "A lovely evening, and we will be back.": 5,
    "The best meal that we have had all year.": 5,
}


# A task: ordinal regression. Output k says whether a review has more than k + 1 stars.
def count_stars(outputs):
    return 1 + (outputs > 0).sum(-1)


stars = burnish.TextTask(
    outputs=4,
    target=int,
    loss=lambda outputs, target: optax.sigmoid_binary_cross_entropy(outputs, target > jnp.arange(1, 5)).sum(),
    predict=lambda outputs: {"stars": count_stars(outputs)},
    metrics={"stars_off": lambda outputs, targets: np.abs(count_stars(outputs) - targets).mean()},
)


# A reward: words that a completion has not used before.
def variety(prompts, completions):
    return [len(set(completion.lower().split())) for completion in completions]


# An optimizer: Adam, but a weight stays put while its momentum and its gradient disagree.
def cautious_adam(rate):
    adam = optax.adam(rate)

    def update(gradients, state, weights=None):
        steps, state = adam.update(gradients, state, weights)
        return jax.tree.map(lambda step, gradient: jnp.where(step * gradient < 0, step, 0), steps, gradients), state

    return optax.GradientTransformation(adam.init, update)


if __name__ == "__main__":
    rows = [{"text": text, "rating": rating} for text, rating in REVIEWS.items()]
    rating = {
        "task": f"{__file__}:stars",
        "model.name": "sentence-transformers/all-MiniLM-L6-v2",
        "data": {"train": rows, "eval": rows},
        "train.steps": 60,
    }
    rater = burnish.train(rating, optimizer=cautious_adam(5e-4), overwrite=True)
    print("stars off, on its own rows:", rater.metrics["eval/stars_off"])
    print(*burnish.predict(rater.folder, input=["A lovely meal.", "Cold and rude."]))

    writing = {
        "task": "reward-tuning",
        "model.name": "distilbert/distilgpt2",
        "data.train": list(REVIEWS),
        "reward": [{"function": f"{__file__}:variety"}],
        "decode.max_new_tokens": 8,
        "train": {"steps": 3, "batch_size": 8},
    }
    print("variety:", burnish.train(writing, optimizer=cautious_adam(5e-5), overwrite=True).metrics["reward"])
