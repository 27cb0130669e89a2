"""The tier in host memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from kvell.cache.eviction import EvictionQueue, Stamp
from kvell.cache.keys import Key, Label, Space, space_of
from kvell.cache.tier import Bytes


class HostTier:
    name = "host"
    page_seconds = 0.0

    def __init__(self, capacity: int, page_bytes: int) -> None:
        self.capacity, self._page_bytes = capacity, page_bytes
        self.on_drop: Callable[[Key], None] = lambda key: None
        self._pages: dict[Key, Bytes] = {}  # never written to, so a reader needs no lock
        self._order: EvictionQueue[Key] = EvictionQueue()

    @property
    def used(self) -> int:
        return len(self._pages) * self._page_bytes

    def fetch(self, keys: Sequence[Key]) -> Iterator[Bytes]:
        for key in keys:
            if (data := self._pages.get(key)) is None:
                return
            yield data

    def touch(self, key: Key, stamp: Stamp) -> bool:
        if key in self._pages:
            self._order.add(key, stamp)
        return key in self._pages

    def demote(self, key: Key, stamp: Stamp) -> None:
        self._order.lower(key, stamp)

    def store(self, label: Label, stamp: Stamp, data: Bytes) -> bool:
        if self.used + self._page_bytes > self.capacity:
            if not self._order or self._order.first()[0] > stamp:
                return False
            del self._pages[oldest := self._order.pop()]
            self.on_drop(oldest)
        self._pages[label.key] = data
        self._order.add(label.key, stamp)
        return True

    def forget(self, space: Space) -> None:
        for key in [key for key in self._pages if space_of(key) == space]:
            del self._pages[key]
            self._order.discard(key)

    def labels(self, space: Space) -> Iterator[Label]:
        return iter(())
