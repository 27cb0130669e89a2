"""gpt-oss: sinks, alternating windows, and clamped experts with biases, published in MXFP4."""

from __future__ import annotations

from collections.abc import Iterable

from kvell.models.experts import Mixture
from kvell.models.families.llama import biases
from kvell.models.parts import Heads, Layer, Parts
from kvell.models.quantized import mxfp4
from kvell.models.views import Stored
from kvell.program.blocks import Activation, Block, Experts, Linear, Program

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
DEFAULTS = {
    "head_dim": 64,
    "num_key_value_heads": 8,
    "sliding_window": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000,
    "rope_parameters": _YARN,
    "attention_bias": True,
    "num_experts_per_tok": 4,
}


def gpt_oss(parts: Parts) -> Program:
    config, shape, blocks = parts.config, Heads.of(parts.config), list[Block]()
    rope, mixture = parts.rope(shape.head_dim), Mixture.of(config, "num_local_experts", "intermediate_size")
    windows = parts.windows(config.count("sliding_window"), (layer.number % 2 == 0 for layer in parts.layers))
    for layer, window in zip(parts.layers, windows, strict=True):
        sinks = parts.weights.vector(f"{layer.name}.self_attn.sinks", shape.heads)
        blocks += [layer.attention(shape, rope, **biases(parts), window=window, sinks=sinks), _experts(layer, mixture)]
    return parts.program(blocks)


def _experts(layer: Layer, mixture: Mixture) -> Experts:
    parts, config = layer.parts, layer.parts.config
    apart = parts.weights.among(f"{layer.name}.mlp.experts.gate_proj.weight")
    gates, ups, downs = _apart(layer, mixture) if apart else _interleaved(layer, mixture)
    return Experts(
        layer.norm("post_attention_layernorm"),
        mixture.router(layer, "mlp.router", bias=True),
        gates,
        ups,
        downs,
        mixture.chosen,
        renormalize=True,
        activation=Activation(config.positive("swiglu_alpha", 1.702), 0.0, config.positive("swiglu_limit", 7.0), 1.0),
    )


def _interleaved(layer: Layer, mixture: Mixture) -> Iterable[tuple[Linear, ...]]:
    """Gates, ups and downs, as published: the rows of the first two alternate."""
    parts = layer.parts
    first = _stack(layer, "gate_up_proj", mixture.count, 2 * mixture.size, parts.hidden)
    second = _stack(layer, "down_proj", mixture.count, parts.hidden, mixture.size)
    first_biases = parts.weights.vector(f"{layer.name}.mlp.experts.gate_up_proj_bias", mixture.count, 2 * mixture.size)
    second_biases = parts.weights.vector(f"{layer.name}.mlp.experts.down_proj_bias", mixture.count, parts.hidden)
    gates, ups = (
        tuple(
            Linear(both.pick(range(half, 2 * mixture.size, 2)), bias[half::2].copy())
            for both, bias in zip(first, first_biases, strict=True)
        )
        for half in (0, 1)
    )
    return gates, ups, tuple(map(Linear, second, second_biases))


def _apart(layer: Layer, mixture: Mixture) -> Iterable[tuple[Linear, ...]]:
    """The same, as mlx-lm stores them."""
    count, inner = mixture.count, (mixture.size, layer.parts.hidden)
    for name, (outputs, inputs) in {"gate": inner, "up": inner, "down": inner[::-1]}.items():
        stack = layer.parts.weights.take(f"{layer.name}.mlp.experts.{name}_proj.weight", count, outputs, inputs)
        stacked_biases = layer.vector(f"mlp.experts.{name}_proj.bias", count, outputs)
        yield tuple(map(Linear, stack.split([outputs] * count), stacked_biases))


def _stack(layer: Layer, name: str, count: int, outputs: int, inputs: int) -> list[Stored]:
    weights, name = layer.parts.weights, f"{layer.name}.mlp.experts.{name}"
    if not weights.among(f"{name}_blocks"):
        return [part.transposed() for part in weights.take(name, count, inputs, outputs).split([inputs] * count)]
    for key in ("hidden_size", "intermediate_size"):
        if layer.parts.config.count(key) % mxfp4.BLOCK:
            raise layer.parts.config.invalid(key, f"a multiple of {mxfp4.BLOCK}, for MXFP4 weights")
    shape = count, outputs, inputs // mxfp4.BLOCK
    blocks = weights.take(f"{name}_blocks", *shape, mxfp4.BLOCK // 2, types=("U8",))
    scales = weights.take(f"{name}_scales", *shape, types=("U8",))
    return mxfp4.Mxfp4.of(blocks, scales).split([outputs] * count)
