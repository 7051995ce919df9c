"""The trackers. Adding one takes a class, an entry here, its name in `TrackerName`, and an extra of that name."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.util import find_spec

from burnish.errors import BurnishError
from burnish.training.settings import TrackerName
from burnish.training.trackers.mlflow_run import MlflowRun
from burnish.training.trackers.tracked_run import Description, TrackedRun
from burnish.training.trackers.trackio_run import TrackioRun
from burnish.training.trackers.wandb_run import WandbRun


@dataclass(frozen=True)
class Tracker:
    title: str
    open: Callable[[Description], TrackedRun]
    """It imports the library, so only the tracker's own process calls it."""


# A tracker's name is also that of its library's module, and of the extra that installs it.
TRACKERS: dict[TrackerName, Tracker] = {
    "wandb": Tracker("Weights & Biases", WandbRun),
    "mlflow": Tracker("MLflow", MlflowRun),
    "trackio": Tracker("Trackio", TrackioRun),
}


def check_installed(names: Iterable[TrackerName]) -> None:
    """Refuses trackers whose libraries are missing. It imports none."""
    missing = [name for name in names if not _is_installed(name)]
    if missing:
        raise BurnishError(
            f"train.trackers names what is not installed: {', '.join(missing)}. "
            f'Run pip install "burnish[{",".join(missing)}]", or take it out of train.trackers.'
        )


def _is_installed(module: str) -> bool:
    spec = find_spec(module)
    # Python takes any folder for a package without an origin, and W&B leaves one named wandb wherever it has run.
    return spec is not None and spec.origin is not None
