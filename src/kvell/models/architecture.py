"""What config.json says about a decoder. families.py says how each family differs from the common form."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kvell.backends.program import Rope
from kvell.models.layout import CONFIG_FILE, lacking
from kvell.models.rope import read_rope
from kvell.models.settings import Settings

_MOST_LAYERS = 1 << 16
_WIDEST_HEAD = 1 << 16  # channels; far above any model, and keeps a wrong head_dim from exhausting memory


@dataclass(frozen=True)
class Mixture:
    experts: int
    chosen: int  # for each token
    mlp_size: int
    layers: frozenset[int]  # the others have a plain MLP
    renormalize: bool = True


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
    windows: tuple[int, ...]  # per layer, the keys that a query sees; 0 for all
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False  # on queries and keys
    norms_after: bool = False  # on each block's result
    fused_gate_up: bool = False  # stored as one matrix
    embedding_gain: float = 1.0
    residual_gain: float = 1.0  # multiplies each block's result
    logit_gain: float = 1.0
    mixture: Mixture | None = None


def read_config(folder: Path) -> Settings:
    if not (folder / CONFIG_FILE).exists():
        raise lacking(folder, CONFIG_FILE, "name the folder that holds the model's config and weights")
    return Settings.read(folder / CONFIG_FILE)


def common(
    config: Settings,
    window_of: Callable[[int], int] | None = None,
    sliding: int | None = None,
    partial_rope: bool = False,
) -> Architecture:
    """The keys that all families share. Defaults are those of transformers' LlamaConfig.

    A family with sliding windows gives each layer's. If it heeds `layer_types`, it also gives a `sliding` layer's.
    """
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
    layers = config.count("num_hidden_layers")
    if layers > _MOST_LAYERS:
        raise config.invalid("num_hidden_layers", f"at most {_MOST_LAYERS}")
    _refuse_unimplemented(config)
    return Architecture(
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden_size,
        mlp_size=config.count("intermediate_size"),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        attention_scale=head_dim**-0.5,
        norm_eps=config.positive("rms_norm_eps", 1e-6),
        rope=read_rope(config, head_dim, context_length, partial_rope),
        context_length=context_length,
        tied_head=config.flag("tie_word_embeddings", False),
        windows=_windows(config, layers, context_length, window_of, sliding),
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


def _refuse_unimplemented(config: Settings) -> None:
    for key, (neutral, supported) in _NEUTRAL_VALUES.items():
        if key in config and config.values[key] not in neutral:
            raise config.unsupported(key, supported)


def _windows(
    config: Settings, layers: int, context: int, window_of: Callable[[int], int] | None, sliding: int | None
) -> tuple[int, ...]:
    if not window_of and config.flag("use_sliding_window", True) and config.count("sliding_window", context) < context:
        raise config.unsupported("sliding_window", "attention over the whole context")
    kinds = config.get("layer_types", [], lambda value: isinstance(value, list), "a list of layer kinds")
    by_kind = {"full_attention": 0} | ({"sliding_attention": sliding} if sliding else {})
    if not all(isinstance(kind, str) and kind in by_kind for kind in kinds):
        raise config.unsupported("layer_types", f"only {' and '.join(by_kind)} layers")
    if kinds and sliding is not None:
        if len(kinds) != layers:
            raise config.invalid("layer_types", f"a list of {layers}, one for each layer")
        return tuple(by_kind[kind] for kind in kinds)
    return tuple(window_of(layer) if window_of else 0 for layer in range(layers))
