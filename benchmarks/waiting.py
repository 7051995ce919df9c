"""How long a user waits: for a sweep, beside one run, and for the first token of a chat.

python benchmarks/waiting.py DATA MEASURE
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub.constants import HF_HOME
from workloads import MINILM, SMOL

BURNISH = [sys.executable, "-m", "burnish"]
LAUNCHES = 5


def with_cache(folder: Path) -> dict[str, str]:
    """An environment whose compiled programs and tokenised data go into this folder."""
    return os.environ | {"HF_HOME": HF_HOME, "XDG_CACHE_HOME": str(folder)}


def sweep(data: Path, folder: Path) -> None:
    job = [
        "task=text-classification",
        f"model.name={MINILM}",
        f"data.train={data / 'banking77' / 'train.csv'}",
        f"data.eval={data / 'banking77' / 'dev.csv'}",
        "data.eval_limit=200",
        "train.steps=20",
        "train.batch_size=32",
    ]

    def seconds_when_cold(command: str, *words: str) -> float:
        launched = time.perf_counter()
        whole = [*BURNISH, command, *job, f"out={folder / command}", *words]
        subprocess.run(whole, env=with_cache(folder / f"{command}-cache"), check=True, stderr=subprocess.DEVNULL)
        return time.perf_counter() - launched

    one = seconds_when_cold("train", "optimizer.learning_rate=3e-4")
    three = seconds_when_cold("sweep", "--over", "optimizer.learning_rate=1e-4,3e-4,1e-3")
    print(f"One run takes {one:.1f} s, and a sweep over three rates {three:.1f} s: {three / one:.2f} times.")


def chat(_: Path, folder: Path) -> None:
    def seconds_to_first_token() -> float:
        launched = time.perf_counter()
        command = [*BURNISH, "chat", f"model.name={SMOL}"]
        with subprocess.Popen(
            command, env=with_cache(folder), stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as process:
            process.stdin.write(b"What is the capital of France?\n")
            process.stdin.close()
            if not process.stdout.read(1):
                sys.exit("The chat wrote nothing.")
            seconds = time.perf_counter() - launched
            process.stdout.read()
        return seconds

    cold = seconds_to_first_token()
    warm = [seconds_to_first_token() for _launch in range(LAUNCHES)]
    print(f"The first token comes after {cold:.1f} s with empty caches.")
    print(f"With warm ones, the median is {statistics.median(warm):.1f} s, from {min(warm):.1f} to {max(warm):.1f}.")


MEASURES = {"sweep": sweep, "chat": chat}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data sets")
    parser.add_argument("measure", choices=MEASURES)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        MEASURES[options.measure](options.data, Path(scratch))
