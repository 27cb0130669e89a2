"""A program's weights as tensors on a device, with matrices that share an input joined into one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvell.backends.base import Progress
from kvell.backends.pytorch.device import Device, to_tensor
from kvell.program import blocks as spec
from kvell.program.identity import Fingerprint

# Stored keys depend on it. It marks a change in what a page means, not in its rounding, which varies with the batch.
_PAGE_VERSION = 1


class Norm(NamedTuple):
    weight: Tensor  # float32
    eps: float


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    gain: float


class Attention(NamedTuple):
    norm: Norm
    query_key_value: Linear
    output: Linear
    window: int
    query_norm: Norm | None
    key_norm: Norm | None
    after: Norm | None


class GatedMlp(NamedTuple):
    norm: Norm
    gate_up: Linear
    down: Linear
    after: Norm | None


class Experts(NamedTuple):
    norm: Norm
    router: Linear  # float32: it is small, and a near tie decides a whole expert
    gate_up: Tensor  # [experts, 2 * inner, hidden]
    down: Tensor  # [experts, hidden, inner]
    gain: float
    chosen: int
    renormalize: bool


Block = Attention | GatedMlp | Experts


class Weights(NamedTuple):
    embedding: Tensor
    frequencies: Tensor
    blocks: list[Block]
    norm: Norm
    head: Linear


class Loader:
    """Holds one matrix at a time in host memory."""

    def __init__(self, program: spec.Program, device: Device) -> None:
        self._program, self._device = program, device
        self._dtype = device.dtype_for(to_tensor(program.embedding.read()[:1]).dtype)
        self.dtype_name = str(self._dtype).removeprefix("torch.")
        self.weight_bytes = 0  # that one token's step reads
        self.fingerprint = Fingerprint(device.threads)
        self.fingerprint.add("torch", _PAGE_VERSION, device.place.type, self.dtype_name)

    def load(self, progress: Progress) -> Weights:
        program, first, total = self._program, self._program.attending[0], len(self._program.blocks) + 1
        rope = first.rope
        self.fingerprint.add(first.heads, first.kv_heads, first.head_dim, float(first.scale))
        self.fingerprint.add(float(rope.gain), rope.interleaved, float(program.embedding_gain))
        frequencies, embedding = self._floats(rope.frequencies), self._join([program.embedding], self._dtype)
        blocks = []
        for done, block in enumerate(program.blocks):
            progress(done, total)
            blocks.append(self._block(block))
        # The head comes after the last KV, so it is no part of the fingerprint.
        fingerprint, self.fingerprint = self.fingerprint, Fingerprint(self._device.threads)
        head = self._linear(program.head, matrix=embedding if program.head.weight is program.embedding else None)
        norm, self.fingerprint = self._norm(program.norm), fingerprint
        progress(total, total)
        return Weights(embedding, frequencies, blocks, norm, head)

    def _block(self, block: spec.Block) -> Block:
        assert isinstance(block, spec.Attention | spec.GatedMlp | spec.Experts)
        norm = self._norm(block.norm)
        if isinstance(block, spec.Attention):
            assert block.key and block.value
            self.fingerprint.add("attention", block.window)
            matrices = self._linear(block.query, block.key, block.value), self._linear(block.output)
            head_norms = self._option(block.query_norm), self._option(block.key_norm)
            return Attention(norm, *matrices, block.window, *head_norms, self._option(block.after))
        if isinstance(block, spec.GatedMlp):
            self.fingerprint.add("mlp")
            matrices = self._linear(block.gate, block.up), self._linear(block.down)
            return GatedMlp(norm, *matrices, self._option(block.after))
        self.fingerprint.add("experts", block.chosen, block.renormalize)
        count, router = len(block.downs), self._linear(block.router, dtype=torch.float32)
        gate_up = [part for pair in zip(block.gates, block.ups, strict=True) for part in pair]
        first, second = (self._linear(*parts, share=block.chosen / count) for parts in (gate_up, block.downs))
        assert first.bias is None and second.bias is None and first.gain == 1, "no family's experts have these"
        stacks = first.weight.unflatten(0, (count, -1)), second.weight.unflatten(0, (count, -1))
        return Experts(norm, router, *stacks, second.gain, block.chosen, block.renormalize)

    def _linear(
        self, *parts: spec.Linear, dtype: torch.dtype | None = None, matrix: Tensor | None = None, share: float = 1.0
    ) -> Linear:
        """The parts' outputs side by side. `share` is how much of it one token reads."""
        (gain,), bias = {part.gain for part in parts}, None
        self.fingerprint.add(float(gain))
        if matrix is None:
            matrix = self._join([part.weight for part in parts], dtype or self._dtype)
        if any(part.bias is not None for part in parts):
            biases = [np.zeros(part.weight.shape[0], np.float32) if part.bias is None else part.bias for part in parts]
            bias = self._floats(np.concatenate(biases)).to(matrix.dtype)
        self.weight_bytes += round(share * matrix.nbytes)
        return Linear(matrix, bias, gain)

    def _join(self, weights: Sequence[spec.Weight], dtype: torch.dtype) -> Tensor:
        heights = [weight.shape[0] for weight in weights]
        joined = torch.empty(sum(heights), weights[0].shape[1], dtype=dtype, device=self._device.place)
        for rows, weight in zip(joined.split(heights), weights, strict=True):
            self.fingerprint.add_array(matrix := weight.read())
            rows.copy_(to_tensor(matrix))
        return joined

    def _floats(self, vector: spec.Floats) -> Tensor:
        self.fingerprint.add_array(vector)
        return to_tensor(vector).to(self._device.place)

    def _norm(self, norm: spec.Norm) -> Norm:
        self.fingerprint.add(float(norm.eps))
        return Norm(self._floats(norm.weight), norm.eps)

    def _option(self, norm: spec.Norm | None) -> Norm | None:
        self.fingerprint.add(norm is not None)
        return None if norm is None else self._norm(norm)
