"""Two processes over loopback against one, on DistilGPT-2; and the plan of a model and a mesh that are not here."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from workloads import CLASSIFIER, GPT2

BURNISH = [sys.executable, "-m", "burnish"]
STEPS, KILLED_AT = 4, 2
SENTENCE = "The harbour was quiet that morning, and the boats lay still on the grey water. "
LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 128256,
    "tie_word_embeddings": "false",
}
JOBS = {
    "fine-tuning": ["task=text-generation"],
    "GRPO": [
        *("task=reward-tuning", "decode.max_new_tokens=8", "policy.group_size=2"),
        *(f"reward.0.classifier={CLASSIFIER}", "reward.0.label=POSITIVE"),
    ],
}


def losses(run: Path) -> list[float]:
    return [json.loads(line)["loss"] for line in (run / "metrics.jsonl").read_text().splitlines()]


def hosts(name: str, rows: Path) -> None:
    alone, shared = rows.with_name(f"{name}-one"), rows.with_name(f"{name}-two")
    train = [*BURNISH, "train", *JOBS[name], f"model.name={GPT2}", f"data.train={rows}", "data.shuffle=false"]
    train += [f"train.steps={STEPS}", "train.batch_size=4", "--resume"]
    subprocess.run([*train, f"out={alone}"], check=True, capture_output=True)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        mesh = [f"mesh.coordinator=127.0.0.1:{probe.getsockname()[1]}", "mesh.processes=2", "mesh.shape=fsdp:2"]
    both = [*train, *mesh, f"out={shared}", f"checkpoint.every={KILLED_AT}"]
    first, second = (
        subprocess.Popen([*both, f"mesh.process_id={at}"], stderr=subprocess.PIPE, text=True) for at in (0, 1)
    )
    while not (shared / "checkpoints" / str(KILLED_AT)).exists():
        if first.poll() is not None:
            sys.exit(first.stderr.read())
        time.sleep(0.05)
    second.kill()
    killed = time.perf_counter()
    message = first.communicate()[1].splitlines()[-1]
    print(f"{name}: the other host exits {first.returncode} after {time.perf_counter() - killed:.0f} s: {message}")
    subprocess.run([*train, f"out={shared}"], check=True, capture_output=True)
    for step, (one, two) in enumerate(zip(losses(alone), losses(shared), strict=True), 1):
        print(
            f"  step {step}: {one:.6f} unbroken, {two:.6f} on {'two' if step <= KILLED_AT else 'one, resumed'}",
            flush=True,
        )


def plan(rows: Path) -> None:
    """SmolLM2 lends its tokenizer and its family."""
    words = ["task=text-generation", "model.name=HuggingFaceTB/SmolLM2-135M-Instruct", "model.weights=random"]
    words += [f"model.config.{key}={value}" for key, value in LLAMA_8B.items()]
    words += [f"data.train={rows}", "train.batch_size=64", "mesh.shape=data:2;fsdp:8;model:4"]
    started = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen([*BURNISH, "plan", *words]).pid, 0)
    print(
        f"plan: status {status}, {time.perf_counter() - started:.0f} s, {usage.ru_maxrss / 2**20:.2f} GiB", flush=True
    )


with tempfile.TemporaryDirectory() as folder:
    # Rows of 2 and 6 tokens beside rows of 50 and 100.
    texts = ["The harbour", SENTENCE * 6, "We walked home after the film", SENTENCE * 3]
    (lines := Path(folder) / "rows.txt").write_text("".join(f"{text.strip()}\n" for text in texts * 16))
    plan(lines)
    for job in JOBS:
        hosts(job, lines)
