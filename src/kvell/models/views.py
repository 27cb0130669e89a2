"""Weights that a checkpoint stores in another order or encoding than a block takes them in."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvell.models.tensors import Tensor
from kvell.program.blocks import Weight

MXFP4_BLOCK = 32  # values that share a scale


@dataclass(frozen=True)
class Transposed:
    stored: Weight

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape[::-1]

    @property
    def itemsize(self) -> int:
        return self.stored.itemsize

    def read(self, rows: slice = slice(None)) -> NDArray[Any]:
        return np.ascontiguousarray(self.stored.read().T[rows])


@dataclass(frozen=True)
class Mxfp4:
    """Two values of 4 bits in a byte, the first in its low half, and a power of two for every 32. Read as bfloat16."""

    blocks: Tensor  # [outputs, inputs / 2]
    scales: Tensor  # [outputs, inputs / 32]

    itemsize = 2

    @property
    def shape(self) -> tuple[int, ...]:
        return self.blocks.shape[0], 2 * self.blocks.shape[1]

    def read(self, rows: slice = slice(None)) -> NDArray[Any]:
        scales = self.scales.read()[rows].astype(np.uint16)[..., None] << 8
        codes = scales | self.blocks.read()[rows].reshape(*scales.shape[:2], -1)
        return np.asarray(_mxfp4_pairs().take(codes)).view(np.uint16).reshape(len(codes), -1)


@dataclass(frozen=True)
class Alternate:
    """Every other row."""

    stored: Transposed | Mxfp4
    first: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape[0] // 2, self.stored.shape[1]

    @property
    def itemsize(self) -> int:
        return self.stored.itemsize

    def read(self) -> NDArray[Any]:
        return self.stored.read(slice(self.first, None, 2))


@dataclass(frozen=True)
class Picked:
    """The same run of rows from each of some equal groups, such as heads."""

    stored: Weight
    groups: int
    first: int
    count: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.groups * self.count, self.stored.shape[1]

    @property
    def itemsize(self) -> int:
        return self.stored.itemsize

    def read(self) -> NDArray[Any]:
        return self.pick(self.stored.read())

    def pick(self, rows: NDArray[Any]) -> NDArray[Any]:
        grouped = rows.reshape(self.groups, -1, *rows.shape[1:])
        return np.ascontiguousarray(grouped[:, self.first : self.first + self.count]).reshape(-1, *rows.shape[1:])


@cache
def _mxfp4_pairs() -> NDArray[np.uint32]:
    """By scale and byte, its two values in bfloat16, which holds them exactly."""
    sizes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
    with np.errstate(over="ignore"):
        values = np.ldexp(np.concatenate([sizes, -sizes]), np.arange(256, dtype=np.int32)[:, None] - 127)
    values[255] = np.nan  # as the format defines that scale
    halves = values.view(np.uint32) >> 16  # [scale, nibble]
    return np.asarray(halves[:, None, :] | halves[:, :, None] << 16).ravel()
