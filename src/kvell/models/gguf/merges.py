"""BPE merges for a vocabulary that only ranks its tokens."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np


def derive_merges(tokens: Sequence[str], usable: np.ndarray, costs: np.ndarray) -> list[str]:
    """Every way to join two usable tokens into a third, as "left right", with the cheapest result first."""
    cost = {
        text: cost
        for text, use, cost in zip(tokens, usable.tolist(), costs.tolist(), strict=True)
        if use and " " not in text
    }
    found = [
        (c, -cut, f"{text[:cut]} {text[cut:]}")
        for text, c in cost.items()
        for cut in range(1, len(text))
        if text[:cut] in cost and text[cut:] in cost
    ]
    return [merge for _, _, merge in sorted(found)]
