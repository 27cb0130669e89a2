"""Integers of a few bits, unpacked to a byte each. Every format fills its words from the low bits, without gaps."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvell.errors import ModelError
from kvell.models.views import Stored
from kvell.program.weights import ALL

Codes = NDArray[np.uint8]
_TILE = 256  # rows that are transposed at once, so that they stay in cache


def unpack(packed: Codes, bits: int) -> Codes:
    """Rows of bytes as rows of codes, perhaps with some padding at their ends."""
    if bits == 8:
        return packed
    if bits == 4:
        pairs = packed.astype(np.uint16)
        pairs |= pairs << 4
        pairs &= 0x0F0F
        return pairs.view(np.uint8)
    # `bits` bytes hold eight codes. They are loaded as one word, whose halves, quarters and eighths then move apart.
    height, count = len(packed), -(-packed.shape[1] // bits)
    padded = np.zeros((height, count * bits + 8), np.uint8)
    padded[:, : packed.shape[1]] = packed
    words = np.ndarray((height, count), np.uint64, padded.data, strides=(padded.shape[1], bits)).copy()
    for run in (4, 2, 1):
        mask = sum(((1 << run * bits) - 1) << start for start in range(0, 64, 16 * run))
        words = words & mask | (words & mask << run * bits) << run * (8 - bits)
    return words.view(np.uint8)


@dataclass(frozen=True, eq=False)
class AlongInputs(Stored):
    """A word holds neighbours in a row."""

    words: Stored  # [..., outputs, inputs * bits / 32]
    bits: int

    @classmethod
    def of(cls, words: Stored, bits: int) -> AlongInputs:
        return cls(words.path, "U8", (*words.shape[:-1], words.width * 32 // bits), words, bits)

    def read(self, rows: slice = ALL) -> Codes:
        return unpack(self.words.read(rows).view(np.uint8), self.bits)[:, : self.width]


@dataclass(frozen=True, eq=False)
class AlongOutputs(Stored):
    """A word holds neighbours in a column."""

    words: Stored  # [outputs * bits / 32, columns]
    bits: int
    places: tuple[int, ...] = ()  # of the neighbours in their word, if they are not in order

    def read(self, rows: slice = ALL) -> Codes:
        # After so many codes, one starts a word again.
        period = 32 // math.gcd(32, self.bits)
        length, (first, end, _) = period * self.bits // 32, rows.indices(self.height)
        start, stop = first // period, -(-end // period)
        words = self.words.read(slice(start * length, stop * length)).view(np.uint32)
        if lacking := (stop - start) * length - len(words):
            words = np.pad(words, ((0, lacking), (0, 0)))
        codes = np.empty(((stop - start) * period, self.width), np.uint8)
        for row, place in enumerate(self.places or range(period)):
            word, shift = divmod(place * self.bits, 32)
            values = words[word::length] >> shift
            if shift + self.bits > 32:
                values |= words[word + 1 :: length] << 32 - shift
            codes[row::period] = values
        codes &= (1 << self.bits) - 1
        return codes[first - start * period : end - start * period]


@dataclass(frozen=True, eq=False)
class Signed(Stored):
    """Signed bytes, as codes whose middle stands for 0."""

    values: Stored
    bits: int

    @classmethod
    def of(cls, values: Stored, bits: int) -> Signed:
        return cls(values.path, "U8", values.shape, values, bits)

    def read(self, rows: slice = ALL) -> Codes:
        codes = self.values.read(rows).view(np.uint8) + np.uint8(1 << self.bits - 1)
        if self.bits < 8 and codes.max() >> self.bits:
            raise ModelError(
                f"{self.path} has integers of more than the {self.bits} bits that config.json gives them; "
                "use matching config and weights"
            )
        return codes


@dataclass(frozen=True, eq=False)
class Flipped(Stored):
    """A file's matrix transposed, in tiles: a walk down its whole columns would miss the caches at every step."""

    whole: Stored

    @classmethod
    def of(cls, whole: Stored) -> Flipped:
        return cls(whole.path, whole.dtype, whole.shape[::-1], whole)

    def read(self, rows: slice = ALL) -> NDArray[Any]:
        strip = self.whole.read()[:, rows]
        flipped = np.empty(strip.shape[::-1], strip.dtype)
        for first in range(0, len(strip), _TILE):
            flipped[:, first : first + _TILE] = strip[first : first + _TILE].copy().T
        return flipped
