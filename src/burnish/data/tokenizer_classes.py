"""Builds a checkpoint's tokenizer as `AutoTokenizer` of Transformers 5 does.

Transformers reads tokenizer.json as it stands only for its generic class. Every other class takes the vocabulary from
that file, or from the older ones, and builds the steps round it anew from tokenizer_config.json. Each function here
does what one class does, and `_CLASSES` lists them.
"""

import json
import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from burnish.data.tokenizer_files import TOKENIZER_JSON, TokenizerOptions
from burnish.errors import BurnishError
from burnish.hub import CONFIG, Checkpoint

logger = logging.getLogger(__name__)

GENERIC_CLASS = "PreTrainedTokenizerFast"
"""The class that reads tokenizer.json as it stands, by the name that Transformers 4 and 5 both know."""
LLAMA_CLASS = "LlamaTokenizer"
GEMMA_CLASS = "GemmaTokenizer"

_GENERIC_NAMES = ("PreTrainedTokenizer", "TokenizersBackend", "PythonBackend", "BloomTokenizer")
_BYTE_LEVEL_BPE = "byte-level BPE"
_SPACE = "▁"
QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Qwen3.5 keeps combining marks with their letters.
QWEN3_5_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def build_backend(checkpoint: Checkpoint) -> tuple[Tokenizer, TokenizerOptions]:
    """The tokenizer, and its options with the name and the defaults of the class that has built it."""
    options = TokenizerOptions.read(checkpoint)
    config = checkpoint.json(CONFIG)
    model_type = config.get("model_type")
    stated_name = options.get("tokenizer_class") or config.get("tokenizer_class")
    asked_name = stated_name or _CLASS_OF_FAMILY.get(model_type, GENERIC_CLASS)

    if path := checkpoint.file(TOKENIZER_JSON):
        stored = Tokenizer.from_file(str(path))
        fallback_name = GENERIC_CLASS
        # The file's own post-processor decides, whatever these say.
        options = options.with_entries({"add_bos_token": False, "add_eos_token": False})
    else:
        stored, fallback_name = _read_bare_vocabulary(checkpoint)
    kind = _kind_of(stored)

    name = _class_in_transformers(asked_name, model_type, kind)
    asked_class = _CLASSES.get(name)
    if asked_class is None or asked_class.kind != kind:
        if name not in (GENERIC_CLASS, fallback_name):
            _warn_of_other_class(checkpoint, name, kind, fallback_name)
        name = fallback_name

    if name == GENERIC_CLASS:
        options = options.with_defaults(_tokens_at_hand(stored, asked_class))
        options.add_tokens(stored, stored.get_added_tokens_decoder())
        backend = stored
    else:
        options = options.with_defaults(_CLASSES[name].tokens)
        backend = _CLASSES[name].build(stored, options)
    backend.encode_special_tokens = bool(options.get("split_special_tokens"))

    is_as_asked = name == asked_name.removesuffix("Fast")
    return backend, options.with_entries({"tokenizer_class": stated_name if is_as_asked else name})


def _class_in_transformers(asked_name: str, model_type: str | None, kind: str) -> str:
    """Transformers distrusts the class that some checkpoints ask for, since many were published with a wrong one."""
    name = asked_name.removesuffix("Fast")
    if model_type in _IMPOSED_CLASS:
        return _IMPOSED_CLASS[model_type]
    if name in _GENERIC_NAMES or (name == LLAMA_CLASS and kind == _BYTE_LEVEL_BPE):
        return GENERIC_CLASS
    return name


def _warn_of_other_class(checkpoint: Checkpoint, name: str, kind: str, fallback_name: str) -> None:
    reason = f"is not meant for a {kind} vocabulary" if name in _CLASSES else "Burnish does not implement"
    logger.warning(
        "%s: Transformers builds its tokenizer as a %s, which %s, so its ids may differ. "
        'Burnish reads it as a %s. If that is right, make it the "tokenizer_class" in tokenizer_config.json.',
        checkpoint.name,
        name,
        reason,
        fallback_name,
    )


def _read_bare_vocabulary(checkpoint: Checkpoint) -> tuple[Tokenizer, str]:
    """Reads the files that came before tokenizer.json. Also gives the usual class for them."""
    if vocabulary := checkpoint.file("vocab.txt"):
        return Tokenizer(models.WordPiece.from_file(str(vocabulary))), "BertTokenizer"
    if (vocabulary := checkpoint.file("vocab.json")) and (merges := checkpoint.file("merges.txt")):
        stored = Tokenizer(models.BPE.from_file(str(vocabulary), str(merges)))
        stored.decoder = decoders.ByteLevel()
        return stored, "GPT2Tokenizer"
    raise BurnishError(
        f"{checkpoint.name} has no tokenizer: it needs {TOKENIZER_JSON}, vocab.txt, or vocab.json with merges.txt."
    )


def _kind_of(stored: Tokenizer) -> str:
    if isinstance(stored.model, models.BPE) and "ByteLevel" in repr((stored.pre_tokenizer, stored.decoder)):
        return _BYTE_LEVEL_BPE
    return type(stored.model).__name__


def _tokens_at_hand(stored: Tokenizer, asked_class: "_Class | None") -> dict[str, str]:
    """The generic class has no special tokens of its own, so it keeps those that the file is known to have."""
    tokens = {} if asked_class is None else dict(asked_class.tokens)
    if stored.padding is not None:
        tokens["pad_token"] = stored.padding["pad_token"]
    added = {token.content for token in stored.get_added_tokens_decoder().values()}
    return {role: token for role, token in tokens.items() if token in added}


# WordPiece


def _bert(stored: Tokenizer, options: TokenizerOptions) -> Tokenizer:
    backend = _word_piece(stored, options)
    cls, sep = _numbered(backend, options, "cls_token", "sep_token")
    backend.post_processor = processors.BertProcessing(sep, cls)
    return backend


def _mpnet(stored: Tokenizer, options: TokenizerOptions) -> Tokenizer:
    mask = options.get("mask_token")
    if isinstance(mask, str):  # It takes the space before it.
        options = options.with_entries({"mask_token": {"content": mask, "lstrip": True}})
    backend = _word_piece(stored, options)
    cls, sep = _numbered(backend, options, "cls_token", "sep_token")
    backend.post_processor = processors.RobertaProcessing(sep, cls, trim_offsets=True, add_prefix_space=False)
    return backend


def _word_piece(stored: Tokenizer, options: TokenizerOptions) -> Tokenizer:
    model = stored.model
    model.unk_token = options.named_tokens["unk_token"]
    model.continuing_subword_prefix = "##"
    model.max_input_chars_per_word = 100
    backend = Tokenizer(model)
    backend.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=options.get("tokenize_chinese_chars", True),
        strip_accents=options.get("strip_accents"),
        lowercase=options.get("do_lower_case", True),
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    options.add_tokens(backend, stored.get_added_tokens_decoder())
    return backend


# BPE


def _gpt2(stored: Tokenizer, options: TokenizerOptions) -> Tokenizer:
    backend = Tokenizer(_plain_bpe(stored))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(options.get("add_prefix_space")))
    backend.decoder = decoders.ByteLevel()
    options.add_tokens(backend, stored.get_added_tokens_decoder())
    backend.post_processor = stored.post_processor or _start_and_end(backend, options)
    return backend


def _roberta(stored: Tokenizer, options: TokenizerOptions) -> Tokenizer:
    backend = _gpt2(stored, options)
    cls, sep = _numbered(backend, options, "cls_token", "sep_token")
    backend.post_processor = processors.RobertaProcessing(
        sep, cls, trim_offsets=options.get("trim_offsets", True), add_prefix_space=bool(options.get("add_prefix_space"))
    )
    return backend


def _qwen2(stored: Tokenizer, options: TokenizerOptions) -> Tokenizer:
    backend = _qwen(stored, options, QWEN2_WORDS)
    # This class alone resets the flags of its special tokens.
    backend.add_tokens([AddedToken(token, special=True) for token in options.special_tokens])
    return backend


def _qwen3_5(stored: Tokenizer, options: TokenizerOptions) -> Tokenizer:
    return _qwen(stored, options, QWEN3_5_WORDS)


def _qwen(stored: Tokenizer, options: TokenizerOptions, word_pattern: str) -> Tokenizer:
    backend = Tokenizer(_plain_bpe(stored))
    backend.normalizer = normalizers.NFC()
    words = pre_tokenizers.Split(Regex(word_pattern), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(options.get("add_prefix_space")), use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    backend.decoder = decoders.ByteLevel()
    options.add_tokens(backend, stored.get_added_tokens_decoder())
    backend.post_processor = stored.post_processor or _start_and_end(backend, options)
    return backend


def _llama(stored: Tokenizer, options: TokenizerOptions) -> Tokenizer:
    model = _plain_bpe(stored)
    model.byte_fallback = True
    model.fuse_unk = True
    backend = Tokenizer(model)

    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    prepend_scheme = "never"
    if options.get("add_prefix_space") is not False:
        # The legacy way also puts a space after each special token.
        prepend_scheme = "always" if options.get("legacy") else "first"
        decoding.append(decoders.Strip(" ", left=1))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme, split=False)
    backend.decoder = decoders.Sequence(decoding)

    options.add_tokens(backend, stored.get_added_tokens_decoder())
    backend.post_processor = stored.post_processor or _start_and_end(backend, options)
    return backend


def _gemma(stored: Tokenizer, options: TokenizerOptions) -> Tokenizer:
    model = _plain_bpe(stored)
    model.unk_token = options.named_tokens.get("unk_token")
    model.byte_fallback = True
    model.fuse_unk = True
    backend = Tokenizer(model)
    backend.normalizer = normalizers.Replace(" ", _SPACE)
    backend.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    backend.decoder = decoders.Sequence([decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()])
    options.add_tokens(backend, stored.get_added_tokens_decoder())
    backend.post_processor = stored.post_processor or _start_and_end(backend, options)
    return backend


def _plain_bpe(stored: Tokenizer) -> models.BPE:
    """The vocabulary and the merges, without the options that the file gives them."""
    model = stored.model
    model.dropout = None
    model.unk_token = None
    model.continuing_subword_prefix = ""
    model.end_of_word_suffix = ""
    model.fuse_unk = False
    model.byte_fallback = False
    model.ignore_merges = False
    return model


def _start_and_end(backend: Tokenizer, options: TokenizerOptions) -> processors.PostProcessor | None:
    """Puts round each text the tokens that add_bos_token and add_eos_token ask for."""
    roles = [role for role in ("bos_token", "eos_token") if options.get(f"add_{role}") and options.get(role)]
    if not roles:
        return None
    tokens = options.named_tokens
    before = [tokens["bos_token"]] if "bos_token" in roles else []
    after = [tokens["eos_token"]] if "eos_token" in roles else []
    first = [*before, "$A", *after]
    second = [f"{piece}:1" for piece in (*before, "$B", *after)]
    return processors.TemplateProcessing(first, first + second, _numbered(backend, options, *roles))


# Unigram


def _t5(stored: Tokenizer, options: TokenizerOptions) -> Tokenizer:
    sentinels = [f"<extra_id_{index}>" for index in range(options.get("extra_ids", 100))]
    options = options.with_defaults({"additional_special_tokens": sentinels})
    backend = _unigram(stored, options, unknown_id=2, prepend_scheme="always")
    ((_, end_id),) = _numbered(backend, options, "eos_token")
    backend.post_processor = processors.TemplateProcessing("$A </s>", "$A </s> $B </s>", [("</s>", end_id)])
    return backend


def _xlm_roberta(stored: Tokenizer, options: TokenizerOptions) -> Tokenizer:
    prepend_scheme = "always" if options.get("add_prefix_space", True) else "never"
    backend = _unigram(stored, options, unknown_id=3, prepend_scheme=prepend_scheme)
    numbered = _numbered(backend, options, "bos_token", "eos_token")
    (start, _), (end, _) = numbered
    single = [start, "$A", end]
    backend.post_processor = processors.TemplateProcessing(single, [*single, end, "$B", end], numbered)
    return backend


def _unigram(stored: Tokenizer, options: TokenizerOptions, unknown_id: int, prepend_scheme: str) -> Tokenizer:
    scored_pieces = json.loads(stored.model.__getstate__())["vocab"]  # It does not show them in Python.
    backend = Tokenizer(models.Unigram(list(map(tuple, scored_pieces)), unknown_id, byte_fallback=False))
    # Of the file's normalizers, only SentencePiece's table of characters is kept.
    steps: Any = stored.normalizer if isinstance(stored.normalizer, normalizers.Sequence) else [stored.normalizer]
    backend.normalizer = next((step for step in steps if isinstance(step, normalizers.Precompiled)), None)
    marks_spaces = pre_tokenizers.Metaspace(_SPACE, prepend_scheme)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), marks_spaces])
    backend.decoder = decoders.Metaspace(_SPACE, prepend_scheme)
    options.add_tokens(backend, stored.get_added_tokens_decoder())
    return backend


def _numbered(backend: Tokenizer, options: TokenizerOptions, *roles: str) -> list[tuple[str, Any]]:
    """The token of each role with its id, as post-processors take them."""
    tokens = [options.named_tokens[role] for role in roles]
    return [(token, backend.token_to_id(token)) for token in tokens]


class _Class(NamedTuple):
    build: Callable[[Tokenizer, TokenizerOptions], Tokenizer]
    kind: str
    """The kind of vocabulary that it is meant for."""
    tokens: Mapping[str, str]
    """Its special tokens, for the roles that a checkpoint leaves out."""


_BERT_TOKENS = {
    "unk_token": "[UNK]",
    "sep_token": "[SEP]",
    "pad_token": "[PAD]",
    "cls_token": "[CLS]",
    "mask_token": "[MASK]",
}
_ROBERTA_TOKENS = {
    "bos_token": "<s>",
    "eos_token": "</s>",
    "unk_token": "<unk>",
    "sep_token": "</s>",
    "pad_token": "<pad>",
    "cls_token": "<s>",
    "mask_token": "<mask>",
}
_GPT2_TOKENS = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
_QWEN2_TOKENS = dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>")
_GEMMA_TOKENS = {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")}

_CLASSES = {
    "BertTokenizer": _Class(_bert, "WordPiece", _BERT_TOKENS),
    "DistilBertTokenizer": _Class(_bert, "WordPiece", _BERT_TOKENS),
    "MPNetTokenizer": _Class(_mpnet, "WordPiece", _ROBERTA_TOKENS | {"unk_token": "[UNK]"}),
    "GPT2Tokenizer": _Class(_gpt2, _BYTE_LEVEL_BPE, _GPT2_TOKENS),
    "RobertaTokenizer": _Class(_roberta, _BYTE_LEVEL_BPE, _ROBERTA_TOKENS),
    "BartTokenizer": _Class(_roberta, _BYTE_LEVEL_BPE, _ROBERTA_TOKENS),
    "Qwen2Tokenizer": _Class(_qwen2, _BYTE_LEVEL_BPE, _QWEN2_TOKENS),
    "Qwen3_5Tokenizer": _Class(_qwen3_5, _BYTE_LEVEL_BPE, _QWEN2_TOKENS),
    GEMMA_CLASS: _Class(_gemma, "BPE", _GEMMA_TOKENS),
    LLAMA_CLASS: _Class(_llama, "BPE", {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}),
    "T5Tokenizer": _Class(_t5, "Unigram", {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}),
    "XLMRobertaTokenizer": _Class(_xlm_roberta, "Unigram", _ROBERTA_TOKENS),
}

_CLASS_OF_FAMILY = {
    "bert": "BertTokenizer",
    "distilbert": "DistilBertTokenizer",
    "mpnet": "MPNetTokenizer",
    "gpt2": "GPT2Tokenizer",
    "roberta": "RobertaTokenizer",
    "qwen2": "Qwen2Tokenizer",
    "qwen3": "Qwen2Tokenizer",
    "qwen3_moe": "Qwen2Tokenizer",
    **dict.fromkeys(("qwen3_5", "qwen3_5_text"), "Qwen3_5Tokenizer"),
    **dict.fromkeys(("gemma2", "gemma3", "gemma3_text"), GEMMA_CLASS),
    "t5": "T5Tokenizer",
    "bart": "BartTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
}
"""For a checkpoint that names no class, by its `model_type`. Any other family has the generic one."""

_IMPOSED_CLASS: dict[str | None, str] = {
    "qwen2": "Qwen2Tokenizer",
    "qwen3_5": "Qwen3_5Tokenizer",
    **dict.fromkeys(("mistral", "mistral3", "ministral3", "mixtral"), GENERIC_CLASS),
    **dict.fromkeys(("phi3", "granite", "olmo3", "modernbert"), GENERIC_CLASS),
}
"""The families that have one class, whichever their checkpoints name."""
