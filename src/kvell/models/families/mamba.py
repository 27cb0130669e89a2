"""Nemotron-H and Granite 4: Mamba2 in most layers, and attention in a few."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from kvell.models.experts import Mixture
from kvell.models.families.llama import biases, with_multipliers
from kvell.models.parts import MOST_LAYERS, Heads, Layer, Parts
from kvell.models.recurrent import RecurrentHeads, mamba2
from kvell.program.blocks import NO_ROPE, Block, Parallel, Program

NEMOTRON_DEFAULTS = {
    "num_hidden_layers": 1,  # the list of layers wins
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 4096,
    "ssm_state_size": 128,
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "n_groups": 8,
    "conv_kernel": 4,
    "use_conv_bias": True,
    "norm_topk_prob": True,
}
GRANITE_DEFAULTS = {
    "mamba_n_heads": 128,
    "mamba_n_groups": 1,
    "mamba_d_state": 256,
    "mamba_d_conv": 4,
    "mamba_conv_bias": True,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}
# By their names in a list, and in Nemotron's pattern.
_KINDS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "moe": "E", "mlp": "-"}
_NEMOTRON_SPELLINGS = {
    "embed_tokens": "embeddings",
    "model.norm": "model.norm_f",
    **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), "norm"),
    **dict.fromkeys((".self_attn.", ".mlp."), ".mixer."),
}
_NEMOTRON_ALIASES = {"mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel", "mamba_conv_bias": "use_conv_bias"}
_NEMOTRON_ALIASES |= {"mamba_dt_limit": "time_step_limit"}
_GRANITE_SPELLINGS = {
    "shared_mlp.gate_up_proj": "shared_mlp.input_linear",
    "shared_mlp.down_proj": "shared_mlp.output_linear",
}


def nemotron_h(parts: Parts) -> Program:
    """A layer is one block."""
    aliases = {key: parts.config.values[alias] for alias, key in _NEMOTRON_ALIASES.items() if alias in parts.config}
    config = parts.config = parts.config.with_values(**aliases)
    parts.weights.spellings, parts.norm_eps = _NEMOTRON_SPELLINGS, config.positive("layer_norm_epsilon", 1e-5)
    for key, usual in (("mamba_hidden_act", "silu"), ("mlp_hidden_act", "relu2")):
        if config.text(key, usual) != usual:
            raise config.unsupported(key, f"{key} {usual}")
    heads = RecurrentHeads.of(config, "mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size")
    with_biases = config.flag("use_bias", False), config.flag("use_conv_bias", False)
    blocks: dict[str, Callable[[Layer], Block]] = {
        "M": lambda layer: mamba2(layer, "mixer", heads, "conv_kernel", *with_biases),
        "*": lambda layer: layer.attention(Heads.of(config), NO_ROPE),
        "E": _nemotron_experts,
        "-": lambda layer: layer.mlp(gated=False, bias=config.flag("mlp_bias", False)),
    }
    pattern = _nemotron_pattern(parts)
    parts.layers = [Layer(parts, number) for number in range(len(pattern))]
    return parts.program(blocks[kind](layer) for layer, kind in zip(parts.layers, pattern, strict=True))


def _nemotron_pattern(parts: Parts) -> str:
    def is_known(kinds: object) -> bool:
        names = [*_KINDS.values()] if isinstance(kinds, str) else [*_KINDS]
        return isinstance(kinds, str | list) and len(kinds) <= MOST_LAYERS and all(kind in names for kind in kinds)

    key = next((key for key in ("layers_block_type", "layer_types") if key in parts.config), "hybrid_override_pattern")
    kinds = parts.config.get(
        key, None, is_known, "each layer's kind: Mamba2 (M), attention (*), experts (E) or MLP (-)"
    )
    return "".join(_KINDS.get(kind, kind) for kind in kinds)


def _nemotron_experts(layer: Layer) -> Block:
    config, bias = layer.parts.config, layer.parts.config.flag("mlp_bias", False)
    latent = config.count("moe_latent_size", 0, minimum=0)
    mixture = replace(Mixture.of(config, "n_routed_experts", "moe_intermediate_size"), gated=False, inputs=latent)
    sigmoid_bias = layer.vector("mlp.gate.e_score_correction_bias", mixture.count)
    routed = mixture.experts(layer, sigmoid_bias=sigmoid_bias, **mixture.sigmoid_routing(config))
    if latent:
        narrow = layer.linear("mlp.fc1_latent_proj", latent, bias=bias)
        routed = replace(routed, narrow=narrow, widen=layer.result("mlp.fc2_latent_proj", latent, bias))
    size = config.count("moe_shared_expert_intermediate_size", 7688)
    return Parallel((routed, layer.mlp(size, name="mlp.shared_experts", gated=False, bias=bias)))


def granite_hybrid(parts: Parts) -> Program:
    config, shape, parts.weights.spellings = parts.config, Heads.of(parts.config), _GRANITE_SPELLINGS
    if config.values.get("mamba_d_head") in (None, "auto"):
        config = config.with_values(
            mamba_d_head=config.count("mamba_expand", 2) * parts.hidden // config.count("mamba_n_heads")
        )
    heads = RecurrentHeads.of(config, "mamba_n_heads", "mamba_d_head", "mamba_n_groups", "mamba_d_state")
    with_biases = config.flag("mamba_proj_bias", False), config.flag("mamba_conv_bias", False)
    rope = parts.rope(shape.head_dim) if config.text("position_embedding_type", "nope") == "rope" else NO_ROPE
    key = "layers_block_type" if "layers_block_type" in config else "layer_types"
    kinds = parts.kinds(key, tuple(name for name in _KINDS if _KINDS[name] in "M*"), ["mamba"] * len(parts.layers))
    sparse = config.count("num_local_experts", 0, minimum=0)
    mixture = Mixture.of(config, "num_local_experts", "intermediate_size") if sparse else None

    def blocks(scale: float) -> list[Block]:
        found = list[Block]()
        for layer, kind in zip(parts.layers, kinds, strict=True):
            if _KINDS[kind] == "M":
                found.append(mamba2(layer, "mamba", heads, "mamba_d_conv", *with_biases))
            else:
                found.append(layer.attention(shape, rope, **biases(parts), scale=scale))
            shared = layer.mlp(config.count("shared_intermediate_size", 1024), name="shared_mlp", fused=True)
            found.append(Parallel((mixture.experts(layer), shared)) if mixture else shared)
        return found

    return with_multipliers(parts, blocks)
