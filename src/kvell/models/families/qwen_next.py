"""Qwen3-Next and Qwen3.5: a gated delta net in three layers of four, and gated attention in the rest."""

from __future__ import annotations

from dataclasses import replace

from kvell.models.experts import Mixture
from kvell.models.families.llama import FeedForward, biases, sparse_layers
from kvell.models.parts import Heads, Layer, Parts
from kvell.models.recurrent import RecurrentHeads, decay_rates, precise
from kvell.program.blocks import Block, DeltaNet, Norm, Parallel, Program

DEFAULTS = {
    "head_dim": 256,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "norm_topk_prob": True,
}
_HEAD_NAMES = ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")


def qwen3_5(parts: Parts) -> Program:
    return _program(parts, Layer.mlp)


def qwen3_5_moe(parts: Parts) -> Program:
    return _program(parts, _experts(parts, renormalize=True))


def qwen3_next(parts: Parts) -> Program:
    experts = _experts(parts, parts.config.flag("norm_topk_prob", False))
    return _program(parts, sparse_layers(parts, experts), fused=True)


def _program(parts: Parts, feed_forward: FeedForward, fused: bool = False) -> Program:
    config, shape, parts.norm_offset = parts.config, Heads.of(parts.config), 1.0
    if not config.flag("attn_output_gate", True):
        raise config.unsupported("attn_output_gate", "gated attention")
    rope, period = parts.rope(shape.head_dim, partial=True), config.count("full_attention_interval", 4)
    names = ("linear_attention", "full_attention")
    kinds = parts.kinds("layer_types", names, (names[(layer.number + 1) % period == 0] for layer in parts.layers))

    def attending(layer: Layer) -> list[Block]:
        return [layer.attention(shape, rope, stored="q+g k v", head_norms=True, **biases(parts)), feed_forward(layer)]

    # The head's layer is like the last one.
    drafting = Layer(parts, 0, "mtp.layers")
    drafting.number = len(parts.layers) - 1
    parts.drafting_head = lambda model: parts.head(model, _HEAD_NAMES, lambda: attending(drafting))
    blocks = list[Block]()
    for layer, kind in zip(parts.layers, kinds, strict=True):
        blocks += attending(layer) if kind == "full_attention" else [_delta_net(layer, fused), feed_forward(layer)]
    return parts.program(blocks)


def _delta_net(layer: Layer, fused: bool) -> DeltaNet:
    keys = "linear_num_value_heads", "linear_value_head_dim", "linear_num_key_heads", "linear_key_head_dim"
    heads, value_dim, key_heads, key_dim = shape = RecurrentHeads.of(layer.parts.config, *keys)
    if fused:  # by key head
        group = heads // key_heads
        sizes = key_dim, key_dim, group * value_dim, group * value_dim
        query, key, value, gate = layer.fused("linear_attn.in_proj_qkvz", *sizes, groups=key_heads)
        strengths, steps = layer.fused("linear_attn.in_proj_ba", group, group, groups=key_heads)
    else:
        query, key, value = layer.fused("linear_attn.in_proj_qkv", shape.key_width, shape.key_width, shape.width)
        gate = layer.linear("linear_attn.in_proj_z", shape.width)
        strengths, steps = (layer.linear(f"linear_attn.in_proj_{each}", heads) for each in "ba")
    return DeltaNet(
        layer.norm("input_layernorm"),
        (query, key, value),
        layer.convolution("linear_attn.conv1d", 2 * shape.key_width + shape.width, "linear_conv_kernel_dim"),
        precise(steps),
        layer.vector("linear_attn.dt_bias", heads),
        decay_rates(layer.vector("linear_attn.A_log", heads)),
        gate,
        Norm(layer.vector("linear_attn.norm.weight", value_dim), layer.parts.norm_eps),  # the one without an offset
        layer.result("linear_attn.out_proj", shape.width),
        key_heads,
        precise(strengths),
    )


def _experts(parts: Parts, renormalize: bool) -> FeedForward:
    mixture = Mixture.of(parts.config, "num_experts", "moe_intermediate_size")
    size = parts.config.count("shared_expert_intermediate_size", 512)

    def feed_forward(layer: Layer) -> Block:
        shared, share = layer.mlp(size, name="mlp.shared_expert"), layer.linear("mlp.shared_expert_gate", 1)
        return Parallel((mixture.experts(layer, renormalize=renormalize), replace(shared, share=precise(share))))

    return feed_forward
