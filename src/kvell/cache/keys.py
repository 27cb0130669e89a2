"""A page's key names everything that decides its contents: the namespace and every token up to the page's end."""

from __future__ import annotations

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

Key = bytes
KEY_BYTES = 16


def root_key(*parts: str | None) -> Key:
    """The parent of a sequence's first page. Different parts never give the same key."""
    return blake3(ascii(parts).encode(), derive_key_context="kvell root key").digest(KEY_BYTES)


def page_key(parent: Key, tokens: NDArray[np.int32]) -> Key:
    return blake3(parent + tokens.tobytes()).digest(KEY_BYTES)
