"""Each family, on a small random checkpoint that transformers itself has written."""

import json
import shutil
from copy import deepcopy

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from kvell import ModelError, _native
from kvell.backends.cpu import CpuBackend
from kvell.backends.pytorch.backend import TorchBackend
from kvell.backends.pytorch.device import Device
from kvell.models import load_model
from kvell.program.blocks import Experts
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
ALTERNATING = {"sliding_window": 70, "layer_types": ["sliding_attention", "full_attention"]}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 128}
YARN |= {"mscale": 1.0, "mscale_all_dim": 0.8}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
LONGROPE |= {"short_factor": [1.0, 1.1, 1.2], "long_factor": [1.0, 3.0, 9.0]}
GEMMA = {"head_dim": 16, "sliding_window": 70, "num_hidden_layers": 5, "final_logit_softcapping": 4.0}
GEMMA |= {
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention", "sliding_attention", "full_attention"]
}
GEMMA4 = GEMMA | {"global_head_dim": 24}
PER_LAYER = {"hidden_size_per_layer_input": 20, "vocab_size_per_layer_input": 320}
K_IS_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 40}
SIGMOID = EXPERTS | {"n_routed_experts": 12, "moe_intermediate_size": 40, "first_k_dense_replace": 1}
SIGMOID |= {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.5}
LATENT = SIGMOID | {
    "num_key_value_heads": 6,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 20,
    "qk_rope_head_dim": 10,
    "v_head_dim": 14,
}
DELTA = {"head_dim": 16, "num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2}
DELTA |= {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 40,
}
SHARED = EXPERTS | {"num_experts": 6, "moe_intermediate_size": 40, "shared_expert_intermediate_size": 30}
NEMOTRON = SIGMOID | {"head_dim": 16, "mamba_num_heads": 6, "mamba_head_dim": 20, "n_groups": 2, "ssm_state_size": 24}
NEMOTRON |= {"moe_shared_expert_intermediate_size": 50, "chunk_size": 32, "num_hidden_layers": 5}
GRANITE4 = GAINS | {"mamba_n_heads": 8, "mamba_d_state": 24, "mamba_chunk_size": 32, "shared_intermediate_size": 50}
GRANITE4 |= {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
LFM = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
HYBRIDS = {
    "qwen3_5": ("qwen3_5_text", DELTA | {"attention_bias": True}),
    "qwen3_5_moe": ("qwen3_5_moe_text", DELTA | SHARED),
    "qwen3_next": ("qwen3_next", DELTA | SHARED | {"mlp_only_layers": [0], "linear_conv_kernel_dim": 2}),
    "nemotron_h": ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "ME*-M"}),
    "nemotron_h, latent experts": (
        "nemotron_h",
        NEMOTRON | {"hybrid_override_pattern": "M*EM-", "moe_latent_size": 44, "mlp_bias": True, "use_bias": True},
    ),
    "granitemoehybrid": ("granitemoehybrid", GRANITE4 | EXPERTS | {"num_local_experts": 5}),
    "granitemoehybrid, dense": (
        "granitemoehybrid",
        GRANITE4
        | {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_n_groups": 2, "mamba_conv_bias": False},
    ),
    "lfm2": ("lfm2", LFM | {"conv_bias": True, "block_multiple_of": 16}),
    "lfm2_moe": ("lfm2_moe", LFM | SHARED | {"num_dense_layers": 1, "routed_scaling_factor": 1.5}),
}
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
    "ministral": ("ministral", ALTERNATING | {"head_dim": 16}),
    "ministral3": ("ministral3", {"head_dim": 16, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.3}}),
    "phi3": ("phi3", {"original_max_position_embeddings": 128, "rope_parameters": LONGROPE, "sliding_window": 300}),
    "smollm3": ("smollm3", WINDOW | {"no_rope_layers": [0, 1]}),
    "gemma3": (
        "gemma3_text",
        GEMMA | {"query_pre_attn_scalar": 20, "rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    ),
    "gemma4, shared KV": ("gemma4_text", GEMMA4 | PER_LAYER | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}),
    "gemma4, experts": ("gemma4_text", GEMMA4 | K_IS_V | GEMMA_EXPERTS | {"hidden_size_per_layer_input": 0}),
    "gemma4_unified": ("gemma4_unified_text", GEMMA4 | K_IS_V),
    "gpt_oss": ("gpt_oss", ALTERNATING | EXPERTS | {"head_dim": 16, "num_local_experts": 6, "swiglu_limit": 1.5}),
    "deepseek_v3": (
        "deepseek_v3",
        LATENT | {"q_lora_rank": 50, "n_group": 3, "topk_group": 2, "rope_parameters": YARN},
    ),
    "deepseek_v3, plain queries": (
        "deepseek_v3",
        LATENT | {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True},
    ),
    "glm4_moe_lite": ("glm4_moe_lite", LATENT | {"q_lora_rank": 64}),
    "glm4_moe": ("glm4_moe", SIGMOID | {"head_dim": 24, "use_qk_norm": True, "attention_bias": True}),
    **HYBRIDS,
}


def write(name, folder, tokenizer_folder, dtype=torch.float32, sizes=SIZES, **save_options):
    model_type, options = FAMILIES[name]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **deepcopy(sizes | options)))
    for key, weight in model.state_dict().items():
        if weight.ndim > 1:
            weight.normal_(0, 1.3 * weight.shape[-1] ** -0.5)
        elif key.endswith("A_log"):  # from heads that remember hundreds of tokens to heads that remember one
            weight.copy_(torch.linspace(-5, 1, len(weight)))
        elif model_type.startswith(("qwen3_5", "qwen3_next")) and "linear_attn" not in key:  # norms are 1 + weight
            weight.normal_(0, 0.3)
        elif "k_norm" in key and "gemma4" in model_type:  # nothing else scales its scores
            weight.normal_(0.25, 0.05)
        else:
            weight.normal_(("norm" in key and "gemma3" not in model_type) or "scal" in key, 0.3)
    model.to(dtype).save_pretrained(folder, **save_options)
    for file in tokenizer_folder.glob("tokenizer*"):
        shutil.copy(file, folder)
    return folder


def assert_close(folder):
    if not any(isinstance(block, Experts) for block in load_model(folder).program.leaves):
        return assert_scores_like_transformers(folder)
    # KV in 16 bits can tip a near tie between experts, and change that one token by much.
    np.testing.assert_array_less(np.quantile(errors_of(folder, CPU_DEVICES), 0.98, axis=1), 0.02)
    return None


@pytest.mark.parametrize("name", FAMILIES)
def test_logprobs_match_transformers(name, tmp_path, tiny_model):
    assert_close(write(name, tmp_path, tiny_model))


@pytest.mark.parametrize("name", ["granitemoe", "mixtral", "qwen3_moe", "qwen3_5_moe", "nemotron_h", "lfm2_moe"])
def test_experts_in_the_layout_that_transformers_holds_in_memory(name, tmp_path, tiny_model):
    assert_close(write(name, tmp_path, tiny_model, save_original_format=False))


@pytest.mark.parametrize("quant", ["int8", "int4", "none"])
@pytest.mark.parametrize(
    "name",
    [
        *("mistral, window of 5", "mistral, window of 300", "glm4", "granitemoe", "qwen3_moe, one layer plain"),
        *("ministral3", "gemma4, shared KV", "gemma4, experts", "gpt_oss", "deepseek_v3"),
        *("qwen3_5_moe", "nemotron_h, latent experts", "lfm2"),
    ],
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
