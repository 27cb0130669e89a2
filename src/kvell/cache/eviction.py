"""The order in which every tier gives up pages."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item", int, bytes, str)
Stamp = int  # when a page counts as last used, in nanoseconds since 1970; see PrefixCache


class EvictionQueue(Generic[Item]):
    """A set that gives up its item with the lowest stamp first. Every operation takes amortised log time."""

    def __init__(self) -> None:
        self._stamps: dict[Item, Stamp] = {}
        self._heap: list[tuple[Stamp, Item]] = []  # entries that disagree with _stamps are stale

    def __len__(self) -> int:
        return len(self._stamps)

    def __contains__(self, item: Item) -> bool:
        return item in self._stamps

    def __iter__(self) -> Iterator[Item]:
        return iter(self._stamps)

    def add(self, item: Item, stamp: Stamp) -> None:
        """Adds an item, or raises its stamp."""
        if item in self._stamps and self._stamps[item] >= stamp:
            return
        self._stamps[item] = stamp
        heapq.heappush(self._heap, (stamp, item))
        if len(self._heap) > 2 * len(self._stamps) + 64:
            self._heap = sorted((stamp, item) for item, stamp in self._stamps.items())

    def lower(self, item: Item, stamp: Stamp) -> None:
        if self._stamps.pop(item, None) is not None:
            self.add(item, stamp)

    def discard(self, item: Item) -> None:
        self._stamps.pop(item, None)

    def first(self) -> tuple[Stamp, Item]:
        while self._stamps.get(self._heap[0][1]) != self._heap[0][0]:
            heapq.heappop(self._heap)
        return self._heap[0]

    def pop(self) -> Item:
        _, item = self.first()
        del self._stamps[item]
        return item
