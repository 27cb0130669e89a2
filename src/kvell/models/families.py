"""Each family, as a few lines that say how it differs from the common form. Defaults are those of transformers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from kvell.models.architecture import Architecture, Mixture, common
from kvell.models.settings import Settings


def _llama(config: Settings) -> Architecture:
    bias = config.flag("attention_bias", False)
    return replace(common(config), qkv_bias=bias, output_bias=bias, mlp_bias=config.flag("mlp_bias", False))


def _mistral(config: Settings, window: int | None = 4096, **defaults: object) -> Architecture:
    config = config.with_defaults(num_key_value_heads=8, sliding_window=window, **defaults)
    size = config.count("sliding_window") if "sliding_window" in config else 0
    return common(config, lambda layer: size)


def _mixtral(config: Settings) -> Architecture:
    base = _mistral(config, window=None, rope_theta=1e6, rms_norm_eps=1e-5)
    return replace(base, mixture=_mixture(config, "num_local_experts", base.mlp_size, range(base.layers)))


def _qwen2(config: Settings, first_windowed: int | None = None) -> Architecture:
    config = config.with_defaults(sliding_window=4096)
    used = config.flag("use_sliding_window", False) and "sliding_window" in config
    size = config.count("sliding_window") if used else 0
    first = config.count("max_window_layers", 28, minimum=0) if first_windowed is None else first_windowed
    return replace(common(config, lambda layer: size * (layer >= first), size), qkv_bias=True)


def _qwen3(config: Settings) -> Architecture:
    return _with_head_norms(config, _qwen2(config.with_defaults(head_dim=128)))


def _qwen3_moe(config: Settings) -> Architecture:
    base, step = _with_head_norms(config, _qwen2(config, first_windowed=0)), config.count("decoder_sparse_step", 1)
    plain = config.get("mlp_only_layers", [], lambda value: isinstance(value, list), "a list of layer numbers")
    layers = [layer for layer in range(base.layers) if layer not in plain and (layer + 1) % step == 0]
    key = "num_local_experts" if "num_local_experts" in config else "num_experts"
    mixture = _mixture(config, key, config.count("moe_intermediate_size"), layers)
    return replace(base, mixture=replace(mixture, renormalize=config.flag("norm_topk_prob", False)))


def _with_head_norms(config: Settings, base: Architecture) -> Architecture:
    bias = config.flag("attention_bias", False)
    return replace(base, head_norms=True, qkv_bias=bias, output_bias=bias)


def _glm(config: Settings) -> Architecture:
    config = config.with_defaults(
        head_dim=128, num_key_value_heads=2, partial_rotary_factor=0.5, rms_norm_eps=1.5625e-7
    )
    base = common(config, partial_rope=True)
    rope = replace(base.rope, interleaved=True)
    return replace(base, rope=rope, qkv_bias=config.flag("attention_bias", True), fused_gate_up=True)


def _glm4(config: Settings) -> Architecture:
    return replace(_glm(config), norms_after=True)


def _granite(config: Settings) -> Architecture:
    return replace(
        _llama(config),
        attention_scale=config.positive("attention_multiplier", 1.0),
        embedding_gain=config.positive("embedding_multiplier", 1.0),
        residual_gain=config.positive("residual_multiplier", 1.0),
        logit_gain=1 / config.positive("logits_scaling", 1.0),
    )


def _granite_moe(config: Settings) -> Architecture:
    base = _granite(config)
    return replace(base, mixture=_mixture(config, "num_local_experts", base.mlp_size, range(base.layers)))


def _mixture(config: Settings, count_key: str, size: int, layers: range | list[int]) -> Mixture:
    experts, chosen = config.count(count_key), config.count("num_experts_per_tok")
    if chosen > experts:
        raise config.invalid("num_experts_per_tok", f"at most {count_key} ({experts})")
    return Mixture(experts, chosen, size, frozenset(layers))


# By `model_type`.
_FAMILIES: dict[str, Callable[[Settings], Architecture]] = {
    "glm": _glm,
    "glm4": _glm4,
    "granite": _granite,
    "granitemoe": _granite_moe,
    "llama": _llama,
    "mistral": _mistral,
    "mixtral": _mixtral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3_moe": _qwen3_moe,
}


def read_architecture(config: Settings) -> Architecture:
    """Needs no weights, so a model that cannot run is refused before they are downloaded."""
    family = _FAMILIES.get(config.text("model_type"))
    if family is None:
        raise config.unsupported("model_type", f"one of these architectures: {', '.join(_FAMILIES)}")
    classes = config.get("architectures", [], lambda value: isinstance(value, list), "a list of class names")
    if classes and not any(str(name).endswith("ForCausalLM") for name in classes):
        raise config.unsupported("architectures", "a text-generation head (...ForCausalLM)")
    return family(config)
