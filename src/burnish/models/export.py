"""Writing a model as Transformers loads it, or its adapters as PEFT does.

A whole model is merged and written a block of rows at a time, and `export_check.py` then reads it back.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from burnish.errors import BurnishError
from burnish.hub import CONFIG, GENERATION_CONFIG, open_checkpoint
from burnish.mesh.hosts import on_first
from burnish.models.embedding import REPLY, EmbeddingHead, dense_folder
from burnish.models.expert_tensors import as_published
from burnish.models.export_check import check_finite, check_model, check_tensors
from burnish.models.loading import Pretrained
from burnish.models.lora import merges, trained_weights, without_adapters
from burnish.models.model import HeadKind, Model
from burnish.models.peft_export import check_peft_can_hold, write_adapter
from burnish.models.sentence_files import write_embedder
from burnish.models.tensors import Computed, Dtype, Tensor, write_tensors
from burnish.models.tokenizer_export import write_tokenizer
from burnish.models.wrappers import copy_processor_files
from burnish.weights import changed, declared, renamed, weights_of

# The settings of generation that Transformers takes from config.json, for a checkpoint without a generation config.
_GENERATION_KEYS = """
    max_length max_new_tokens min_length min_new_tokens max_time stop_strings early_stopping
    do_sample num_beams num_beam_groups penalty_alpha num_return_sequences use_cache cache_implementation
    temperature top_k top_p min_p top_h typical_p epsilon_cutoff eta_cutoff guidance_scale
    repetition_penalty encoder_repetition_penalty length_penalty exponential_decay_length_penalty diversity_penalty
    no_repeat_ngram_size encoder_no_repeat_ngram_size bad_words_ids force_words_ids sequence_bias token_healing
    suppress_tokens begin_suppress_tokens forced_bos_token_id forced_eos_token_id renormalize_logits
    remove_invalid_values output_scores output_logits return_dict_in_generate bos_token_id pad_token_id
    force_bos_token_to_be_generated
""".split()  # noqa: SIM905 (a list would take a line a key)

# PEFT's wrapper for QUESTION_ANS drops token types, so that head gets the plain one, as those without a task do.
_PEFT_TASKS: dict[HeadKind, str] = {"generation": "CAUSAL_LM", "sequence": "SEQ_CLS", "token": "TOKEN_CLS"}


def export(pretrained: Pretrained, model: Model, folder: Path, card: str, dtype: Dtype = "float32") -> None:
    """Writes `model`, with the config and tokenizer of `pretrained`, into an empty folder. Adapters are merged."""
    write_description(pretrained, folder, card, dtype)
    transposed = {weight.name for weight in declared(model) if weight.transposed}
    by_subfolder = tensors_by_subfolder(pretrained, model)
    if pretrained.wrapping is not None:
        by_subfolder[""] = pretrained.wrapping.tensors_around(pretrained.family, by_subfolder[""])
    for subfolder, tensors in by_subfolder.items():
        write_tensors(folder / subfolder, tensors, transposed=transposed, dtype=dtype)

    largest_weight = max(
        check_tensors(folder / subfolder, tensors, transposed, dtype) for subfolder, tensors in by_subfolder.items()
    )
    check_model(pretrained, model, folder, largest_weight)


def check_adapter_can_be_exported(pretrained: Pretrained, remedy: str) -> None:
    embedder = pretrained.embedder
    if embedder is not None and (embedder.separate or embedder.learns_scorer):
        raise BurnishError(f"PEFT has no place for a second encoder or a learnt scorer. {remedy}")
    check_peft_can_hold(pretrained, remedy)


def export_adapter(
    pretrained: Pretrained,
    model: Model,
    folder: Path,
    card: str,
    base: str,
    revision: str | None,
    dtype: Dtype = "float32",
) -> None:
    """Writes the adapters as PEFT loads them onto `base`, with the tokenizer and the config, for its labels.

    Adapters that began as another PEFT adapter go onto the base of that one.
    """
    assert pretrained.lora is not None
    check_adapter_can_be_exported(pretrained, "Export without --adapter.")
    check_finite(trained_weights(model))
    write_description(pretrained, folder, card, dtype)

    if pretrained.adapter is not None:
        base = pretrained.adapter.base_name
        revision = pretrained.adapter.base.commit
    elif Path(base).is_dir():
        base = str(open_checkpoint(base).folder)  # PEFT knows nothing of run folders.
    task = _PEFT_TASKS.get(pretrained.head)
    if pretrained.head == "generation" and model.body.encoder is not None:
        task = "SEQ_2_SEQ_LM"
    if pretrained.head == "generation" and pretrained.wrapping is not None:
        task = None  # For most wrappers AutoModelForCausalLM has no class, or one whose weights have other names.
    # Without a task, PEFT has to be told which class the base model is.
    auto_mapping = None
    if task is None:
        architecture = pretrained.family.architectures[pretrained.head]
        auto_mapping = {"base_model_class": architecture, "parent_library": "transformers"}
    entries = {"base_model_name_or_path": base, "revision": revision, "task_type": task, "auto_mapping": auto_mapping}
    # PEFT knows only the body. sentence-transformers finds Dense layers beside it, as in a whole model.
    for subfolder, tensors in _dense_tensors(model).items():
        write_tensors(folder / subfolder, tensors, dtype=dtype)
    write_adapter(pretrained, _without_dense(model), folder, entries, dtype)


@on_first
def write_description(pretrained: Pretrained, folder: Path, card: str | None = None, dtype: Dtype = "float32") -> None:
    """Writes all that makes a model but its weights: its configs, its tokenizer, and its card as README.md."""
    folder.mkdir(parents=True, exist_ok=True)
    if card is not None:
        (folder / "README.md").write_text(card, encoding="utf-8")
    config = _exported_config(pretrained, dtype)
    wrapping = pretrained.wrapping
    _write_json(folder / CONFIG, config if wrapping is None else wrapping.config_around(config))
    write_tokenizer(pretrained, folder)
    if wrapping is not None:
        copy_processor_files([pretrained.tokenizer_checkpoint, pretrained.checkpoint], folder)

    embedder = pretrained.embedder
    if embedder is not None:
        if embedder.separate:
            write_description(replace(pretrained, embedder=None), folder / REPLY, dtype=dtype)
        write_embedder(embedder, pretrained.shapes.body.width, folder)
    if pretrained.head == "generation":
        _write_json(folder / GENERATION_CONFIG, _generation_config(pretrained, config.get("pad_token_id")))


def _exported_config(pretrained: Pretrained, dtype: Dtype) -> dict[str, Any]:
    config = dict(pretrained.config.values)
    config.pop("_name_or_path", None)
    # Phi names code of its own there. An export has none, so a reader that trusts such code would fail to find it.
    config.pop("auto_map", None)
    config.update(pretrained.family.export_entries(pretrained.config))
    config["architectures"] = [pretrained.family.architectures[pretrained.head]]
    # Transformers loads in the stated precision, which its releases read from two different keys.
    config["dtype"] = dtype
    if "torch_dtype" in config:
        config["torch_dtype"] = dtype
    return config


def stated_generation_config(pretrained: Pretrained) -> dict[str, Any]:
    """The checkpoint's generation config. An older checkpoint has its entries in config.json."""
    if pretrained.tokenizer_checkpoint.file(GENERATION_CONFIG):
        return pretrained.tokenizer_checkpoint.json(GENERATION_CONFIG)
    values = pretrained.config.values
    if pretrained.wrapping is not None:
        values = {**pretrained.wrapping.outer, **values}
    return {key: values[key] for key in _GENERATION_KEYS if values.get(key) is not None}


def _generation_config(pretrained: Pretrained, pad_id: int | None) -> dict[str, Any]:
    """The checkpoint's own, changed so that Transformers starts and stops at the tokens that Burnish does."""
    generation = stated_generation_config(pretrained)
    generation.pop("_from_model_config", None)  # With it, Transformers may prefer the model's config.
    end_ids = list(pretrained.tokenizer.end_ids)
    if end_ids:
        generation["eos_token_id"] = end_ids if len(end_ids) > 1 else end_ids[0]
        generation.setdefault("pad_token_id", end_ids[0] if pad_id is None else pad_id)
    body = pretrained.shapes.body
    if body.encoder is not None:
        generation["decoder_start_token_id"] = body.start_id
    return generation


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def merged_tensors(model: Model) -> dict[str, Tensor]:
    """The model's weights by name. An adapter is merged into its weight as the rows of that are asked for."""
    merged_rows = merges(model)
    tensors: dict[str, Tensor] = {}
    for weight in declared(without_adapters(model)):
        tensor = weight.value
        if weight.name in merged_rows:
            tensor = Computed(tensor.shape, merged_rows[weight.name])
        tensors[weight.name] = tensor
    return tensors


def tensors_by_subfolder(pretrained: Pretrained, model: Model) -> dict[str, dict[str, Tensor]]:
    """What an export holds, with adapters merged. A separate reply encoder and each Dense layer have a folder."""
    tensors: dict[str, Tensor] = {}
    reply_tensors: dict[str, Tensor] = {}
    for name, tensor in merged_tensors(_without_dense(model)).items():
        if name.startswith(f"{REPLY}."):
            reply_tensors[name.removeprefix(f"{REPLY}.")] = tensor
        else:
            tensors[name] = tensor

    tensors |= {alias: tensors[name] for name, alias in pretrained.family.aliases.items() if name in tensors}
    by_subfolder = {"": as_published(pretrained.family, tensors)} | _dense_tensors(model)
    if reply_tensors:
        by_subfolder[REPLY] = reply_tensors | weights_of(model.head.pooler)
    return by_subfolder


def _dense_tensors(model: Model) -> dict[str, dict[str, Tensor]]:
    """By the folder of each of an embedder's Dense layers."""
    layers = model.head.dense if isinstance(model.head, EmbeddingHead) else ()
    return {
        dense_folder(index): dict(weights_of(renamed(layer, f"{dense_folder(index)}.", "")))
        for index, layer in enumerate(layers)
    }


def _without_dense(model: Model) -> Model:
    return changed(model, head=changed(model.head, dense=())) if isinstance(model.head, EmbeddingHead) else model
