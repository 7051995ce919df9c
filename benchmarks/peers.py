"""The PyTorch sides of `speed.py`, at their best: fused AdamW, no gradient checkpointing and no dropout.

In bfloat16 they train as TRL does by default: under autocast, with weights in float32.
"""

import re
import runpy
from typing import Any

import torch
import transformers
from datasets import Dataset
from harness import Tick
from workloads import (
    CALCULATOR,
    CLASSIFIER,
    EPISODE_TOKENS,
    GROUP,
    KL_WEIGHT,
    LARGER,
    NEW_TOKENS,
    RANK,
    RATE,
    SAMPLED,
    STUDENT_TOKENS,
    Launch,
)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_NO_DROPOUT = {
    "gpt2": {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "distilbert": {"dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0},
    "bert": {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
}
# The checkpoint's own format, with the marks by which TRL finds the assistant's turns.
_MARKED_TEMPLATE = (
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
    "{% for turn in messages %}{{ '<|im_start|>' + turn.role + '\n' }}{% if turn.role == 'assistant' %}"
    "{% generation %}{{ turn.content + '<|im_end|>' }}{% endgeneration %}"
    "{% else %}{{ turn.content + '<|im_end|>' }}{% endif %}{{ '\n' }}{% endfor %}"
)


def _arguments(launch: Launch, samples: int = 1) -> dict[str, Any]:
    return {
        "output_dir": str(launch.rows.with_suffix(".peer")),
        "max_steps": launch.updates,
        "per_device_train_batch_size": launch.workload.batch * samples,
        "learning_rate": RATE,
        "optim": "adamw_torch_fused",
        "use_cpu": DEVICE == "cpu",
        "bf16": launch.precision == "bfloat16",
        "gradient_checkpointing": False,
        "train_sampling_strategy": "sequential",
        "save_strategy": "no",
        "report_to": "none",
    }


def _clock(tick: Tick) -> list[transformers.TrainerCallback]:
    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            tick()

    return [Clock()]


def _train_and_save(trainer: transformers.Trainer) -> None:
    trainer.train()
    trainer.save_model()


def _without_dropout(name: str) -> dict[str, float]:
    return _NO_DROPOUT.get(transformers.AutoConfig.from_pretrained(name).model_type, {})


def _language_model(name: str, **options: Any) -> tuple[Any, Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32", **_without_dropout(name)), tokenizer


def _lora() -> Any:
    from peft import LoraConfig

    return LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM")


def sft_trainer(launch: Launch, tick: Tick) -> None:
    from trl import SFTConfig, SFTTrainer

    workload, rows = launch.workload, launch.read()
    (model, tokenizer), chat = _language_model(workload.model), "messages" in rows[0]
    tokenizer.chat_template = _MARKED_TEMPLATE if chat else None
    made = SFTTrainer(
        model,
        SFTConfig(**_arguments(launch), assistant_only_loss=chat),
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=_lora() if "lora.rank" in workload.recipe else None,
        callbacks=_clock(tick),
    )
    _train_and_save(made)


def trainer(launch: Launch, tick: Tick) -> None:
    workload, rows = launch.workload, launch.read()
    if "label" in rows[0]:
        names, tokenizer = (
            sorted({row["label"] for row in rows}),
            transformers.AutoTokenizer.from_pretrained(workload.model),
        )
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            workload.model, num_labels=77, **_without_dropout(workload.model)
        )
        examples = [{"input_ids": tokenizer.encode(row["text"]), "labels": names.index(row["label"])} for row in rows]
        collator = transformers.DataCollatorWithPadding(tokenizer)
    else:
        (model, tokenizer), examples = _language_model(workload.model), []
        for row in rows:
            prompt, answer = (
                tokenizer.encode(row["prompt"]),
                [*tokenizer.encode(row["completion"]), tokenizer.eos_token_id],
            )
            examples.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    arguments = transformers.TrainingArguments(**_arguments(launch))
    made = transformers.Trainer(model, arguments, collator, Dataset.from_list(examples), callbacks=_clock(tick))
    _train_and_save(made)


def grpo_trainer(launch: Launch, tick: Tick) -> None:
    from trl import GRPOConfig, GRPOTrainer

    workload, rows = launch.workload, launch.read()
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(CLASSIFIER).to(DEVICE).eval()
    reader = transformers.AutoTokenizer.from_pretrained(CLASSIFIER)

    def positive(completions: list[str], **_: Any) -> list[float]:
        with torch.inference_mode(), torch.autocast(DEVICE, torch.bfloat16, launch.precision == "bfloat16"):
            logits = classifier(**reader(completions, padding=True, return_tensors="pt").to(DEVICE)).logits
        return logits.float().softmax(-1)[:, 1].tolist()

    config = GRPOConfig(
        **_arguments(launch, GROUP),
        num_generations=GROUP,
        max_completion_length=NEW_TOKENS,
        beta=KL_WEIGHT,
        disable_dropout=True,
    )
    model, tokenizer = _language_model(workload.model, padding_side="left")
    made = GRPOTrainer(
        model, positive, config, Dataset.from_list(rows), processing_class=tokenizer, callbacks=_clock(tick)
    )
    _train_and_save(made)


def grpo_trainer_with_tools(launch: Launch, tick: Tick) -> None:
    from trl import GRPOConfig, GRPOTrainer

    calculator = runpy.run_path(str(CALCULATOR / "tools.py"))["calculator"]
    calculator.__doc__ += "\n\nArgs:\n    expression: ."  # Transformers refuses an argument with no description.

    def is_right(completions: list[list[dict]], answer: list[str], **_: Any) -> list[float]:
        numbers = [re.findall(r"\d+", turns[-1]["content"]) for turns in completions]
        return [float(found[-1:] == [wanted]) for found, wanted in zip(numbers, answer, strict=True)]

    rows = [
        {"prompt": [{"role": "user", "content": row["prompt"]}], "answer": row["completion"]} for row in launch.read()
    ]
    config = GRPOConfig(
        **_arguments(launch, GROUP),
        num_generations=GROUP,
        max_completion_length=EPISODE_TOKENS,
        max_tool_calling_iterations=1,
        beta=0.0,
    )
    model, tokenizer = _language_model(launch.model, padding_side="left")
    made = GRPOTrainer(
        model,
        is_right,
        config,
        Dataset.from_list(rows),
        processing_class=tokenizer,
        tools=[calculator],
        peft_config=_lora(),
        callbacks=_clock(tick),
    )
    _train_and_save(made)


def _teacher(launch: Launch) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(LARGER, dtype=launch.precision)


def gkd_trainer(launch: Launch, tick: Tick) -> None:
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    model, tokenizer = _language_model(launch.model)
    config = GKDConfig(**_arguments(launch), lmbda=0.0, beta=0.0)
    made = GKDTrainer(
        model,
        _teacher(launch),
        config,
        train_dataset=Dataset.from_list(launch.read()),
        processing_class=tokenizer,
        callbacks=_clock(tick),
    )
    _train_and_save(made)


def distillation_trainer(launch: Launch, tick: Tick) -> None:
    from trl import DistillationConfig, DistillationTrainer

    model, tokenizer = _language_model(launch.model, padding_side="left")
    rows = [{"prompt": row["messages"]} for row in launch.read()]
    config = DistillationConfig(
        **_arguments(launch), max_completion_length=STUDENT_TOKENS, beta=0.0, shuffle_dataset=False
    )
    made = DistillationTrainer(
        model,
        _teacher(launch),
        config,
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        callbacks=_clock(tick),
    )
    _train_and_save(made)


def generate(launch: Launch, tick: Tick) -> None:
    workload, rows = launch.workload, launch.read()
    model, tokenizer = _language_model(workload.model, padding_side="left")
    model = model.to(DEVICE, getattr(torch, launch.precision))
    for start in range(0, len(rows), workload.batch):
        prompts = tokenizer(
            [row["prompt"] for row in rows[start : start + workload.batch]], padding=True, return_tensors="pt"
        )
        model.generate(
            **prompts.to(DEVICE), do_sample=True, top_k=0, min_new_tokens=SAMPLED, max_new_tokens=SAMPLED
        ).cpu()
        tick()


def sentence_trainer(launch: Launch, tick: Tick) -> None:
    from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer
    from sentence_transformers import SentenceTransformerTrainingArguments as Arguments
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
    from torch.utils.data import BatchSampler

    workload, rows = launch.workload, launch.read()

    def in_order(dataset: Dataset, **_: Any) -> BatchSampler:
        return BatchSampler(range(len(dataset)), workload.batch, drop_last=False)

    model = SentenceTransformer(workload.model, config_kwargs=_without_dropout(workload.model))
    arguments, loss = (
        Arguments(**_arguments(launch), batch_sampler=in_order),
        MultipleNegativesRankingLoss(model),
    )
    made = SentenceTransformerTrainer(model, arguments, Dataset.from_list(rows), loss=loss, callbacks=_clock(tick))
    _train_and_save(made)


PEERS = {
    "SFTTrainer": sft_trainer,
    "Trainer": trainer,
    "sorted": trainer,
    "GRPOTrainer": grpo_trainer,
    "GRPOTrainer with tools": grpo_trainer_with_tools,
    "GKDTrainer": gkd_trainer,
    "DistillationTrainer": distillation_trainer,
    "generate": generate,
    "sentence-transformers": sentence_trainer,
}
