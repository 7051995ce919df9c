"""Reading and writing an `Embedder` as the files in which sentence-transformers keeps how a text becomes a vector.

modules.json lists a pipeline: a Transformer, or a Router to two of them, then a Pooling, any Dense layers, and perhaps
a Normalize. Each module has a JSON file of its own, and one more holds the prompts and the similarity function.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from burnish.data.tokenizer_files import TOKENIZER_CONFIG
from burnish.errors import BurnishError, brief, listing
from burnish.hub import CONFIG, WEIGHTS, Checkpoint
from burnish.models.embedding import REPLY, Dense, Embedder, Pooling, Scorer, dense_folder
from burnish.models.family import Config

_MODULES_FILE = "modules.json"
_ENCODER_FILE = "sentence_bert_config.json"
_MODEL_FILE = "config_sentence_transformers.json"
_POOLING_FILE = "1_Pooling/config.json"
_ROUTER_FILE = "router_config.json"
EMBEDDER_FILES = (_MODULES_FILE, _ENCODER_FILE, _MODEL_FILE, _POOLING_FILE, f"{REPLY}/{WEIGHTS}")
"""The files, beside those of any checkpoint, on which an embedder's vectors depend."""

_PACKAGE = "sentence_transformers.models"
_ROUTES = {"query": ["."], "document": [REPLY]}
_SCORERS: tuple[Scorer, ...] = ("cosine", "dot", "bilinear", "mlp")
# The first releases named the encoder's file for its family.
_OLDER_ENCODER_FILES = tuple(f"sentence_{family}_config.json" for family in ("roberta", "distilbert", "xlm-roberta"))
_UNIMPLEMENTED_KEYS = ("truncate_dim", "query_length", "document_length", "query_expansion", "tokenizer_name_or_path")
# Arguments for the tokenizer, or for the config, that leave the vectors as they are.
_HARMLESS_KEYS = ("padding", "pad_to_multiple_of", "return_tensors", "trust_remote_code", "use_fast")
_USUAL_VALUES = {"truncation": (True, "longest_first", "only_first"), "add_special_tokens": (True,)}
_POOLING_OF_MODE: dict[str, Pooling] = {"mean": "mean", "max": "max", "cls": "first", "sum": "sum"}
# Every release reads these flags. Newer ones write `pooling_mode`.
_MODE_OF_FLAG = {"pooling_mode_mean_tokens": "mean", "pooling_mode_max_tokens": "max", "pooling_mode_cls_token": "cls"}
_TANH = "torch.nn.modules.activation.Tanh"
_IDENTITY = "torch.nn.modules.linear.Identity"


def is_sentence_encoder(checkpoint: Checkpoint) -> bool:
    return checkpoint.rare_file(_MODULES_FILE) is not None


def read_embedder(checkpoint: Checkpoint, limit: int, width: int) -> Embedder:
    """The embedder that a checkpoint declares. A plain encoder gets mean pooling, cosines and its own `limit`."""
    embedder = _read_options(checkpoint, limit)
    for module in checkpoint.json(_MODULES_FILE, list):
        kind = _kind_of(module)
        if kind == "Pooling":
            embedder = _with_pooling(checkpoint, module["path"], embedder)
        elif kind == "Dense":
            embedder = _with_dense(checkpoint, module["path"], embedder, width)
        elif kind == "Normalize":
            embedder = replace(embedder, normalise=True)
        elif kind == "Router" and checkpoint.json(_ROUTER_FILE).get("structure") == _ROUTES:
            _required_json(checkpoint, f"{REPLY}/{CONFIG}")
            embedder = replace(embedder, separate=True)
        elif kind != "Transformer":
            raise BurnishError(
                f"{checkpoint.name} has a {kind} module, which Burnish does not implement, and its vectors would be "
                "wrong without it. It implements Transformer, Pooling, Dense and Normalize."
            )
    return embedder


def dense_checkpoints(checkpoint: Checkpoint) -> dict[str, Checkpoint]:
    """The folder of each Dense module, by what the names of its weights begin with."""
    folders = [module["path"] for module in checkpoint.json(_MODULES_FILE, list) if _kind_of(module) == "Dense"]
    return {dense_folder(index): replace(checkpoint, subfolder=f"{folder}/") for index, folder in enumerate(folders)}


def _kind_of(module: dict[str, Any]) -> str:
    return module["type"].rpartition(".")[2]


def _read_options(checkpoint: Checkpoint, limit: int) -> Embedder:
    """All that the list of modules does not decide."""
    encoder = _read_encoder_file(checkpoint)
    model = checkpoint.json(_MODEL_FILE)

    scorer = _first_set(model, "scorer", "similarity_fn_name", default="cosine")
    if scorer not in _SCORERS:
        raise BurnishError(f'{checkpoint.name} scores by "{scorer}". Burnish implements {listing(_SCORERS)}.')
    for key in _UNIMPLEMENTED_KEYS:
        if encoder.get(key) or model.get(key):
            raise _unimplemented(checkpoint, key)
    if "message" in _read_object(checkpoint, encoder, "modality_config"):  # Texts then go through a chat template.
        raise _unimplemented(checkpoint, "modality_config.message")
    for key in ("config_args", "config_kwargs"):
        _read_arguments(checkpoint, encoder, key)

    # The arguments with which the tokenizer is made have an older name and a newer.
    made_with: dict[str, Any] = {}
    for key in ("tokenizer_args", "processor_kwargs"):
        made_with |= _read_arguments(checkpoint, encoder, key, "model_max_length", "truncation_side")
    tokenizer = checkpoint.json(TOKENIZER_CONFIG)
    if encoder.get("max_seq_length"):
        tokenizer["model_max_length"] = encoder["max_seq_length"]
    tokenizer |= made_with

    embedder = Embedder(
        max_length=_read_max_length(checkpoint, encoder, tokenizer, limit),
        scorer=scorer,
        lower_case=bool(encoder.get("do_lower_case")),
        keeps_end=tokenizer.get("truncation_side") == "left",
    )
    return _with_prompts(embedder, _read_object(checkpoint, model, "prompts"), model.get("default_prompt_name"))


def _read_max_length(checkpoint: Checkpoint, encoder: dict[str, Any], tokenizer: dict[str, Any], limit: int) -> int:
    """A length with which the tokenizer is called wins over its own."""
    processing = _read_object(checkpoint, encoder, "processing_kwargs")
    for_text = _read_arguments(checkpoint, processing, "text", "max_length")
    common = _read_arguments(checkpoint, processing, "common", "max_length")
    tokenizer_limit = _first_set(tokenizer, "model_max_length", "max_len", default=limit)
    max_length = _first_set(for_text | common, "max_length", default=tokenizer_limit)
    if not isinstance(max_length, int | float) or max_length < 1:
        raise BurnishError(f"{checkpoint.name} limits texts to {brief(max_length)} tokens; wanted a positive number.")
    return int(min(max_length, limit))


def _read_encoder_file(checkpoint: Checkpoint) -> dict[str, Any]:
    older_files = _OLDER_ENCODER_FILES if checkpoint.file(_MODULES_FILE) else ()
    for filename in (_ENCODER_FILE, *older_files):
        if encoder := checkpoint.json(filename):
            return encoder
    return {}


def _read_object(checkpoint: Checkpoint, entries: dict[str, Any], key: str) -> dict[str, Any]:
    value = entries.get(key) or {}
    if not isinstance(value, dict):
        raise BurnishError(f"{checkpoint.name} sets {key} to {brief(value)}; wanted a JSON object.")
    return value


def _read_arguments(checkpoint: Checkpoint, entries: dict[str, Any], key: str, *implemented: str) -> dict[str, Any]:
    """The arguments that sentence-transformers passes on to Transformers. Refuses those that Burnish cannot follow."""
    arguments = _read_object(checkpoint, entries, key)
    for name, value in arguments.items():
        is_harmless = name in _HARMLESS_KEYS or value in _USUAL_VALUES.get(name, ())
        if name not in implemented and not is_harmless:
            raise _unimplemented(checkpoint, f"{key}.{name}")
    return arguments


def _unimplemented(checkpoint: Checkpoint, key: str) -> BurnishError:
    return BurnishError(
        f"{checkpoint.name} sets {key}, which Burnish does not implement, and its vectors would differ. "
        "To go without, remove that key from a local copy."
    )


def _with_prompts(embedder: Embedder, prompts: dict[str, Any], default_name: str | None) -> Embedder:
    """The two sides get the prompts of `encode_query` and `encode_document`, which never take the default."""
    query_prefix = _first_set(prompts, "query", default="")
    reply_prefix = _first_set(prompts, "document", "passage", "corpus", default="")
    if not query_prefix and not reply_prefix:  # A model that knows no sides is used through `encode`, which does.
        query_prefix = reply_prefix = prompts.get(default_name or "") or ""
    other_prompts = tuple((name, text) for name, text in prompts.items() if name not in ("query", "document"))
    return replace(
        embedder,
        query_prefix=query_prefix,
        reply_prefix=reply_prefix,
        other_prompts=other_prompts,
        default_prompt_name=default_name,
    )


def _first_set(entries: dict[str, Any], *keys: str, default: Any) -> Any:
    """The value of the first key that is neither absent, null nor empty."""
    for key in keys:
        if entries.get(key):
            return entries[key]
    return default


def _required_json(checkpoint: Checkpoint, filename: str) -> dict[str, Any]:
    if checkpoint.file(filename) is None:
        raise BurnishError(
            f"{checkpoint.name} lacks {filename}, which {_MODULES_FILE} calls for. "
            "Copy or fetch it again, with subfolders."
        )
    return checkpoint.json(filename)


def _with_pooling(checkpoint: Checkpoint, folder: str, embedder: Embedder) -> Embedder:
    config = _required_json(checkpoint, f"{folder}/{CONFIG}")
    modes = _pooling_modes(config)
    has_prompt = embedder.query_prefix or embedder.reply_prefix
    include_prompt = bool(config.get("include_prompt", True))
    if has_prompt and not include_prompt:
        modes = [*modes, "include_prompt = false"]
    if len(modes) != 1 or modes[0] not in _POOLING_OF_MODE:
        raise BurnishError(
            f"{checkpoint.name} pools by {' and '.join(modes)}, which Burnish does not implement. "
            f"It implements one of {listing(_POOLING_OF_MODE.values())}."
        )
    return replace(embedder, pooling=_POOLING_OF_MODE[modes[0]], include_prompt=include_prompt)


def _with_dense(checkpoint: Checkpoint, folder: str, embedder: Embedder, width: int) -> Embedder:
    where = f"{checkpoint.name}/{folder}"
    config = Config(where, _required_json(checkpoint, f"{folder}/{CONFIG}"))
    config.require("activation_function", _TANH, _IDENTITY)
    config.require("use_residual", False)
    config.require("module_input_name", "sentence_embedding")
    config.require("module_output_name", "sentence_embedding")
    if embedder.normalise:
        raise BurnishError(f"{where} is a Dense module after a Normalize, which Burnish does not implement.")
    dense = Dense(
        inputs=config.get("in_features", 0),
        outputs=config.get("out_features", 0),
        bias=config.get("bias", True),
        tanh=config.get("activation_function", _TANH) == _TANH,
    )
    if dense.inputs != embedder.vector_width(width) or dense.outputs < 1:
        raise BurnishError(
            f"{where}: config.json has in_features {dense.inputs} and out_features {dense.outputs}; wanted "
            f"{embedder.vector_width(width)}, the width of the vectors before it, and a positive number."
        )
    return replace(embedder, dense=(*embedder.dense, dense))


def _pooling_modes(config: dict[str, Any]) -> list[str]:
    """A Pooling module may have several modes, whose vectors it joins."""
    stated = config.get("pooling_mode")
    if stated:
        return [stated] if isinstance(stated, str) else stated
    flags = [key for key, is_set in config.items() if key.startswith("pooling_mode_") and is_set]
    if not flags:
        return ["mean"]
    return [_MODE_OF_FLAG.get(flag, flag) for flag in flags]


def write_embedder(embedder: Embedder, width: int, folder: Path) -> None:
    encoder = {"max_seq_length": embedder.max_length, "do_lower_case": embedder.lower_case}
    pooling = {"word_embedding_dimension": width, **_pooling_entries(embedder)}
    if not embedder.include_prompt:  # Older releases fail on this key, so it is written only where it matters.
        pooling["include_prompt"] = False
    files: dict[str, Any] = {
        _MODULES_FILE: _modules_entries(embedder),
        _ENCODER_FILE: encoder,
        _POOLING_FILE: pooling,
        _MODEL_FILE: _model_entries(embedder),
    }
    for index, dense in enumerate(embedder.dense):
        files[f"{dense_folder(index)}/{CONFIG}"] = {
            "in_features": dense.inputs,
            "out_features": dense.outputs,
            "bias": dense.bias,
            "activation_function": _TANH if dense.tanh else _IDENTITY,
        }
    if embedder.separate:
        types = dict.fromkeys((".", REPLY), f"{_PACKAGE}.Transformer")
        files[_ROUTER_FILE] = {"types": types, "structure": _ROUTES, "parameters": {"default_route": "query"}}
        files[f"{REPLY}/{_ENCODER_FILE}"] = encoder
    for filename, content in files.items():
        path = folder / filename
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _modules_entries(embedder: Embedder) -> list[dict[str, Any]]:
    first_kind = "Router" if embedder.separate else "Transformer"
    modules = [("", first_kind), ("1_Pooling", "Pooling")]
    modules += [(dense_folder(index), "Dense") for index in range(len(embedder.dense))]
    if embedder.normalise:
        modules.append((f"{len(modules)}_Normalize", "Normalize"))
    return [
        {"idx": index, "name": str(index), "path": path, "type": f"{_PACKAGE}.{kind}"}
        for index, (path, kind) in enumerate(modules)
    ]


def _pooling_entries(embedder: Embedder) -> dict[str, Any]:
    pooling = embedder.plainest.pooling
    if pooling == "sum":
        # sentence-transformers has no sum. It refuses this name, which is better than giving other vectors.
        return {"pooling_mode": "sum"}
    return {flag: _POOLING_OF_MODE[mode] == pooling for flag, mode in _MODE_OF_FLAG.items()}


def _model_entries(embedder: Embedder) -> dict[str, Any]:
    # "scorer" is Burnish's own key, for the scorers that sentence-transformers lacks.
    scorer_key = "scorer" if embedder.learns_scorer else "similarity_fn_name"
    return {
        "prompts": {"query": embedder.query_prefix, "document": embedder.reply_prefix, **dict(embedder.other_prompts)},
        "default_prompt_name": embedder.default_prompt_name,
        scorer_key: embedder.scorer,
    }
