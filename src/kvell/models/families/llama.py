"""Llama, and the families that differ from it in a few options."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from kvell.models.experts import Mixture
from kvell.models.parts import Heads, Layer, Parts
from kvell.models.rope import rope_section
from kvell.program.blocks import NO_ROPE, Block, Program

FeedForward = Callable[[Layer], Block]


def stack(
    parts: Parts,
    feed_forward: FeedForward = Layer.mlp,
    windows: Sequence[int] | None = None,
    partial_rope: bool = False,
    **attention: Any,
) -> list[Block]:
    """In each layer, attention of one shape and then `feed_forward`."""
    shape, blocks = Heads.of(parts.config), list[Block]()
    rope = parts.rope(shape.head_dim, partial=partial_rope)
    for layer, window in zip(parts.layers, windows or [0] * len(parts.layers), strict=True):
        blocks += [layer.attention(shape, rope, window=window, **attention), feed_forward(layer)]
    return blocks


def biases(parts: Parts) -> dict[str, Any]:
    return dict.fromkeys(("bias", "output_bias"), parts.config.flag("attention_bias", False))


def window_size(parts: Parts) -> int:
    return parts.config.count("sliding_window", 0, minimum=0)


def _plain_mlp(parts: Parts) -> FeedForward:
    return lambda layer: layer.mlp(bias=parts.config.flag("mlp_bias", False))


def _all_experts(parts: Parts) -> FeedForward:
    return Mixture.of(parts.config, "num_local_experts", "intermediate_size").experts


def llama(parts: Parts) -> Program:
    return parts.program(stack(parts, _plain_mlp(parts), **biases(parts)))


def mistral(parts: Parts) -> Program:
    return parts.program(stack(parts, windows=parts.windows(window_size(parts), [True] * len(parts.layers))))


def mixtral(parts: Parts) -> Program:
    return parts.program(stack(parts, _all_experts(parts), [window_size(parts)] * len(parts.layers)))


def _qwen_windows(parts: Parts, first: int) -> dict[str, Any]:
    size = window_size(parts) * parts.config.flag("use_sliding_window", False)
    return {"windows": parts.windows(size, (layer.number >= first for layer in parts.layers)), "keeps_all": True}


def qwen2(parts: Parts) -> Program:
    windows = _qwen_windows(parts, parts.config.count("max_window_layers", 28, minimum=0))
    return parts.program(stack(parts, **windows, bias=True))


def qwen3(parts: Parts) -> Program:
    windows = _qwen_windows(parts, parts.config.count("max_window_layers", 28, minimum=0))
    return parts.program(stack(parts, **windows, **biases(parts), head_norms=True))


def sparse_layers(parts: Parts, experts: FeedForward) -> FeedForward:
    """Qwen's way to say which layers have experts."""
    step = parts.config.count("decoder_sparse_step", 1)
    plain = parts.config.get("mlp_only_layers", [], lambda value: isinstance(value, list), "a list of layer numbers")
    return lambda layer: layer.mlp() if layer.number in plain or (layer.number + 1) % step else experts(layer)


def qwen3_moe(parts: Parts) -> Program:
    config, renormalize = parts.config, parts.config.flag("norm_topk_prob", False)
    count_key = "num_local_experts" if "num_local_experts" in config else "num_experts"
    mixture = Mixture.of(config, count_key, "moe_intermediate_size")
    feed_forward = sparse_layers(parts, lambda layer: mixture.experts(layer, renormalize=renormalize))
    return parts.program(stack(parts, feed_forward, **_qwen_windows(parts, 0), **biases(parts), head_norms=True))


def glm(parts: Parts, norms_after: bool = False) -> Program:
    shape, bias, blocks = Heads.of(parts.config), parts.config.flag("attention_bias", True), list[Block]()
    rope = replace(parts.rope(shape.head_dim, partial=True), interleaved=True)
    for layer in parts.layers:
        after = [layer.norm(f"post_{name}_layernorm") if norms_after else None for name in ("self_attn", "mlp")]
        blocks += [layer.attention(shape, rope, bias=bias, after=after[0]), layer.mlp(fused=True, after=after[1])]
    return parts.program(blocks)


def glm4(parts: Parts) -> Program:
    return glm(parts, norms_after=True)


def granite(parts: Parts, feed_forward: Callable[[Parts], FeedForward] = _plain_mlp) -> Program:
    return with_multipliers(parts, lambda scale: stack(parts, feed_forward(parts), **biases(parts), scale=scale))


def with_multipliers(parts: Parts, blocks: Callable[[float], list[Block]]) -> Program:
    """Granite's four. `blocks` takes that of attention's scores."""
    config = parts.config
    parts.residual_gain = config.positive("residual_multiplier", 1.0)
    return parts.program(
        blocks(config.positive("attention_multiplier", 1.0)),
        embedding_gain=config.positive("embedding_multiplier", 1.0),
        logit_gain=1 / config.positive("logits_scaling", 1.0),
    )


def granite_moe(parts: Parts) -> Program:
    return granite(parts, _all_experts)


def ministral3(parts: Parts) -> Program:
    scaling = rope_section(parts.config)
    beta = scaling.between("llama_4_scaling_beta", 0, 100) if "llama_4_scaling_beta" in scaling else 0.0
    growth = beta, scaling.count("original_max_position_embeddings") if beta else 1
    return parts.program(stack(parts, windows=[window_size(parts)] * len(parts.layers), growth=growth))


def phi3(parts: Parts) -> Program:
    scaling = rope_section(parts.config).values
    if scaling.get("rope_type", scaling.get("type")) in ("su", "yarn"):  # this family's first names for it
        parts.config = parts.config.with_values(rope_scaling=scaling | {"rope_type": "longrope"})
    windows = [window_size(parts)] * len(parts.layers)
    return parts.program(stack(parts, lambda layer: layer.mlp(fused=True), windows, partial_rope=True, stored="qkv"))


def smollm3(parts: Parts) -> Program:
    config, shape, blocks = parts.config, Heads.of(parts.config), list[Block]()
    rope, mlp, period = parts.rope(shape.head_dim), _plain_mlp(parts), config.count("no_rope_layer_interval", 4)
    turning = parts.kinds("no_rope_layers", (0, 1), ((layer.number + 1) % period for layer in parts.layers))
    size = window_size(parts) * config.flag("use_sliding_window", False)
    windows = parts.windows(size, (not each for each in turning))
    for layer, turns, window in zip(parts.layers, turning, windows, strict=True):
        blocks += [layer.attention(shape, rope if turns else NO_ROPE, **biases(parts), window=window), mlp(layer)]
    return parts.program(blocks)
