"""The pages of layers that see only a window: a chain holds the last few, and can resume only where those are cached.

They are pages like any other to the pool and the tiers, with keys that derive from that of the main page beside them.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from kvell.cache.chain import Chain
from kvell.cache.keys import Key, Label, side_label
from kvell.cache.loader import Load
from kvell.cache.pool import PagePool
from kvell.cache.tier import PageMemory, Source
from kvell.program.layout import Window


class Windows:
    """Keeps the rows of a chain's tables after the first. A *depth* counts main pages."""

    def __init__(self, window: Window, pool: PagePool) -> None:
        self.window, self._pool = window, pool

    def before(self, depth: int) -> range:
        """What a chain needs to resume at a depth."""
        return range(max(0, depth - self.window.depths), depth)

    def labels(self, main: Key, depth: int) -> list[Label]:
        return [side_label(main, depth, table) for table in range(1, 1 + self.window.tables)]

    def is_wanted(self, chain: Chain, depth: int) -> bool:
        return any(depth in self.before(resume) for resume in chain.resumes)

    def deepest(self, chain: Chain, limit: int) -> int:
        """Where the pool alone lets a chain resume."""
        while True:
            missing = next((depth for depth in self.before(limit) if not self._cached(chain, depth)), None)
            if missing is None:
                return limit
            limit = missing

    def attach(self, chain: Chain, resume: int) -> None:
        if len(chain.tables) == 1:
            chain.tables = np.pad(chain.tables, [(0, self.window.tables), (0, 0)])
            chain.page_table = chain.tables[0]
        chain.near, chain.near_published = self.before(resume), resume
        for depth in chain.near:
            chain.tables[1:, depth] = pages = self._cached(chain, depth)
            for page in pages:
                self._pool.hold(page)

    def grow(self, chain: Chain, depths: int) -> bool:
        while chain.near.stop < depths:
            if self._pool.available < self.window.tables:
                return False
            chain.tables[1:, chain.near.stop] = [self._pool.allocate() for _ in range(self.window.tables)]
            chain.near = range(chain.near.start, chain.near.stop + 1)
        return True

    def load(self, chain: Chain, limit: int, memory: PageMemory) -> WindowedLoad:
        """The chain keeps the window that it has, in case the tiers have no deeper one."""
        chain.spare = [self._pool.allocate() for _ in range(len(self.before(limit)) * self.window.tables)]
        return WindowedLoad(self, chain, limit, memory)

    def adopt(self, chain: Chain, resume: int) -> None:
        """Takes the spare pages, which a load has filled, as the window. The chain must hold no other."""
        chain.near = near = self.before(resume)
        chain.near_published, used = near.start, len(near) * self.window.tables
        chain.tables[1:, near.start : near.stop] = np.reshape(chain.spare[:used], (len(near), -1)).T
        del chain.spare[:used]

    def _cached(self, chain: Chain, depth: int) -> list[int]:
        """All of a depth's pages, or none."""
        pages = self._pool.match(label.key for label in self.labels(chain.key(depth), depth))
        return pages if len(pages) == self.window.tables else []


class WindowedLoad(Load):
    """Fills the main pages, and then the spare ones with the deepest window that the tiers have among them."""

    def __init__(self, windows: Windows, chain: Chain, limit: int, memory: PageMemory) -> None:
        self._windows, self._first, self._spare = windows, chain.published, list(chain.spare)
        self._mains = [chain.key(depth) for depth in range(limit)]
        self.usable = 0  # of `tiers`
        super().__init__(self._mains[self._first :], chain.pages[self._first : limit], memory)

    def run(self, sources: Sequence[Source]) -> None:
        super().run(sources)
        resume, damaged = self._first + len(self.tiers), self.damaged
        while resume > self._first and not self.ended:
            depths, filled = self._windows.before(resume), list[str]()
            keys = [label.key for depth in depths for label in self._windows.labels(self._mains[depth], depth)]
            self._fetch(sources, keys, self._spare, filled)
            self.damaged = damaged = damaged or self.damaged
            if len(filled) == len(keys):
                self.usable = resume - self._first
                return
            # Every window that ends between the missing page and here would need it too.
            resume = depths[len(filled) // self._windows.window.tables]
