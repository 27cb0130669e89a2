"""Brings pages from the lower tiers into the pool, off the step loop."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue

from kvell.cache.keys import Key
from kvell.cache.tier import Bytes, DamagedPageError, PageMemory, Source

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
        filled = -1
        while filled < len(self.tiers) < len(self._keys):
            filled = len(self.tiers)
            for source in sources:
                if not self.ended:
                    self._drain(source)

    def _drain(self, source: Source) -> None:
        try:
            for data in source.fetch(self._keys[len(self.tiers) :]):
                if not self._fill(data, source.name):
                    return
        except DamagedPageError:
            self.damaged = True

    def _fill(self, data: Bytes, tier: str) -> bool:
        with self._lock:
            if not self.ended:
                self._memory[self._pages[len(self.tiers)]] = data
                self.tiers.append(tier)
                self.damaged = False
            return not self.ended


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
