"""The commands, as Python functions.

Each takes a recipe (a TOML file, a run folder, or a mapping with nested or dotted keys) and overrides of its keys
(a mapping, or `key=value` strings).
"""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import jax
import optax

from burnish.data.table import Tally
from burnish.errors import BurnishError
from burnish.mesh import hosts
from burnish.mesh.cluster import working
from burnish.mesh.layout import Layout, using
from burnish.models.gguf.writer import GgufDtype
from burnish.models.tensors import Dtype
from burnish.recipe.reading import Overrides, Source, read_with_inputs
from burnish.reporting import write_report
from burnish.run.control_job import ControlPlan, plan_control
from burnish.run.export_folder import check_export_folder, fill_export_folder
from burnish.run.exports import checked_dtype
from burnish.run.inference import open_for_export, open_for_inference
from burnish.run.lifecycle import check_selection, open_run
from burnish.run.memory_advice import advising_on_memory
from burnish.run.output_files import check_output, paths_read
from burnish.run.plan import TaskPlan, plan_task
from burnish.run.plan_text import plan_lines
from burnish.run.prediction_files import write_table
from burnish.run.pushing import check_push, push_export
from burnish.run.recipe_request import RecipeRequest
from burnish.training.allocator import reusing_memory
from burnish.training.compilation import keep_compiled_programs
from burnish.training.events import Callback
from burnish.training.files import write_lines
from burnish.training.folder import REPORT, RunFolder
from burnish.training.logs import json_line
from burnish.training.state import Evaluation, Metrics

logger = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Result:
    """What `train` gives."""

    folder: Path
    metrics: Metrics
    """The last line of metrics.jsonl."""


@dataclass(frozen=True, repr=False)
class Plan:
    """What `plan` gives. Printed, it is all that `burnish plan` shows."""

    steps: int | None
    """None if the size of the data is unknown."""
    parameters: int
    trainable: int
    peak_bytes: int | None
    """On each device. None for an agent in an environment."""
    _text: str

    def __repr__(self) -> str:
        return self._text


@reusing_memory()
@advising_on_memory()
def train(
    recipe: Source = None,
    overrides: Overrides = (),
    *,
    resume: bool = False,
    overwrite: bool = False,
    allow_code_change: bool = False,
    optimizer: optax.GradientTransformation | None = None,
    callbacks: Sequence[Callback] = (),
) -> Result:
    """Trains, and writes the run folder. An earlier run there is touched only once all else has been checked.

    `resume` starts a run that is not there, continues one that is, and leaves alone one that has finished.
    `allow_code_change` lets it continue after a Python file that the recipe names has changed, and records that.
    `optimizer` replaces the recipe's optimizer and its rate.
    """
    request = RecipeRequest.read(recipe, overrides, optimizer)
    with open_run(request, resume, overwrite, allow_code_change) as run:
        if run.has_finished:
            logger.info("The run in %s has already finished.", run.folder.path)
            run.catch_up_trackers()
            return Result(run.folder.path, run.folder.log.last_metrics())
        run.start(callbacks)
        return Result(run.folder.path, run.train())


def plan(recipe: Source = None, overrides: Overrides = (), *, examples: PathLike | None = None) -> Plan:
    """What `train` would do. It reads a sample of the data and no weights, and writes no run.

    With `examples`, it reads all the training data, and writes each example to that file as a line of JSON.
    """
    details = detailed_plan(recipe, overrides, None if examples is None else Path(examples))
    peak_bytes = details.memory.peak if isinstance(details, TaskPlan) else None
    text = "\n".join(plan_lines(details))
    return Plan(details.steps, details.parameters, details.trainable, peak_bytes, text)


def detailed_plan(source: Source, overrides: Overrides = (), examples: Path | None = None) -> TaskPlan | ControlPlan:
    """The mesh is only described, so a plan can be made for devices that this machine does not have."""
    recipe, inputs = read_with_inputs(source, overrides)
    check_selection(recipe.train, recipe.checkpoint, recipe.evaluates)
    if examples is not None:
        if recipe.is_control:
            raise BurnishError("An agent learns in its environment, so it has no examples. Remove --examples.")
        check_output(examples, "--examples", source, overrides)
    keep_compiled_programs()
    devices = jax.local_device_count() * (recipe.mesh.processes or 1)
    with using(Layout.of(recipe.mesh, devices)):
        return plan_control(recipe) if recipe.is_control else plan_task(recipe, inputs, examples)


def evaluate(
    recipe: Source = None,
    overrides: Overrides = (),
    *,
    samples: PathLike | None = None,
    mistakes: PathLike | None = None,
) -> Metrics:
    """Scores a run's trained model, or a recipe's starting model, on `data.eval` or in its environment.

    With `samples`, it writes each text or episode that it generates to that file, as a line of JSON. With `mistakes`,
    it writes a classifier's or a tagger's figures by class, commonest confusions and worst rows, as one object.
    """
    return whole_evaluation(recipe, overrides, samples, mistakes).metrics


def whole_evaluation(
    source: Source, overrides: Overrides, samples: PathLike | None, mistakes: PathLike | None
) -> Evaluation:
    files = {
        flag: Path(file) for flag, file in {"--samples": samples, "--mistakes": mistakes}.items() if file is not None
    }
    for flag, file in files.items():
        check_output(file, flag, source, overrides)
    model, layout = open_for_inference(source, overrides)
    with working(layout), advising_on_memory():
        evaluation = model.evaluate()

    contents = {"--samples": evaluation.samples, "--mistakes": [evaluation.mistakes] if evaluation.mistakes else []}
    for flag, file in files.items():
        if not contents[flag]:
            logger.warning("This evaluation has no %s, so %s is empty.", flag.removeprefix("--"), file)
        hosts.on_first(write_lines)(map(json_line, contents[flag]), file)
    return evaluation


def predict(recipe: Source = None, overrides: Overrides = (), *, input: Any) -> Iterator[dict[str, Any]]:
    """Streams one prediction for each row of `input`, in order. That is a file, or rows as `data.train` takes them."""
    model, layout = open_for_inference(recipe, overrides)
    with working(layout):
        predictions = model.predict(input)

    def next_prediction() -> dict[str, Any] | None:
        # The layout is entered for each row, so that it is not active in the caller's own code between two rows.
        with working(layout), advising_on_memory():
            return next(predictions, None)

    return iter(next_prediction, None)


def predict_into_table(source: Source, overrides: Overrides, input: Any, output: Path) -> None:
    """Writes the predictions beside the input's own columns, in the format that the file's ending names."""
    model, layout = open_for_inference(source, overrides)
    with working(layout), advising_on_memory():
        table = model.read(input)
        predictions = list(model.predict(table))
    hosts.on_first(write_table)(output, table.columns, zip(table.rows(Tally()), predictions, strict=True))


def export(
    run: PathLike,
    folder: PathLike,
    *,
    step: int | None = None,
    adapter: bool = False,
    dtype: str | None = None,
    base: PathLike | None = None,
    gguf: bool = False,
    push: str | None = None,
    public: bool = False,
) -> Path:
    """Writes a run's model, or that of any step it has kept, into a new or empty folder.

    With `adapter`, it writes the LoRA adapter alone, as PEFT loads it. With `gguf`, it writes model.gguf for llama.cpp
    and a Modelfile for Ollama. `dtype` is the type of the weights that are written: "float32", "bfloat16" or "float16",
    and for GGUF also "q8_0". By default it is "float32", and for GGUF "float16".

    `base` is the folder of the starting model, if that has moved. A LoRA run needs it, and so does a checkpoint of a
    model that also has vision or audio.

    `push` is a repository of the Hugging Face Hub to upload the export to, which must be private unless `public`. The
    folder may then hold this very export already, as it does after an upload that failed.
    """
    dtype = checked_dtype(dtype, adapter, gguf)
    check_push(push, public)
    target = check_export_folder(folder, may_hold_it=push is not None)
    model, layout = open_for_export(run, step, adapter, base)

    def write(staging: Path) -> None:
        with using(layout):
            if gguf:
                model.export_gguf(staging, cast(GgufDtype, dtype))
            else:
                model.export(staging, adapter, cast(Dtype, dtype))

    names = fill_export_folder(target.resolve(), write, may_hold_it=push is not None)
    if push is not None:
        push_export(target, names, push, public)
    return target


def report(*runs: PathLike, output: PathLike | None = None) -> Path:
    """Writes one page on the runs. By default that is a single run's own report, or comparison.html for several."""
    folders = [RunFolder(Path(run)) for run in runs]
    if not folders:
        raise BurnishError("Name at least one run folder.")
    inputs = []
    for folder in folders:
        if not folder.holds_run:
            raise BurnishError(f"There is no run folder at {folder.path}.")
        inputs += [folder.path, *paths_read(folder.manifest()["settings"])]

    default_output = folders[0].path / REPORT if len(folders) == 1 else "comparison.html"
    target = Path(output or default_output)
    is_own_report = any(target.resolve() == folder.path.resolve() / REPORT for folder in folders)
    if not is_own_report:
        check_output(output or default_output, "--output", inputs=inputs)
    write_report([folder.path for folder in folders], target)
    return target
