from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

PAGE_TOKENS: int
NUMERICS_VERSION: int

_Norm = tuple[NDArray[np.float32], float]  # weight, eps
_Linear = tuple[NDArray[Any], NDArray[np.float32] | None, float]  # weight (bfloat16 as uint16), bias, gain
# Tokens, pages, start, count, outputs, sampling, masks.
_Span = tuple[NDArray[np.int32], NDArray[np.int32], int, int, int, Sampling, NDArray[np.uint32] | None]

def instruction_sets() -> list[str]: ...
def reserve(size: int, /) -> NDArray[np.uint8]: ...
def find_repeat(tokens: NDArray[np.int32], count: int, longest: int, /) -> tuple[int, int]: ...

class Cpu:
    def __init__(self, instruction_set: str, threads: int, /) -> None: ...
    @property
    def instruction_set(self) -> str: ...
    @property
    def fused(self) -> bool: ...
    @property
    def threads(self) -> int: ...
    def measure_limits(self, size: int, /) -> tuple[float, float, float]: ...

class Sampling:
    def __init__(self, **fields: object) -> None: ...

class Decoder:
    def __init__(
        self,
        cpu: Cpu,
        quant: str,
        embedding: _Linear,
        heads: int,
        kv_heads: int,
        head_dim: int,
        attention_scale: float,
        rope_frequencies: NDArray[np.float32],
        rope_gain: float,
        rope_interleaved: bool,
        /,
    ) -> None: ...
    def add_attention(
        self,
        norm: _Norm,
        query: _Linear,
        key: _Linear,
        value: _Linear,
        output: _Linear,
        window: int,
        query_norm: _Norm | None,
        key_norm: _Norm | None,
        after: _Norm | None,
        /,
    ) -> None: ...
    def add_gated_mlp(self, norm: _Norm, gate: _Linear, up: _Linear, down: _Linear, after: _Norm | None, /) -> None: ...
    def add_experts(
        self,
        norm: _Norm,
        router: _Linear,
        gate_up: Sequence[_Linear],
        down: Sequence[_Linear],
        chosen: int,
        renormalize: bool,
        /,
    ) -> None: ...
    def set_head(self, norm: _Norm, head: _Linear, /) -> None: ...
    @property
    def weight_bytes(self) -> int: ...
    def op_seconds(self) -> dict[str, float]: ...
    def step(
        self, spans: Sequence[_Span], pool: NDArray[np.uint8], logits: NDArray[np.float32] | None = None
    ) -> list[list[tuple[int, float, tuple[tuple[int, float], ...]]]]: ...

def attend(
    cpu: Cpu,
    queries: NDArray[np.float32],
    keys: NDArray[Any],
    values: NDArray[Any],
    page_ids: NDArray[np.int64],
    query_counts: NDArray[np.int64],
    key_counts: NDArray[np.int64],
    scale: float,
    causal: bool,
    output: NDArray[np.float32],
    /,
) -> None: ...
def rotate_neighbours(
    cpu: Cpu, x: NDArray[np.float32], cos: NDArray[np.float32], sin: NDArray[np.float32], /
) -> None: ...
def penalize(
    logits: NDArray[np.float32],
    presence: NDArray[np.float32],
    frequency: NDArray[np.float32],
    rows: NDArray[np.int64],
    token_ids: NDArray[np.int64],
    counts: NDArray[np.int64],
    /,
) -> None: ...
def route(
    cpu: Cpu, logits: NDArray[np.float32], renormalize: bool, weights: NDArray[np.float32], ids: NDArray[np.int32], /
) -> None: ...
def mix_experts(
    cpu: Cpu,
    x: NDArray[np.float32],
    gate_up: NDArray[Any],
    down: NDArray[Any],
    used: NDArray[np.int64],
    ids: NDArray[np.int64],
    weights: NDArray[np.float32],
    output: NDArray[np.float32],
    /,
) -> None: ...
