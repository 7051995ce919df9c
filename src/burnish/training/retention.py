"""Which checkpoints to keep. It is a function of those that exist, so a restart cannot disturb it."""

from collections.abc import Mapping

from burnish.training.settings import CheckpointSettings


def kept_steps(seconds: Mapping[int, float], settings: CheckpointSettings, best: int | None) -> set[int]:
    """`seconds` gives the training time at which each step was saved."""
    steps = sorted(seconds)
    kept = set(steps[-settings.keep :]) | ({best} & set(steps))
    if settings.keep_every_hours:
        deadline = period = settings.keep_every_hours * 3600
        for step in steps:
            if seconds[step] > deadline:
                kept.add(step)
                deadline += period
    return {step for step in kept if step is not None}
