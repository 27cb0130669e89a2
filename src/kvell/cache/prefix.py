"""The prefix cache: the working pool and the tiers below it, as one."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Sequence

from kvell.cache.chain import Chain
from kvell.cache.events.journal import Journal
from kvell.cache.eviction import Stamp
from kvell.cache.history import CacheMiss, History
from kvell.cache.keys import Key, Label, Space
from kvell.cache.loader import Load, Loader
from kvell.cache.pool import PagePool
from kvell.cache.tier import Bytes, PageMemory, Source, Tier, Watcher
from kvell.cache.window import WindowedLoad, Windows
from kvell.cache.write_behind import WriteBehind
from kvell.program.layout import Window

ONE_OFF_SECONDS = 600  # a page that has been used only once counts as this much older
PASSING_SECONDS = 30 * 86_400  # and a window's page where no chain is likely to resume, as this much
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
        window: Window | None = None,
        watchers: Sequence[Watcher] = (),
    ) -> None:
        self.page_tokens = page_tokens
        self.pool = PagePool(pages, self._dropping)
        self.on_load: Callable[[], None] = lambda: None  # called from another thread when a load ends
        self._memory, self._clock, self._last_stamp = memory, clock, 0
        self._one_off_age = int(one_off_seconds * 1e9)
        self._history = History(max(_LEAST_HISTORY, 4 * pages))
        self.writers = [WriteBehind(tier, memory) for tier in tiers] if memory is not None else []
        self._watchers = [*self.writers, *watchers]
        sources: list[Source] = [*self.writers, *([peers] if peers else [])]
        self.window = window or Window()
        self._windows = Windows(self.window, self.pool) if self.window.tables else None
        if sources and self._windows:  # the pool may have main pages, or part of a window, beyond where it can resume
            sources.insert(0, self)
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
        """The pool's pages for a chain's first `limit`, as far as it has all that the chain needs to go on."""
        hits = self.pool.match(map(chain.key, range(limit)))
        return hits[: self._windows.deepest(chain, len(hits))] if self._windows else hits

    def attach(self, chain: Chain, hits: list[int]) -> None:
        for page in hits:
            self.pool.hold(page)
        chain.page_table[: len(hits)] = hits
        chain.held = chain.published = len(hits)
        chain.stamp = self._now()
        if self._windows:
            self._windows.attach(chain, len(hits))

    def most_pages(self, tokens: int, step_tokens: int) -> int:
        """That a chain holds on its way to this length."""
        depths = self._depths(tokens)
        return depths + self.window.most_pages(depths, self._depths(step_tokens))

    def grow(self, chain: Chain, tokens: int, soon: int | None = None) -> bool:
        """Takes pages until the chain has room for `tokens`, in its windows for `soon`. False if the pool ran out."""
        while chain.held * self.page_tokens < tokens:
            if not self.pool.available:
                return False
            chain.page_table[chain.held] = self.pool.allocate()
            chain.held += 1
        if not self._windows:
            return True
        return self._windows.grow(chain, self._depths(tokens if soon is None else min(tokens, soon)))

    def load(self, chain: Chain, limit: int) -> Load | None:
        """Starts to fill the chain's unpublished pages below `limit` from the lower tiers."""
        if self._loader is None or self._memory is None or chain.published >= limit:
            return None
        if self._windows:
            load: Load = self._windows.load(chain, limit, self._memory)
        else:
            keys = [chain.key(depth) for depth in range(chain.published, limit)]
            load = Load(keys, chain.pages[chain.published : limit], self._memory)
        self._loader.start(load)
        return load

    def take(self, chain: Chain, load: Load | None, limit: int) -> list[str]:
        """Once a chain has attached, and its load has ended: where each page came from that it can now publish."""
        loaded = load.tiers if load else []
        if self._windows:
            known = max(chain.published + len(loaded), len(self.pool.match(map(chain.key, range(limit)))))
            if loaded := loaded[: load.usable] if isinstance(load, WindowedLoad) else []:
                self._leave_behind(chain, chain.near.stop)
                self._windows.adopt(chain, chain.published + len(loaded))
            self._release_spare(chain)
            # Where it resumes, where it parts from what is known, and its end, which a template may yet rewrite.
            chain.resumes |= {chain.published + len(loaded), known, limit - 1, limit, limit + 1}
        return loaded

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
            self._publish(chain, 0, depth, chain.key(depth))
        chain.published = full_pages
        self._keep(chain, first)
        if self._windows:
            for depth in range(chain.near_published, full_pages):
                for table, label in enumerate(self._windows.labels(chain.key(depth), depth), 1):
                    self._publish(chain, table, depth, label.key)
                self._keep_near(chain, depth)
            chain.near_published = full_pages
            self._leave_behind(chain, self._windows.before(full_pages).start)

    def release(self, chain: Chain) -> None:
        """Gives back a chain's pages. The published ones stay cached."""
        chain.stamp = self._now()
        self._keep(chain, 0)
        for depth, page in enumerate(chain.pages):
            self.pool.release(page, self._stamp(chain, depth))
        if self._windows:
            chain.resumes.add(chain.published)
            self._leave_behind(chain, chain.near.stop)
            self._release_spare(chain)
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

    def _depths(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def _publish(self, chain: Chain, table: int, depth: int, key: Key) -> None:
        page = int(chain.tables[table, depth])
        twin = self.pool.publish(page, key)
        if twin != page and not chain.pinned:
            self.pool.hold(twin)
            self.pool.release(page)
            chain.tables[table, depth] = twin

    def _keep(self, chain: Chain, first: int) -> None:
        pages = enumerate(chain.page_table[first : chain.published].tolist(), first)
        offers = [(chain.label(d), self._stamp(chain, d), page) for d, page in pages if self.pool.has_key(page)]
        for label, _, _ in offers:
            self._history.note(label, chain.group)
            if self._journal:
                self._journal.stored(label, self.name)
        self._offer(offers)

    def _keep_near(self, chain: Chain, depth: int) -> Stamp:
        assert self._windows
        wanted = self._windows.is_wanted(chain, depth)
        stamp = self._stamp(chain, depth) if wanted else chain.stamp + depth - PASSING_SECONDS * 10**9
        pages = zip(self._windows.labels(chain.key(depth), depth), chain.tables[1:, depth].tolist(), strict=True)
        self._offer([(label, stamp, page) for label, page in pages if self.pool.has_key(page)])
        return stamp

    def _leave_behind(self, chain: Chain, end: int) -> None:
        for depth in range(chain.near.start, end):
            stamp = self._keep_near(chain, depth) if depth < chain.near_published else 0
            for page in chain.tables[1:, depth].tolist():
                self.pool.release(page, stamp)
        chain.near = range(max(chain.near.start, end), chain.near.stop)

    def _release_spare(self, chain: Chain) -> None:
        while chain.spare:
            self.pool.release(chain.spare.pop())

    def _offer(self, offers: list[tuple[Label, Stamp, int]]) -> None:
        for watcher in self._watchers if offers else ():
            watcher.offer(offers)

    def _dropping(self, key: Key) -> None:
        with self._reading:  # the key is gone by now, so only a reader that was under way can have the page
            pass
        if self._journal:
            self._journal.removed(key, self.name)
        for watcher in self._watchers:
            watcher.rescue(key)

    def _now(self) -> Stamp:
        self._last_stamp = max(self._clock(), self._last_stamp + _STAMP_GAP)
        return self._last_stamp

    def _stamp(self, chain: Chain, depth: int) -> Stamp:
        return chain.stamp - depth - (0 if depth < chain.recurring else self._one_off_age)
