"""One GRPO update: DistilGPT-2, 4 prompts of six words x 8 samples x 24 new tokens, SST-2 reward, KL on, float32."""

import tempfile
import time
from pathlib import Path
from typing import Any

from harness import compare

POLICY = "distilbert/distilgpt2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PROMPTS = [
    "The meeting on Tuesday morning was",
    "My neighbour told me that the",
    "After lunch we went to the",
    "The new library in town has",
]
GROUP, NEW_TOKENS, KL_WEIGHT, RATE = 8, 24, 0.1, 1e-5


def burnish_side(updates: int) -> list[float]:
    import burnish

    ends: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        prompts = Path(folder, "prompts.txt")
        prompts.write_text("\n".join(PROMPTS))
        recipe = {
            "task": "reward-tuning",
            "out": Path(folder, "run"),
            "model.name": POLICY,
            "data.train": prompts,
            "train": {"steps": updates, "batch_size": len(PROMPTS) * GROUP},
            "optimizer.learning_rate": RATE,
            "decode.max_new_tokens": NEW_TOKENS,
            "policy": {"method": "grpo", "group_size": GROUP, "kl_weight": KL_WEIGHT},
            "reward": [{"classifier": CLASSIFIER, "label": "POSITIVE"}],
        }
        burnish.train(recipe, callbacks=[lambda _: ends.append(time.perf_counter())])
    return ends


def trl_side(updates: int) -> list[float]:
    import torch
    from datasets import Dataset
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    classifier = AutoModelForSequenceClassification.from_pretrained(CLASSIFIER).eval()
    reader = AutoTokenizer.from_pretrained(CLASSIFIER)
    ends: list[float] = []

    def positive(completions: list[str], **_: Any) -> list[float]:
        with torch.inference_mode():
            logits = classifier(**reader(completions, padding=True, return_tensors="pt")).logits
        return logits.softmax(-1)[:, 1].tolist()

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    tokenizer = AutoTokenizer.from_pretrained(POLICY, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            max_steps=updates,
            per_device_train_batch_size=len(PROMPTS) * GROUP,
            num_generations=GROUP,
            max_completion_length=NEW_TOKENS,
            beta=KL_WEIGHT,
            learning_rate=RATE,
            optim="adamw_torch_fused",
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            disable_dropout=True,
            save_strategy="no",
            report_to="none",
            model_init_kwargs={"dtype": "float32"},
        )
        rows = Dataset.from_dict({"prompt": PROMPTS})
        GRPOTrainer(POLICY, positive, config, rows, processing_class=tokenizer, callbacks=[Clock()]).train()
    return ends


if __name__ == "__main__":
    compare(__doc__, {"Burnish": burnish_side, "TRL": trl_side})
