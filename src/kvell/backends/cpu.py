"""The CPU back end: packs a program's weights, then runs each step in one native call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from kvell import _native
from kvell.backends.machine import available_memory, usable_cores
from kvell.backends.program import Attention, Floats, Linear, Norm, Program, Weight
from kvell.backends.step import Cost, PageLayout, Prediction, Sampling, Work
from kvell.errors import OptionError

Progress = Callable[[int, int], None]  # (done, total)


class Limits(NamedTuple):
    """What the machine can do per second. A multiply-add counts as two operations."""

    bytes: float
    integer_operations: float
    float_operations: float


def measure_limits(threads: int) -> Limits:
    cpu = _native.Cpu(_native.instruction_sets()[0], threads)
    return Limits(*cpu.measure_limits(min(2**30, available_memory() // 2)))


class CpuBackend:
    def __init__(
        self,
        program: Program,
        quant: str,
        threads: int | None = None,
        instruction_set: str = "auto",
        progress: Progress | None = None,
    ) -> None:
        runnable = _native.instruction_sets()
        if instruction_set not in ("auto", *runnable):
            raise OptionError(
                f"On this CPU, --isa must be one of auto, {', '.join(runnable)}, not {instruction_set!r}."
            )
        self.cpu = _native.Cpu(runnable[0] if instruction_set == "auto" else instruction_set, threads or usable_cores())
        self.layout = PageLayout(program.layers, program.kv_heads, program.head_dim)
        self._decoder = _pack(program, self.cpu, quant, progress or (lambda done, total: None))
        self.cost = Cost.of(program, self._decoder.weight_bytes, self.layout)
        self.op_seconds = self._decoder.op_seconds
        self._samplings: WeakKeyDictionary[Sampling, _native.Sampling] = WeakKeyDictionary()

    def reserve_pages(self, count: int) -> NDArray[np.uint8]:
        """A pool [count, page_bytes] that takes memory only as its pages are written."""
        return _native.reserve(count * self.layout.page_bytes).reshape(count, -1)

    def step(self, batch: Sequence[Work], pool: NDArray[np.uint8]) -> list[list[Prediction]]:
        """Writes each span's KV to its pages, and returns its predictions."""
        return self._decoder.step([(*work[:5], self._native_sampling(work.sampling)) for work in batch], pool)

    def _native_sampling(self, sampling: Sampling) -> _native.Sampling:
        if (native := self._samplings.get(sampling)) is None:
            native = self._samplings[sampling] = _native.Sampling(**vars(sampling))
        return native


def _pack(program: Program, cpu: _native.Cpu, quant: str, progress: Progress) -> _native.Decoder:
    rope, total = program.rope, len(program.blocks) + 1
    shape = program.heads, program.kv_heads, program.head_dim, program.attention_scale
    decoder = _native.Decoder(
        cpu, quant, _matrix(program.embedding), *shape, rope.frequencies, rope.gain, rope.interleaved
    )
    for done, block in enumerate(program.blocks):
        progress(done, total)
        if isinstance(block, Attention):
            decoder.add_attention(_norm(block.norm), *map(_linear, (block.query, block.key, block.value, block.output)))
        else:
            decoder.add_gated_mlp(_norm(block.norm), *map(_linear, (block.gate, block.up, block.down)))
    decoder.set_head(_norm(program.norm), _linear(program.head))
    progress(total, total)
    return decoder


def _matrix(weight: Weight) -> NDArray[Any]:
    array = weight.read()
    return array.view(np.uint16) if array.dtype.name == "bfloat16" else array


def _linear(linear: Linear) -> tuple[NDArray[Any], Floats | None]:
    return _matrix(linear.weight), linear.bias


def _norm(norm: Norm) -> tuple[Floats, float]:
    return norm.weight, norm.eps
