"""Each GGUF architecture as a family of ours: its config's keys, and its tensors' sources."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from kvell.models.gguf import options, sources
from kvell.models.gguf.metadata import Metadata
from kvell.models.gguf.options import heads, rope, sigmoid_routing, text_positions, whole_rope, window
from kvell.models.gguf.weights import Sources

# By the config's key: the file's, and perhaps what its absence means. The family's own default never stands in.
Keys = Mapping[str, str | tuple[str, object]]


@dataclass(frozen=True)
class Architecture:
    model_type: str
    sources: Sources
    keys: Keys
    steps: tuple[Callable[[Metadata], None], ...]  # run in this order, after the keys are copied
    fixed: Mapping[str, object] = field(default_factory=dict)  # of the config
    implied: Mapping[str, object] = field(default_factory=dict)  # of the file, where it leaves them out


_SIZES: Keys = {
    "hidden_size": "embedding_length",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
}
_USUAL: Keys = {
    **_SIZES,
    "intermediate_size": "feed_forward_length",
    "num_experts_per_tok": "expert_used_count",
    "hidden_act": "hidden_activation",
}
_WINDOWED: Keys = {**_USUAL, "sliding_window": "attention.sliding_window"}
_EXPERTS: Keys = {"num_experts": "expert_count", "moe_intermediate_size": "expert_feed_forward_length"}
_SIGMOID: Keys = {
    **_USUAL,
    "n_routed_experts": "expert_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "n_shared_experts": ("expert_shared_count", 0),
    "first_k_dense_replace": ("leading_dense_block_count", 0),
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "routed_scaling_factor": "expert_weights_scale",
    "norm_topk_prob": "expert_weights_norm",
}
_LATENT: Keys = {**_SIGMOID, "q_lora_rank": "attention.q_lora_rank", "kv_lora_rank": "attention.kv_lora_rank"}
_GEMMA: Keys = {
    **_SIZES,
    "final_logit_softcapping": "final_logit_softcapping",
    "hidden_activation": "hidden_activation",
}
_GEMMA4: Keys = {
    **_GEMMA,
    **_EXPERTS,
    "top_k_experts": "expert_used_count",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
}
_DELTA: Keys = {
    **_USUAL,
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "full_attention_interval": "full_attention_interval",
}
_DELTA_EXPERTS: Keys = {**_DELTA, **_EXPERTS, "shared_expert_intermediate_size": "expert_shared_feed_forward_length"}
_GRANITE_KEYS: Keys = {
    **_USUAL,
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "num_local_experts": "expert_count",
    "shared_intermediate_size": "expert_shared_feed_forward_length",
    "mamba_d_conv": "ssm.conv_kernel",
    "mamba_d_state": ("ssm.state_size", 1),
    "mamba_n_groups": ("ssm.group_count", 1),
    "mamba_n_heads": ("ssm.time_step_rank", 1),
}
_NEMOTRON_KEYS: Keys = {
    **_SIGMOID,
    "conv_kernel": "ssm.conv_kernel",
    "ssm_state_size": "ssm.state_size",
    "n_groups": "ssm.group_count",
    "mamba_num_heads": "ssm.time_step_rank",
    "moe_shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "moe_latent_size": "moe_latent_size",
}
_LFM: Keys = {**_USUAL, "norm_eps": "attention.layer_norm_rms_epsilon", "conv_L_cache": "shortconv.l_cache"}
_LFM_EXPERTS: Keys = {
    **_LFM,
    **_EXPERTS,
    "num_dense_layers": ("leading_dense_block_count", 0),
    "routed_scaling_factor": "expert_weights_scale",
}

_PLAIN, _DELTA_STEPS = (heads, whole_rope), (heads, rope, text_positions, options.delta_net)
_DEEPSEEK = Architecture("deepseek_v3", sources.DEEPSEEK, _LATENT, (options.latent_attention, sigmoid_routing))
_GRANITE = Architecture("granitemoehybrid", sources.GRANITE, _GRANITE_KEYS, (*_PLAIN, options.granite))
_NEMOTRON = Architecture("nemotron_h", sources.NEMOTRON, _NEMOTRON_KEYS, (heads, sigmoid_routing, options.nemotron))
_GPT_OSS = Architecture(
    "gpt_oss",
    sources.GPT_OSS,
    {**_USUAL, "num_local_experts": "expert_count"},
    (*_PLAIN, window),
    implied={"rope.scaling.type": "yarn", "rope.scaling.yarn_truncate": False},
)

# By `general.architecture`.
ARCHITECTURES = {
    "chatglm": Architecture("glm", sources.PLAIN, _USUAL, (heads, rope)),
    "deepseek2": _DEEPSEEK,
    "gemma3": Architecture(
        "gemma3_text",
        sources.GEMMA3,
        {**_GEMMA, "intermediate_size": "feed_forward_length"},
        (*_PLAIN, window, options.gemma3),
        implied={"rope.freq_base": 1e6, "attention.layer_norm_rms_epsilon": 1e-6},
    ),
    "gemma4": Architecture("gemma4_text", sources.GEMMA4, _GEMMA4, (window, options.gemma4)),
    "glm4": Architecture("glm4", sources.GLM4, _USUAL, (heads, rope)),
    "glm4moe": Architecture(
        "glm4_moe", sources.GLM4_MOE, _SIGMOID, (heads, rope, text_positions, sigmoid_routing, options.glm4_moe)
    ),
    "glm4moelite": _DEEPSEEK,  # Ollama's name
    "gpt-oss": _GPT_OSS,
    "gptoss": replace(_GPT_OSS, implied={**_GPT_OSS.implied, "rope.scaling.original_context_length": 4096}),  # too
    "granite": _GRANITE,
    "granitehybrid": _GRANITE,
    "granitemoe": _GRANITE,
    "lfm2": Architecture("lfm2", sources.LFM, _LFM, (*_PLAIN, options.lfm), {"block_auto_adjust_ff_dim": False}),
    "lfm2moe": Architecture("lfm2_moe", sources.LFM, _LFM_EXPERTS, (*_PLAIN, sigmoid_routing, options.lfm)),
    "llama": Architecture("llama", sources.LLAMA, _WINDOWED, (*_PLAIN, options.mixtral)),
    "mistral3": Architecture("ministral3", sources.LLAMA, _WINDOWED, (*_PLAIN, options.ministral)),
    "nemotron_h": _NEMOTRON,
    "nemotron_h_moe": _NEMOTRON,
    "phi3": Architecture("phi3", sources.PHI3, _WINDOWED, (heads, rope)),
    "qwen2": Architecture("qwen2", sources.PLAIN, _USUAL, _PLAIN),
    "qwen3": Architecture("qwen3", sources.PLAIN, _USUAL, _PLAIN),
    "qwen35": Architecture("qwen3_5_text", sources.QWEN3_5, _DELTA, _DELTA_STEPS),
    "qwen35moe": Architecture("qwen3_5_moe_text", sources.QWEN3_5, _DELTA_EXPERTS, _DELTA_STEPS),
    "qwen3moe": Architecture("qwen3_moe", sources.PLAIN, {**_USUAL, **_EXPERTS}, _PLAIN, {"norm_topk_prob": True}),
    "qwen3next": Architecture("qwen3_next", sources.QWEN3_NEXT, _DELTA_EXPERTS, _DELTA_STEPS),
    "smollm3": Architecture("smollm3", sources.LLAMA, _USUAL, (*_PLAIN, options.smollm3)),
}

# The usual key for each that Ollama's converter, or an early one of llama.cpp, spells otherwise.
SPELLINGS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scale_linear": "rope.scaling.factor",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
