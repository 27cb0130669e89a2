from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

PAGE_TOKENS: int
NUMERICS_VERSION: int

_Norm = tuple[NDArray[np.float32], float]  # weight, eps
_Linear = tuple[NDArray[Any], NDArray[np.float32] | None]  # weight (bfloat16 as uint16), bias
_Span = tuple[NDArray[np.int32], NDArray[np.int32], int, int, int, Sampling]  # tokens, pages, start, count, outputs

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
        embedding: NDArray[Any],
        heads: int,
        kv_heads: int,
        head_dim: int,
        attention_scale: float,
        rope_frequencies: NDArray[np.float32],
        rope_gain: float,
        rope_interleaved: bool,
        /,
    ) -> None: ...
    def add_attention(self, norm: _Norm, query: _Linear, key: _Linear, value: _Linear, output: _Linear, /) -> None: ...
    def add_gated_mlp(self, norm: _Norm, gate: _Linear, up: _Linear, down: _Linear, /) -> None: ...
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
