"""A tiny model of each family that GGUF is offered for, and a tiny tokenizer of each kind."""

import os
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import tokenizers
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers, processors, trainers

from burnish.data.chat_template import ChatTemplate
from burnish.data.tokenizer import Tokenizer
from burnish.hub import Checkpoint
from burnish.models.family import Config
from burnish.models.gguf.families import conversion_of
from burnish.models.gguf.vocabulary import vocabulary_of
from burnish.models.gguf.writer import write_gguf
from burnish.models.loading import FAMILIES, Pretrained
from burnish.weights import declared, with_weights
from tests import tiny
from tests.models.awkward import awkward_strings

FULL, SLIDING = "full_attention", "sliding_attention"
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "num_hidden_layers": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 0.01,
}
WIDE_HEADS = {"head_dim": 16}
BIASES = {"attention_bias": True, "mlp_bias": True}
TIED = {"tie_word_embeddings": True}
PLAIN = {"rope_type": "default", "rope_theta": 50.0}
LINEAR = PLAIN | {"rope_type": "linear", "factor": 2.0}
YARN = PLAIN | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = PLAIN | {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 32}
LONG_ROPE = PLAIN | {"rope_type": "longrope", "short_factor": [1.0, 1.5, 3.0], "long_factor": [2.0, 4.0, 9.0]}
GEMMA = WIDE_HEADS | {"sliding_window": 5, "final_logit_softcapping": 4.0}
GEMMA4 = GEMMA | {"global_head_dim": 32, "vocab_size_per_layer_input": 0}

# A name is the family's, with what tells its rows apart after a space. Each option is off its default in some row.
CONFIGS = {
    "gpt2": {"n_embd": 32, "n_head": 4, "n_layer": 2, "n_inner": 40, "n_positions": 256},
    "llama": WIDE_HEADS | BIASES | TIED | {"rope_parameters": LLAMA3},
    "llama linear": {"rope_parameters": LINEAR},
    "mistral": {"sliding_window": None, "rope_parameters": YARN | {"attention_factor": 1.5}},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "ministral3": WIDE_HEADS
    | {
        "rope_parameters": YARN
        | {"original_max_position_embeddings": 16, "factor": 16.0}
        | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5}
    },
    "granite": BIASES
    | {"embedding_multiplier": 3, "logits_scaling": 2.0, "residual_multiplier": 0.4, "attention_multiplier": 0.2}
    | {"rope_parameters": LLAMA3},
    "smollm3": {"num_hidden_layers": 5, "rope_parameters": YARN},
    "qwen2": TIED | {"rope_parameters": YARN},
    "qwen3": WIDE_HEADS | {"rope_parameters": LINEAR},
    "qwen3_moe": WIDE_HEADS
    | TIED
    | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 20, "norm_topk_prob": True},
    "qwen3_5_text": {"head_dim": 32, "num_hidden_layers": 3, "full_attention_interval": 2}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_conv_kernel_dim": 3}
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "rope_parameters": YARN},
    "lfm2": {"num_hidden_layers": 3, "full_attn_idxs": [1], "block_multiple_of": 8, "conv_L_cache": 4}
    | {"tie_word_embeddings": False, "rope_parameters": YARN},
    "phi3": {"sliding_window": 256},
    "phi3 longrope": TIED
    | {"original_max_position_embeddings": 64, "partial_rotary_factor": 0.75, "rope_parameters": LONG_ROPE},
    "olmo3": TIED | {"num_hidden_layers": 4, "sliding_window": 5, "rope_parameters": {FULL: YARN, SLIDING: PLAIN}},
    "gemma2": GEMMA | {"query_pre_attn_scalar": 16, "attn_logit_softcapping": 1.5, "rope_parameters": PLAIN},
    "gemma3_text": GEMMA
    | {"query_pre_attn_scalar": 16, "num_hidden_layers": 6, "tie_word_embeddings": False}
    | {"rope_parameters": {FULL: LINEAR, SLIDING: PLAIN | {"rope_theta": 7.0}}},
    "gemma4_text": GEMMA4
    | {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
    | {"use_double_wide_mlp": True, "hidden_size_per_layer_input": 8},
    "gemma4_text experts": GEMMA4
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 12}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
    | {"final_logit_softcapping": None},
}

SPECIAL = ["<s>", "</s>", "<|turn|>", "<|end|>"]
SPARE_ROWS = 3
# Tokens that span every kind of character let a wrong split of words show in the ids.
_TEXTS = [*tiny.CORPUS, *awkward_strings(60)]


def byte_level(*splitters, ignore_merges=False, normalizer=None):
    """With no splitter, it has GPT-2's own."""
    backend = tokenizers.Tokenizer(models.BPE(ignore_merges=ignore_merges))
    backend.normalizer = normalizer
    steps = [pre_tokenizers.Split(Regex(each), "isolated") if isinstance(each, str) else each for each in splitters]
    has_pattern = any(isinstance(step, pre_tokenizers.Split) for step in steps)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=900, special_tokens=SPECIAL, initial_alphabet=alphabet, max_token_length=8, show_progress=False
    )
    backend.train_from_iterator(_TEXTS, trainer)
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not has_pattern)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, as_bytes])
    return backend


def sentencepiece(prefix, every_merge=True, byte_fallback=True):
    """As Transformers converts one: each way to join two pieces into a third is a merge, in the order of the third."""
    learner = tokenizers.Tokenizer(models.BPE())
    texts = [text.replace(" ", "▁") for text in _TEXTS]
    # Left to choose the alphabet, the trainer breaks ties at random.
    alphabet = [letter for letter, _ in Counter("".join(texts)).most_common(60)]
    trainer = trainers.BpeTrainer(
        vocab_size=400, initial_alphabet=alphabet, limit_alphabet=len(alphabet), max_token_length=6, show_progress=False
    )
    learner.train_from_iterator(texts, trainer)
    learnt = sorted(learner.get_vocab(), key=learner.token_to_id)
    # llama.cpp would join "<" and a piece such as "0x41>" into the token of that byte.
    pieces = [piece for piece in learnt if not set(piece) & set("\x00<>")]
    merges = []
    for piece in pieces:
        splits = [(piece[:cut], piece[cut:]) for cut in range(1, len(piece))]
        known = [pair for pair in splits if pair[0] in pieces and pair[1] in pieces]
        merges += known if every_merge else known[:1]
    tokens = [*SPECIAL, "<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=byte_fallback))
    backend.add_special_tokens([AddedToken(token, normalized=False) for token in [*SPECIAL, "<unk>"]])
    marks_spaces = normalizers.Replace(" ", "▁")
    if prefix == "everywhere":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), marks_spaces])
    elif prefix == "never":
        backend.normalizer = marks_spaces
        backend.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace("▁", prefix, split=False)
    return backend


def as_phi3(backend):
    """Its added tokens take the white space after them, but for three."""
    stripping = [AddedToken(token, rstrip=True, normalized=False, special=True) for token in SPECIAL[1:]]
    backend.add_special_tokens([*stripping, AddedToken("<|endoftext|>", normalized=False, special=True)])
    return backend


def tokenizer_of(backend, template=tiny.CHAT_TEMPLATE, end_ids=(1,)):
    """It has a start token, a token that the user added, and rows that no token uses."""
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.add_tokens([AddedToken("<new>", normalized=False)])
    chat_template = ChatTemplate(template, {"bos_token": "<s>", "eos_token": "</s>", "sep_token": "<|turn|>"})
    return Tokenizer(backend, 0, end_ids, backend.get_vocab_size() + SPARE_ROWS, chat_template)


@cache
def usual_tokenizer():
    return tokenizer_of(byte_level())


def described(name, tokenizer=None, head="generation", **changes):
    """It has no files, so nothing can read a weight from it."""
    tokenizer = tokenizer or usual_tokenizer()
    model_type = name.split()[0]
    sizes = {} if model_type == "gpt2" else SIZES
    fixed = {"model_type": model_type, "vocab_size": tokenizer.vocabulary_rows}
    config = Config(name, fixed | sizes | CONFIGS.get(name, {}) | changes)
    checkpoint = Checkpoint(name, Path(os.devnull))
    return Pretrained(checkpoint, config, FAMILIES[model_type], head, tokenizer, checkpoint)


def random_model(pretrained):
    """Gains and biases are random too, so that one in the wrong place shows."""
    random = np.random.default_rng(0)
    values = {}
    for weight in declared(pretrained.shapes):
        mean = 1 if weight.init == "ones" else 0
        values[weight.name] = random.normal(mean, 0.2, weight.value.shape).astype(np.float32)
    return with_weights(pretrained.shapes, values)


def write(pretrained, model, path, dtype="float32", chats=False):
    write_gguf(path, conversion_of(pretrained), vocabulary_of(pretrained.tokenizer, chats), model, dtype)
    return path
