"""A digest of everything that decides the bits of a KV page. Stored keys depend on it, so it must not change."""

from __future__ import annotations

from typing import Any

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray


class Fingerprint:
    """Fed the very arrays that are packed, so it cannot describe a checkpoint that was replaced in between."""

    def __init__(self, threads: int) -> None:
        self._hash = blake3(derive_key_context="kvell model", max_threads=threads)

    def add(self, *values: str | float) -> None:
        self._hash.update(ascii(values).encode())

    def add_array(self, array: NDArray[Any]) -> None:
        self.add("bfloat16" if array.dtype == np.uint16 else array.dtype.name, *array.shape)
        self._hash.update(np.ascontiguousarray(array).view(np.uint8).data.cast("B"))

    def hexdigest(self) -> str:
        return self._hash.hexdigest()
