"""Brings pages from the lower tiers into the pool, off the step loop."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue

from kvell.cache.keys import Key
from kvell.cache.tier import DamagedPageError, PageMemory, Source

logger = logging.getLogger("kvell")

THREADS = 2


class Load:
    """Fills `pages` in order, until no tier has the next key."""

    def __init__(self, keys: Sequence[Key], pages: Sequence[int], memory: PageMemory) -> None:
        self.tiers: list[str] = []  # where each filled page came from
        self.damaged = False  # a tier had the next page, in a state that cannot be used
        self.ended = False
        self._keys, self._pages, self._memory = keys, pages, memory
        self._lock = threading.Lock()

    def end(self) -> None:
        """From now on no page is written, even if a tier that hangs comes back."""
        with self._lock:
            self.ended = True

    def run(self, sources: Sequence[Source]) -> None:
        self._fetch(sources, self._keys, self._pages, self.tiers)

    def _fetch(self, sources: Sequence[Source], keys: Sequence[Key], pages: Sequence[int], tiers: list[str]) -> None:
        filled = -1
        while filled < len(tiers) < len(keys):
            filled = len(tiers)
            for source in sources:
                if not self.ended:
                    self._drain(source, keys, pages, tiers)

    def _drain(self, source: Source, keys: Sequence[Key], pages: Sequence[int], tiers: list[str]) -> None:
        try:
            for data in source.fetch(keys[len(tiers) :]):
                with self._lock:
                    if self.ended:
                        return
                    self._memory[pages[len(tiers)]] = data
                    tiers.append(source.name)
                    self.damaged = False
        except DamagedPageError:
            self.damaged = True


class Loader:
    """Daemon threads, so that a disk that hangs cannot keep the process from ending."""

    def __init__(self, sources: Sequence[Source], on_end: Callable[[], None]) -> None:
        self._sources, self._on_end = sources, on_end
        self._queue: SimpleQueue[Load | None] = SimpleQueue()
        self._threads = [threading.Thread(target=self._run, name="kvell-loader", daemon=True) for _ in range(THREADS)]
        for thread in self._threads:
            thread.start()

    def start(self, load: Load) -> None:
        self._queue.put(load)

    def close(self) -> None:
        for _ in self._threads:
            self._queue.put(None)
        for thread in self._threads:
            thread.join(1)  # seconds; a tier may hang

    def _run(self) -> None:
        while load := self._queue.get():
            try:
                load.run(self._sources)
            except Exception:  # the cache is never required
                logger.exception("Loading cached pages failed")
            load.end()
            self._on_end()
