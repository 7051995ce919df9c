"""Times Burnish beside the PyTorch tools, on the same rows. On a GPU, both compute in bfloat16."""

import argparse
import json
import os
import platform
import random
import shutil
import sys
import tempfile
from functools import partial
from itertools import cycle, islice
from pathlib import Path

from harness import Side, Tick, serve, show, take_turns
from huggingface_hub import hf_hub_download
from huggingface_hub.constants import HF_HOME
from workloads import GPT2_BYTES, RATE, SAMPLED, WORKLOADS, Row, Workload

_SORTED_AMONG = 50
"""Batches, as Trainer's own grouping by length has it."""
ON_GPU = shutil.which("nvidia-smi") is not None and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
_SIDE, _STREAMED = 2048, 2**28
_GPU_TURNS, _GPU_PASSES = 5, 2
"""An update is too short to time on a GPU, so a turn there is some passes over all the timed rows."""


def train(workload: Workload, rows: Path, tick: Tick) -> None:
    import burnish

    keys = {"model": {"name": workload.model, "dropout": 0.0}, "optimizer.learning_rate": RATE}
    # The rows come in a random order, and in the same one as the peers get them.
    keys |= {"data": {"train": rows, "shuffle": False}, "train.batch_size": workload.batch, "train.steps": 1000}
    burnish.train(keys | workload.recipe | {"out": rows.with_name(f"run-{os.getpid()}")}, callbacks=[lambda _: tick()])


def sample(workload: Workload, rows: Path, tick: Tick) -> None:
    import numpy as np

    from burnish.decoding.generate import Decoder
    from burnish.decoding.sampling import Sampling
    from burnish.recipe.assembly import starting_model
    from burnish.recipe.reading import read_recipe

    pretrained = starting_model(read_recipe({"task": "text-generation", "model.name": workload.model}))
    model, prompts = pretrained.load(), pretrained.tokenizer.encode([row["prompt"] for row in _load(rows)])
    for start in range(0, len(prompts), workload.batch):
        keys = np.arange(start, start + workload.batch, dtype=np.uint32)[:, None]
        Decoder(SAMPLED, (), Sampling())(model, prompts[start : start + workload.batch], keys)
        tick()


def probe(kind: str, tick: Tick) -> None:
    """The processor's own rate, by PyTorch: of a large matrix product, or of reading a gibibyte."""
    import torch

    left = torch.rand(_SIDE if kind == "products" else _STREAMED // _SIDE, _SIDE)
    result = left @ (left if kind == "products" else left[0])
    while True:
        for _ in range(4):
            torch.matmul(left, left, out=result) if kind == "products" else left.sum()
        tick()


def probe_xla(tick: Tick) -> None:
    """The same product. Which library is faster depends on the processor, and the faster one counts."""
    import jax

    square, left = jax.jit(lambda matrix: matrix @ matrix), jax.random.uniform(jax.random.key(0), (_SIDE,) * 2)
    while True:
        for _ in range(4):
            square(left).block_until_ready()
        tick()


def _load(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def run_side(name: str, side: str, rows: str) -> None:
    workload = WORKLOADS[name]
    if side in ("products", "memory"):
        serve(partial(probe, side))
    elif side == "XLA":
        serve(probe_xla)
    elif side == "Burnish":
        serve(partial(train if workload.recipe else sample, workload, Path(rows)))
    else:
        from peers import PEERS

        serve(partial(PEERS[side], workload, _load(Path(rows))))


def sides_of(name: str, data: Path, pythons: list[str], with_peers: bool, folder: Path) -> dict[str, Side]:
    from tokenizers import Tokenizer

    workload, shuffler = WORKLOADS[name], random.Random(0)
    size, count = workload.batch, workload.updates
    tokenizer = Tokenizer.from_file(hf_hub_download(workload.model, "tokenizer.json"))
    tokenizer.no_padding()
    every = list(workload.rows(data, lambda text: len(tokenizer.encode(text))))
    shuffler.shuffle(every)
    # The timed rows are whole batches of a sorted pool, from all along it.
    pool = sorted(islice(cycle(every), size * _SORTED_AMONG), key=lambda row: row["length"])
    starts = [int((at + 0.5) * _SORTED_AMONG / count) * size for at in range(count)]
    ordered = [row for start in starts for row in pool[start : start + size]]
    mixed = shuffler.sample(ordered, len(ordered))

    def side(python: str, kind: str, before: list[Row], timed: list[Row]) -> Side:
        work, turn = [sum(row["work"] for row in timed[at : at + size]) for at in range(0, len(timed), size)], 1
        if ON_GPU:
            work, turn = [_GPU_PASSES * sum(work)] * _GPU_TURNS, _GPU_PASSES * count
            before, timed = timed * _GPU_PASSES, timed * _GPU_PASSES * _GPU_TURNS
        rows = folder / f"{name}-{kind}.jsonl"
        bare = ({key: row[key] for key in row if key not in ("length", "work")} for row in before + timed + every)
        rows.write_text("".join(json.dumps(row) + "\n" for row in bare), encoding="utf-8")
        return Side([python, __file__, "--side", name, kind, str(rows)], len(before) // size, work, turn)

    # Burnish meets each shape before it is timed. Its first update, and so a compilation, is reported apart.
    ours = {f"Burnish {at + 1}": side(python, "Burnish", mixed, mixed) for at, python in enumerate(pythons)}
    peers = {
        peer: side(sys.executable, peer, mixed[:size], ordered if peer == "sorted" else mixed)
        for peer in workload.peers
        if with_peers
    }
    work = 16 * _STREAMED if size == 1 else 8 * _SIDE**3
    probes = {
        kind: Side([sys.executable, __file__, "--side", name, kind, ""], 2, [work] * count)
        for kind in ([] if ON_GPU else ["memory"] if size == 1 else ["products", "XLA"])
    }
    return ours | peers | probes


def report(name: str, sides: dict[str, Side], warm: bool) -> None:
    workload = WORKLOADS[name]
    ours = {label: each for label, each in sides.items() if label.startswith("Burnish")}
    peers = {label: each for label, each in sides.items() if label in workload.peers}
    machine = max((each.rate for label, each in sides.items() if label not in ours | peers), default=None)
    print(f"\n{name}: {workload.summary}, {workload.batch} rows, {workload.updates} updates")
    show(ours, peers)
    for label, each in ours.items():
        if warm:
            take_turns({label: (again := Side(each.command, 1, []))})
            print(f"  {label}, with its caches warm: first update {again.first:.1f} s after launch")
        if machine is None:
            print(f"  {label} does useful arithmetic at {each.rate / 1e12:.3g} TFLOP/s")
        elif workload.batch == 1:
            share = GPT2_BYTES * SAMPLED * workload.updates / sum(each.seconds) / machine
            print(f"  {label} reads its weights at {share:.0%} of the machine's {machine / 1e9:.1f} GB/s")
        else:
            print(f"  {label} does useful arithmetic at {each.rate / machine:.0%} of {machine / 1e9:.0f} GFLOP/s")
    sys.stdout.flush()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data sets")
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}; default: all")
    parser.add_argument("--python", action="append", default=[], help="also run Burnish in this other environment")
    parser.add_argument("--alone", action="store_true", help="leave out the peers")
    parser.add_argument("--at-once", action="store_true", help="launch all sides together, on many cores")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {min(unknown)}")
    print(f"{os.cpu_count()} cores, {platform.machine()}. Burnish 1 is on Python {platform.python_version()}.")
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"HF_HOME": HF_HOME, "XDG_CACHE_HOME": folder}  # Burnish starts with nothing compiled.
        names = options.workloads or [name for name, each in WORKLOADS.items() if ON_GPU or not each.needs_gpu]
        given = (options.data, [sys.executable, *options.python], not options.alone, Path(folder))
        for some in [names] if options.at_once else [[name] for name in names]:
            groups = {name: sides_of(name, *given) for name in some}
            take_turns(*groups.values(), at_once=options.at_once)
            for name, sides in groups.items():
                report(name, sides, warm=not options.at_once)


if __name__ == "__main__":
    run_side(*sys.argv[2:]) if sys.argv[1:2] == ["--side"] else main()
