"""The training loop, which every task shares.

In each step, the job prepares a round of updates and `Step` makes them. The loop then evaluates, calls the callbacks
and saves a checkpoint, where each is due. After the last step it exports the model.

Some jobs calibrate: their evaluation chooses something, such as thresholds, that holds only for the weights that it
scored. The state carries that for one step, so it goes into that step's checkpoint and export, and into no other.

SIGINT and SIGTERM never cut an update or a save in half. `signals.py` holds them back until the job is preparing,
evaluating or exporting, and then raises `Interrupted`. `Loop.run` catches that, or any error, saves the last whole
state, and raises it again.
"""

import logging
import math
import signal
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from burnish.errors import BurnishError, Interrupted, listing, suggest
from burnish.mesh import hosts
from burnish.supervision import last_resort
from burnish.training.events import Callback, Event
from burnish.training.folder import RunFolder
from burnish.training.settings import CheckpointSettings, TrainSettings
from burnish.training.signals import StopSignals
from burnish.training.state import (
    CALIBRATION,
    MODEL,
    Base,
    Calibration,
    Evaluation,
    Job,
    Metrics,
    Round,
    Sample,
    State,
    Update,
)
from burnish.training.step import Outcome, Step
from burnish.weights import weights_of, with_weights

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Course:
    """How long a run is, and when it evaluates, logs and saves."""

    steps: int
    train: TrainSettings
    checkpoint: CheckpointSettings
    evaluate_first: bool = False
    calibrates: bool = False
    """Whether the job's evaluation gives a calibration, which every checkpoint then needs."""
    scores_start: bool = False
    """Whether the manifest gets the starting model's scores, where the log does not. The verdict reads them."""
    code_changes: Collection[int] = ()
    """The steps after which the run was resumed with other code. The log marks the step that follows each."""


class Loop:
    """Trains a job from a state, which may be a new one or a restored one. On several hosts, every host runs it."""

    def __init__(
        self,
        job: Job,
        step: Step,
        state: State,
        course: Course,
        folder: RunFolder,
        callbacks: Sequence[Callback],
        write_report: Callable[[], None],
        base: Base | None = None,
    ) -> None:
        self.job = job
        self.step = step
        self.state = state
        self.course = course
        self.folder = folder
        self.metrics: Metrics = {}
        """The metrics of the latest step."""
        self._callbacks = [folder.log, *callbacks] if hosts.index() == 0 else []
        self._write_report = write_report
        self._base = base
        self._signals = StopSignals(hosts.gather if hosts.count() > 1 else None)
        self._saved_state = state
        self._has_begun = state.step > 0
        self._clock_origin = 0.0
        """The reading of the clock at which the run would have started, had it never been stopped."""

        if state.progress.goal not in (None, course.checkpoint.goal):
            self._forget_best(f"had the {state.progress.goal}")
        elif course.calibrates and CALIBRATION not in state.carry and state.progress.best is not None:
            self._forget_best("was scored without thresholds")

    def _forget_best(self, reason: str) -> None:
        """For a resumed run whose earlier scores cannot be compared with those to come."""
        logger.warning("The best step so far %s. The search now starts afresh.", reason)
        self._set_progress(best=None, goal=None, best_step=None, stale=0)

    @property
    def done(self) -> bool:
        """Whether the run has made all of its steps, or has run out of patience."""
        if self.state.step >= self.course.steps:
            return True
        patience = self.course.train.patience
        return patience is not None and self.state.progress.stale >= patience

    def run(self, updates: int | None = None) -> None:
        """Makes so many more steps, or all that are left. A run that is then done is saved and exported."""
        self._clock_origin = time.monotonic() - self.state.progress.seconds
        last_step = self.course.steps if updates is None else self.state.step + updates
        with self._signals.held_back(), last_resort(self._save_while_stuck):
            try:
                self._evaluate_if_owed()
                self._save_calibration_if_owed()
                while not self.done and self.state.step < last_step:
                    self._train_step()
                if self.done:
                    self._finish()
                self.folder.checkpoints.wait()
                self._signals.raise_if_received()
            except Interrupted as interruption:
                if interruption.signal == signal.SIGINT:
                    logger.info("Saving. A second Ctrl-C abandons this save, and keeps the earlier ones.")
                self._save_before_stopping()
                raise
            except BaseException as error:
                # A save needs every host, so a host that has failed alone must not begin one.
                if hosts.all_know(error) and not self._signals.is_urgent:
                    self._save_before_stopping()
                raise

    # One step

    def _train_step(self) -> None:
        started = time.monotonic()
        with self._signals.interruptible():
            prepared = self.job.prepare(self.step.with_fixed(self.state))

        updated, outcomes = self._make_updates(prepared)
        self.state = _count_step(updated, prepared, outcomes)
        self._set_calibration(None)

        metrics = _step_metrics(prepared, outcomes, self.state.progress.totals, time.monotonic() - started)
        if self.state.step - 1 in self.course.code_changes:
            metrics["code_changed"] = 1
        tensors = {name: tensor for outcome in outcomes for name, tensor in outcome.tensors.items()}
        self._log_step(metrics, prepared.samples, tensors, evaluate=self._evaluation_is_due())

        self._check_for_failures(outcomes)
        if self._save_is_due():
            self._calibrate_if_owed()
            self._save()

    def _make_updates(self, prepared: Round) -> tuple[State, list[Outcome]]:
        """Makes a round's updates in turn. They overwrite the arrays of `self.state`, which must then be replaced."""
        state = self.state
        inspect = _is_due(state.step + 1, self.course.train.histogram_every)
        outcomes = []
        updates_made: Counter[str] = Counter()
        for update in prepared.updates:
            index = updates_made[update.learner]
            state, outcome = self.step(state, update, inspect=inspect, meanwhile=prepared.meanwhile, index=index)
            updates_made[update.learner] += 1
            outcomes.append(outcome)
        if prepared.statistics:
            model = with_weights(state.models[MODEL], prepared.statistics)
            state = replace(state, models={**state.models, MODEL: model})
        return state, outcomes

    def _check_for_failures(self, outcomes: Sequence[Outcome]) -> None:
        """Warns of skipped updates. Raises after too many in a row, or if a save has failed in the background."""
        fault = next((outcome.fault for outcome in outcomes if outcome.fault), None)
        if fault:
            update_count = sum(outcome.updates for outcome in outcomes)
            if update_count == 1:
                logger.warning("Update %d was skipped: %s.", self.state.step, fault)
            else:
                message = "Step %d skipped %d of its %d updates: %s."
                logger.warning(message, self.state.step, _count_skipped(outcomes), update_count, fault)

        skipped_in_row = self.state.progress.skipped_in_row
        with hosts.each_alone():
            self.folder.checkpoints.raise_if_failed()
            if fault and skipped_in_row >= self.course.train.max_skipped:
                raise BurnishError(
                    f"Stopped after {skipped_in_row} skipped updates in a row: {fault}. The weights are those "
                    "of the last good update. To go on with other data or a lower rate, start from its export."
                )

    def _set_progress(self, **changes: Any) -> None:
        self.state = replace(self.state, progress=replace(self.state.progress, **changes))

    def _set_calibration(self, calibration: Calibration | None) -> None:
        if self.course.calibrates:
            self.state = replace(self.state, carry={**self.state.carry, CALIBRATION: calibration})

    # Evaluating and logging

    def _evaluation_is_due(self) -> bool:
        return self.state.step == self.course.steps or _is_due(self.state.step, self.course.train.eval_every)

    def _evaluate_if_owed(self) -> None:
        """Makes the evaluation that comes before the first step, or one that a stop cut short."""
        unreported = self.state.progress.unreported
        if not self._has_begun:
            self._preview("before", 0, self.state.models[MODEL])
            if self.course.scores_start and not self.course.evaluate_first:
                self._score_start()
        if self.course.evaluate_first and not self._has_begun:
            self._log_step(metrics={}, samples=(), tensors={}, evaluate=True)
        elif unreported is not None:
            metrics, samples = unreported
            self._log_step(metrics, samples, tensors={}, evaluate=True)
        self._has_begun = True

    def _score_start(self) -> None:
        with self._signals.interruptible():
            evaluation = self.job.evaluate(self.step.evaluation_models(self.state))
        if evaluation is not None:
            scores = evaluation.metrics.items()
            self.folder.update(start={name: float(score) for name, score in scores if math.isfinite(score)})

    def _log_step(
        self, metrics: Metrics, samples: Sequence[Sample], tensors: Mapping[str, Any], evaluate: bool
    ) -> None:
        """Gives the callbacks one event for the step that is done, with its evaluation if one is asked for."""
        step = self.state.step
        labelled_samples = _labelled(samples, step, "train")
        if evaluate:
            # If the evaluation is cut short, the checkpoint keeps these, so that the log has no gap after a resume.
            self._set_progress(unreported=(metrics, list(samples)))
            evaluation = self._evaluate()
            if evaluation is not None:
                self._track_best(evaluation.metrics)
                metrics = metrics | {f"eval/{name}": value for name, value in evaluation.metrics.items()}
                labelled_samples += _labelled(evaluation.samples, step, "eval")
                if evaluation.mistakes:
                    hosts.on_first(self.folder.log.add_mistakes)(step, evaluation.mistakes)

        # All hosts take the first host's time, so that they agree on when a save is due.
        seconds = hosts.gather(round(time.monotonic() - self._clock_origin, 3))[0]
        self._set_progress(unreported=None, seconds=seconds)
        if not metrics:  # It is step 0, and there was nothing to evaluate on.
            return

        self.metrics = {"step": step, "seconds": seconds} | metrics
        is_notable = evaluate or bool(tensors) or metrics["skipped"] > 0 or "code_changed" in metrics
        event = Event(
            step=step,
            steps=self.course.steps,
            metrics=self.metrics,
            samples=labelled_samples,
            logged=is_notable or _is_due(step, self.course.train.log_every),
            tensors=tensors,
        )
        with hosts.each_alone():
            for callback in self._callbacks:
                callback(event)

    def _evaluate(self) -> Evaluation | None:
        with self._signals.interruptible():
            evaluation = self.job.evaluate(self.step.evaluation_models(self.state))
        if evaluation is not None:
            self._set_calibration(evaluation.calibration)
        return evaluation

    def _calibrate_if_owed(self) -> None:
        """For a step that is saved between evaluations. Its scores are dropped, so saving changes no log or choice."""
        if self._lacks_calibration(self.state):
            self._evaluate()

    def _lacks_calibration(self, state: State) -> bool:
        return self.course.calibrates and state.step > 0 and state.carry.get(CALIBRATION) is None

    def _preview(self, side: Literal["before", "after"], step: int, model: Any) -> None:
        with self._signals.interruptible():
            samples = self.job.preview(model)
        if samples:
            hosts.on_first(self.folder.log.set_preview)(side, step, samples)

    def _track_best(self, scores: Metrics) -> None:
        """Notes whether this is the best step so far, for `checkpoint.best` and for early stopping."""
        settings = self.course.checkpoint
        if settings.metric is None:
            return
        if settings.metric not in scores:
            raise BurnishError(
                f'checkpoint.best names no evaluation metric: "{settings.best}".{suggest(settings.metric, scores)}'
            )
        if self.state.step == 0:  # The starting model has no checkpoint, so it cannot be the best.
            return
        score = scores[settings.metric]
        if settings.improves(score, self.state.progress.best):
            self._set_progress(best=score, goal=settings.goal, best_step=self.state.step, stale=0)
        else:
            self._set_progress(stale=self.state.progress.stale + 1)

    # Saving

    def _save_is_due(self) -> bool:
        settings = self.course.checkpoint
        progress = self.state.progress
        unsaved_seconds = progress.seconds - self._saved_state.progress.seconds
        is_overdue = settings.every_minutes > 0 and unsaved_seconds >= settings.every_minutes * 60
        is_best = progress.best_step == self.state.step
        return is_overdue or is_best or _is_due(self.state.step, settings.every)

    def _save(self) -> None:
        """Starts a save in the background, unless there is nothing new to save."""
        if self.state is self._saved_state or self.state.step == 0:
            return
        hosts.on_first(self.folder.log.flush)()
        averaged = self.step.averaged(self.state).get(MODEL, {})
        self._saved_state = self.state
        self.folder.checkpoints.save(self.state, averaged, self.job.describe, self.course.checkpoint, self._base)

    def _save_calibration_if_owed(self) -> None:
        """A run that is told to stop saves at once. Its checkpoint gets the calibration when the run is resumed."""
        if self._lacks_calibration(self._saved_state):
            self._calibrate_if_owed()
            self._save()

    def _save_before_stopping(self) -> None:
        """Saves what a signal or an error has left whole. If this fails too, it only warns, to hide nothing."""
        try:
            can_save = self.step.intact(self.state) and self.folder.log.is_complete
            if all(hosts.gather(can_save)):
                self._save()
            self.folder.checkpoints.wait()
        except (BurnishError, OSError) as error:
            logger.warning("%s", error)
        if saved_steps := self.folder.checkpoints.steps():
            logger.info("The run is saved at step %d. Continue it with --resume.", saved_steps[-1])
        with suppress(OSError, BurnishError):
            self._write_report()

    def _save_while_stuck(self, _reason: BaseException) -> None:
        """Saves from another thread, while the main one is in a user's code that cannot be stopped."""
        if hosts.count() == 1:  # Other hosts would be waiting for this one's rewards, and not for a save.
            logger.warning("Your code does not stop when it is interrupted, so the run is saved while it goes on.")
            self._save_before_stopping()

    # The end of a run

    def _finish(self) -> None:
        """Saves the last checkpoint, exports the model, writes the report, and marks the run as finished."""
        step = self.state.step
        progress = self.state.progress
        if progress.skipped_in_row == step:
            raise BurnishError("Every update was skipped, so the model has learnt nothing and is not exported.")
        if progress.empty == step:
            raise BurnishError("No update had a target, so the model has learnt nothing and is not exported.")
        if step < self.course.steps:
            logger.info("Stopping early: %d evaluations have not bettered step %s.", progress.stale, progress.best_step)

        self._save()
        # One host writes the last checkpoint and the export side by side, unless the export reads a checkpoint.
        if hosts.count() > 1 or self.course.checkpoint.export == "best":
            self.folder.checkpoints.wait()
        exported_step, model = self._model_to_export()
        self._warn_if_underpruned(model)
        if exported_step == step:
            calibration = self.state.carry.get(CALIBRATION)
        else:
            calibration = self.folder.checkpoints.calibration(exported_step)

        def export(folder: Path) -> None:
            with self._signals.interruptible():
                self.job.export(model, folder, calibration)
            # The wait is not interruptible, so that a first signal does not abandon the checkpoint.
            self.folder.checkpoints.wait()

        self.folder.install_model(export)
        self._preview("after", exported_step, model)
        self.folder.update(exported=exported_step)
        self._write_report()
        self.folder.update(finished=step)

    def _model_to_export(self) -> tuple[int, Any]:
        """Returns the step that `checkpoint.export` asks for, and the model of that step."""
        last_step = self.state.step
        last_model = self.step.evaluation_models(self.state)[MODEL]
        best_step = self.state.progress.best_step
        if self.course.checkpoint.export == "last" or best_step == last_step:
            return last_step, last_model
        if best_step is None or self.folder.checkpoints.fault(best_step):
            logger.warning("There is no whole checkpoint of a best step, so the last step is exported.")
            return last_step, last_model
        return best_step, self.folder.checkpoints.exported_model(best_step, last_model)

    def _warn_if_underpruned(self, model: Any) -> None:
        for learning in self.step.learnings.values():
            if learning.model != MODEL:
                continue
            if names := learning.learner.underpruned(weights_of(model)):
                logger.warning("Pruning did not reach its sparsity in %s.", listing(names, most=4))


def _count_step(state: State, prepared: Round, outcomes: Sequence[Outcome]) -> State:
    """Returns the state with one more step counted, and with the round's totals and carry."""
    progress = state.progress
    counts = {**prepared.counts, "skipped_total": _count_skipped(outcomes)}
    if prepared.source is not None:
        counts[f"source/{prepared.source}/steps"] = 1
    totals = dict(progress.totals)
    for name, count in counts.items():
        totals[name] = totals.get(name, 0) + count

    lost_an_update = any(outcome.skipped == outcome.updates for outcome in outcomes)
    if lost_an_update:
        # Whatever spoilt the gradient may have spoilt the new carry too.
        carry = state.carry
        skipped_in_row = progress.skipped_in_row + 1
    else:
        carry = {**state.carry, **prepared.carry}
        skipped_in_row = 0

    empty_steps = progress.empty
    if all(outcome.empty for outcome in outcomes):
        empty_steps += 1

    progress = replace(progress, totals=totals, skipped_in_row=skipped_in_row, empty=empty_steps)
    return replace(state, step=state.step + 1, carry=carry, progress=progress)


def _step_metrics(prepared: Round, outcomes: Sequence[Outcome], totals: Mapping[str, int], seconds: float) -> Metrics:
    """Returns the training metrics of a step that took so many seconds."""
    metrics = prepared.metrics | _mean_over_updates(prepared.updates, outcomes)
    if prepared.source is not None:
        metrics[f"source/{prepared.source}/loss"] = metrics.get("loss", 0.0)
    if "tokens" in prepared.counts:
        metrics["tokens_per_second"] = round(prepared.counts["tokens"] / seconds, 1)
    metrics["skipped"] = _count_skipped(outcomes)
    metrics.update(totals)
    return metrics


def _mean_over_updates(updates: Sequence[Update], outcomes: Sequence[Outcome]) -> Metrics:
    values_by_key: dict[str, list[float]] = defaultdict(list)
    for update, outcome in zip(updates, outcomes, strict=True):
        for name, value in outcome.metrics.items():
            key = name if update.prefix is None else f"{update.prefix}/{name}"
            values_by_key[key].append(value)
    return {key: sum(values) / len(values) for key, values in values_by_key.items()}


def _count_skipped(outcomes: Sequence[Outcome]) -> int:
    return sum(outcome.skipped for outcome in outcomes)


def _labelled(samples: Sequence[Sample], step: int, split: str) -> list[Sample]:
    return [{"step": step, "split": split} | sample for sample in samples]


def _is_due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0
