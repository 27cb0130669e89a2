"""Gemma 3 and 4: local and global layers, GELU, and a norm before and after every block."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from kvell.models.experts import Mixture
from kvell.models.families.llama import biases
from kvell.models.parts import Heads, Layer, Parts
from kvell.models.settings import Settings
from kvell.program.blocks import GELU, Block, GatedMlp, LayerEmbedding, Linear, Norm, Parallel, Program, Rope, Scale

_COMMON = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}
GEMMA3_DEFAULTS = _COMMON | {"vocab_size": 262208, "num_hidden_layers": 26, "sliding_window": 4096, "rope_theta": 1e6}
_GEMMA4 = _COMMON | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    },
}
GEMMA4_DEFAULTS = _GEMMA4 | {"sliding_window": 512, "hidden_size_per_layer_input": 256}
UNIFIED_DEFAULTS = _GEMMA4 | {"sliding_window": 1024, "max_position_embeddings": 262144}


def gemma3(parts: Parts) -> Program:
    parts.norm_offset = 1.0
    config, shape, blocks = parts.config, Heads.of(parts.config), list[Block]()
    local = config.with_values(rope_theta=config.positive("rope_local_base_freq", 1e4), rope_scaling=None)
    ropes = _rope(parts, config, "full", shape.head_dim), _rope(parts, local, "sliding", shape.head_dim)
    options = {"scale": config.positive("query_pre_attn_scalar", 256) ** -0.5, "head_norms": True, **biases(parts)}
    for layer, window in zip(parts.layers, _windows(parts, config.count("sliding_window_pattern", 6)), strict=True):
        after = layer.norm("post_attention_layernorm")
        blocks += [layer.attention(shape, ropes[bool(window)], window=window, after=after, **options), _mlp(layer)]
    return _program(parts, blocks)


def gemma4(parts: Parts) -> Program:
    config, blocks = parts.config, list[Block]()
    if config.values.get("use_bidirectional_attention") == "vision":  # within images only
        config.text("use_bidirectional_attention")
    if config.section("rope_scaling").values:
        raise config.unsupported("rope_scaling", "rope_parameters for each type of layer")
    windows = [*_windows(parts, 6)[:-1], 0]  # as in transformers, the last layer is global whatever the config says
    storing = len(windows) - config.count("num_kv_shared_layers", 0, minimum=0)
    if storing < 1 or {*windows} != {*windows[:storing]}:
        raise config.invalid("num_kv_shared_layers", "few enough to leave a layer of each type with KV of its own")
    last_storing = {window: number for number, window in enumerate(windows[:storing])}
    embeddings = _layer_embeddings(parts)
    for layer, window in zip(parts.layers, windows, strict=True):
        source = None if layer.number < storing else last_storing[window]
        widening = 2 if source is not None and config.flag("use_double_wide_mlp", False) else 1
        mlp = _mlp(layer, widening * config.count("intermediate_size"))
        blocks.append(_gemma4_attention(layer, window, source))
        blocks.append(_beside_experts(layer, mlp) if config.flag("enable_moe_block", False) else mlp)
        if embedding := next(embeddings, None):
            blocks.append(embedding)
        blocks.append(Scale(float(parts.weights.vector(f"{layer.name}.layer_scalar", 1)[0])))
    return _program(parts, blocks)


def _windows(parts: Parts, period: int) -> list[int]:
    local = (bool((layer.number + 1) % period) for layer in parts.layers)
    return parts.windows(parts.config.count("sliding_window"), local)


def _rope(parts: Parts, config: Settings, kind: str, head_dim: int) -> Rope:
    by_kind = config.section("rope_parameters")
    for key in sorted(by_kind.values.keys() - {"full_attention", "sliding_attention"}):
        raise by_kind.unsupported(key, "rope_parameters for each type of layer")
    own = by_kind.section(f"{kind}_attention").values | config.section("rope_scaling").values
    return parts.rope(head_dim, config.with_values(rope_parameters=own, rope_scaling=None))


def _mlp(layer: Layer, size: int | None = None) -> GatedMlp:
    after = layer.norm("post_feedforward_layernorm")
    return layer.mlp(size, norm="pre_feedforward_layernorm", activation=GELU, after=after)


def _program(parts: Parts, blocks: list[Block]) -> Program:
    config = parts.config
    if config.text("hidden_activation", "gelu_pytorch_tanh") != "gelu_pytorch_tanh":
        raise config.unsupported("hidden_activation", "gelu_pytorch_tanh")
    config.text("hidden_act", "")  # some fine-tunes set it, and it has no effect in these families
    cap = config.positive("final_logit_softcapping") if "final_logit_softcapping" in config else 0.0
    return parts.program(blocks, embedding_gain=parts.hidden**0.5, logit_cap=cap)


def _gemma4_attention(layer: Layer, window: int, source: int | None) -> Block:
    parts, config = layer.parts, layer.parts.config
    keys_are_values = not window and config.flag("attention_k_eq_v", False)
    shape = Heads.of(config.with_values(**_own_shape(layer, window, keys_are_values)))
    if source is not None:
        if shape != Heads.of(config.with_values(**_own_shape(parts.layers[source], window, keys_are_values))):
            raise config.unsupported("per_layer_config", "the same heads in layers that share KV")
        parts.weights.pass_over(f"{layer.name}.self_attn.k_", f"{layer.name}.self_attn.v_")
    return layer.attention(
        shape,
        _rope(parts, config, "sliding" if window else "full", shape.head_dim),
        stored="q" if source is not None else "q k" if keys_are_values else "q k v",
        head_norms=True,
        **biases(parts),
        scale=1.0,
        window=window,
        source=source,
        value_norm=Norm(np.ones(shape.head_dim, np.float32), parts.norm_eps),
        after=layer.norm("post_attention_layernorm"),
    )


def _own_shape(layer: Layer, window: int, keys_are_values: bool) -> dict[str, object]:
    """Published configs have keys for the global layers. transformers saves a table by layer instead."""
    config = layer.parts.config
    if "per_layer_config" not in config:
        shape: dict[str, object] = {"head_dim": config.count("global_head_dim", 512)}
        if keys_are_values and "num_global_key_value_heads" in config:
            shape["num_key_value_heads"] = config.count("num_global_key_value_heads")
        return {} if window else shape
    table = config.section("per_layer_config")
    own = table.section(next((key for key in table.values if key.zfill(9) == f"{layer.number:09}"), ""))
    for key in own.values.keys() - {"head_dim", "num_key_value_heads"}:
        raise own.unsupported(key, "layers that differ only in their heads")
    return own.values


def _beside_experts(layer: Layer, mlp: GatedMlp) -> Parallel:
    parts = layer.parts
    mixture = Mixture.of(parts.config, "num_experts", "moe_intermediate_size", "top_k_experts")
    router_gain = parts.weights.vector(f"{layer.name}.router.scale", parts.hidden) * np.float32(parts.hidden**-0.5)
    experts = mixture.experts(
        layer,
        router="router.proj",
        norm="pre_feedforward_layernorm_2",
        router_norm=Norm(router_gain, parts.norm_eps),
        scales=parts.weights.vector(f"{layer.name}.router.per_expert_scale", mixture.count),
        activation=GELU,
        after=layer.norm("post_feedforward_layernorm_2"),
    )
    return Parallel((replace(mlp, after=layer.norm("post_feedforward_layernorm_1")), experts), mlp.after)


def _layer_embeddings(parts: Parts) -> Iterator[LayerEmbedding]:
    config, count = parts.config, len(parts.layers)
    if not (width := config.count("hidden_size_per_layer_input", 0, minimum=0)):
        return
    if (rows := config.count("vocab_size_per_layer_input", 262144)) < config.count("vocab_size"):
        raise config.invalid("vocab_size_per_layer_input", "at least vocab_size")
    table = parts.weights.take("model.embed_tokens_per_layer.weight", rows, count * width)
    projections = parts.weights.take("model.per_layer_model_projection.weight", count * width, parts.hidden)
    norm = parts.norm("model.per_layer_projection_norm", width)
    norm = replace(norm, weight=norm.weight * np.float32(0.5**0.5))  # the two halves of the sum are scaled by 1 / √2
    for layer, projection in zip(parts.layers, projections.split([width] * count), strict=True):
        yield LayerEmbedding(
            table,
            (width / 2) ** 0.5,
            layer.number * width,
            Linear(projection, gain=parts.hidden**-0.5, least_bits=8),
            norm,
            replace(layer.linear("per_layer_input_gate", width), least_bits=8),
            replace(layer.result("per_layer_projection", width), least_bits=8),
            GELU,
            after=layer.norm("post_per_layer_input_norm"),
        )
