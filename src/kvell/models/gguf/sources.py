"""For each kind of architecture, where in a GGUF file the tensors of transformers' usual names come from."""

from __future__ import annotations

from kvell.models.gguf import layouts
from kvell.models.gguf.layouts import cut, mixed_height, untiled, value_heads, value_height
from kvell.models.gguf.weights import Source, Sources

_MATRICES = ("gate", "up", "down")


def _plus_one(norms: dict[str, str]) -> Sources:
    return {usual: [Source(stem, layouts.less_one)] for usual, stem in norms.items()}


def _experts(block: str) -> Sources:
    return {f"{block}.{each}_proj": f"ffn_{each}_exps.weight" for each in (*_MATRICES, "gate_up")}


def _mamba(block: str, groups_key: str) -> Sources:
    return {
        f"{block}.in_proj": "ssm_in",
        f"{block}.conv1d": "ssm_conv1d",
        f"{block}.dt_bias": ["ssm_dt.bias", "ssm_dt"],
        f"{block}.A_log": [Source("ssm_a", layouts.logarithms)],
        f"{block}.D": "ssm_d",
        f"{block}.norm": [Source("ssm_norm", layouts.in_groups(groups_key))],
        f"{block}.out_proj": "ssm_out",
    }


_NORMS = {
    "model.norm": "output_norm",
    "input_layernorm": "attn_norm",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
}
PLAIN: Sources = {
    **_NORMS,
    "model.embed_tokens": "token_embd",
    "lm_head": "output",
    **layouts.projections(),
    "self_attn.o_proj": ["attn_output", "attn_out"],  # here and below, a later spelling is Ollama's
    "post_attention_layernorm": "ffn_norm",
    **{f"mlp.{each}_proj": f"ffn_{each}" for each in _MATRICES},
    "mlp.gate_up_proj": "ffn_up",
    "mlp.gate": "ffn_gate_inp",
    **_experts("mlp.experts"),
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    **{f"mlp.shared_experts.{each}_proj": f"ffn_{each}_shexp" for each in _MATRICES},
    **{name: f"nextn.{name}" for name in ("enorm", "hnorm", "eh_proj")},
    "shared_head.norm": "nextn.shared_head_norm",
}
LLAMA: Sources = {**PLAIN, **layouts.projections(paired=True)}
PHI3: Sources = {**PLAIN, "self_attn.qkv_proj": "attn_qkv"}
GLM4: Sources = {**PLAIN, "post_self_attn_layernorm": "post_attention_norm", "post_mlp_layernorm": "post_ffw_norm"}
GLM4_MOE: Sources = {**PLAIN, "post_attention_layernorm": "post_attention_norm"}
DEEPSEEK: Sources = {
    **PLAIN,
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_b_proj": [Source("attn_k_b", layouts.latent_expansion), "attn_kv_b"],
}
GPT_OSS: Sources = {
    **PLAIN,
    "post_attention_layernorm": ["post_attention_norm", "ffn_norm"],
    "self_attn.sinks": ["attn_sinks.weight", "attn_sinks"],
    "mlp.router": "ffn_gate_inp",
    "mlp.experts.gate_up_proj": [Source("ffn_gate_exps.weight", layouts.alternating)],
    "mlp.experts.gate_up_proj_bias": [Source("ffn_gate_exps.bias", layouts.alternating_biases)],
    "mlp.experts.down_proj": [Source("ffn_down_exps.weight", layouts.inputs_first)],
    "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
}

_GEMMA_NORMS = _NORMS | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
GEMMA3: Sources = {**PLAIN, **_plus_one(_GEMMA_NORMS)}
GEMMA4: Sources = {
    **PLAIN,
    **_GEMMA_NORMS,
    **_experts("experts"),
    "layer_scalar": "layer_output_scale.weight",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": ["ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale"],
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
}

_QWEN_NORMS = _NORMS | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_fc_norm_embedding": "nextn.enorm",
    "pre_fc_norm_hidden": "nextn.hnorm",
    "norm": "nextn.shared_head_norm",
}
QWEN3_NEXT: Sources = {
    **PLAIN,
    **_plus_one(_QWEN_NORMS),
    **layouts.projections(gated=True),
    **_mamba("linear_attn", "linear_num_key_heads"),
    "linear_attn.norm": "ssm_norm",
    "linear_attn.in_proj_qkvz": [Source("attn_qkv", layouts.by_key_head), "ssm_in"],
    "linear_attn.in_proj_ba": "ssm_ba",
    **{f"mlp.shared_expert.{each}_proj": f"ffn_{each}_shexp" for each in _MATRICES},
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "fc": "nextn.eh_proj",
}
QWEN3_5: Sources = {
    **QWEN3_NEXT,
    **{
        f"linear_attn.in_proj_{usual}": [Source(apart, untiled()), Source(fused, untiled(cut(second, *heights)))]
        for usual, apart, fused, second, heights in (
            ("qkv", "attn_qkv", "attn_qkv_gate", False, (mixed_height, value_height)),
            ("z", "attn_gate", "attn_qkv_gate", True, (mixed_height, value_height)),
            ("b", "ssm_beta", "ssm_beta_alpha", False, (value_heads, value_heads)),
            ("a", "ssm_alpha", "ssm_beta_alpha", True, (value_heads, value_heads)),
        )
    },
    "linear_attn.conv1d": [Source("ssm_conv1d", untiled())],
    "linear_attn.dt_bias": [Source(stem, untiled()) for stem in ("ssm_dt.bias", "ssm_dt")],
    "linear_attn.A_log": [Source("ssm_a", untiled(layouts.logarithms))],
    "linear_attn.out_proj": [Source("ssm_out", layouts.untiled_inputs)],
}

GRANITE: Sources = {
    **LLAMA,
    **_mamba("mamba", "mamba_n_groups"),
    "shared_mlp.gate_up_proj": [
        Source(f"ffn_gate{end}", layouts.followed_by(f"ffn_up{end}")) for end in ("_shexp", "")
    ],
    "shared_mlp.down_proj": ["ffn_down_shexp", "ffn_down"],
}
NEMOTRON: Sources = {
    **LLAMA,
    **_mamba("mixer", "n_groups"),
    "post_attention_layernorm": "attn_norm",  # a layer is one block
    "mlp.fc1_latent_proj": ["ffn_latent_down", "ffn_latent_in"],
    "mlp.fc2_latent_proj": ["ffn_latent_up", "ffn_latent_out"],
}
LFM: Sources = {
    **PLAIN,
    "model.norm": ["token_embd_norm", "output_norm"],
    **{f"conv.{name}": f"shortconv.{name}" for name in ("in_proj", "conv", "out_proj")},
    "mlp.expert_bias": "exp_probs_b.bias",
}
