"""What all blocks have in common: how they are run, and what they share within a step."""

from __future__ import annotations

from abc import ABC, abstractmethod

from torch import Tensor

from kvell.backends.pytorch.batch import Batch
from kvell.backends.pytorch.device import Kernels
from kvell.backends.pytorch.pool import DevicePages
from kvell.backends.pytorch.weights import Rope, scaled


class Step:
    def __init__(self, batch: Batch, pool: DevicePages, kernels: Kernels, embedded: Tensor) -> None:
        self.batch, self.pool, self.kernels = batch, pool, kernels
        self.embedded = embedded  # the residual stream before the first block
        self._turns: dict[Rope, tuple[Tensor, Tensor]] = {}
        self._growths: dict[tuple[float, int], Tensor] = {}

    def rotate(self, heads: Tensor, rope: Rope) -> None:
        """In place, on [tokens, heads, dim]."""
        if not len(rope.frequencies):
            return
        if rope not in self._turns:
            angles = self.batch.positions[:, None, None] * rope.frequencies
            self._turns[rope] = scaled(angles.cos(), rope.gain), scaled(angles.sin(), rope.gain)
        self.kernels.rotate(heads, *self._turns[rope], rope.interleaved)

    def growth(self, rate: float, period: int) -> Tensor:
        """[tokens, 1, 1]: the factor of each token's queries."""
        if (rate, period) not in self._growths:
            self._growths[rate, period] = 1 + rate * (self.batch.positions[:, None, None] // period).log1p()
        return self._growths[rate, period]


class Block(ABC):
    """Its namesake in `program.blocks` says what it computes. x is [tokens, hidden] in float32, and is not changed."""

    width: int  # channels of its widest values for one token, apart from those of x

    def run(self, x: Tensor, step: Step) -> Tensor:
        return x + self.addend(x, step)

    @abstractmethod
    def addend(self, x: Tensor, step: Step) -> Tensor: ...
