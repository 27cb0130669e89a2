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
    """(x * gain) @ weight.T + bias."""

    weight: Weight
    bias: Floats | None = None
    gain: float = 1.0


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
    window: int = 0  # keys that a query sees, its own included; 0 for all
    query_norm: Norm | None = None  # this and the next act on each head, before RoPE
    key_norm: Norm | None = None
    after: Norm | None = None  # acts on the result, before it is added to x


@dataclass(frozen=True)
class GatedMlp:
    """x += down(silu(gate(n)) * up(n)), with n = norm(x)."""

    norm: Norm
    gate: Linear
    up: Linear
    down: Linear
    after: Norm | None = None


@dataclass(frozen=True)
class Experts:
    """x += the sum of p[e] * down[e](silu(gate[e](n)) * up[e](n)) over the `chosen` experts e of highest p.

    n = norm(x) and p = softmax(router(n)). With `renormalize`, the chosen p are scaled to sum to 1.
    """

    norm: Norm
    router: Linear
    gates: tuple[Linear, ...]
    ups: tuple[Linear, ...]
    downs: tuple[Linear, ...]
    chosen: int
    renormalize: bool


Block = Attention | GatedMlp | Experts


@dataclass(frozen=True)
class Program:
    """logits = head(norm(blocks(embedding[token] * embedding_gain)))."""

    embedding: Weight  # [vocab, hidden]
    blocks: tuple[Block, ...]
    norm: Norm
    head: Linear
    heads: int
    kv_heads: int
    head_dim: int
    attention_scale: float
    rope: Rope
    embedding_gain: float = 1.0

    @property
    def vocab_size(self) -> int:
        return self.head.weight.shape[0]

    @property
    def layers(self) -> int:
        return sum(isinstance(block, Attention) for block in self.blocks)
