"""The tasks, by their names in a recipe. A new task needs its own file, and one line in `TASKS`."""

from burnish.errors import BurnishError, suggest
from burnish.tasks.control import CONTROL
from burnish.tasks.distillation import DISTILLATION
from burnish.tasks.fill_mask import FILL_MASK
from burnish.tasks.multiple_choice import MULTIPLE_CHOICE
from burnish.tasks.own import own_kind
from burnish.tasks.preference_tuning import PREFERENCE_TUNING
from burnish.tasks.question_answering import QUESTION_ANSWERING
from burnish.tasks.retrieval.task import RETRIEVAL
from burnish.tasks.reward_tuning import REWARD_TUNING
from burnish.tasks.task import EnvironmentKind, TaskKind
from burnish.tasks.text_classification import TEXT_CLASSIFICATION
from burnish.tasks.text_generation import TEXT_GENERATION
from burnish.tasks.text_regression import TEXT_REGRESSION
from burnish.tasks.token_classification import TOKEN_CLASSIFICATION

TASKS: dict[str, TaskKind | EnvironmentKind] = {
    "text-generation": TEXT_GENERATION,
    "reward-tuning": REWARD_TUNING,
    "text-classification": TEXT_CLASSIFICATION,
    "text-regression": TEXT_REGRESSION,
    "token-classification": TOKEN_CLASSIFICATION,
    "question-answering": QUESTION_ANSWERING,
    "multiple-choice": MULTIPLE_CHOICE,
    "fill-mask": FILL_MASK,
    "preference-tuning": PREFERENCE_TUNING,
    "distillation": DISTILLATION,
    "retrieval": RETRIEVAL,
    "control": CONTROL,
}


def kind_of(task: str) -> TaskKind | EnvironmentKind:
    """The kind of a built-in task, or of a user's own, which is named as "file.py:name"."""
    if ":" in task:
        return own_kind(task)
    if task not in TASKS:
        raise BurnishError(f'Unknown task "{task}".{suggest(task, TASKS)}')
    return TASKS[task]
