"""Each family, on a small random checkpoint that transformers itself has written."""

import json
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from kvell import ModelError, _native
from kvell.backends.cpu import CpuBackend
from kvell.backends.pytorch.backend import TorchBackend
from kvell.backends.pytorch.device import Device
from kvell.models import load_model
from tests.backends.test_cpu import PAGES, score
from tests.models.test_against_transformers import CPU_DEVICES, assert_scores_like_transformers, errors_of

SIZES = {
    "vocab_size": 320,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_experts_per_tok": 3}
GAINS = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.2, "logits_scaling": 0.6}
WINDOW = {"use_sliding_window": True, "sliding_window": 70}
FAMILIES = {
    "llama": ("llama", {"attention_bias": True}),
    "qwen2": ("qwen2", {}),
    "qwen2, one layer windowed": ("qwen2", WINDOW | {"max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 40}),
    "qwen3, tied with biases": ("qwen3", {"head_dim": 16, "attention_bias": True, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": None}),
    "mistral, window of 5": ("mistral", {"sliding_window": 5}),
    "mistral, window of 300": ("mistral", {"sliding_window": 300}),
    "glm": ("glm", {"head_dim": 24}),
    "glm4": ("glm4", {"head_dim": 24}),
    "granite": ("granite", GAINS | {"attention_bias": True, "mlp_bias": True}),
    "granitemoe": ("granitemoe", GAINS | EXPERTS | {"num_local_experts": 7}),
    "mixtral": ("mixtral", EXPERTS | {"num_local_experts": 4, "sliding_window": 70}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"num_experts": 20, "moe_intermediate_size": 40, "norm_topk_prob": True}),
    "qwen3_moe, one layer plain": (
        "qwen3_moe",
        EXPERTS | WINDOW | {"num_experts": 5, "moe_intermediate_size": 40, "mlp_only_layers": [0]},
    ),
}


def write(name, folder, tokenizer_folder, dtype=torch.float32, sizes=SIZES, **save_options):
    model_type, options = FAMILIES[name]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | options))
    with torch.no_grad():
        for key, weight in model.named_parameters():
            if weight.ndim > 1:
                weight.normal_(0, 1.3 * weight.shape[-1] ** -0.5)
            else:
                weight.normal_("norm" in key, 0.3)
    model.to(dtype).save_pretrained(folder, **save_options)
    for file in tokenizer_folder.glob("tokenizer*"):
        shutil.copy(file, folder)
    return folder


def assert_close(folder):
    if "moe" not in (config := (folder / "config.json").read_text()) and "mixtral" not in config:
        return assert_scores_like_transformers(folder)
    # KV in 16 bits can tip a near tie between experts, and change that one token by much.
    np.testing.assert_array_less(np.quantile(errors_of(folder, CPU_DEVICES), 0.98, axis=1), 0.02)
    return None


@pytest.mark.parametrize("name", FAMILIES)
def test_logprobs_match_transformers(name, tmp_path, tiny_model):
    assert_close(write(name, tmp_path, tiny_model))


@pytest.mark.parametrize("name", ["granitemoe", "mixtral", "qwen3_moe"])
def test_experts_in_the_layout_that_transformers_holds_in_memory(name, tmp_path, tiny_model):
    assert_close(write(name, tmp_path, tiny_model, save_original_format=False))


@pytest.mark.parametrize("quant", ["int8", "int4", "none"])
@pytest.mark.parametrize(
    "name", ["mistral, window of 5", "mistral, window of 300", "glm4", "granitemoe", "qwen3_moe, one layer plain"]
)
def test_chunks_threads_and_kernels_change_no_bit(name, quant, tmp_path, tiny_model):
    program, rng = load_model(write(name, tmp_path, tiny_model)).program, np.random.default_rng(0)
    best = CpuBackend(program, quant, 1)
    wanted = score(best, [600])
    for isa in _native.instruction_sets():
        if (backend := CpuBackend(program, quant, 3, isa)).cpu.fused == best.cpu.fused:
            lengths = rng.permutation([*range(1, 19), 33, 97, 296, 1, 1, 1]).tolist()
            assert score(backend, lengths, rng.permutation(PAGES)) == wanted


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok is 5"),
        ("mixtral", {"num_local_experts": 3}, "has shape"),
        ("qwen2", {"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ("qwen2", {"layer_types": ["full_attention"]}, "a list of 2"),
        ("qwen3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5 is not supported"),
        ("glm4", {"rope_parameters": {"partial_rotary_factor": 0.3}}, "an even number"),
        ("granite", {"hidden_act": "gelu"}, "hidden_act"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(name, change, words, tmp_path, tiny_model):
    config = write(name, tmp_path, tiny_model) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ModelError, match=words):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("name", "change"),
    [("mistral, window of 5", {"sliding_window": 6}), ("granitemoe", {"num_experts_per_tok": 2})]
    + [("granite", {key: 2.0}) for key in GAINS if key != "logits_scaling"],
)
def test_each_option_changes_the_keys_of_pages(name, change, tmp_path, tiny_model):
    config = write(name, tmp_path, tiny_model) / "config.json"
    before = fingerprints(tmp_path)
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert len(before | fingerprints(tmp_path)) == 4


def fingerprints(folder):
    program = load_model(folder).program
    return {CpuBackend(program, "int8", 1).fingerprint, TorchBackend(program, Device(1)).fingerprint}
