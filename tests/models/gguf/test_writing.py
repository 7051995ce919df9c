"""What a GGUF file holds, as the gguf package reads it back, and what is refused. None of this needs llama.cpp."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
import tokenizers
from tokenizers import AddedToken, normalizers, pre_tokenizers

from burnish.data.tokenizer import Tokenizer
from burnish.errors import BurnishError
from burnish.models.gguf import splitting
from burnish.models.gguf.families import ARCHITECTURES, conversion_of
from burnish.models.gguf.vocabulary import vocabulary_of
from burnish.models.lora import trained_weights
from burnish.models.settings import LoraSettings
from burnish.models.wrappers import WRAPPERS
from burnish.weights import weights_of, with_weights
from tests import tiny
from tests.models.gguf.tiny_models import (
    CONFIGS,
    FULL,
    LLAMA3,
    PLAIN,
    SLIDING,
    SPARE_ROWS,
    YARN,
    as_phi3,
    byte_level,
    described,
    random_model,
    sentencepiece,
    tokenizer_of,
    usual_tokenizer,
    write,
)


def tensors_in(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def numbers_of(tensor):
    return gguf.dequantize(tensor.data, tensor.tensor_type)


def test_every_offered_family_has_a_tiny_model_to_compare_with_llama_cpp():
    assert {name.split()[0] for name in CONFIGS} == set(ARCHITECTURES)


@pytest.mark.parametrize("name", CONFIGS)
def test_each_tensor_has_its_stated_shape_and_a_name_that_its_architecture_knows(name):
    pretrained = described(name)
    conversion = conversion_of(pretrained)
    weights = weights_of(random_model(pretrained))
    (architecture,) = [key for key, value in gguf.MODEL_ARCH_NAMES.items() if value == conversion.architecture]
    kinds = gguf.MODEL_TENSORS[architecture]
    known = {gguf.TENSOR_NAMES[kind].format(bid=index) for kind in kinds for index in range(6)}
    known |= {f"blk.{index}.ffn_{half}_exps" for index in range(2) for half in ("gate", "up")}
    for tensor_name, tensor in conversion.tensors.items():
        assert tensor_name.removesuffix(".weight").removesuffix(".bias").removesuffix(".scale") in known | {
            "rope_freqs"
        }
        assert np.concatenate(list(tensor.blocks(weights))).shape == tensor.shape


@pytest.mark.parametrize(
    ("dtype", "fitting_type", "other_type", "tolerance"),
    [
        ("float32", "F32", "F32", 0),
        ("float16", "F16", "F16", 5e-4),
        ("bfloat16", "BF16", "BF16", 4e-3),
        ("q8_0", "Q8_0", "F16", 5e-3),
    ],
)
def test_matrices_are_rounded_to_the_type_and_vectors_and_routers_are_not(
    dtype, fitting_type, other_type, tolerance, tmp_path
):
    pretrained = described("mixtral")
    model = random_model(pretrained)
    weights = weights_of(model)
    tensors = tensors_in(write(pretrained, model, tmp_path / "model.gguf", dtype))
    expected = {
        "token_embd.weight": (fitting_type, weights["model.embed_tokens.weight"]),
        "blk.1.ffn_up_exps.weight": (fitting_type, weights["model.layers.1.mlp.experts.gate_up_proj"][:, 40:]),
        "blk.1.ffn_down_exps.weight": (other_type, weights["model.layers.1.mlp.experts.down_proj"]),  # Rows of 40.
        "blk.1.ffn_gate_inp.weight": ("F32", weights["model.layers.1.mlp.gate.weight"]),
        "output_norm.weight": ("F32", weights["model.norm.weight"]),
        "output.weight": (fitting_type, weights["lm_head.weight"]),
    }
    for name, (tensor_type, numbers) in expected.items():
        assert tensors[name].tensor_type.name == tensor_type
        np.testing.assert_allclose(numbers_of(tensors[name]), numbers, rtol=0, atol=tolerance)


def test_an_adapter_is_merged_a_block_at_a_time_and_queries_are_reordered_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("burnish.models.tensors.BLOCK_NUMBERS", 3 * 32)
    pretrained = replace(described("llama linear"), lora=LoraSettings(rank=2, alpha=2))
    model = random_model(pretrained)
    name = "model.layers.0.self_attn.q_proj"
    down, up = (value for key, value in sorted(trained_weights(model).items()) if key.startswith(name))
    merged = weights_of(model)[f"{name}.weight"] + up @ down
    written = numbers_of(tensors_in(write(pretrained, model, tmp_path / "model.gguf"))["blk.0.attn_q.weight"])
    order = [8 * head + feature for head in range(4) for feature in (0, 4, 1, 5, 2, 6, 3, 7)]
    np.testing.assert_allclose(written, merged[order], atol=1e-6)


@pytest.mark.parametrize(("wrapper", "name"), [("qwen3_5", "qwen3_5_text"), ("mistral3", "ministral3")])
def test_a_wrapped_text_model_is_written_as_it_would_be_alone(wrapper, name, tmp_path):
    alone = described(name)
    wrapped = replace(alone, family=WRAPPERS[wrapper].around(alone.family))
    first = write(alone, random_model(alone), tmp_path / "alone.gguf")
    second = write(wrapped, random_model(wrapped), tmp_path / "wrapped.gguf")
    assert first.read_bytes() == second.read_bytes()


@pytest.mark.parametrize(
    ("number", "dtype", "complaint"),
    [(np.nan, "q8_0", "not finite"), (7e4, "float16", "float16 ends at"), (1e7, "q8_0", "too large for q8_0")],
)
def test_a_number_that_the_type_cannot_hold_stops_the_export(number, dtype, complaint, tmp_path):
    pretrained = described("llama linear")
    model = random_model(pretrained)
    model = with_weights(model, {"lm_head.weight": np.full_like(weights_of(model)["lm_head.weight"], number)})
    with pytest.raises(BurnishError, match=f"output.weight holds .*{complaint}"):
        write(pretrained, model, tmp_path / "model.gguf", dtype)


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("t5", {}, 'its family is "t5"'),
        ("llama", {"head": "sequence"}, "trained to score a text"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("mistral", {"sliding_window": 255}, "sliding_window"),
        ("mistral", {"rope_parameters": YARN | {"beta_fast": 16}}, "beta_fast"),
        ("mixtral", {"hidden_act": "relu"}, "hidden_act"),
        ("gpt2", {"activation_function": "gelu"}, "activation_function"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("smollm3", {"no_rope_layer_interval": 2}, "no_rope_layers"),
        ("qwen2", {"head_dim": 16}, "head_dim"),
        ("qwen2", {"rope_parameters": LLAMA3}, 'rope_type "llama3"'),
        ("qwen3", {"attention_bias": True}, "no place for model.layers.0.self_attn.q_proj.bias"),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}, "sliding_window"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_5_text", {"linear_value_head_dim": 4}, "linear_value_head_dim"),
        ("qwen3_5_text", {"layer_types": [FULL, "linear_attention", FULL]}, "layer_types"),
        ("lfm2", {"conv_bias": True}, "no place for model.layers.0.conv"),
        ("phi3", {"sliding_window": 100}, "sliding_window"),
        ("olmo3", {"layer_types": [SLIDING, FULL] * 2}, "layer_types"),
        ("olmo3", {"rope_parameters": {FULL: PLAIN, SLIDING: {"rope_theta": 7.0}}}, "rope_theta"),
        ("gemma2", {"query_pre_attn_scalar": 3}, "query_pre_attn_scalar"),
        ("gemma2", {"final_logit_softcapping": None}, "final_logit_softcapping"),
        ("gemma2", {"tie_word_embeddings": False}, "tie_word_embeddings"),
        ("gemma3_text", {"num_hidden_layers": 62}, "query_pre_attn_scalar"),
        ("gemma3_text", {"rope_parameters": {FULL: PLAIN, SLIDING: YARN}}, 'rope_type "yarn"'),
        ("gemma4_text", {"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
    ],
)
def test_what_llama_cpp_would_compute_differently_is_refused_by_name(name, changes, named):
    with pytest.raises(BurnishError, match=f"cannot be written as GGUF: .*{named}"):
        conversion_of(described(name, **changes))


def test_the_file_has_a_token_for_each_row_with_the_template_and_every_end_token(tmp_path):
    pretrained = described("llama")
    fields = gguf.GGUFReader(write(pretrained, random_model(pretrained), tmp_path / "model.gguf", chats=True)).fields

    def entry(key):
        return fields[f"tokenizer.{key}"].contents()

    backend = usual_tokenizer().backend
    tokens = entry("ggml.tokens")
    kinds = [gguf.TokenType(kind).name for kind in entry("ggml.token_type")]
    assert {token: index for index, token in enumerate(tokens[:-SPARE_ROWS])} == backend.get_vocab()
    assert [kinds[tokens.index(token)] for token in ("<s>", "a", "<new>")] == ["CONTROL", "NORMAL", "USER_DEFINED"]
    assert kinds[-SPARE_ROWS:] == ["UNUSED"] * SPARE_ROWS
    # Only the template knows of the second.
    assert [tokens[entry(f"ggml.{role}_token_id")] for role in ("eos", "eot")] == ["</s>", "<|end|>"]
    assert entry("ggml.add_bos_token") is True
    assert entry("chat_template") == tiny.CHAT_TEMPLATE


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (byte_level, "gpt-2"),
        (lambda: byte_level(pre_tokenizers.Digits(individual_digits=True)), "smollm"),
        (lambda: byte_level(splitting.LLAMA3_WORDS, ignore_merges=True), "llama-bpe"),
        (lambda: byte_level(pre_tokenizers.Split(tokenizers.Regex(splitting.LLAMA3_WORDS), "removed", True)), "dbrx"),
    ],
)
def test_a_pre_tokenizer_is_known_by_its_steps(build, name):
    vocabulary = vocabulary_of(tokenizer_of(build()), chats=True)
    assert vocabulary.entries["tokenizer.ggml.pre"] == name
    assert vocabulary.caveats == []


@pytest.mark.parametrize(
    ("prefix", "chats", "adds_space", "has_caveat"),
    [
        ("never", False, False, False),
        ("everywhere", True, True, False),
        ("first", False, True, True),
        ("first", True, False, True),
    ],
)
def test_sentencepiece_gets_the_space_prefix_that_gives_the_prompts_of_training(prefix, chats, adds_space, has_caveat):
    vocabulary = vocabulary_of(tokenizer_of(sentencepiece(prefix)), chats)
    assert vocabulary.entries["tokenizer.ggml.add_space_prefix"] is adds_space
    assert bool(vocabulary.caveats) == has_caveat


def with_stripping_end(backend):
    backend.add_special_tokens([AddedToken("<|end|>", rstrip=True, normalized=False, special=True)])
    return backend


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (lambda: Tokenizer(tokenizers.Tokenizer(tokenizers.models.Unigram()), 0, [0], 1), "is a Unigram"),
        (lambda: tokenizer_of(byte_level(r"\w+|\W")), r"splits text by .*w\+"),
        (lambda: tokenizer_of(byte_level(splitting.QWEN2_WORDS, ignore_merges=True)), "ignore_merges true"),
        (lambda: tokenizer_of(byte_level(normalizer=normalizers.Lowercase())), "normalizer Lowercase"),
        (lambda: tokenizer_of(with_stripping_end(byte_level())), "strips the white space"),
        (lambda: tokenizer_of(byte_level(), end_ids=(0, 1, 2, 3)), "4 end tokens"),
        (lambda: tokenizer_of(sentencepiece("never", byte_fallback=False)), "byte_fallback"),
        (lambda: tokenizer_of(sentencepiece("never", every_merge=False)), "no merge of"),
        # Its chats begin with ordinary text, which gets a space, and text follows a special token, which gets none.
        (lambda: tokenizer_of(sentencepiece("first"), "chat" + tiny.CHAT_TEMPLATE), "spaces that they put"),
    ],
)
def test_a_tokenizer_that_llama_cpp_lacks_is_refused_by_name(build, named):
    with pytest.raises(BurnishError, match=f"cannot be written as GGUF: .*{named}"):
        vocabulary_of(build(), chats=True)


def test_only_a_tokenizer_that_strips_as_phi_3_does_gets_the_name_by_which_llama_cpp_knows_that():
    assert "general.name" not in vocabulary_of(tokenizer_of(sentencepiece("everywhere")), chats=True).entries
    assert (
        vocabulary_of(tokenizer_of(as_phi3(sentencepiece("everywhere"))), chats=True).entries["general.name"] == "phi3"
    )
