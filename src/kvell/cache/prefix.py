"""The prefix cache: the working pool and the tiers below it, as one."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Sequence

from kvell.cache.chain import Chain
from kvell.cache.events.journal import Journal
from kvell.cache.eviction import Stamp
from kvell.cache.history import CacheMiss, History
from kvell.cache.keys import Key, Space
from kvell.cache.loader import Load, Loader
from kvell.cache.pool import PagePool
from kvell.cache.tier import Bytes, PageMemory, Source, Tier
from kvell.cache.write_behind import WriteBehind

ONE_OFF_SECONDS = 600  # a page that has been used only once counts as this much older
FLUSH_SECONDS = 20
_LEAST_HISTORY = 16384  # pages
_STAMP_GAP = 50_000  # nanoseconds between two stamps at least, which leaves one for each page of a chain


class PrefixCache:
    """Tiers are inclusive: a full page is written behind to all of them. Not thread-safe, and never blocks on a tier.

    Every tier evicts the page with the lowest stamp. A stamp is the time of last use, less a nanosecond for each page
    before it, so that a chain loses its tail first, and less `one_off_seconds` unless the page is likely to recur.
    """

    name = "device"

    def __init__(
        self,
        pages: int,
        page_tokens: int,
        memory: PageMemory | None = None,
        tiers: Sequence[Tier] = (),
        clock: Callable[[], int] = time.time_ns,
        one_off_seconds: float = ONE_OFF_SECONDS,
        peers: Source | None = None,
    ) -> None:
        self.page_tokens = page_tokens
        self.pool = PagePool(pages, self._dropping)
        self.on_load: Callable[[], None] = lambda: None  # called from another thread when a load ends
        self._memory, self._clock, self._last_stamp = memory, clock, 0
        self._one_off_age = int(one_off_seconds * 1e9)
        self._history = History(max(_LEAST_HISTORY, 4 * pages))
        self.writers = [WriteBehind(tier, memory) for tier in tiers] if memory is not None else []
        sources = [*self.writers, *([peers] if peers else [])]
        self._loader = Loader(sources, lambda: self.on_load()) if sources else None
        self._journal: Journal | None = None
        self._reading = threading.Lock()  # held while another thread reads a page of the pool

    def fetch(self, keys: Sequence[Key]) -> Iterator[Bytes]:
        """The pool as a `Source`, for any thread. The caller must take each page at once, since eviction waits."""
        for key in keys:
            with self._reading:
                if self._memory is None or not (pages := self.pool.match([key])):
                    return
                yield self._memory[pages[0]]

    def keep_journal(self, journal: Journal, spaces: Sequence[Space]) -> None:
        """Call it while the pool is empty. Of what earlier processes left, only `spaces` are entered."""
        self._journal = journal
        for writer in self.writers:
            writer.keep_journal(journal, spaces)

    def match(self, chain: Chain, limit: int) -> list[int]:
        """The pool's pages for a chain's first `limit`, as far as it has them."""
        return self.pool.match(map(chain.key, range(limit)))

    def attach(self, chain: Chain, hits: list[int]) -> None:
        for page in hits:
            self.pool.hold(page)
        chain.page_table[: len(hits)] = hits
        chain.held = chain.published = len(hits)
        chain.stamp = self._now()

    def grow(self, chain: Chain, tokens: int) -> bool:
        """Takes pages until the chain has room for `tokens`. False if the pool ran out."""
        while chain.held * self.page_tokens < tokens:
            if not self.pool.available:
                return False
            chain.page_table[chain.held] = self.pool.allocate()
            chain.held += 1
        return True

    def load(self, chain: Chain, limit: int) -> Load | None:
        """Starts to fill the chain's unpublished pages below `limit` from the lower tiers."""
        if self._loader is None or self._memory is None or chain.published >= limit:
            return None
        keys = [chain.key(depth) for depth in range(chain.published, limit)]
        load = Load(keys, chain.pages[chain.published : limit], self._memory)
        self._loader.start(load)
        return load

    def review(self, chain: Chain, found: int, limit: int, damaged: bool) -> CacheMiss | None:
        """Judges a new chain, of whose first `limit` pages the tiers had `found`. Comes before it publishes any."""
        chain.recurring = self._history.recurring(chain, found, limit)
        return self._history.explain(chain.label(found), damaged) if found < limit else None

    def publish(self, chain: Chain, full_pages: int) -> None:
        """Offers the chain's pages below `full_pages` to other chains and to the lower tiers."""
        first = chain.published
        if first >= full_pages:
            return
        for depth in range(first, full_pages):
            page = int(chain.page_table[depth])
            twin = self.pool.publish(page, chain.key(depth))
            if twin != page and not chain.pinned:
                self.pool.hold(twin)
                self.pool.release(page)
                chain.page_table[depth] = twin
        chain.published = full_pages
        self._keep(chain, first)

    def release(self, chain: Chain) -> None:
        """Gives back a chain's pages. The published ones stay cached."""
        chain.stamp = self._now()
        self._keep(chain, 0)
        for depth, page in enumerate(chain.pages):
            self.pool.release(page, self._stamp(chain, depth))
        chain.held = chain.published = 0

    def forget(self, space: Space) -> None:
        """Drops a space from the pool. `forget_below` must follow."""
        self.pool.forget(space)
        self._history.forget(space)

    def forget_below(self, space: Space) -> None:
        """Drops a space from the lower tiers. It blocks, and may be called from any thread, as may `flush`."""
        for writer in self.writers:
            writer.forget(space)

    def flush(self) -> None:
        deadline = time.monotonic() + FLUSH_SECONDS
        for writer in self.writers:
            writer.flush(deadline)

    def close(self) -> None:
        """Writes what is queued, and lets go of the pool's memory."""
        self.flush()
        for writer in self.writers:
            writer.close()
        if self._loader:
            self._loader.close()
        self._memory = None

    def _keep(self, chain: Chain, first: int) -> None:
        pages = enumerate(chain.page_table[first : chain.published].tolist(), first)
        offers = [(chain.label(d), self._stamp(chain, d), page) for d, page in pages if self.pool.has_key(page)]
        for label, _, _ in offers:
            self._history.note(label, chain.group)
            if self._journal:
                self._journal.stored(label, self.name)
        for writer in self.writers if offers else ():
            writer.offer(offers)

    def _dropping(self, key: Key) -> None:
        with self._reading:  # the key is gone by now, so only a reader that was under way can have the page
            pass
        if self._journal:
            self._journal.removed(key, self.name)
        for writer in self.writers:
            writer.rescue(key)

    def _now(self) -> Stamp:
        self._last_stamp = max(self._clock(), self._last_stamp + _STAMP_GAP)
        return self._last_stamp

    def _stamp(self, chain: Chain, depth: int) -> Stamp:
        return chain.stamp - depth - (0 if depth < chain.recurring else self._one_off_age)
