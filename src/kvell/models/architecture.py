"""What config.json says about a decoder. A family is a few lines that say how it differs from the common form."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from kvell.backends.program import Rope
from kvell.errors import ModelError
from kvell.models.rope import read_rope
from kvell.models.settings import Settings

CONFIG_FILE = "config.json"
_WIDEST_HEAD = 1 << 16  # channels; far above any model, and keeps a wrong head_dim from exhausting memory


@dataclass(frozen=True)
class Architecture:
    """Everything about a decoder but its weights."""

    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    attention_scale: float
    norm_eps: float
    rope: Rope
    context_length: int
    tied_head: bool
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False


def _llama(config: Settings) -> Architecture:
    bias = config.flag("attention_bias", False)
    return replace(_common(config), qkv_bias=bias, output_bias=bias, mlp_bias=config.flag("mlp_bias", False))


# By `model_type`.
_FAMILIES: dict[str, Callable[[Settings], Architecture]] = {"llama": _llama}


def read_config(folder: Path) -> Settings:
    if not (folder / CONFIG_FILE).exists():
        raise ModelError(f"{folder} has no {CONFIG_FILE}; name the folder that holds the model's config and weights")
    return Settings.read(folder / CONFIG_FILE)


def read_architecture(config: Settings) -> Architecture:
    """Needs no weights, so a model that cannot run is refused before they are downloaded."""
    family = _FAMILIES.get(config.text("model_type"))
    if family is None:
        raise config.unsupported("model_type", f"one of these architectures: {', '.join(_FAMILIES)}")
    classes = config.get("architectures", [], lambda value: isinstance(value, list), "a list of class names")
    if classes and not any(str(name).endswith("ForCausalLM") for name in classes):
        raise config.unsupported("architectures", "a text-generation head (...ForCausalLM)")
    return family(config)


def _common(config: Settings) -> Architecture:
    """The keys that all families share. Defaults are those of transformers' LlamaConfig."""
    hidden_size, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.invalid("num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
    if "head_dim" not in config and hidden_size % (2 * heads):
        raise config.invalid("hidden_size", f"an even multiple of num_attention_heads ({heads}), or set head_dim")
    head_dim = config.count("head_dim", hidden_size // heads)
    if head_dim % 2 or head_dim > _WIDEST_HEAD:
        raise config.invalid("head_dim", f"an even number up to {_WIDEST_HEAD}")
    context_length = config.count("max_position_embeddings", 2048)
    _refuse_unimplemented(config, context_length)
    return Architecture(
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden_size,
        mlp_size=config.count("intermediate_size"),
        layers=config.count("num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        attention_scale=head_dim**-0.5,
        norm_eps=config.positive("rms_norm_eps", 1e-6),
        rope=read_rope(config, head_dim, context_length),
        context_length=context_length,
        tied_head=config.flag("tie_word_embeddings", False),
    )


# Options that change the mathematics: the values that leave it alone, and what to use instead.
_NEUTRAL_VALUES: dict[str, tuple[tuple[object, ...], str]] = {
    "hidden_act": (("silu", "swish"), "the SiLU activation"),
    "quantization_config": (({},), "unquantised weights, which Kvell quantises as it loads them"),
    "quantization": (({},), "unquantised weights, which Kvell quantises as it loads them"),  # MLX's spelling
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


def _refuse_unimplemented(config: Settings, context_length: int) -> None:
    for key, (neutral, supported) in _NEUTRAL_VALUES.items():
        if key in config and config.values[key] not in neutral:
            raise config.unsupported(key, supported)
    if config.flag("use_sliding_window", True) and config.count("sliding_window", context_length) < context_length:
        raise config.unsupported("sliding_window", "attention over the whole context")
    kinds = config.get("layer_types", [], lambda value: isinstance(value, list), "a list of layer kinds")
    if any(kind != "full_attention" for kind in kinds):
        raise config.unsupported("layer_types", "full attention in every layer")
