"""Opening a run folder for the loop: from the start, or from its newest whole checkpoint."""

import logging
from collections.abc import Callable
from typing import Any

from burnish.errors import BurnishError
from burnish.recipe.resuming import check_length
from burnish.training.folder import RunFolder
from burnish.training.settings import CheckpointSettings, TrainSettings
from burnish.training.state import Models, State
from burnish.training.step import Step

logger = logging.getLogger(__name__)


def check_selection(train: TrainSettings, checkpoint: CheckpointSettings, evaluates: bool) -> None:
    """Refuses settings that wait for an evaluation that will never come."""
    if (train.patience or checkpoint.export == "best") and not checkpoint.best:
        raise BurnishError('Name the evaluation metric that decides the best step, as in checkpoint.best="loss".')
    if not evaluates and (checkpoint.best or train.eval_every):
        raise BurnishError(
            "train.eval_every, train.patience and checkpoint.best need evaluation data, and there is none."
        )
    if checkpoint.best and not train.eval_every:
        raise BurnishError("Choosing the best step needs evaluations along the way. Set train.eval_every.")


def open_run(
    folder: RunFolder,
    continuing: bool,
    step: Step,
    shapes: Models,
    begin: Callable[[], State],
    recipe: str,
    record: dict[str, Any],
) -> State:
    """The state to train from. The folder changes only once that state is in memory."""
    saved = None
    if continuing:
        check_length(folder, record["steps"])
        saved = folder.checkpoints.newest_whole()
        if saved is None and folder.manifest()["model_files"]:
            raise BurnishError(
                f"{folder.path} has no checkpoint to go on from. Start a new run with model.name={folder.path}."
            )
    if saved is None:
        state = begin()
        folder.start(recipe, record)
        folder.check_shared()
        return state
    state = folder.checkpoints.restore(saved, step.initial_state(shapes))
    folder.go_on(recipe, record, saved, logged=state.progress.unreported is None)
    logger.info("Resuming from step %d.", saved)
    return state
