"""Router hashes. Each names a block by its adapter, its salt and every token so far, whichever engine holds it."""

from __future__ import annotations

from array import array
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

TokenIds = Sequence[int] | NDArray[np.integer]
TOKEN_BYTES = 4


def root_hash(adapter: str | None, salt: str | None, exact: bool = True) -> int:
    return xxh3_64_intdigest(ascii((adapter or None, salt or None, exact)).encode())


def block_hash(parent: int, tokens: bytes, extra: bytes = b"") -> int:
    return xxh3_64_intdigest(tokens + extra, parent)


def ids_from_text(text: str | bytes) -> NDArray[np.uint32]:
    """Stand-ins for tokens, about as many as a tokenizer would give. Texts that begin alike get ids that do."""
    data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    return np.frombuffer(data, np.uint32, len(data) // TOKEN_BYTES)


class Prompt:
    """Hashes itself once for each block size that is asked for. Its ids are not `exact` if they only stand for text."""

    def __init__(self, ids: TokenIds, salt: str | None = None, adapter: str | None = None, exact: bool = True) -> None:
        self.length, self.exact = len(ids), exact
        self._tokens, self._root = _pack(ids), root_hash(adapter, salt, exact)
        self._hashes: dict[int, list[int]] = {}

    def hashes(self, block_size: int) -> list[int]:
        """Of its full blocks."""
        if block_size not in self._hashes:
            tokens, step, parent = self._tokens, block_size * TOKEN_BYTES, self._root
            # `block_hash`, inlined: this loop is much of the cost of routing.
            starts = range(0, len(tokens) - step + 1, step)
            self._hashes[block_size] = [parent := xxh3_64_intdigest(tokens[at : at + step], parent) for at in starts]
        return self._hashes[block_size]

    def reusable(self, block_size: int) -> list[int]:
        """The hashes of the full blocks before its last token."""
        return self.hashes(block_size)[: max(0, self.length - 1) // block_size]


def _pack(ids: TokenIds) -> bytes:
    if isinstance(ids, np.ndarray):
        return ids.astype(np.uint32, copy=False).tobytes()
    try:
        return array("I", ids if isinstance(ids, list) else list(ids)).tobytes()
    except OverflowError:  # no vocabulary has such an id, and it is for the replica to say so
        return array("I", [token if 0 <= token < 2**32 else 2**32 - 1 for token in ids]).tobytes()
