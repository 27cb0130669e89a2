"""What the families with recurrent layers share."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kvell.models.parts import Layer
from kvell.models.settings import Settings
from kvell.program.blocks import Convolution, Floats, Linear, Mamba2

_LARGEST = 1 << 10  # heads, or channels of one; far above any model
_NO_STEP_LIMITS = ([0, float("inf")], [0, {"__float__": "Infinity"}])  # the second is how transformers 5 writes it


class RecurrentHeads(NamedTuple):
    heads: int
    value_dim: int
    key_heads: int
    key_dim: int

    @classmethod
    def of(cls, config: Settings, *keys: str) -> RecurrentHeads:
        """`keys` name the four in the config."""
        for key in keys:
            if config.count(key) > _LARGEST:
                raise config.invalid(key, f"at most {_LARGEST}")
        shape = cls(*map(config.count, keys))
        if shape.heads % shape.key_heads:
            raise config.invalid(keys[2], f"a divisor of {keys[0]} ({shape.heads})")
        return shape

    @property
    def width(self) -> int:
        return self.heads * self.value_dim

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_dim


def precise(linear: Linear) -> Linear:
    """For a small matrix whose errors would pile up in a state."""
    return replace(linear, least_bits=8)


def decay_rates(logarithms: Floats) -> Floats:
    """By way of float64, since NumPy's float32 exp differs between CPUs."""
    return np.exp(np.minimum(logarithms, 80, dtype=np.float64)).astype(np.float32)


def mamba2(layer: Layer, name: str, shape: RecurrentHeads, taps_key: str, bias: bool, convolution_bias: bool) -> Mamba2:
    config, width, key_width = layer.parts.config, shape.width, shape.key_width
    if "time_step_limit" in config and config.values["time_step_limit"] not in _NO_STEP_LIMITS:
        raise config.unsupported("time_step_limit", "steps that are not clamped")
    sizes = width, width, key_width, key_width, shape.heads
    gate, value, key, query, steps = layer.fused(f"{name}.in_proj", *sizes, bias=bias)
    stored = layer.convolution(f"{name}.conv1d", width + 2 * key_width, taps_key, convolution_bias)

    def queries_first(channels: Floats) -> Floats:
        return np.concatenate(np.split(channels, [width, width + key_width], axis=-1)[::-1], axis=-1)

    return Mamba2(
        layer.norm("input_layernorm"),
        (query, key, value),
        Convolution(queries_first(stored.weight), None if stored.bias is None else queries_first(stored.bias)),
        precise(steps),
        layer.vector(f"{name}.dt_bias", shape.heads),
        decay_rates(layer.vector(f"{name}.A_log", shape.heads)),
        gate,
        layer.norm(f"{name}.norm", width),
        layer.result(f"{name}.out_proj", width, bias),
        shape.key_heads,
        layer.vector(f"{name}.D", shape.heads),
    )
