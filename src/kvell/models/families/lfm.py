"""LFM2: a short gated convolution in most layers, and attention in the rest."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from kvell.models.experts import Mixture
from kvell.models.families.llama import FeedForward
from kvell.models.parts import Heads, Layer, Parts
from kvell.program.blocks import Block, Program, ShortConvolution

DEFAULTS = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 128000,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "conv_L_cache": 3,
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1.0,
    "use_expert_bias": True,
    "norm_topk_prob": True,
}
_SPELLINGS = {
    "model.norm": "model.embedding_norm",
    "input_layernorm": "operator_norm",
    "post_attention_layernorm": "ffn_norm",
    "o_proj": "out_proj",
    "q_norm": "q_layernorm",
    "k_norm": "k_layernorm",
    "mlp.gate_proj": "mlp.w1",
    "mlp.up_proj": "mlp.w3",
    "mlp.down_proj": "mlp.w2",
    ".mlp.": ".feed_forward.",
}


def lfm2(parts: Parts) -> Program:
    config = parts.config
    size = config.count("block_ff_dim" if "block_ff_dim" in config else "intermediate_size")
    if config.flag("block_auto_adjust_ff_dim", False):
        size = 2 * size // 3
        if "block_ffn_dim_multiplier" in config:
            unit, size = (
                config.count("block_multiple_of", 256),
                int(config.between("block_ffn_dim_multiplier", 0, 100) * size),
            )
            size = -(-size // unit) * unit
    numbers = [layer.number for layer in parts.layers]
    attending = config.get("full_attn_idxs", numbers, lambda value: isinstance(value, list), "a list of layer numbers")
    return _program(parts, lambda layer: layer.mlp(size), (number in attending for number in numbers))


def lfm2_moe(parts: Parts) -> Program:
    config, mixture = parts.config, Mixture.of(parts.config, "num_experts", "moe_intermediate_size")
    dense, biased = config.count("num_dense_layers", 2, minimum=0), config.flag("use_expert_bias", False)
    scales = np.full(mixture.count, config.positive("routed_scaling_factor", 1.0), np.float32)
    routing: dict[str, Any] = {"renormalize": config.flag("norm_topk_prob", False), "scales": scales, "sum_bias": 1e-6}

    def feed_forward(layer: Layer) -> Block:
        if layer.number < dense:
            return layer.mlp()
        bias = layer.vector("mlp.expert_bias", mixture.count) if biased else np.zeros_like(scales)
        return mixture.experts(layer, sigmoid_bias=bias, **routing)

    return _program(parts, feed_forward, [False] * len(parts.layers))


def _program(parts: Parts, feed_forward: FeedForward, attending: Iterable[bool]) -> Program:
    """`attending` stands in for `layer_types`."""
    if "tie_embedding" in parts.config:
        parts.config = parts.config.with_values(tie_word_embeddings=parts.config.flag("tie_embedding", True))
    parts.weights.spellings, parts.norm_eps = _SPELLINGS, parts.config.positive("norm_eps", 1e-5)
    shape, names, blocks = Heads.of(parts.config), ("conv", "full_attention"), list[Block]()
    rope, kinds = parts.rope(shape.head_dim), parts.kinds("layer_types", names, (names[each] for each in attending))
    for layer, kind in zip(parts.layers, kinds, strict=True):
        first = _convolution(layer) if kind == "conv" else layer.attention(shape, rope, head_norms=True)
        blocks += [first, feed_forward(layer)]
    return parts.program(blocks)


def _convolution(layer: Layer) -> ShortConvolution:
    width, bias = layer.parts.hidden, layer.parts.config.flag("conv_bias", False)
    first, gate, second = layer.fused("conv.in_proj", width, width, width, bias=bias)
    convolution, output = (
        layer.convolution("conv.conv", width, "conv_L_cache", bias),
        layer.result("conv.out_proj", width, bias),
    )
    return ShortConvolution(layer.norm("input_layernorm"), (first, second), convolution, gate, output)
