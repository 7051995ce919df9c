"""What `speed.py` times: each workload's rows, their useful arithmetic, and Burnish's recipe.

Useful arithmetic is two operations for each weight of a block's matrices and each real token, and for each weight of
the vocabulary's and each target. The gradient adds twice that, or once where the weights are frozen. Attention does
not count.
"""

import csv
import importlib.util
import json
import random
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

GPT2, BERT = "distilbert/distilgpt2", "distilbert/distilbert-base-uncased"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SMOL, MINILM = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
MODERN = "answerdotai/ModernBERT-base"
RATE, GROUP, NEW_TOKENS, KL_WEIGHT, RANK, SAMPLED = 1e-5, 8, 24, 0.1, 16, 32
EPISODE_TOKENS, STUDENT_TOKENS = 96, 64
CALCULATOR = Path(__file__).parents[1] / "examples" / "calculator"
TAUGHT = "taught"
PROMPTS = [
    "The meeting on Tuesday morning was",
    "My neighbour told me that the",
    "After lunch we went to the",
    "The new library in town has",
]
_SYSTEM = "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
# The weights in the blocks' matrices, and in the vocabulary's.
_BLOCKS = {GPT2: 72 * 768**2, BERT: 72 * 768**2, MINILM: 72 * 384**2, SMOL: 30 * 576 * (2 * 576 + 2 * 192 + 3 * 1536)}
_BLOCKS[LARGER] = 32 * 960 * (2 * 960 + 2 * 320 + 3 * 2560)
_BLOCKS[MODERN] = 22 * 768 * (4 * 768 + 3 * 1152)
_VOCABULARY = {GPT2: 50257 * 768, SMOL: 49152 * 576, LARGER: 49152 * 960}
GPT2_WEIGHTS = _BLOCKS[GPT2] + _VOCABULARY[GPT2]

Row = dict[str, Any]
Count = Callable[[str], int]


@dataclass(frozen=True)
class Workload:
    summary: str
    model: str
    rows: Callable[[Path, Count], Iterator[Row]]
    """From the folder of data sets and a counter of tokens. Each row has its "work" and its "length"."""
    batch: int
    updates: int
    peers: tuple[str, ...]
    recipe: dict[str, Any] = field(default_factory=dict)
    """Empty for sampling, which trains nothing."""
    needs_gpu: bool = False
    job_updates: int = 12
    """The length of a whole job."""
    teach: Callable[[Path], None] | None = None
    """Trains the model that all sides start from, into a run folder."""


@dataclass(frozen=True)
class Launch:
    """What one side is asked to do."""

    workload: Workload
    rows: Path
    precision: str
    updates: int = 1000
    """A side that is timed by the update is stopped long before."""

    @property
    def model(self) -> str:
        return self.workload.model if self.workload.teach is None else str(self.rows.with_name(TAUGHT) / "model")

    def read(self) -> list[Row]:
        return _read(self.rows)


def _read(path: Path) -> list[Row]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file))


def _gsm8k(data: Path, count: Count, model: str = GPT2) -> Iterator[Row]:
    for row in _read(data / "gsm8k" / "train.jsonl"):
        prompt, answer = row["question"] + "\n", row["answer"]
        length = count(prompt) + count(answer)
        work = 6 * (_BLOCKS[model] * length + _VOCABULARY[model] * (count(answer) + 1))
        yield {"prompt": prompt, "completion": answer, "length": length, "work": work}


def _banking77(data: Path, count: Count, model: str = BERT) -> Iterator[Row]:
    for row in _read(data / "banking77" / "train.csv"):
        length = count(row["text"])
        yield {"text": row["text"], "label": row["category"], "length": length, "work": 6 * _BLOCKS[model] * length}


def _coffee(data: Path, count: Count) -> Iterator[Row]:
    for row in _read(data / "coffee_chat" / "train.jsonl"):
        turns = row["messages"]
        length = count(
            _SYSTEM + "".join(f"<|im_start|>{each['role']}\n{each['content']}<|im_end|>\n" for each in turns)
        )
        if turns[-1]["role"] == "assistant":
            targets = sum(count(each["content"]) + 1 for each in turns if each["role"] == "assistant")
            work = 4 * (_BLOCKS[SMOL] * length + _VOCABULARY[SMOL] * targets)
            yield {"messages": turns, "length": length, "work": work}


def _pairs(data: Path, count: Count) -> Iterator[Row]:
    for row in _read(data / "topical_chat_pairs" / "train.csv"):
        length = count(row["query"]) + count(row["reply"])
        yield row | {"length": length, "work": 6 * _BLOCKS[MINILM] * length}


def _groups(_: Path, count: Count) -> Iterator[Row]:
    # Sampling, the reference and the policy with its gradient read each token, and then the classifier does.
    for prompt in PROMPTS * 200:
        policy = 10 * (_BLOCKS[GPT2] * (count(prompt) + GROUP * NEW_TOKENS) + _VOCABULARY[GPT2] * GROUP * NEW_TOKENS)
        yield {"prompt": prompt, "length": 0, "work": policy + 2 * _BLOCKS[BERT] * GROUP * NEW_TOKENS}


def _openings(_: Path, count: Count) -> Iterator[Row]:
    for prompt in PROMPTS * 200:
        yield {"prompt": prompt, "length": 0, "work": 2 * GPT2_WEIGHTS * SAMPLED + 2 * _BLOCKS[GPT2] * count(prompt)}


def _calculator_example() -> Any:
    sys.path.append(str(CALCULATOR))
    return importlib.import_module("problems")


def _word_problems(_: Path, count: Count) -> Iterator[Row]:
    # An episode's length is not known beforehand. This takes each to fill the limit.
    work = 6 * GROUP * EPISODE_TOKENS * (_BLOCKS[SMOL] + _VOCABULARY[SMOL])
    chance = random.Random(0)
    for _row in range(800):
        yield _calculator_example().problem(chance) | {"length": 0, "work": work}


def _teach_calls(out: Path) -> None:
    """The first step of the calculator example, in Qwen 2.5's chat template, whose calls TRL can read too."""
    chance = random.Random(0)
    lessons = out.with_suffix(".jsonl")
    lessons.write_text("".join(json.dumps(_calculator_example().lesson(chance)) + "\n" for _ in range(200)))
    template = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates") / "qwen2_5.jinja"
    keys = [f"data.train={lessons}", f"data.chat_template={template}", f"out={out}"]
    subprocess.run([sys.executable, "-m", "burnish", "train", CALCULATOR / "teach.toml", *keys], check=True)


def _questions(data: Path, count: Count, sampled: bool) -> Iterator[Row]:
    # The teacher reads each token, the student does with its gradient, and a student that samples does once more.
    passes = 8 if sampled else 6
    for row in _read(data / "gsm8k" / "train.jsonl"):
        messages = [{"role": "user", "content": row["question"]}]
        if not sampled:
            messages.append({"role": "assistant", "content": row["answer"]})
        targets = STUDENT_TOKENS if sampled else count(row["answer"]) + 1
        length = count(_SYSTEM + row["question"]) + targets
        work = (2 * _BLOCKS[LARGER] + passes * _BLOCKS[SMOL]) * length
        work += (2 * _VOCABULARY[LARGER] + passes * _VOCABULARY[SMOL]) * targets
        yield {"messages": messages, "length": length, "work": work}


_TOOLS = {
    "task": "reward-tuning",
    "train.batch_size": len(PROMPTS) * GROUP,
    "lora.rank": RANK,
    "env": {"tools": [f"{CALCULATOR / 'tools.py'}:calculator"], "max_turns": 2},
    "decode.max_new_tokens": EPISODE_TOKENS,
    "policy": {"group_size": GROUP, "kl_weight": 0.0},
    "reward": [{"metric": "final-number"}],
}
_DISTILLATION = {"task": "distillation", "teacher.name": LARGER, "decode.max_new_tokens": STUDENT_TOKENS}
_GRPO = {
    "task": "reward-tuning",
    "train.batch_size": len(PROMPTS) * GROUP,
    "decode.max_new_tokens": NEW_TOKENS,
    "policy": {"method": "grpo", "group_size": GROUP, "kl_weight": KL_WEIGHT},
    "reward": [{"classifier": CLASSIFIER, "label": "POSITIVE"}],
}
_TEXT = {"task": "text-generation"}
WORKLOADS = {
    "sft": Workload("DistilGPT-2 on GSM8K, loss on answers", GPT2, _gsm8k, 8, 5, ("SFTTrainer", "sorted"), _TEXT),
    "classify": Workload(
        "DistilBERT on Banking77",
        BERT,
        _banking77,
        32,
        8,
        ("Trainer", "sorted"),
        {"task": "text-classification"},
        job_updates=30,
    ),
    "modernbert": Workload(
        "ModernBERT-base on Banking77",
        MODERN,
        partial(_banking77, model=MODERN),
        32,
        8,
        ("Trainer", "sorted"),
        {"task": "text-classification"},
        job_updates=30,
    ),
    "grpo": Workload("GRPO, 4 x 8 samples x 24 tokens", GPT2, _groups, len(PROMPTS), 3, ("GRPOTrainer",), _GRPO),
    "tools": Workload(
        "SmolLM2-135M, LoRA, GRPO with a calculator, 4 x 8 episodes",
        SMOL,
        _word_problems,
        len(PROMPTS),
        3,
        ("GRPOTrainer with tools",),
        _TOOLS,
        teach=_teach_calls,
    ),
    "distil": Workload(
        "SmolLM2-360M teaches 135M on GSM8K's answers",
        SMOL,
        partial(_questions, sampled=False),
        8,
        3,
        ("GKDTrainer",),
        _DISTILLATION,
    ),
    "distil-samples": Workload(
        "SmolLM2-360M teaches 135M on its own 64 tokens",
        SMOL,
        partial(_questions, sampled=True),
        8,
        3,
        ("DistillationTrainer",),
        _DISTILLATION,
    ),
    "sample-1": Workload("32 tokens from DistilGPT-2", GPT2, _openings, 1, 8, ("generate",)),
    "sample-16": Workload("32 tokens from DistilGPT-2", GPT2, _openings, 16, 5, ("generate",)),
    "lora": Workload(
        "SmolLM2-135M, LoRA, coffee chat", SMOL, _coffee, 8, 5, ("SFTTrainer",), _TEXT | {"lora.rank": RANK}
    ),
    "retrieval": Workload(
        "MiniLM on Topical-Chat", MINILM, _pairs, 32, 12, ("sentence-transformers",), {"task": "retrieval"}
    ),
    "large": Workload(
        "SmolLM2-360M on GSM8K, loss on answers",
        LARGER,
        partial(_gsm8k, model=LARGER),
        64,
        3,
        ("SFTTrainer", "sorted"),
        _TEXT,
        needs_gpu=True,
    ),
}
