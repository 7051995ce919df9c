"""A plan as `burnish plan` prints it, line by line."""

import math
from collections.abc import Iterator

import numpy as np

from burnish.run.control_job import ControlPlan
from burnish.run.memory import size_text
from burnish.run.plan import DataPlan, TaskPlan

_HISTOGRAM_BINS = 10
_BAR_WIDTH = 40
_LONGEST_EXAMPLE = 500
_COSTLY_MERGE_BYTES = 4 * 2**30


def plan_lines(plan: TaskPlan | ControlPlan) -> Iterator[str]:
    return _control(plan) if isinstance(plan, ControlPlan) else _task(plan)


def _control(plan: ControlPlan) -> Iterator[str]:
    env = plan.recipe.env
    yield f"{plan.recipe.task} in {env.name}, from {plan.recipe.model.name or 'random weights'}"
    yield f"  Observations: {plan.observations}"
    yield f"  Actions: {plan.actions}"
    yield f"  Time limit: {_count(plan.time_limit, 'step') if plan.time_limit else 'none that it declares'}"
    yield "\nThe actor and the critic, each before its head"
    yield from (f"  {line}" for line in plan.network.splitlines())
    yield "\nTraining"
    yield f"  {_count(plan.steps * env.rollout_size, 'environment step')} in {_count(plan.steps, 'round')}"
    yield f"  A round is a rollout of {env.count:,} x {env.rollout_steps:,} (copies x steps)"
    yield f"  and {_count(plan.updates_per_step, 'update')} of {_count(plan.batch_size, 'step')}"
    yield f"  {plan.trainable:,} trainable parameters of {plan.parameters:,}"


def _task(plan: TaskPlan) -> Iterator[str]:
    yield f"{plan.task} with {plan.model}"
    for source in plan.training:
        yield from _data("Training data", source)
        yield "\n  Tokens in an example"
        yield from _histogram(source.lengths)
        yield "\n  As the model sees them; what it is trained to give is in ⟦brackets⟧"
        yield from (f"    {_shortened(example)}" for example in source.shown)
    if plan.evaluation:
        yield from _data("Evaluation data", plan.evaluation)
    elif plan.held_out:
        yield f"\nEvaluation data: {_count(plan.held_out, 'example')} held out of the training data"
    yield "\nTraining"
    updates = _count(plan.steps, "update") if plan.steps else "An unknown number of updates"
    yield f"  {updates} of {_count(plan.batch_size, 'example')}"
    yield _rate_and_epochs(plan)
    yield f"  {plan.trainable:,} trainable parameters of {plan.parameters:,}"
    for name, sizes in plan.frozen.items():
        by_storage = sorted(sizes.items(), key=lambda item: -item[1])
        yield f"  Frozen in the {name}: {', '.join(f'{size_text(size)} in {storage}' for storage, size in by_storage)}"
    yield f"  Compiled shapes (rows x tokens) in {_count(plan.updates_packed, 'update')}; {plan.padding:.0%} is padding"
    for (rows, width), count in plan.shapes.items():
        yield f"    {rows} x {width}: {_count(count, 'micro-batch', 'micro-batches')}"
    if plan.mesh:
        yield from _mesh(plan)
    yield from _disk(plan)
    yield from _memory(plan)


def _rate_and_epochs(plan: TaskPlan) -> str:
    rate = f"  A learning rate of {plan.learning_rate:g}"
    if not plan.steps or not plan.epochs:  # The default epochs mean nothing while the size of the data is unknown.
        return rate
    noun = "epoch" if plan.epochs == 1 else "epochs"
    return f"{rate}, for {plan.epochs:g} {noun}"


def _disk(plan: TaskPlan) -> Iterator[str]:
    yield f"\nOn disk: {size_text(plan.checkpoint_bytes)} a checkpoint, and {size_text(plan.exported_bytes)} in model/"
    if plan.merges and plan.exported_bytes >= _COSTLY_MERGE_BYTES:
        yield "  Merging writes the whole model, which takes time. lora.merge=false writes the adapter alone."


def _mesh(plan: TaskPlan) -> Iterator[str]:
    yield f"\nOn the mesh {plan.mesh}, as whole shape, axes of each dimension, and one device's part"
    names = [split.name + (f" ({split.count})" if split.count > 1 else "") for split in plan.splits]
    for name, split in zip(names, plan.splits, strict=True):
        whole, shard = (" x ".join(map(str, shape)) for shape in (split.shape, split.shard))
        axes = ", ".join("+".join(axes) or "whole" for axes in split.axes)
        yield f"  {name:{max(map(len, names))}}  {whole:>15}  {axes:^20}  {shard:>14}"


def _data(title: str, data: DataPlan) -> Iterator[str]:
    yield f"\n{title}: {data.name}"
    if data.encoding:
        yield f"  Encoding: {data.encoding}"
    yield f"  Columns: {data.columns}"
    if data.unused_columns:
        yield f"  {data.unused_columns[0].upper()}{data.unused_columns[1:]}"
    changes = ", ".join(f"{count:,} {what}" for what, count in data.changes.items()) or "none shortened or dropped"
    yield f"  {'A sample of the first ' if data.sampled else ''}{_count(data.rows, 'row')} read: {changes}"
    if data.examples is not None:
        yield f"  {'About ' if data.sampled else ''}{_count(data.examples, 'example')}"
    if data.unknown_tokens is not None:
        yield f"  Unknown to the tokenizer: {data.unknown_tokens}"


def _count(number: int, noun: str, plural: str | None = None) -> str:
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {plural or noun + 's'}"


def _histogram(lengths: np.ndarray) -> Iterator[str]:
    shortest = int(lengths.min())
    bin_width = math.ceil((int(lengths.max()) - shortest + 1) / _HISTOGRAM_BINS)
    counts = np.bincount((lengths - shortest) // bin_width)
    for index, count in enumerate(counts):
        start = shortest + index * bin_width
        span = f"{start} to {start + bin_width - 1}" if bin_width > 1 else str(start)
        bar = "█" * math.ceil(_BAR_WIDTH * count / counts.max())
        yield f"    {span:>14}  {bar:{_BAR_WIDTH}}  {count:,}"


def _shortened(example: str) -> str:
    # Escapes show line breaks, and keep a file's control characters from the terminal.
    text = "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in example)
    half = _LONGEST_EXAMPLE // 2
    return text if len(text) <= _LONGEST_EXAMPLE else f"{text[:half]} … {text[-half:]}"


def _memory(plan: TaskPlan) -> Iterator[str]:
    memory = plan.memory
    fits = memory.at_hand is None or memory.peak <= memory.at_hand
    heading = f"\nPeak memory: {size_text(memory.peak)}"
    if plan.mesh:
        heading += " on each device"
    if memory.at_hand is None:
        yield f"{heading}. This machine does not have that mesh"
    else:
        verdict = "it fits" if fits else "IT DOES NOT FIT"
        yield f"{heading}, of {size_text(memory.at_hand)} at hand on the {memory.device}; {verdict}"
    yield from (f"  {name:24} {size_text(size):>10}" for name, size in memory.parts.items() if size)
    if plan.shrunk:
        asked, budget = plan.shrunk
        yield f"  To save memory, a micro-batch has {budget:,} tokens in place of {asked:,}."
    if memory.on_gpu is not None:
        verdict = "the arrays fit" if memory.arrays <= memory.on_gpu else "the arrays do not fit"
        if fits and memory.arrays > memory.on_gpu and not plan.advice_on_gpu:
            verdict = "the arrays fit with a smaller micro-batch"
        yield (
            f"  Of a GPU of the stated size, JAX takes {size_text(memory.on_gpu)}, in which {verdict}. "
            "XLA_CLIENT_MEM_FRACTION sets its share."
        )
    if plan.advice_on_gpu:
        yield f"  For such a GPU: {plan.advice_on_gpu}"
    if memory.save:
        yield f"  A save during training can add up to {size_text(memory.save)} while it is written."
    if not memory.compiled:
        yield "  The working memory is counted from the model's shape, without compiling."
    if plan.advice:
        yield f"  {plan.advice}"
