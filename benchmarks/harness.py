"""Runs each side of a comparison in a process of its own, in turn, and prints their times."""

import argparse
import json
import os
import platform
import resource
import statistics
import subprocess
import sys
from collections.abc import Callable, Mapping
from itertools import pairwise
from pathlib import Path

# Takes the number of updates to run, and any data folder. Gives the clock's time at the end of each update.
Side = Callable[..., list[float]]


def compare(description: str, sides: Mapping[str, Side], updates: int = 5, needs_data: bool = False) -> None:
    """The first side is Burnish, and each other is a peer."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--updates", type=int, default=updates, help="updates to time")
    parser.add_argument("--warm-up", type=int, default=2, help="updates before those, which are not timed")
    parser.add_argument("--side", choices=list(sides), help=argparse.SUPPRESS)
    if needs_data:
        parser.add_argument("data", type=Path, help="the folder of data sets")
    options = parser.parse_args()
    if options.side:
        data = [options.data] if needs_data else []
        ends = sides[options.side](options.warm_up + options.updates, *data)[options.warm_up - 1 :]
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print("\n" + json.dumps({"seconds": [after - before for before, after in pairwise(ends)], "peak": peak}))
        return
    print(f"{description}\n{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
    medians = {}
    for side in sides:
        done = subprocess.run([sys.executable, *sys.argv, "--side", side], capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{side} failed:\n{done.stderr}")
        result = json.loads(done.stdout.splitlines()[-1])
        seconds = result["seconds"]
        medians[side] = statistics.median(seconds)
        print(
            f"{side:8} median {medians[side]:.2f} s an update ({min(seconds):.2f} to {max(seconds):.2f}), "
            f"peak memory {result['peak'] / 2**30:.1f} GiB"
        )
    ours, *peers = medians
    for peer in peers:
        print(f"{ours} is {medians[peer] / medians[ours]:.2f} times as fast as {peer}")
