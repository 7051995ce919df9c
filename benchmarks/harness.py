"""Runs the sides of a comparison in processes of their own, which take turns, one update at a time.

A shared machine's speed drifts by tenths within minutes. Taking turns gives every side the same drift.
"""

import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from tempfile import TemporaryFile

Tick = Callable[[], None]
"""A side calls it at the end of each update. It returns when it is that side's turn again."""


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def serve(side: Callable[[Tick], None]) -> None:
    """Runs a side, in its own process."""
    report, started = os.fdopen(os.dup(1), "w"), time.perf_counter()
    os.dup2(2, 1)

    def tick() -> None:
        nonlocal started
        print(json.dumps([time.perf_counter() - started, peak_bytes()]), file=report, flush=True)
        if not sys.stdin.readline():
            raise SystemExit
        started = time.perf_counter()

    side(tick)


@dataclass
class Side:
    command: Sequence[str]
    warm_up: int
    """Updates that are not timed."""
    work: Sequence[float]
    """The useful arithmetic of each timed update, or any other measure of its size."""
    seconds: list[float] = field(default_factory=list)
    first: float = 0.0
    """From the launch to the end of the first update."""
    peak: int = 0

    @property
    def rate(self) -> float:
        return sum(self.work) / sum(self.seconds)

    def launch(self) -> None:
        self._log, launched = TemporaryFile("w+"), time.perf_counter()  # noqa: SIM115
        shared = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # The sides share a GPU, if there is one.
        self._process = subprocess.Popen(
            self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log, text=True, env=shared
        )
        self._hear()
        self.first = time.perf_counter() - launched
        for _ in range(self.warm_up - 1):
            self.update()

    def update(self) -> float:
        time.sleep(0.2)  # The last side's threads spin for a moment before they sleep.
        print(file=self._process.stdin, flush=True)
        return self._hear()

    def stop(self) -> None:
        if hasattr(self, "_process"):
            self._process.kill()
            self._process.wait()

    def _hear(self) -> float:
        if not (line := self._process.stdout.readline()):
            self._log.seek(0)
            sys.exit(f"{' '.join(self.command)} failed:\n{self._log.read()}")
        seconds, self.peak = json.loads(line)
        return seconds


def take_turns(sides: Mapping[str, Side]) -> None:
    try:
        for side in sides.values():
            side.launch()
        for _ in next(iter(sides.values())).work:
            for side in sides.values():
                side.seconds.append(side.update())
    finally:
        for side in sides.values():
            side.stop()


def show(ours: Mapping[str, Side], peers: Mapping[str, Side]) -> None:
    for name, side in {**ours, **peers}.items():
        print(
            f"  {name:22} {sum(side.seconds) / len(side.seconds):6.2f} s an update, peak {side.peak / 2**30:.2f} GiB, "
            f"first update {side.first:.1f} s after launch"
        )
    for name, side in ours.items():
        for other, peer in peers.items():
            turns = zip(side.work, side.seconds, peer.work, peer.seconds, strict=True)
            each = [work / seconds / (their_work / theirs) for work, seconds, their_work, theirs in turns]
            print(f"  {name} is {side.rate / peer.rate:.2f} times {other} ({min(each):.2f} to {max(each):.2f} by turn)")
