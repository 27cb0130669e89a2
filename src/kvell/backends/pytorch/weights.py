"""Weights as tensors on a device, and the reader that takes them there."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import linear, rms_norm

from kvell.backends.pytorch.device import Device, to_tensor
from kvell.program import blocks as spec
from kvell.program.identity import Fingerprint
from kvell.program.layout import PageLayout
from kvell.program.weights import Weight

# Stored keys depend on it. It marks a change in what a page means, not in its rounding, which varies with the batch.
_PAGE_VERSION = 1


class Norm(NamedTuple):
    weight: Tensor  # float32, as is the result
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return rms_norm(x.float(), self.weight.shape, self.weight, self.eps)


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    gain: float

    def __call__(self, x: Tensor) -> Tensor:
        return linear(scaled(x, self.gain).to(self.weight.dtype), self.weight, self.bias)

    def stacked(self, count: int) -> Linear:
        """As so many matrices: weight [count, outputs, inputs] and bias [count, outputs]."""
        bias = None if self.bias is None else self.bias.unflatten(0, (count, -1))
        return Linear(self.weight.unflatten(0, (count, -1)), bias, self.gain)


@dataclass(frozen=True, eq=False)
class Rope:
    """Blocks that turn alike share one, so that a step works out its angles once."""

    frequencies: Tensor
    gain: float
    interleaved: bool


def scaled(x: Tensor, gain: float) -> Tensor:
    return x if gain == 1 else x * gain


def normed(x: Tensor, norm: Norm | None) -> Tensor:
    return x if norm is None else norm(x)


class WeightReader:
    """Holds one matrix at a time in host memory. Stored keys depend on the order in which it is asked for them."""

    def __init__(self, program: spec.Program, layout: PageLayout, device: Device) -> None:
        self._device, first = device, program.attending[0]
        self._ropes: dict[tuple[bytes, float, bool], Rope] = {}
        self._tables: dict[Weight, Tensor] = {}
        self.slots = iter(layout.slots_read(program))  # each block that attends takes the next
        self.cells = iter(layout.cells)  # and each that has a state
        self.dtype = device.dtype_for(to_tensor(program.embedding.read(slice(1))).dtype)
        self.dtype_name = str(self.dtype).removeprefix("torch.")
        self.weight_bytes = 0  # that one token's step reads
        self.fingerprint = Fingerprint(device.threads)
        self.fingerprint.add("torch", _PAGE_VERSION, device.place.type, self.dtype_name)
        self.fingerprint.add(first.heads, first.kv_heads, first.head_dim, float(first.scale))
        self.fingerprint.add(float(first.rope.gain), first.rope.interleaved, float(program.embedding_gain))
        self.fingerprint.add_array(first.rope.frequencies)
        self.fingerprint.add_options(program, layout)

    def linear(self, *parts: spec.Linear | None, dtype: torch.dtype | None = None, share: float = 1.0) -> Linear:
        """The outputs of those that are given, side by side. `share` is how much of it one token reads."""
        given = [part for part in parts if part]
        (gain,), bias = {part.gain for part in given}, None
        self.fingerprint.add(float(gain))
        matrix = self._tables.get(given[0].weight) if len(given) == 1 else None  # a head that is tied to the embedding
        if matrix is None:
            matrix = self._join([part.weight for part in given], dtype or self.dtype)
        if any(part.bias is not None for part in given):
            biases = [np.zeros(part.weight.shape[0], np.float32) if part.bias is None else part.bias for part in given]
            bias = self._hashed(np.concatenate(biases)).to(matrix.dtype)
        self.weight_bytes += round(share * matrix.nbytes)
        return Linear(matrix, bias, gain)

    def table(self, weight: Weight) -> Tensor:
        """A matrix with a row for each token. It is read once, however many blocks ask for it."""
        if weight not in self._tables:
            self._tables[weight] = self._join([weight], self.dtype)
        return self._tables[weight]

    def norm(self, norm: spec.Norm) -> Norm:
        self.fingerprint.add(float(norm.eps))
        return Norm(self._hashed(norm.weight), norm.eps)

    def optional_norm(self, norm: spec.Norm | None) -> Norm | None:
        self.fingerprint.add(norm is not None)
        return None if norm is None else self.norm(norm)

    # The next four are for what `add_options` has hashed already.

    def send(self, array: NDArray[Any]) -> Tensor:
        return to_tensor(array).to(self._device.place)

    def unhashed_norm(self, norm: spec.Norm | None) -> Norm | None:
        return None if norm is None else Norm(self.send(norm.weight), norm.eps)

    def unhashed_vector(self, vector: spec.Floats | None) -> Tensor | None:
        return None if vector is None else self.send(vector)

    def rope(self, rope: spec.Rope) -> Rope:
        if (key := (rope.frequencies.tobytes(), rope.gain, rope.interleaved)) not in self._ropes:
            self._ropes[key] = Rope(self.send(rope.frequencies), rope.gain, rope.interleaved)
        return self._ropes[key]

    def _join(self, weights: Sequence[Weight], dtype: torch.dtype) -> Tensor:
        heights = [weight.shape[0] for weight in weights]
        joined = torch.empty(sum(heights), weights[0].shape[1], dtype=dtype, device=self._device.place)
        for rows, weight in zip(joined.split(heights), weights, strict=True):
            self.fingerprint.add_array(matrix := weight.read())
            rows.copy_(to_tensor(matrix))
        return joined

    def _hashed(self, vector: spec.Floats) -> Tensor:
        self.fingerprint.add_array(vector)
        return self.send(vector)
