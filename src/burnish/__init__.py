"""Burnish fine-tunes sequence models from labels or from rewards, on JAX.

The public names are those in `__all__`, here and in the four modules that it lists. They load on first use, so that
`import burnish` does not import JAX.
"""

from typing import TYPE_CHECKING

from burnish.lazy import on_first_use

if TYPE_CHECKING:
    from burnish import data, learner, losses, nn
    from burnish.errors import BurnishError
    from burnish.run.loaded import LoadedModel, load
    from burnish.run.objective import Objective
    from burnish.run.own_weights import load_weights
    from burnish.run.progress import Progress
    from burnish.run.sweep import Sweep, Trial, sweep
    from burnish.run.trainer import Trainer
    from burnish.run.verbs import Plan, Result, evaluate, export, plan, predict, report, train
    from burnish.tasks.own import TextTask
    from burnish.training.events import Callback, Event
else:
    __getattr__, __dir__ = on_first_use(
        __name__,
        {
            "burnish.errors": ["BurnishError"],
            "burnish.run.progress": ["Progress"],
            "burnish.run.objective": ["Objective"],
            "burnish.run.own_weights": ["load_weights"],
            "burnish.run.loaded": ["LoadedModel", "load"],
            "burnish.run.sweep": ["Sweep", "Trial", "sweep"],
            "burnish.run.trainer": ["Trainer"],
            "burnish.run.verbs": ["Plan", "Result", "evaluate", "export", "plan", "predict", "report", "train"],
            "burnish.tasks.own": ["TextTask"],
            "burnish.training.events": ["Callback", "Event"],
        },
        modules=["data", "learner", "losses", "nn"],
    )

__version__ = "0.1.0"
__all__ = [
    "BurnishError",
    "Callback",
    "Event",
    "LoadedModel",
    "Objective",
    "Plan",
    "Progress",
    "Result",
    "Sweep",
    "TextTask",
    "Trainer",
    "Trial",
    "data",
    "evaluate",
    "export",
    "learner",
    "load",
    "load_weights",
    "losses",
    "nn",
    "plan",
    "predict",
    "report",
    "sweep",
    "train",
]
