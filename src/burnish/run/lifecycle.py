"""The life of a run, written once for recipes, agents and the Trainer.

A caller states a `Request`. `open_run` claims its folder, and checks that a run that is there is the same run.
`Run.start` builds the training and restores or creates its state. `Run.train` hands both to the loop, which saves and
exports. Nothing in the folder changes until the state is in memory, so a mistake never costs an earlier run.
"""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol

from burnish.data.held_out import HeldOut
from burnish.errors import BurnishError, differences
from burnish.mesh import hosts
from burnish.mesh.cluster import working
from burnish.mesh.layout import Layout
from burnish.recipe.keys import Keys
from burnish.reporting import write_report
from burnish.run import resume_checks
from burnish.run.machine import describe_machine, warn_of_other_machine
from burnish.run.output_files import check_output_folder
from burnish.training.compilation import keep_compiled_programs
from burnish.training.events import Callback
from burnish.training.folder import REPORT, RunFolder, locked
from burnish.training.loop import Course, Loop
from burnish.training.settings import CheckpointSettings, TrainSettings
from burnish.training.state import Base, Job, Metrics, Models, Round, State
from burnish.training.step import Step
from burnish.training.trackers.table import check_installed
from burnish.training.trackers.tracked_run import Description
from burnish.training.trackers.tracking import Tracking
from burnish.weights import weights_in_role, with_weights

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Training:
    """All that the loop needs. It is built once, and has been fitted to the memory at hand."""

    job: Job
    step: Step
    course: Course
    shapes: Models
    """The trained models without their values, which a checkpoint is read into."""
    starting_models: Callable[[], Models]
    """Loads the trained models as they are before the first update."""
    base: Base | None = None
    """Where their frozen weights come from, if they have any."""
    keys: Keys
    """The request's settings, with those that the model, the data and the memory decided."""
    recipe_text: str
    """The same settings as recipe.toml has them."""
    callbacks: Sequence[Callback] = ()
    held_out: HeldOut | None = None
    """The share of the training data that is kept for evaluation."""


class Request(Protocol):
    """What a caller wants trained. Its settings have been checked, and nothing large has been loaded."""

    @property
    def folder(self) -> RunFolder: ...

    @property
    def layout(self) -> Layout: ...

    @property
    def keys(self) -> Keys:
        """The settings that tell this run from another."""

    @property
    def given(self) -> frozenset[str]:
        """The keys that the caller set or left at a plain default. The others are derived, and a resume keeps them."""

    @property
    def notes(self) -> Mapping[str, Any]:
        """Further entries for the folder's manifest."""

    def digests(self) -> dict[str, str]:
        """The content of each file that a key names, so that the file may move but not change."""

    def with_defaults(self, stored: Keys) -> Keys:
        """The keys of a stored run, with the default of each key that has been added to Burnish since."""

    def resuming(self, derived: Keys) -> "Request":
        """This request with the keys that the stored run derived. It refuses if the caller's inputs cannot go on."""

    def build(self, resuming: bool) -> Training: ...


@contextmanager
def open_run(request: Request, resume: bool, overwrite: bool, allow_code_change: bool = False) -> Iterator["Run"]:
    """Holds the request's folder, so that no other process trains in it."""
    if allow_code_change and not resume:
        raise BurnishError("--allow-code-change lets a run go on with other code, so it needs --resume.")
    keep_compiled_programs()
    folder = request.folder
    check_output_folder(folder.path, "out")
    with working(request.layout), folder.claimed(resume, overwrite) as resuming:
        with hosts.each_alone():
            digests = request.digests()
        _check_same_on_all_hosts(request.keys, digests)

        stored_keys = None
        if resuming:
            stored_keys = request.with_defaults(folder.manifest()["settings"])
            request = request.resuming(resume_checks.derived_keys(folder))
            resume_checks.check_same_run(folder, stored_keys, request.keys, digests, allow_code_change)
        yield Run(request, digests, stored_keys)


class Run:
    """A request whose folder has been claimed."""

    loop: Loop
    """Made by `start`."""

    def __init__(self, request: Request, digests: dict[str, str], stored_keys: Keys | None) -> None:
        self.folder = request.folder
        self._request = request
        self._digests = digests
        self._stored_keys = stored_keys
        """The settings of the run that is being resumed, or None for a new run."""
        self._owner: str | None = None
        self._tracking: Tracking | None = None
        """Only the first host has one, and only if the run has trackers."""

    @property
    def has_finished(self) -> bool:
        """Whether the folder already holds the model that the request would train."""
        if self._stored_keys is None or not self.folder.has_model:
            return False
        return resume_checks.asks_for_nothing_new(self._stored_keys, self._request.keys, self._digests)

    def start(self, callbacks: Sequence[Callback]) -> None:
        """Builds the training, and takes its state from the newest whole checkpoint or from the starting models."""
        hosts.on_first(check_installed)(self._request.keys["train.trackers"])
        resuming = self._stored_keys is not None
        if self._stored_keys is not None:
            resume_checks.warn_of_other_precision(self._stored_keys, self._request.keys)
        training = self._request.build(resuming)
        _check_same_on_all_hosts({"train.steps": training.course.steps}, {})

        saved_step = resume_checks.step_to_resume(self.folder, training.course.steps) if resuming else None
        if saved_step is None:
            job, state = self._begin(training)
        else:
            job, state = training.job, self._restore(training, saved_step)
        code_changes = [change["after_step"] for change in self.folder.manifest().get("code_changes", [])]
        course = replace(training.course, code_changes=code_changes)

        callbacks = [*training.callbacks, *callbacks]
        if course.train.trackers and hosts.index() == 0:
            description = Description(**self.folder.manifest()["tracked"], settings=training.keys)
            self._tracking = Tracking(course.train.trackers, description, self.folder.log)
            callbacks.insert(0, self._tracking)  # It gets each line of the log, even if a later callback raises.
        self.loop = Loop(job, training.step, state, course, self.folder, callbacks, self._write_report, training.base)

    def train(self, updates: int | None = None) -> Metrics:
        """Makes so many more updates, or all that are left, and gives the last one's metrics."""
        if not (self.loop.done and self.folder.has_model):
            with self._tracked():
                self.loop.run(updates)
        return self.loop.metrics or self.folder.log.last_metrics()

    @hosts.on_first
    def catch_up_trackers(self) -> None:
        """For a run that has finished. A tracker that failed while it trained gets the lines that it lacks."""
        names = self._request.keys["train.trackers"]
        if not names:
            return
        try:
            check_installed(names)
        except BurnishError as error:
            logger.warning("Nothing is sent to the run's trackers. %s", error)
            return
        manifest = self.folder.manifest()
        tracking = Tracking(names, Description(**manifest["tracked"], settings=manifest["settings"]), self.folder.log)
        with tracking.stretch(manifest["finished"]):
            tracking.end("finished")

    def mark_as_owner(self) -> None:
        """For a caller that lets go of the folder between stretches of training. See `reclaimed`."""
        self._owner = hosts.gather(os.urandom(8).hex())[0]
        self.folder.update(owner=self._owner)

    @contextmanager
    def reclaimed(self) -> Iterator[None]:
        """Holds the folder again, unless another run has started in it since `mark_as_owner`."""
        with working(self._request.layout), ExitStack() as held:
            hosts.on_first(held.enter_context)(locked(self.folder.path))
            if self.folder.manifest().get("owner") != self._owner:
                raise BurnishError(f"Another Trainer has taken over {self.folder.path} since this one was made.")
            yield

    @contextmanager
    def _tracked(self) -> Iterator[None]:
        if self._tracking is None:
            yield
            return
        with self._tracking.stretch(self.loop.state.step):
            yield
        if self.loop.done:
            self._tracking.end("finished")

    def _begin(self, training: Training) -> tuple[Job, State]:
        state = training.step.initial_state(training.starting_models())
        # A reward or a row that cannot work fails here, while any earlier run in the folder is still whole.
        first_round = training.job.prepare(training.step.with_fixed(state))
        self.folder.start(training.recipe_text, self._record(training), training.held_out)
        self.folder.check_shared()
        return _WithFirstRound(training.job, first_round), state

    def _restore(self, training: Training, saved_step: int) -> State:
        like = training.step.initial_state(_shapes_on_base(training))
        state = self.folder.checkpoints.restore(saved_step, like)
        warn_of_other_machine(self.folder.manifest().get("machine", {}))
        was_logged = state.progress.unreported is None
        record = self._record(training)
        assert self._stored_keys is not None
        changed_keys = resume_checks.changed_code(self.folder, self._stored_keys, self._request.keys, self._digests)
        if code_changes := resume_checks.code_changes(self.folder, saved_step, changed_keys):
            record["code_changes"] = code_changes
        self.folder.go_on(training.recipe_text, record, saved_step, was_logged)
        logger.info("Resuming from step %d.", saved_step)
        return state

    def _record(self, training: Training) -> dict[str, Any]:
        """What the manifest remembers of the run, for a later resume to be compared with."""
        record = {
            "settings": training.keys,
            "derived": sorted(set(training.keys) - self._request.given),
            "steps": training.course.steps,
            "contents": self._digests,
            "base": None if training.base is None else training.base.model_dump(),
            "machine": describe_machine(),
            **self._request.notes,
        }
        if tracked := self._tracked_as(training):
            record["tracked"] = tracked
        return record

    def _tracked_as(self, training: Training) -> dict[str, str] | None:
        """The run's id and name in its trackers. A resume keeps them, even one that has no tracker or no checkpoint."""
        if self._stored_keys is not None and (tracked := self.folder.manifest().get("tracked")):
            return tracked
        if not training.course.train.trackers:
            return None
        return {"id": os.urandom(8).hex(), "name": self.folder.path.name}

    @hosts.on_first
    def _write_report(self) -> None:
        self.folder.log.close()
        write_report([self.folder.path], self.folder.path / REPORT)


class _WithFirstRound:
    """A job whose first round has been prepared already."""

    def __init__(self, job: Job, first_round: Round) -> None:
        self._job = job
        self._waiting = [first_round]
        self.evaluate = job.evaluate
        self.preview = job.preview
        self.describe = job.describe
        self.export = job.export

    def prepare(self, state: State) -> Round:
        return self._waiting.pop() if self._waiting else self._job.prepare(state)


def _shapes_on_base(training: Training) -> Models:
    """The trained models with their frozen weights loaded, and shapes for those that a checkpoint holds."""
    if training.base is None:
        return training.shapes
    return {
        name: with_weights(training.shapes[name], weights_in_role(model, "frozen"))
        for name, model in training.starting_models().items()
    }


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


def _check_same_on_all_hosts(keys: Keys, digests: Mapping[str, str]) -> None:
    """Hosts that differ would compile different programs, and hang or mix their results."""
    files = {key: f"a file with the digest {digest[:8]}" for key, digest in digests.items()}
    own = {key: value for key, value in (keys | files).items() if key not in ("out", "data.cache")}
    first, *others = hosts.gather(own)
    for host, other in enumerate(others, 1):
        if differing := differences(other, first):
            raise BurnishError(f"Host {host} (there) has another recipe than host 0 (here): {differing}.")
