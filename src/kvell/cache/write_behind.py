"""Copies the pool's full pages to one tier, on a thread of its own."""

from __future__ import annotations

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from kvell.cache.events.journal import Journal
from kvell.cache.eviction import Stamp
from kvell.cache.keys import Key, Label, Space, space_of
from kvell.cache.tier import Bytes, PageMemory, Tier
from kvell.errors import CacheError

logger = logging.getLogger("kvell")

RESCUE_BYTES = 256 << 20  # for pages that leave the pool before the tier has taken them; more are dropped
LONGEST_DELAY = 600  # seconds
STALL_SECONDS = 10  # `flush` and `forget` give up on a tier that is stuck for this long


@dataclass(slots=True)
class _Pending:
    label: Label
    stamp: Stamp
    page: int
    rescued: Bytes | None = None  # the page's bytes, once it has left the pool
    due: float = 0.0  # on the monotonic clock


class WriteBehind:
    """The queue names pages of the pool and holds none, so a slow tier never takes room from requests.

    A snapshot first waits for as long as the tier's write budget takes to allow it. Most are superseded by then.
    """

    def __init__(self, tier: Tier, memory: PageMemory) -> None:
        self.tier, self.name, self._memory = tier, tier.name, memory
        self.written = self.skipped = 0  # pages
        self._journal: Journal | None = None
        self._changed = threading.Condition()  # guards the five fields below
        self._queue: OrderedDict[Key, _Pending] = OrderedDict()  # the first stays until it is written
        self._later: OrderedDict[Key, _Pending] = OrderedDict()  # snapshots that are not due yet
        self._demoted: list[tuple[Key, Stamp]] = []
        self._rescued_bytes = 0
        self._closed = False
        self._writing = threading.Lock()  # held while the tier is changed
        self._thread = threading.Thread(target=self._run, name=f"kvell-{tier.name}-writer", daemon=True)
        self._thread.start()

    def offer(self, offers: Iterable[tuple[Label, Stamp, int]]) -> None:
        """Has the tier keep these pool pages, or raise their stamps if it has them."""
        with self._changed:
            for label, stamp, page in offers:
                delay = min(LONGEST_DELAY, label.parts * self.tier.page_seconds)
                queue = self._later if delay and label.key not in self._queue else self._queue
                queued = queue.setdefault(label.key, _Pending(label, stamp, page, due=time.monotonic() + delay))
                queued.stamp = max(queued.stamp, stamp)
            self._changed.notify_all()

    def demote(self, keys: Sequence[Key], stamp: Stamp) -> None:
        with self._changed:
            for key in keys:
                self._later.pop(key, None)
                if offer := self._queue.get(key):
                    offer.stamp = stamp
                self._demoted.append((key, stamp))
            self._changed.notify_all()

    def rescue(self, key: Key) -> None:
        """Must be called before the pool reuses the page of a key."""
        with self._changed:
            self._hasten([key])
            offer = self._queue.get(key)
            if offer is None or offer.rescued is not None:
                return
            if self._rescued_bytes < RESCUE_BYTES:
                with suppress(MemoryError):
                    offer.rescued = _copy(self._memory, offer.page)
                    self._rescued_bytes += offer.rescued.nbytes
            if offer.rescued is None:
                self._dequeue(offer)
                self.skipped += 1

    def fetch(self, keys: Sequence[Key]) -> Iterator[Bytes]:
        for done, key in enumerate(keys):
            offer = self._queue.get(key)
            if offer is None or offer.rescued is None:
                yield from self.tier.fetch(keys[done:])
                return
            yield offer.rescued

    def forget(self, space: Space) -> None:
        with self._changed:
            self._hasten([key for key in self._later if space_of(key) == space])
            for offer in [offer for key, offer in self._queue.items() if space_of(key) == space]:
                self._dequeue(offer)
        if not self._writing.acquire(timeout=STALL_SECONDS):
            raise CacheError(f"The {self.name} cache is not responding, so prompts may still hit it. Try again later.")
        try:
            self.tier.forget(space)
            if self._journal:
                self._journal.forget(space, self.name)
        finally:
            self._writing.release()

    def keep_journal(self, journal: Journal, spaces: Sequence[Space]) -> None:
        """Enters what the tier holds of these spaces, in the background, and every change from now on."""

        def enter() -> None:
            with self._writing:
                labels = [label for space in spaces for label in self.tier.labels(space)]
                for label in sorted(labels, key=lambda label: label.depth):
                    journal.stored(label, self.name)

        self._journal, self.tier.on_drop = journal, lambda key: journal.removed(key, self.name)
        threading.Thread(target=enter, name=f"kvell-{self.name}-lister", daemon=True).start()

    def flush(self, deadline: float) -> None:
        """Waits for the queue to empty, until `deadline` on the monotonic clock."""
        with self._changed:
            self._hasten(list(reversed(self._later)))  # the newest first, in case time runs out
            while (self._queue or self._demoted) and self._changed.wait(
                min(STALL_SECONDS, deadline - time.monotonic())
            ):
                pass

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._queue.clear()
            self._later.clear()
            del self._memory
            self._changed.notify_all()
        self._thread.join(1)  # seconds; the tier may hang

    def _hasten(self, keys: Iterable[Key]) -> None:
        for key in keys:
            if offer := self._later.pop(key, None):
                self._queue[key] = offer
                self._changed.notify_all()

    def _wait_for_work(self) -> None:
        while True:
            self._hasten([*takewhile(lambda key: self._later[key].due <= time.monotonic(), self._later)])
            if self._queue or self._demoted or self._closed:
                return
            self._changed.wait(next(iter(self._later.values())).due - time.monotonic() if self._later else None)

    def _lower_stamps(self) -> None:
        """Those that are still listed count as work for `flush`."""
        demoted = self._demoted[:]
        with self._writing:
            for key, stamp in demoted:
                self.tier.demote(key, stamp)
        with self._changed:
            del self._demoted[: len(demoted)]
            self._changed.notify_all()

    def _dequeue(self, offer: _Pending) -> None:
        if self._queue.get(offer.label.key) is offer:
            del self._queue[offer.label.key]
            self._rescued_bytes -= 0 if offer.rescued is None else offer.rescued.nbytes
            self._changed.notify_all()

    def _run(self) -> None:
        failed = False
        while True:
            with self._changed:
                self._wait_for_work()
                if self._closed:
                    return
                offer = None if self._demoted else next(iter(self._queue.values()))
                stamp = offer.stamp if offer else 0
            if offer is None:
                self._lower_stamps()
                continue
            try:
                with self._writing:
                    if self._write(offer, stamp) and self._journal:
                        self._journal.stored(offer.label, self.name)
            except Exception:  # the cache is never required
                if not failed:
                    logger.exception("The %s cache could not take a page", self.name)
                failed = True
            with self._changed:
                if offer.stamp == stamp:  # else it was offered again meanwhile
                    self._dequeue(offer)

    def _write(self, offer: _Pending, stamp: Stamp) -> bool:
        """Whether the tier has the page now."""
        if self.tier.touch(offer.label.key, stamp):
            return True
        with self._changed:
            if self._queue.get(offer.label.key) is not offer:
                return False
            data, memory = offer.rescued, self._memory
        if data is None:
            data = _copy(memory, offer.page)  # without the lock, which the step loop needs
            with self._changed:  # a page that was reused meanwhile has been rescued, or dropped
                if self._queue.get(offer.label.key) is not offer:
                    return False
                data = data if offer.rescued is None else offer.rescued
        stored = self.tier.store(offer.label, stamp, data)
        self.written, self.skipped = self.written + stored, self.skipped + (not stored)
        return stored


def _copy(memory: PageMemory, page: int) -> Bytes:
    """What a GPU's pool hands out is a copy already, and in pinned memory, which a second one would not be."""
    data = memory[page]
    return data.copy() if isinstance(data.base, np.ndarray) else data
