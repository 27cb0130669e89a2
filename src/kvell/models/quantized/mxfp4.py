"""MXFP4: floats of 4 bits, with a power of two for every 32. bfloat16 holds them exactly."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvell.models.views import Stored
from kvell.program.weights import ALL, Levels

BLOCK = 32  # values that share a scale
# The values doubled, so the unit is half the scale.
LEVELS = Levels(4, unit="BF16", table=(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12))

_UNITS = (np.ldexp(np.float32(1), np.arange(256) - 128).view(np.uint32) >> 16).astype(np.uint16)
_UNITS[255] = 0x7FC0  # the format defines that scale as NaN


@dataclass(frozen=True, eq=False)
class Mxfp4(Stored):
    """Neighbours share a byte, the first in its low half."""

    blocks: Stored  # [..., inputs / 32, 16]
    scales: Stored  # [..., inputs / 32]

    @classmethod
    def of(cls, blocks: Stored, scales: Stored) -> Mxfp4:
        return cls(blocks.path, "BF16", (*scales.shape[:-1], scales.width * BLOCK), blocks, scales, levels=LEVELS)

    def encoded(self, rows: slice = ALL) -> NDArray[np.uint8]:
        first, end, _ = rows.indices(self.height)
        pairs = self.blocks.read(slice(first * self.scales.width, end * self.scales.width)).astype(np.uint16)
        codes = ((pairs | pairs << 4) & 0x0F0F).view(np.uint8).reshape(end - first, -1)
        return LEVELS.records(codes, _UNITS[self.scales.read(rows)])
