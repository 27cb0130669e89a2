"""What the tiers hold, and the numbered batches of changes that led there."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from kvell.cache.keys import Key, Label, Space, space_of

KEPT_CHANGES = 100_000  # for replay


class Change(NamedTuple):
    label: Label
    tier: str
    stored: bool  # else removed


class Batch(NamedTuple):
    number: int
    time: float  # seconds since 1970
    changes: list[Change]


class Journal:
    """Thread-safe. Being told what it already knows changes nothing, so each stay in a tier is announced once."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        """`on_change` is called when a batch has its first change. It must not block."""
        self._on_change = on_change
        self._lock = threading.Lock()
        self._held: dict[tuple[Key, str], Label] = {}
        self._open: list[Change] = []
        self._batches: deque[Batch] = deque()
        self._next_number = self._kept_changes = 0

    def stored(self, label: Label, tier: str) -> None:
        with self._lock:
            if (label.key, tier) not in self._held and not label.is_side:
                self._held[label.key, tier] = label
                self._note(Change(label, tier, True))

    def removed(self, key: Key, tier: str) -> None:
        with self._lock:
            if label := self._held.pop((key, tier), None):
                self._note(Change(label, tier, False))

    def forget(self, space: Space, tier: str) -> None:
        with self._lock:
            keys = [key for key, where in self._held if where == tier and space_of(key) == space]
        for key in keys:
            self.removed(key, tier)

    def batches(self, first: int) -> list[Batch]:
        """Those that are kept, from number `first` on."""
        with self._lock:
            self._seal()
            wanted = min(len(self._batches), max(0, self._next_number - first))
            return [self._batches[-back] for back in range(wanted, 0, -1)]

    def snapshot(self) -> tuple[int, list[Change]]:
        """The number of the next batch, and what the tiers held before it, parents first."""
        with self._lock:
            self._seal()
            number, held = self._next_number, self._held.copy()
        changes = [Change(label, tier, True) for (_, tier), label in held.items()]
        return number, sorted(changes, key=lambda change: change.label.depth)

    def _note(self, change: Change) -> None:
        self._open.append(change)
        if len(self._open) == 1:
            self._on_change()

    def _seal(self) -> None:
        if self._open:
            self._batches.append(Batch(self._next_number, time.time(), self._open))
            self._next_number, self._kept_changes = self._next_number + 1, self._kept_changes + len(self._open)
            self._open = []
        while self._kept_changes > KEPT_CHANGES and len(self._batches) > 1:
            self._kept_changes -= len(self._batches.popleft().changes)
