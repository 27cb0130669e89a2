"""BPE merges for a vocabulary that only ranks its tokens."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

_BASE = 0x9E3779B97F4A7C15  # odd, so that it has an inverse modulo 2**64


def derive_merges(tokens: Sequence[str], usable: np.ndarray, costs: np.ndarray) -> list[str]:
    """Every way to join two usable tokens into a third, as "left right", with the cheapest result first.

    Looking up both sides of a million cuts takes Python over a second, so NumPy does it by their hashes.
    """
    kept = [token for token in np.flatnonzero(usable).tolist() if " " not in tokens[token]]
    texts = [tokens[token] for token in kept]
    if not texts:
        return []
    whole, cut = _cuts(texts)
    # Of equal merges sentencepiece takes the leftmost, whose left part is thus the first to grow.
    order = np.lexsort((-cut, costs[kept][whole]))
    chosen = zip(map(texts.__getitem__, whole[order].tolist()), cut[order].tolist(), strict=True)
    return [f"{text[:at]} {text[at:]}" for text, at in chosen]


def _cuts(texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """The index of a text and an offset in it, wherever both sides are texts too."""
    letters = np.frombuffer("".join(texts).encode("utf-32-le"), np.uint32)
    lengths = np.fromiter(map(len, texts), np.int64, len(texts))
    ends = np.cumsum(lengths)
    starts = ends - lengths
    powers, inverses = (np.full(len(letters), base, np.uint64).cumprod() for base in (_BASE, pow(_BASE, -1, 2**64)))
    sums = np.zeros(len(letters) + 1, np.uint64)
    np.cumsum((letters + 1) * powers, out=sums[1:])

    def hashes(start: np.ndarray, end: np.ndarray) -> np.ndarray:
        return np.asarray((sums[end] - sums[start]) * inverses[start] * np.uint64(_BASE))

    known = np.sort(hashes(starts, ends))
    # A table of the top bits turns away most sides, several times faster than the search.
    shift = np.uint64(64 - len(known).bit_length() - 4)
    table = np.zeros(1 << (64 - int(shift)), bool)
    table[known >> shift] = True
    owner = np.repeat(np.arange(len(texts)), lengths)
    at = np.flatnonzero(np.arange(len(letters)) > starts[owner])
    left, right = hashes(starts[owner[at]], at), hashes(at, ends[owner[at]])
    found = np.flatnonzero(table[left >> shift] & table[right >> shift])
    for side in (left, right):
        found = found[known[np.searchsorted(known[:-1], side[found])] == side[found]]
    whole = owner[at[found]]
    return whole, at[found] - starts[whole]
