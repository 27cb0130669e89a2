"""Keeps the pool's next few pages backed by memory."""

from __future__ import annotations

import mmap

import numpy as np

from kvell.backends.base import Pages
from kvell.cache.pool import PagePool

_MOST_BYTES, _MOST_PAGES = 96 << 20, 128


class Headroom:
    """First touching memory can take longer than loading a page into it, in a virtual machine above all."""

    def __init__(self, pool: PagePool, pages: Pages) -> None:
        self._pool, self._pages = pool, pages
        self._wanted = min(_MOST_PAGES, _MOST_BYTES // (pages.nbytes // len(pages)))
        self._touched = 0

    def extend(self) -> bool:
        """Touches one page that has never been used. False if there are enough."""
        if not isinstance(self._pages, np.ndarray):  # PyTorch's pools are left to it
            return False
        self._touched = max(self._touched, self._pool.untouched)
        if self._touched >= min(self._pool.size, self._pool.untouched + self._wanted):
            return False
        self._pages[self._touched, :: mmap.PAGESIZE] = 0
        self._touched += 1
        return True
