"""DeepSeek-V3 and its kin: experts under a sigmoid router beside shared ones, and in most, latent attention."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from kvell.models.experts import Mixture
from kvell.models.families.llama import FeedForward
from kvell.models.parts import Heads, Layer, Parts, head_width
from kvell.models.rope import score_gain
from kvell.program.blocks import Block, LatentAttention, Linear, Parallel, Program, Rope

# Flags that are on by default are listed here, since transformers takes a null for false.
_LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "rope_interleave": True, "norm_topk_prob": True}
DEEPSEEK_DEFAULTS = _LATENT | {
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "max_position_embeddings": 4096,
    "first_k_dense_replace": 3,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
}
GLM_DEFAULTS = {
    "norm_topk_prob": True,
    "partial_rotary_factor": 0.5,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
}
GLM_LITE_DEFAULTS = _LATENT | {
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "routed_scaling_factor": 1.8,
}
_INNER_EPS = 1e-6  # of the two norms within latent attention, whatever the config says
_MOST_HEADS = 1 << 10
_RANK_UNIT = 32  # the kernels read values in runs of so many channels


def deepseek_v3(parts: Parts) -> Program:
    config = parts.config
    rope = parts.rope(head_width(config, "qk_rope_head_dim"))
    rope = replace(rope, interleaved=config.flag("rope_interleave", False))
    return _program(parts, lambda layer: _latent_attention(layer, rope))


def glm4_moe(parts: Parts) -> Program:
    bias, head_norms = parts.config.flag("attention_bias", False), parts.config.flag("use_qk_norm", False)
    shape = Heads.of(parts.config)
    rope = parts.rope(shape.head_dim, partial=True)
    return _program(parts, lambda layer: layer.attention(shape, rope, bias=bias, head_norms=head_norms))


def _program(parts: Parts, attention: Callable[[Layer], Block]) -> Program:
    feed_forward, drafting = _feed_forward(parts), Layer(parts, len(parts.layers))
    names = [f"{drafting.name}.{name}" for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm")]
    parts.drafting_head = lambda model: parts.head(model, names, lambda: (attention(drafting), feed_forward(drafting)))
    return parts.program(block for layer in parts.layers for block in (attention(layer), feed_forward(layer)))


def _latent_attention(layer: Layer, rope: Rope) -> LatentAttention:
    config, bias = layer.parts.config, layer.parts.config.flag("attention_bias", False)
    heads, rank, turning = config.count("num_attention_heads"), config.count("kv_lora_rank"), 2 * len(rope.frequencies)
    plain, value_dim = config.count("qk_nope_head_dim"), config.count("v_head_dim")
    if heads > _MOST_HEADS:
        raise config.invalid("num_attention_heads", f"at most {_MOST_HEADS}")
    if rank % _RANK_UNIT:
        raise config.invalid("kv_lora_rank", f"a multiple of {_RANK_UNIT}")
    query_down = query_norm = None
    if query_rank := config.count("q_lora_rank", 0, minimum=0):
        query_down = layer.linear("self_attn.q_a_proj", query_rank, bias=bias)
        query_norm = replace(layer.norm("self_attn.q_a_layernorm", query_rank), eps=_INNER_EPS)
    expansion = layer.parts.weights.take(f"{layer.name}.self_attn.kv_b_proj.weight", heads * (plain + value_dim), rank)
    by_head = expansion.split([plain, value_dim] * heads)
    # These are small, and every cached token is seen through them, so they keep 8 bits.
    return LatentAttention(
        layer.norm("input_layernorm"),
        query_down,
        query_norm,
        layer.linear("self_attn.q_b_proj" if query_rank else "self_attn.q_proj", heads * (plain + turning), query_rank),
        replace(layer.linear("self_attn.kv_a_proj_with_mqa", rank + turning, bias=bias), least_bits=8),
        replace(layer.norm("self_attn.kv_a_layernorm", rank), eps=_INNER_EPS),
        keys=tuple(Linear(part.transposed(), least_bits=8) for part in by_head[::2]),
        values=tuple(Linear(part, least_bits=8) for part in by_head[1::2]),
        output=layer.result("self_attn.o_proj", heads * value_dim, bias),
        scale=(plain + turning) ** -0.5 * score_gain(config),
        rope=rope,
    )


def _feed_forward(parts: Parts) -> FeedForward:
    config, mixture = parts.config, Mixture.of(parts.config, "n_routed_experts", "moe_intermediate_size")
    for key, usual in (("scoring_func", "sigmoid"), ("topk_method", "noaux_tc"), ("moe_layer_freq", 1)):
        if key in config and config.values[key] != usual:
            raise config.unsupported(key, f"{key} {usual}")
    routing = mixture.sigmoid_routing(config)
    first = config.count("first_k_dense_replace", 1, minimum=0)
    usual_kinds = ("dense" if layer.number < first else "sparse" for layer in parts.layers)
    kinds: Sequence[str] = parts.kinds("mlp_layer_types", ("dense", "sparse"), usual_kinds)
    shared = config.count("n_shared_experts", 1, minimum=0)
    # The layers after the last are a head for drafting.
    count_key = "num_nextn_predict_layers" if "num_nextn_predict_layers" in config else "num_mtp_layers"
    drafting = range(min(len(parts.layers), config.count(count_key, 1, minimum=0)))
    parts.weights.pass_over(*(f"model.layers.{len(parts.layers) + number}." for number in drafting))

    def feed_forward(layer: Layer) -> Block:
        if layer.number < len(kinds) and kinds[layer.number] == "dense":
            return layer.mlp()
        bias = layer.vector("mlp.gate.e_score_correction_bias", mixture.count)
        routed = mixture.experts(layer, sigmoid_bias=bias, **routing)
        return Parallel((routed, layer.mlp(shared * mixture.size, name="mlp.shared_experts"))) if shared else routed

    return feed_forward
