"""Ten updates of DistilGPT-2 on GSM8K, in Burnish and in a plain PyTorch loop, which must give the same losses."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

MODEL = "distilbert/distilgpt2"
UPDATES, ROWS, RATE = 10, 8, 5e-5


def burnish_losses(train: Path) -> list[float]:
    import burnish

    losses: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        recipe = {
            "task": "text-generation",
            "out": folder,
            "model": {"name": MODEL, "dropout": 0.0},
            "data": {"train": train, "shuffle": False, "limit": UPDATES * ROWS, "templates.prompt": "{question}\n"},
            "train": {"steps": UPDATES, "batch_size": ROWS},
            "optimizer": {"learning_rate": RATE, "schedule": "constant"},
        }
        burnish.train(recipe, callbacks=[lambda event: losses.append(event.metrics["loss"])])
    return losses


def torch_losses(train: Path) -> list[float]:
    import torch
    from torch.nn.utils.rnn import pad_sequence
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL).eval()  # Without dropout.
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0.0)
    rows = [json.loads(line) for line in train.read_text(encoding="utf-8").splitlines()[: UPDATES * ROWS]]
    losses = []
    for start in range(0, len(rows), ROWS):
        ids, labels = [], []
        for row in rows[start : start + ROWS]:
            prompt = tokenizer.encode(row["question"] + "\n")
            answer = [*tokenizer.encode(row["answer"]), tokenizer.eos_token_id]
            ids.append(torch.tensor(prompt + answer))
            labels.append(torch.tensor([-100] * len(prompt) + answer))
        loss = model(pad_sequence(ids, True), labels=pad_sequence(labels, True, -100)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder that holds gsm8k/train.jsonl")
    path = parser.parse_args().data / "gsm8k" / "train.jsonl"
    pairs = list(zip(burnish_losses(path), torch_losses(path), strict=True))
    for ours, theirs in pairs:
        print(f"Burnish {ours:.6f}  PyTorch {theirs:.6f}")
    worst = max(abs(ours - theirs) for ours, theirs in pairs)
    print(f"largest difference {worst:.1e}")
    sys.exit(worst > 1e-3)
