"""The files in which sentence-transformers keeps how a text becomes a vector."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from burnish.errors import BurnishError, listing
from burnish.hub import CONFIG, WEIGHTS, Checkpoint
from burnish.models.embedding import REPLY, Embedder, Pooling, Scorer

_MODULES, _ENCODER, _MODEL = "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"
_ROUTER = "router_config.json"
EMBEDDER_FILES = (_MODULES, _ENCODER, _MODEL, "1_Pooling/config.json", f"{REPLY}/{WEIGHTS}")
_PACKAGE = "sentence_transformers.models"
_POOLINGS: dict[str, Pooling] = {"mean": "mean", "max": "max", "cls": "first", "sum": "sum"}
# Every release reads these flags. Newer ones write `pooling_mode`.
_FLAGS = {"pooling_mode_mean_tokens": "mean", "pooling_mode_max_tokens": "max", "pooling_mode_cls_token": "cls"}
_SCORERS: tuple[Scorer, ...] = ("cosine", "dot", "bilinear", "mlp")
_LACKING = ("truncate_dim", "query_length", "document_length")
_ROUTES = {"query": ["."], "document": [REPLY]}


def read_embedder(checkpoint: Checkpoint, limit: int) -> Embedder:
    """What the checkpoint declares. A plain encoder gets mean pooling, cosines and its own limit on length."""
    stated = checkpoint.json("tokenizer_config.json").get("model_max_length") or limit
    encoder, model = checkpoint.json(_ENCODER), checkpoint.json(_MODEL)
    prompts, scorer = model.get("prompts") or {}, model.get("scorer") or model.get("similarity_fn_name") or "cosine"
    if scorer not in _SCORERS:
        raise BurnishError(f'{checkpoint.name} scores by "{scorer}". Burnish implements {listing(_SCORERS)}.')
    if lacking := [key for key in _LACKING if encoder.get(key) or model.get(key)]:
        raise BurnishError(
            f"{checkpoint.name} sets {lacking[0]}, which Burnish does not implement, and its vectors would differ. "
            "To go without, remove that key from a local copy."
        )
    usual = prompts.get(model.get("default_prompt_name")) or ""
    embedder = Embedder(
        max_length=int(min(encoder.get("max_seq_length") or stated, limit)),
        scorer=scorer,
        lower_case=bool(encoder.get("do_lower_case")),
        query_prefix=prompts.get("query") or usual,
        reply_prefix=prompts.get("document") or prompts.get("passage") or prompts.get("corpus") or usual,
    )
    for module in checkpoint.json(_MODULES, list):
        kind = module["type"].rpartition(".")[2]
        if kind == "Pooling":
            embedder = replace(embedder, pooling=_pooling(checkpoint, module["path"], embedder))
        elif kind == "Normalize":
            embedder = replace(embedder, normalise=True)
        elif kind == "Router" and checkpoint.json(_ROUTER).get("structure") == _ROUTES:
            _part(checkpoint, f"{REPLY}/{CONFIG}")
            embedder = replace(embedder, separate=True)
        elif kind != "Transformer":
            raise BurnishError(
                f"{checkpoint.name} has a {kind} module, which Burnish does not implement, and its vectors would be "
                "wrong without it. It implements Transformer, Pooling and Normalize."
            )
    return embedder


def _part(checkpoint: Checkpoint, name: str) -> dict[str, Any]:
    """A JSON file that a module cannot do without."""
    if checkpoint.file(name) is None:
        raise BurnishError(
            f"{checkpoint.name} lacks {name}, which {_MODULES} calls for. Copy or fetch it again, with subfolders."
        )
    return checkpoint.json(name)


def _pooling(checkpoint: Checkpoint, folder: str, embedder: Embedder) -> Pooling:
    config = _part(checkpoint, f"{folder}/{CONFIG}")
    flagged = [_FLAGS.get(key, key) for key, value in config.items() if key.startswith("pooling_mode_") and value]
    stated = config.get("pooling_mode") or flagged or "mean"
    modes = [stated] if isinstance(stated, str) else stated
    if not config.get("include_prompt", True) and (embedder.query_prefix or embedder.reply_prefix):
        modes = [*modes, "include_prompt = false"]
    if len(modes) != 1 or modes[0] not in _POOLINGS:
        raise BurnishError(
            f"{checkpoint.name} pools by {' and '.join(modes)}, which Burnish does not implement. "
            f"It implements one of {listing(_POOLINGS.values())}."
        )
    return _POOLINGS[modes[0]]


def write_embedder(embedder: Embedder, width: int, folder: Path) -> None:
    # sentence-transformers has no sum, and refuses the name.
    mode = embedder.plainest.pooling.replace("first", "cls")
    flags = {"pooling_mode": mode} if mode == "sum" else {flag: mode == name for flag, name in _FLAGS.items()}
    modules = {"": "Router" if embedder.separate else "Transformer", "1_Pooling": "Pooling"}
    modules |= {"2_Normalize": "Normalize"} if embedder.normalise else {}
    encoder = {"max_seq_length": embedder.max_length, "do_lower_case": embedder.lower_case}
    files: dict[str, Any] = {
        _MODULES: [
            {"idx": at, "name": str(at), "path": path, "type": f"{_PACKAGE}.{kind}"}
            for at, (path, kind) in enumerate(modules.items())
        ],
        _ENCODER: encoder,
        "1_Pooling/config.json": {"word_embedding_dimension": width, **flags},
        _MODEL: {
            "prompts": {"query": embedder.query_prefix, "document": embedder.reply_prefix},
            "default_prompt_name": "query" if embedder.query_prefix == embedder.reply_prefix != "" else None,
            "similarity_fn_name" if embedder.scorer in ("cosine", "dot") else "scorer": embedder.scorer,
        },
    }
    if embedder.separate:
        types = dict.fromkeys((".", REPLY), f"{_PACKAGE}.Transformer")
        files[_ROUTER] = {"types": types, "structure": _ROUTES, "parameters": {"default_route": "query"}}
        files[f"{REPLY}/{_ENCODER}"] = encoder
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
