"""The model that a run folder stands for: where its weights lie, and how they are put together.

A finished run's model folder is whole, unless it holds an adapter alone. A LoRA checkpoint holds what was trained, and
is laid over the frozen weights of the run's base.
"""

import logging
from dataclasses import dataclass
from pathlib import Path

from burnish.errors import BurnishError, listing
from burnish.hub import ADAPTER_CONFIG
from burnish.mesh.layout import fetch
from burnish.models.loading import Pretrained
from burnish.models.model import Model
from burnish.run.own_weights import float32_shapes
from burnish.training.checkpoints import DESCRIPTION
from burnish.training.folder import MODEL_FOLDER, RunFolder
from burnish.training.state import MODEL, Base, Calibration
from burnish.transformer.storage import store
from burnish.weights import declared, weights_in_role, weights_of, with_weights

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainedModel:
    folder: RunFolder
    step: int | None
    """The checkpoint that holds the weights. None if the run's model folder does."""

    @property
    def description(self) -> Path:
        """The folder that says what the model is."""
        if self.step is None:
            return self.folder.path / MODEL_FOLDER
        return self.folder.checkpoints.folder(self.step) / DESCRIPTION

    @property
    def base(self) -> Base | None:
        """The model that the run's frozen weights come from, unless the checkpoint holds them itself."""
        return self.folder.base() if self.step is None else self.folder.checkpoints.base(self.step)

    @property
    def is_adapter_folder(self) -> bool:
        """Whether it is a model folder that holds an adapter alone."""
        return self.step is None and ADAPTER_CONFIG in self.folder.manifest()["model_files"]

    def calibration(self) -> Calibration:
        """The entries that the config in `description` lacks. That of a model folder has them all."""
        if self.step is None:
            return {}
        calibration = self.folder.checkpoints.calibration(self.step)
        if calibration is None:
            logger.warning(
                "The run was stopped before it chose thresholds for step %d, so labels apply above 0.5. "
                "It chooses them when it is resumed.",
                self.step,
            )
        return calibration or {}

    def in_checkpoint(self) -> "TrainedModel":
        """The same model as its checkpoint has it: with any adapter apart, and with its companions."""
        if self.step is not None:
            return self
        return find_trained(self.folder, self.folder.manifest()["exported"])

    def read(self, shapes: Model, base: Model | None, name: str = MODEL) -> Model:
        """One model of the checkpoint. Without `base`, the frozen weights that the checkpoint lacks stay shapes."""
        assert self.step is not None
        like = float32_shapes(shapes)
        if base is not None:
            of_base = weights_of(base)
            like = with_weights(like, {frozen: of_base[frozen] for frozen in weights_in_role(like, "frozen")})
        return self.folder.checkpoints.exported_model(self.step, like, name)


def in_storage(model: Model, pretrained: Pretrained) -> Model:
    """For a model that a checkpoint gave in float32: with its weights in the types that `pretrained` asks for."""
    converted = {
        weight.name: store(fetch(weight.value), storage, weight.dims)
        for weight in declared(model)
        if (storage := pretrained.storages.get(weight.name))
    }
    return with_weights(model, converted)


def find_trained(folder: RunFolder, step: int | None = None) -> TrainedModel:
    """The given step; or else the run's result, or its newest checkpoint if it has not finished."""
    if step is not None:
        check_step(folder, step)
    elif not folder.has_model:
        if (step := folder.checkpoints.newest_whole()) is None:
            raise BurnishError(f"The run in {folder.path} has saved nothing yet, so it has no trained model.")
        logger.warning("The run in %s has no finished model, so its checkpoint of step %d is used.", folder.path, step)
    return TrainedModel(folder, step)


def check_step(folder: RunFolder, step: int) -> None:
    if step not in (kept := folder.checkpoints.steps()):
        raise BurnishError(f"{folder.path} has no checkpoint of step {step}. It has kept: {listing(kept) or 'none'}.")
    if fault := folder.checkpoints.fault(step):
        raise BurnishError(f"The checkpoint of step {step} is damaged: {fault}.")
