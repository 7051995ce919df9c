"""A run in Weights & Biases. The library reads its own WANDB_* variables."""

from collections.abc import Sequence
from pathlib import Path

from burnish.disk import replacing
from burnish.training.trackers.tracked_run import DEFAULT_PROJECT, Description, Ending, Line

# 255 is what the library itself reports after Ctrl-C.
_EXIT_CODES: dict[Ending, int] = {"finished": 0, "failed": 1, "stopped": 255}
# Offline, each launch writes a folder of its own and no server knows how far the others came, so each leaves a note.
_NOTE = "burnish-last-step.txt"


class WandbRun:
    def __init__(self, description: Description) -> None:
        import wandb

        users_settings = wandb.setup().settings
        self._run = wandb.init(
            project=users_settings.project or DEFAULT_PROJECT,
            name=users_settings.run_name or description.name,
            id=description.id,
            resume="allow",
            config=description.settings,
            allow_val_change=True,  # A resume may change some settings, such as train.steps.
            settings=wandb.Settings(console="off"),  # This process prints nothing of the training.
        )
        self._folder = Path(self._run.settings.sync_dir)
        if self._run.offline:
            notes = self._folder.parent.glob(f"offline-run-*-{description.id}*/{_NOTE}")
            self.last_step = max((int(note.read_text()) for note in notes), default=-1)
            self.place = str(self._folder)
        else:
            self.last_step = self._run.step - 1
            self.place = self._run.url or "nowhere, since it is disabled"
        self._last_logged = self.last_step

    def log(self, lines: Sequence[Line]) -> None:
        for line in lines:
            metrics = dict(line)
            step = metrics.pop("step")
            # Given a step, the library would otherwise hold the line back until the next one.
            self._run.log(metrics, step=step, commit=True)
            self._last_logged = step

    def end(self, ending: Ending) -> None:
        is_offline = self._run.offline
        self._run.finish(exit_code=_EXIT_CODES[ending])
        if is_offline:  # Only now are the lines sure to be on the disk.
            with replacing(self._folder / _NOTE) as note:
                note.write(str(self._last_logged).encode())
