"""From a config and its weights to a program. A family is a function that lists the blocks, and its defaults."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from kvell.errors import ModelError
from kvell.models.checkpoint import Checkpoint, Outline
from kvell.models.families import llama
from kvell.models.parts import Parts
from kvell.models.settings import Settings
from kvell.program.blocks import Program

_MISTRAL = {"num_key_value_heads": 8, "sliding_window": 4096}
_QWEN = {"sliding_window": 4096}
_GLM = {"head_dim": 128, "num_key_value_heads": 2, "partial_rotary_factor": 0.5, "rms_norm_eps": 1.5625e-7}

# By `model_type`. The defaults are transformers', where they differ from its LlamaConfig.
FAMILIES: dict[str, tuple[Callable[[Parts], Program], Mapping[str, object]]] = {
    "glm": (llama.glm, _GLM),
    "glm4": (llama.glm4, _GLM),
    "granite": (llama.granite, {}),
    "granitemoe": (llama.granite_moe, {}),
    "llama": (llama.llama, {}),
    "mistral": (llama.mistral, _MISTRAL),
    "mixtral": (llama.mixtral, _MISTRAL | {"sliding_window": None, "rope_theta": 1e6, "rms_norm_eps": 1e-5}),
    "qwen2": (llama.qwen2, _QWEN),
    "qwen3": (llama.qwen3, _QWEN | {"head_dim": 128}),
    "qwen3_moe": (llama.qwen3_moe, _QWEN),
}

# Options that change the mathematics: the values that leave it alone, and what to use instead. Any other value is
# refused, unless the family has read the key.
_UNQUANTIZED = "unquantised weights, which Kvell quantises as it loads them"
_NEUTRAL_VALUES: dict[str, tuple[tuple[object, ...], str]] = {
    "hidden_act": (("silu", "swish"), "the SiLU activation"),
    "quantization_config": (({},), _UNQUANTIZED),
    "quantization": (({},), _UNQUANTIZED),  # MLX's spelling
    "compression_config": (({},), "uncompressed weights"),
    "rope_interleaved": ((False,), "RoPE on channel pairs (i, i + head_dim / 2)"),
    "is_causal": ((True,), "causal attention"),
    "use_bidirectional_attention": ((False,), "causal attention"),
    "attn_logit_softcapping": ((), "uncapped attention scores"),
    "final_logit_softcapping": ((), "uncapped logits"),
    "clip_qkv": ((), "unclipped queries, keys and values"),
    "attention_chunk_size": ((), "attention over the whole context"),
    "per_layer_config": (({},), "one configuration for all layers"),
}


class Description(NamedTuple):
    program: Program
    config: Settings  # with the family's defaults
    context_length: int
    refusal: ModelError | None  # of an option that the program leaves out, so that it must not be run


def describe(config: Settings, weights: Checkpoint | None = None, served_context: int | None = None) -> Description:
    """Without weights, the program has only their shapes. Raises `ModelError`."""
    if (kind := config.text("model_type")) not in FAMILIES:
        raise config.unsupported("model_type", f"one of these architectures: {', '.join(FAMILIES)}")
    classes = config.get("architectures", [], lambda value: isinstance(value, list), "a list of class names")
    if classes and not any(str(name).endswith("ForCausalLM") for name in classes):
        raise config.unsupported("architectures", "a text-generation head (...ForCausalLM)")
    family, defaults = FAMILIES[kind]
    parts = Parts(config.with_defaults(**defaults), weights or Outline(config.path.parent), served_context)
    return Description(family(parts), parts.config, parts.context_length, _refusal(parts))


def check_config(config: Settings) -> None:
    """Needs no weights, so a model that cannot run is refused before they are downloaded."""
    if refusal := describe(config).refusal:
        raise refusal


def _refusal(parts: Parts) -> ModelError | None:
    config, context = parts.config, parts.context_length
    unread = {key: value for key, value in config.values.items() if value is not None and not config.was_read(key)}
    for key, (neutral, supported) in _NEUTRAL_VALUES.items():
        if key in unread and unread[key] not in neutral:
            return config.unsupported(key, supported)
    if "layer_types" in unread and unread["layer_types"] not in ([], ["full_attention"] * len(parts.layers)):
        return config.unsupported("layer_types", "only full_attention layers")
    windowed = "sliding_window" in unread and config.flag("use_sliding_window", True)
    if windowed and config.count("sliding_window") < context:
        return config.unsupported("sliding_window", "attention over the whole context")
    return None
