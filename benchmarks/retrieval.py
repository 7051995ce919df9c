"""One retrieval update: all-MiniLM-L6-v2, 32 pairs of Topical-Chat, in-batch softmax, AdamW, dropout off, float32."""

import csv
import tempfile
import time
from pathlib import Path
from typing import Any

from harness import compare

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PAIRS, RATE = 32, 5e-5


def burnish_side(updates: int, data: Path) -> list[float]:
    import burnish

    ends: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        recipe = {
            "task": "retrieval",
            "out": folder,
            "model": {"name": MODEL, "dropout": 0.0},
            "data.train": data / "topical_chat_pairs" / "train.csv",
            "train": {"steps": updates, "batch_size": PAIRS},
            "optimizer.learning_rate": RATE,
        }
        burnish.train(recipe, callbacks=[lambda _: ends.append(time.perf_counter())])
    return ends


def peer_side(updates: int, data: Path) -> list[float]:
    from datasets import Dataset
    from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer
    from sentence_transformers import SentenceTransformerTrainingArguments as Arguments
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
    from transformers import TrainerCallback

    ends: list[float] = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    with (data / "topical_chat_pairs" / "train.csv").open(newline="", encoding="utf-8") as file:
        rows = Dataset.from_list(list(csv.DictReader(file)))
    model = SentenceTransformer(MODEL, config_kwargs={"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0})
    with tempfile.TemporaryDirectory() as folder:
        arguments = Arguments(
            folder,
            max_steps=updates,
            per_device_train_batch_size=PAIRS,
            learning_rate=RATE,
            optim="adamw_torch_fused",
            save_strategy="no",
            report_to="none",
        )
        loss = MultipleNegativesRankingLoss(model)
        SentenceTransformerTrainer(model, arguments, rows, loss=loss, callbacks=[Clock()]).train()
    return ends


if __name__ == "__main__":
    compare(__doc__, {"Burnish": burnish_side, "sentence-transformers": peer_side}, updates=20, needs_data=True)
