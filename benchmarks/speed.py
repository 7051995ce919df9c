"""Times Burnish beside the PyTorch tools, on the same rows: an update in each precision, and whole jobs.

On Linux with no accelerator, Burnish tunes glibc's malloc while it trains, as it does for its users. The peers run with
malloc as they come. To time Burnish without, set any MALLOC_ variable, such as MALLOC_PERTURB_=0.
"""

import argparse
import json
import os
import platform
import random
import shutil
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import cycle, islice
from pathlib import Path

from harness import Side, Tick, peak_bytes, run_whole, serve, show, take_turns
from workloads import GPT2_WEIGHTS, RATE, SAMPLED, TAUGHT, WORKLOADS, Launch, Row

ON_GPU = shutil.which("nvidia-smi") is not None and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
PRECISIONS = ("bfloat16", "float32")
_DEFAULT = "default"
_SORTED_AMONG = 50
"""Batches, as Trainer's own grouping by length has it."""
_SIDE, _STREAMED = 2048, 2**28
_GPU_TURNS, _GPU_PASSES = 5, 2
"""An update is too short to time on a GPU, so a turn there is some passes over all the timed rows."""


def train(launch: Launch, tick: Tick) -> None:
    import burnish

    workload = launch.workload
    keys = {
        "model": {"name": launch.model, "dropout": 0.0},
        # The rows come in a random order, and in the same one as the peers get them.
        "data": {"train": launch.rows, "shuffle": False},
        "train.batch_size": workload.batch,
        "train.steps": launch.updates,
        "train.precision": None if launch.precision == _DEFAULT else launch.precision,
        "optimizer.learning_rate": RATE,
        "out": launch.rows.with_name(f"run-{os.getpid()}"),
    }
    burnish.train(keys | workload.recipe, callbacks=[lambda _: tick()])


def sample(launch: Launch, tick: Tick) -> None:
    import numpy as np

    from burnish.decoding.generate import Decoder
    from burnish.decoding.sampling import Sampling
    from burnish.decoding.steps import for_decoding
    from burnish.recipe.reading import read_recipe
    from burnish.run.setup import starting_model

    keys = {"task": "text-generation", "model.name": launch.workload.model, "train.precision": launch.precision}
    pretrained = starting_model(read_recipe(keys))
    model = for_decoding(pretrained.load()).tree  # Rounded beforehand, as the peer's is.
    prompts = pretrained.tokenizer.encode([row["prompt"] for row in launch.read()])
    size = launch.workload.batch
    for start in range(0, len(prompts), size):
        seeds = np.arange(start, start + size, dtype=np.uint32)[:, None]
        Decoder(SAMPLED, (), Sampling())(model, prompts[start : start + size], seeds)
        tick()


def probe_memory(_: Launch, tick: Tick) -> None:
    """The rate at which the machine reads a gibibyte."""
    import torch

    array = torch.rand(_STREAMED)
    while True:
        for _repeat in range(4):
            array.sum()
        tick()


def probe_torch(launch: Launch, tick: Tick) -> None:
    """The machine's rate on a large product. Which library is faster depends on the processor, and that one counts."""
    import torch

    matrix = torch.rand(_SIDE, _SIDE, dtype=getattr(torch, launch.precision))
    result = matrix @ matrix
    while True:
        for _ in range(4):
            torch.matmul(matrix, matrix, out=result)
        tick()


def probe_xla(launch: Launch, tick: Tick) -> None:
    import jax

    square = jax.jit(lambda matrix: jax.numpy.matmul(matrix, matrix, preferred_element_type="float32"))
    matrix = jax.random.uniform(jax.random.key(0), (_SIDE, _SIDE), launch.precision)
    while True:
        for _ in range(4):
            square(matrix).block_until_ready()
        tick()


PROBES = {"memory": probe_memory, "PyTorch": probe_torch, "XLA": probe_xla}


def run_side(name: str, side: str, rows: str, precision: str, updates: str | None = None) -> None:
    """With `updates` it is a whole job. Without, it waits for its turns."""
    workload = WORKLOADS[name]
    if side in PROBES:
        function = PROBES[side]
    elif side == "Burnish":
        function = train if workload.recipe else sample
    else:
        from peers import PEERS

        function = PEERS[side]
    if updates is None:
        serve(partial(function, Launch(workload, Path(rows), precision)))
    else:
        function(Launch(workload, Path(rows), precision, int(updates)), lambda: None)
        print(peak_bytes())


@dataclass(frozen=True)
class Comparison:
    name: str
    data: Path
    pythons: Sequence[str]
    with_peers: bool
    folder: Path

    @cached_property
    def every(self) -> list[Row]:
        from huggingface_hub import hf_hub_download
        from tokenizers import Tokenizer

        workload = WORKLOADS[self.name]
        tokenizer = Tokenizer.from_file(hf_hub_download(workload.model, "tokenizer.json"))
        tokenizer.no_padding()
        rows = list(workload.rows(self.data, lambda text: len(tokenizer.encode(text))))
        return random.Random(0).sample(rows, len(rows))

    @property
    def peers(self) -> Sequence[str]:
        return WORKLOADS[self.name].peers if self.with_peers else ()

    def timed_rows(self, updates: int, side: str) -> list[Row]:
        """Whole batches of a sorted pool, from all along it. All sides but the sorted one get them shuffled."""
        size = WORKLOADS[self.name].batch
        pool = sorted(islice(cycle(self.every), size * _SORTED_AMONG), key=lambda row: row["length"])
        starts = [int((at + 0.5) * _SORTED_AMONG / updates) * size for at in range(updates)]
        rows = [row for start in starts for row in pool[start : start + size]]
        return rows if side == "sorted" else random.Random(1).sample(rows, len(rows))

    def command(self, python: str, side: str, precision: str, first_rows: list[Row]) -> list[str]:
        """The side's file has these rows, and then the whole data set."""
        path = self.folder / f"{self.name}-{side}-{len(first_rows)}.jsonl"
        bare = ({key: row[key] for key in row if key not in ("length", "work")} for row in first_rows + self.every)
        path.write_text("".join(json.dumps(row) + "\n" for row in bare), encoding="utf-8")
        return [python, __file__, "--side", self.name, side, str(path), precision]

    def side(self, python: str, side: str, precision: str) -> Side:
        size, count = WORKLOADS[self.name].batch, WORKLOADS[self.name].updates
        timed = self.timed_rows(count, side)
        # Burnish meets each shape before it is timed. What compiling costs shows in the whole jobs.
        before = timed if side == "Burnish" else timed[:size]
        work = [sum(row["work"] for row in timed[at : at + size]) for at in range(0, len(timed), size)]
        turn = 1
        if ON_GPU:
            work = [_GPU_PASSES * sum(work)] * _GPU_TURNS
            turn = _GPU_PASSES * count
            before = timed * _GPU_PASSES
            timed = before * _GPU_TURNS
        return Side(self.command(python, side, precision, before + timed), len(before) // size, work, turn)

    def sides(self, precision: str) -> dict[str, Side]:
        workload = WORKLOADS[self.name]
        sides = {f"Burnish {at}": self.side(python, "Burnish", precision) for at, python in enumerate(self.pythons, 1)}
        sides |= {peer: self.side(sys.executable, peer, precision) for peer in self.peers}
        if ON_GPU:
            return sides
        probes = {"memory": 16 * _STREAMED} if workload.batch == 1 else dict.fromkeys(["PyTorch", "XLA"], 8 * _SIDE**3)
        for probe, work in probes.items():
            sides[probe] = Side(self.command(sys.executable, probe, precision, []), 2, [work] * workload.updates)
        return sides

    def report_updates(self, precision: str, sides: dict[str, Side]) -> None:
        workload = WORKLOADS[self.name]
        ours = {label: each for label, each in sides.items() if label.startswith("Burnish")}
        machine = max((each.rate for label, each in sides.items() if label in PROBES), default=None)
        print(f"\n{self.name}, an update in {precision}: {workload.summary}, {workload.batch} rows")
        show(ours, {peer: sides[peer] for peer in self.peers})
        for label, each in ours.items():
            if machine is None:
                print(f"  {label} does useful arithmetic at {each.rate / 1e12:.3g} TFLOP/s")
            elif workload.batch == 1:
                read = GPT2_WEIGHTS * (2 if precision == "bfloat16" else 4) * SAMPLED * workload.updates
                share = read / sum(each.seconds) / machine
                print(f"  {label} reads its weights at {share:.0%} of the machine's {machine / 1e9:.1f} GB/s")
            else:
                print(f"  {label} does useful arithmetic at {each.rate / machine:.0%} of {machine / 1e9:.0f} GFLOP/s")
        sys.stdout.flush()

    def time_jobs(self, peer_precisions: dict[str, str]) -> None:
        """From the launch to a saved model, with empty caches. Burnish has its default precision."""
        updates = WORKLOADS[self.name].job_updates
        launches = {f"Burnish {at}": (python, "Burnish", _DEFAULT) for at, python in enumerate(self.pythons, 1)}
        launches |= {peer: (sys.executable, peer, precision) for peer, precision in peer_precisions.items()}
        print(f"\n{self.name}, a whole job of {updates} updates")
        seconds = {}
        for label, (python, side, precision) in launches.items():
            command = self.command(python, side, precision, self.timed_rows(updates, side))
            job = run_whole([*command, str(updates)])
            seconds[label] = job.seconds
            print(f"  {label:22} {job.seconds:8.1f} s in {precision} precision, peak {job.peak / 2**30:.2f} GiB")
        for label in list(launches)[: len(self.pythons)]:
            for peer in peer_precisions:
                print(f"  {label} is {seconds[peer] / seconds[label]:.2f} times {peer}")
        sys.stdout.flush()


def compare(comparisons: Sequence[Comparison], precisions: Sequence[str], at_once: bool, jobs: bool) -> None:
    for each in comparisons:
        if teach := WORKLOADS[each.name].teach:
            teach(each.folder / TAUGHT)
    rates: dict[tuple[str, str], dict[str, float]] = {}
    for precision in precisions:
        groups = [each.sides(precision) for each in comparisons]
        take_turns(*groups, at_once=at_once)
        for each, sides in zip(comparisons, groups, strict=True):
            each.report_updates(precision, sides)
            for peer in each.peers:
                rates.setdefault((each.name, peer), {})[precision] = sides[peer].rate
    for each in comparisons:
        if jobs and WORKLOADS[each.name].recipe:
            each.time_jobs({peer: max(precisions, key=rates[each.name, peer].__getitem__) for peer in each.peers})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data sets")
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}; default: all")
    parser.add_argument("--python", action="append", default=[], help="also run Burnish in this other environment")
    parser.add_argument("--precision", choices=PRECISIONS, help="time only this one, and give it to the peers' jobs")
    parser.add_argument("--alone", action="store_true", help="leave out the peers")
    parser.add_argument("--no-jobs", action="store_true", help="leave out the whole jobs")
    parser.add_argument("--at-once", action="store_true", help="launch the sides of all workloads together")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {min(unknown)}")
    from huggingface_hub.constants import HF_HOME

    print(f"{os.cpu_count()} cores, {platform.machine()}. Burnish 1 is on Python {platform.python_version()}.")
    print(__doc__.split("\n\n")[1])
    names = options.workloads or [name for name, each in WORKLOADS.items() if ON_GPU or not each.needs_gpu]
    for some in [names] if options.at_once else [[name] for name in names]:
        with tempfile.TemporaryDirectory() as folder:
            os.environ |= {"HF_HOME": HF_HOME, "XDG_CACHE_HOME": folder}
            pythons = [sys.executable, *options.python]
            comparisons = [Comparison(name, options.data, pythons, not options.alone, Path(folder)) for name in some]
            precisions = [options.precision] if options.precision else PRECISIONS
            compare(comparisons, precisions, options.at_once, not options.no_jobs)


if __name__ == "__main__":
    run_side(*sys.argv[2:]) if sys.argv[1:2] == ["--side"] else main()
