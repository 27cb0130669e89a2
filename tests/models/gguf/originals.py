"""The checkpoints that the files in samples/ were converted from. Their weights depend on nothing but their names."""

import hashlib
from copy import deepcopy

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.models.test_against_transformers import LLAMA3
from tests.models.test_families import GAINS, LONGROPE, YARN

SIZES = {
    "vocab_size": 24,
    "hidden_size": 16,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 3e-4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 5e4}}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 6}
GEMMA = {"head_dim": 8, "sliding_window": 70, "final_logit_softcapping": 4.0}
GEMMA4 = GEMMA | {"global_head_dim": 16, "num_hidden_layers": 4, "hidden_size_per_layer_input": 0}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_attention_heads": 2}
SIGMOID = EXPERTS | {"n_routed_experts": 4, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
SIGMOID |= {"routed_scaling_factor": 1.5, "num_nextn_predict_layers": 0}
LATENT = SIGMOID | {"num_attention_heads": 2, "kv_lora_rank": 32, "q_lora_rank": 12}
LATENT |= {"qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 8}
DELTA = {"head_dim": 8, "layer_types": ["linear_attention", "full_attention"], "num_attention_heads": 2}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 6, "linear_value_head_dim": 4}
SHARED = EXPERTS | {"num_experts": 3, "shared_expert_intermediate_size": 10}
NEMOTRON = SIGMOID | {"head_dim": 8, "mamba_num_heads": 8, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 8}
NEMOTRON |= {"moe_shared_expert_intermediate_size": 10, "num_hidden_layers": 3, "layer_norm_epsilon": 3e-4}
GRANITE4 = GAINS | {"mamba_n_heads": 8, "mamba_d_state": 6, "shared_intermediate_size": 10, "num_experts_per_tok": 2}
GRANITE4 |= {"layer_types": ["linear_attention", "full_attention"]}
LFM = {"layer_types": ["conv", "full_attention"], "norm_eps": 3e-4}

# By the file's name: the `model_type` and its options.
ORIGINALS = {
    "llama": ("llama", ROPE | {"attention_bias": True, "mlp_bias": True, "head_dim": 6}),
    "llama-3": ("llama", {"head_dim": 12, "tie_word_embeddings": True, "rope_scaling": LLAMA3 | {"type": "llama3"}}),
    "llama-fused": ("llama", {"attention_bias": True, "rope_scaling": {"type": "linear", "factor": 3.0}}),
    "mistral": ("mistral", {"sliding_window": None}),
    "mixtral": ("mixtral", {"num_experts_per_tok": 2, "num_local_experts": 3}),
    "mistral3": ("ministral3", {"head_dim": 8, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.3}}),
    "qwen2": ("qwen2", ROPE),
    "qwen3": ("qwen3", {"head_dim": 8, "rope_parameters": YARN | {"mscale": None, "mscale_all_dim": None}}),
    "qwen3moe": ("qwen3_moe", EXPERTS | {"num_experts": 3, "norm_topk_prob": True}),
    "granite": ("granite", GAINS),
    "granitemoe": ("granitemoe", GAINS | {"num_experts_per_tok": 2, "num_local_experts": 3}),
    "smollm3": ("smollm3", {"no_rope_layers": [0, 1]}),
    "chatglm": ("glm", {"head_dim": 8, "num_attention_heads": 2, "rms_norm_eps": 1e-5}),
    "glm4": ("glm4", {"head_dim": 8}),
    "phi3": (
        "phi3",
        {"hidden_size": 24, "num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": 300}
        | {"original_max_position_embeddings": 128, "rope_parameters": LONGROPE},
    ),
    "gemma3": (
        "gemma3_text",
        GEMMA
        | {"num_hidden_layers": 6, "num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 8}
        | {"query_pre_attn_scalar": 8, "rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    ),
    "gemma4": (
        "gemma4_text",
        GEMMA4
        | {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 24}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    "gemma4-experts": (
        "gemma4_text",
        GEMMA4
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 6},
    ),
    "gpt-oss": ("gpt_oss", {"head_dim": 8, "num_local_experts": 3, "num_experts_per_tok": 2, "sliding_window": 70}),
    "deepseek2": (
        "deepseek_v3",
        LATENT | {"n_group": 2, "scoring_func": "sigmoid", "rope_parameters": YARN | {"mscale": 0.8}},
    ),
    "deepseek2-glm": ("glm4_moe_lite", LATENT | {"q_lora_rank": None, "num_nextn_predict_layers": 1}),
    "glm4moe": (
        "glm4_moe",
        SIGMOID | {"head_dim": 8, "use_qk_norm": True, "attention_bias": True, "num_nextn_predict_layers": 1},
    ),
    "qwen35": ("qwen3_5_text", DELTA | {"mtp_num_hidden_layers": 1}),
    "qwen35moe": ("qwen3_5_moe_text", DELTA | SHARED | {"mtp_num_hidden_layers": 1}),
    "qwen35moe-fused": ("qwen3_5_moe_text", DELTA | SHARED | {"mtp_num_hidden_layers": 1}),
    "qwen3next": ("qwen3_next", DELTA | SHARED | {"mtp_num_hidden_layers": 1}),
    "nemotron_h": ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "M*-"}),
    "nemotron_h_moe": ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "ME*", "moe_latent_size": 12}),
    "granitehybrid": ("granitemoehybrid", GRANITE4 | {"num_local_experts": 3}),
    "granitehybrid-dense": ("granitemoehybrid", GRANITE4 | {"num_local_experts": 0, "mamba_n_groups": 2}),
    "granitehybrid-attention": (
        "granitemoehybrid",
        GRANITE4
        | {"num_local_experts": 0, "num_experts_per_tok": 0}
        | {"layer_types": ["full_attention"] * 2, "position_embedding_type": "rope"},
    ),
    "lfm2": ("lfm2", LFM | {"block_multiple_of": 4}),
    "lfm2moe": ("lfm2_moe", LFM | SHARED | {"num_dense_layers": 1}),
}
# Those whose matrices are cut, joined or reordered, again with rows that hold blocks of 32.
_WIDE = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
_WIDE_DELTA = {"linear_value_head_dim": 16}
_SMALL_EXPERTS = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32, "num_experts": 2}
QUANTIZED = {
    "llama-fused": _WIDE | {"num_hidden_layers": 1},
    "gpt-oss": _WIDE | {"num_hidden_layers": 1, "num_local_experts": 2},
    "deepseek2": {"hidden_size": 32, "intermediate_size": 32}
    | {"num_hidden_layers": 1, "qk_nope_head_dim": 32, "v_head_dim": 16, "q_lora_rank": 32},
    "qwen35": _WIDE | _WIDE_DELTA,
    "qwen3next": _WIDE | _WIDE_DELTA | _SMALL_EXPERTS,
    "granitehybrid-dense": _WIDE | {"shared_intermediate_size": 32},
}
_QWEN_HEAD = "mtp.layers.0", "mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"
_GLM_HEAD = "model.layers.2", *(f"model.layers.2.{name}" for name in ("eh_proj", "enorm", "hnorm", "shared_head.norm"))


def write_original(name, folder, **changes):
    model_type, options = ORIGINALS[name]
    options = SIZES | options | changes
    AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **deepcopy(options))).save_pretrained(folder)
    shapes = {key: weight.shape for key, weight in load_file(folder / "model.safetensors").items()}
    if options.get("mtp_num_hidden_layers") or options.get("num_nextn_predict_layers"):  # transformers saves no head
        stack, join, *norms = _QWEN_HEAD if "qwen" in name else _GLM_HEAD
        shapes |= {key.replace("model.layers.1", stack): shapes[key] for key in shapes if "layers.1." in key}
        width = options["hidden_size"]
        shapes |= {f"{join}.weight": (width, 2 * width)} | {f"{norm}.weight": (width,) for norm in norms}
    save_file({key: _values(key, shape) for key, shape in shapes.items()}, folder / "model.safetensors")
    return folder


def _values(key, shape):
    """Multiples of a power of two, which float16 holds. Not from a library's generator, whose stream may change."""
    numbers = np.frombuffer(hashlib.shake_128(key.encode()).digest(int(np.prod(shape))), np.int8).reshape(shape)
    around = len(shape) == 1 and ("norm" in key or "scal" in key)
    return torch.tensor(numbers / np.float32(256) + around, dtype=torch.float32)
