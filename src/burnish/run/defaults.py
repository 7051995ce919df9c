"""The defaults of training that depend on the model or on the amount of data: rate, length and evaluations.

docs/defaults.md gives the reasons. A run stores its rate and its length, and a resume keeps them.
"""

import math

from burnish.recipe.schema import Recipe
from burnish.tasks.table import TASKS
from burnish.tasks.task import TaskKind

# A task states its rate for a model of this width.
_STATED_WIDTH = 768
# No narrower pretrained model has been measured, so the rate stops rising here.
_NARROWEST = 384
_LORA_RATE_FACTOR = 10

_EXAMPLES_FOR_ONE_EPOCH = 100_000

_SHORTEST_RUN_WITH_CURVE = 20
_MOST_EVALUATIONS = 5
# Scoring an example takes about a third of the time of training on it, so the evaluations after the
# start add at most a sixth to a run.
_TRAINED_FOR_EACH_SCORED = 2


def with_usual_rate(recipe: Recipe, kind: TaskKind, width: int) -> Recipe:
    """Adam moves every weight by about the rate, so a layer's output moves by about the rate times its width."""
    if "learning_rate" in recipe.optimizer.model_fields_set:
        return recipe
    rate = kind.learning_rate_for(recipe) * _STATED_WIDTH / max(width, _NARROWEST)
    if recipe.lora is not None:
        rate *= _LORA_RATE_FACTOR
    return recipe.with_keys("optimizer", learning_rate=float(f"{rate:.2g}"))


def with_usual_length(recipe: Recipe, kind: TaskKind, examples: int) -> Recipe:
    """Four times the examples get half the epochs, and so twice the updates. `examples` is 0 if it is unknown."""
    if recipe.train.steps or recipe.train.epochs:
        return recipe
    epochs = round(math.sqrt(_EXAMPLES_FOR_ONE_EPOCH / max(examples, 1)))
    epochs = min(max(epochs, 1), kind.most_epochs)
    return recipe.with_keys("train", epochs=float(epochs))


def usual_eval_every(recipe: Recipe, steps: int, held_out: int) -> int | None:
    """Enough evaluations to see whether the run overfits, or None where they would cost too much."""
    generates_texts = bool(recipe.eval.metrics)
    # A reward, a tool or a task of one's own may keep state or cost money, so it gets no call that was not asked for.
    runs_own_code = bool(recipe.reward) or recipe.env.has_tools or recipe.task not in TASKS
    if generates_texts or runs_own_code or steps < _SHORTEST_RUN_WITH_CURVE:
        return None
    affordable = steps * recipe.train.batch_size // (_TRAINED_FOR_EACH_SCORED * held_out)
    if not affordable:
        return None
    return math.ceil(steps / min(affordable, _MOST_EVALUATIONS))
