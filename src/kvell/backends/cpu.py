"""The CPU back end: packs a program's weights, then runs each step in one native call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from kvell import _native
from kvell.backends.base import Limits, Pages, Progress, unwatched
from kvell.backends.fingerprint import Fingerprint
from kvell.backends.program import Attention, Block, Floats, GatedMlp, Linear, Norm, Program
from kvell.backends.step import Cost, PageLayout, Prediction, Sampling, Work
from kvell.errors import OptionError
from kvell.machine import available_memory, usable_cores


class CpuBackend:
    def __init__(
        self,
        program: Program,
        quant: str,
        threads: int | None = None,
        instruction_set: str = "auto",
        progress: Progress = unwatched,
    ) -> None:
        runnable = _native.instruction_sets()
        if instruction_set not in ("auto", *runnable):
            raise OptionError(
                f"On this CPU, --isa must be one of auto, {', '.join(runnable)}, not {instruction_set!r}."
            )
        self.cpu = _native.Cpu(runnable[0] if instruction_set == "auto" else instruction_set, threads or usable_cores())
        self.layout = PageLayout(program.layers, program.kv_heads, program.head_dim)
        self.vocab_size = program.vocab_size
        packer = _Packer(self.cpu, quant)
        self._decoder = packer.pack(program, progress)
        self.fingerprint = packer.fingerprint.hexdigest()
        self.cost = Cost.of(program, self._decoder.weight_bytes, self.layout)
        self.facts = {"isa": self.cpu.instruction_set, "threads": self.cpu.threads, "dtype": "float32"}
        self._samplings: WeakKeyDictionary[Sampling, _native.Sampling] = WeakKeyDictionary()

    def free_memory(self, step_tokens: int) -> int:
        return available_memory()

    def reserve_pages(self, count: int) -> NDArray[np.uint8]:
        """A pool [count, page_bytes] that takes memory only as its pages are written."""
        return _native.reserve(count * self.layout.page_bytes).reshape(count, -1)

    def step(self, batch: Sequence[Work], pool: Pages, logits: Floats | None = None) -> list[list[Prediction]]:
        assert isinstance(pool, np.ndarray)
        spans = [
            (*work[:5], self._native_sampling(work.sampling), None if work.masks is None else work.masks.reshape(-1))
            for work in batch
        ]
        return self._decoder.step(spans, pool, logits)

    def op_seconds(self) -> dict[str, float]:
        return self._decoder.op_seconds()

    def measure_limits(self) -> Limits:
        """With the best instruction set, whichever is in use."""
        cpu = _native.Cpu(_native.instruction_sets()[0], self.cpu.threads)
        return Limits(*cpu.measure_limits(min(2**30, available_memory() // 2)))

    def _native_sampling(self, sampling: Sampling) -> _native.Sampling:
        if (native := self._samplings.get(sampling)) is None:
            settings = vars(sampling) | {"logit_bias": sampling.logit_bias.view(np.uint64)}  # 8 bytes for each record
            native = self._samplings[sampling] = _native.Sampling(**settings)
        return native


class _Packer:
    """An option enters the fingerprint only where a model uses it, so that a new one changes no stored page's key."""

    def __init__(self, cpu: _native.Cpu, quant: str) -> None:
        self._cpu, self._quant = cpu, quant
        self.fingerprint = Fingerprint(cpu.threads)
        self.fingerprint.add("cpu", _native.NUMERICS_VERSION, cpu.fused, quant)

    def pack(self, program: Program, progress: Progress) -> _native.Decoder:
        rope, total = program.rope, len(program.blocks) + 1
        shape = program.heads, program.kv_heads, program.head_dim, float(program.attention_scale)
        self.fingerprint.add(*shape, float(rope.gain), rope.interleaved)
        turning = self._floats(rope.frequencies), rope.gain, rope.interleaved
        embedding = Linear(program.embedding, gain=program.embedding_gain)
        decoder = _native.Decoder(self._cpu, self._quant, self._linear(embedding), *shape, *turning)
        for done, block in enumerate(program.blocks):
            progress(done, total)
            self._add(decoder, block)
        # The head comes after the last KV, so it is no part of the fingerprint.
        head = program.head
        decoder.set_head((program.norm.weight, program.norm.eps), (head.weight.read(), head.bias, head.gain))
        progress(total, total)
        return decoder

    def _add(self, decoder: _native.Decoder, block: Block) -> None:
        norm, linear = self._norm(block.norm), self._linear
        if isinstance(block, Attention):
            if block.window:
                self.fingerprint.add("window", block.window)
            matrices = linear(block.query), linear(block.key), linear(block.value), linear(block.output)
            head_norms = self._option("query", block.query_norm), self._option("key", block.key_norm)
            decoder.add_attention(norm, *matrices, block.window, *head_norms, self._option("after", block.after))
        elif isinstance(block, GatedMlp):
            decoder.add_gated_mlp(
                norm, linear(block.gate), linear(block.up), linear(block.down), self._option("after", block.after)
            )
        else:
            self.fingerprint.add("experts", block.chosen, block.renormalize)
            gate_up = [linear(part) for pair in zip(block.gates, block.ups, strict=True) for part in pair]
            decoder.add_experts(
                norm, linear(block.router), gate_up, [*map(linear, block.downs)], block.chosen, block.renormalize
            )

    def _floats(self, vector: Floats) -> Floats:
        self.fingerprint.add_array(vector)
        return vector

    def _linear(self, linear: Linear) -> tuple[NDArray[Any], Floats | None, float]:
        self.fingerprint.add_array(matrix := linear.weight.read())
        if linear.gain != 1:
            self.fingerprint.add("gain", float(linear.gain))
        return matrix, None if linear.bias is None else self._floats(linear.bias), linear.gain

    def _norm(self, norm: Norm) -> tuple[Floats, float]:
        self.fingerprint.add(float(norm.eps))
        return self._floats(norm.weight), norm.eps

    def _option(self, name: str, norm: Norm | None) -> tuple[Floats, float] | None:
        if norm is None:
            return None
        self.fingerprint.add(name)
        return self._norm(norm)
