"""From logits to probabilities, and from probabilities to tokens. The vocabulary is always the last axis."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvell.errors import ModelError

Floats: TypeAlias = NDArray[np.float32]

_COLDEST, _HOTTEST = 1e-30, 1e30  # temperatures that float32 can divide by


@dataclass(frozen=True)
class Filter:
    top_k: int  # 0: off
    top_p: float  # 0: off
    temperature: float  # 0: greedy

    def probabilities(self, logits: Floats) -> Floats:
        largest = logits.max(-1, keepdims=True)
        if not np.isfinite(largest).all():
            raise ModelError("The model's logits are not finite. Check its weights, or load it with more precision.")
        if self.temperature == 0:
            return np.asarray(np.arange(logits.shape[-1]) == logits.argmax(-1, keepdims=True), np.float32)
        with np.errstate(over="ignore", under="ignore"):
            weights: Floats = np.exp((logits - largest) / min(max(self.temperature, _COLDEST), _HOTTEST))
            if 0 < self.top_k < logits.shape[-1]:
                weights *= logits >= np.partition(logits, -self.top_k)[..., -self.top_k, None]
            if 0 < self.top_p < 1:
                weights *= _nucleus(weights, self.top_p)
            weights /= weights.sum(-1, keepdims=True)
        return weights


def _nucleus(weights: Floats, top_p: float) -> NDArray[np.bool_]:
    """The tokens with at most `top_p` of the mass ranked above them. Among equals, the lower id ranks higher."""
    ranked = np.sort(weights)[..., ::-1]  # sorting values is several times faster than sorting indexes
    mass = ranked.cumsum(-1, np.float64)
    count = 1 + (mass[..., :-1] <= top_p * mass[..., -1:]).sum(-1, keepdims=True)
    least = np.take_along_axis(ranked, count - 1, -1)
    above, level = weights > least, weights == least
    kept: NDArray[np.bool_] = above | (level & (level.cumsum(-1) <= count - above.sum(-1, keepdims=True)))
    return kept


def draw(weights: Floats, random: np.random.Generator) -> NDArray[np.int64]:
    """One token for each row of [batch, vocabulary]. Rows need not sum to 1, and a weight of 0 is never drawn."""
    mass = weights.cumsum(-1, np.float64)
    tokens: NDArray[np.int64] = (mass <= random.random((len(mass), 1)) * mass[:, -1:]).sum(-1)
    return tokens
