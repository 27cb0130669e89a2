"""The few pre-fused ops in which a decoder is described once, for every back end to replay."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


class Weight(Protocol):
    """A checkpoint matrix [outputs, inputs], read on demand so that loading holds one at a time."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self) -> NDArray[Any]:
        """C-contiguous float32, float16, or bfloat16 as uint16. Dropping the array gives its memory back."""


@dataclass(frozen=True)
class Norm:
    """x / sqrt(mean(x²) + eps) * weight."""

    weight: Floats
    eps: float


@dataclass(frozen=True)
class Linear:
    """x @ weight.T + bias."""

    weight: Weight
    bias: Floats | None = None


@dataclass(frozen=True)
class Rope:
    """Turns channel pair i of each head by position * frequencies[i]. Channels past the last pair stay."""

    frequencies: Floats  # [pairs], in radians per position
    gain: float = 1.0  # multiplies cos and sin
    interleaved: bool = False  # pair i is channels (2i, 2i + 1) rather than (i, i + pairs)


@dataclass(frozen=True)
class Attention:
    """x += output(attend(rope(query(n)), rope(key(n)), value(n))), with n = norm(x). Owns one layer of each KV page."""

    norm: Norm
    query: Linear
    key: Linear
    value: Linear
    output: Linear


@dataclass(frozen=True)
class GatedMlp:
    """x += down(silu(gate(n)) * up(n)), with n = norm(x)."""

    norm: Norm
    gate: Linear
    up: Linear
    down: Linear


@dataclass(frozen=True)
class Program:
    """logits = head(norm(blocks(embedding[token])))."""

    embedding: Weight  # [vocab, hidden]
    blocks: tuple[Attention | GatedMlp, ...]
    norm: Norm
    head: Linear
    heads: int
    kv_heads: int
    head_dim: int
    attention_scale: float
    rope: Rope

    @property
    def vocab_size(self) -> int:
        return self.head.weight.shape[0]

    @property
    def layers(self) -> int:
        return sum(isinstance(block, Attention) for block in self.blocks)
