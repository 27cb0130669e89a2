"""An endpoint's caches by id. Every call and every peer pins a cache for as long as it touches the memory."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from kvell.transfer import checks
from kvell.transfer.layout import Layout
from kvell.transfer.memory import Region
from kvell.transfer.status import Status, TransferError
from kvell.transfer.types import Cache, CacheDesc

Interrupt = Callable[[], None]


@dataclass
class _Entry:
    region: Region
    allocated: bool
    released: bool = False
    pins: list[Interrupt | None] = field(default_factory=list)


class Registry:
    def __init__(self, ids: Iterator[int], pool_bytes: int | None) -> None:
        self._ids = ids
        self._pool_bytes = pool_bytes
        self._entries: dict[int, _Entry] = {}
        self._changed = threading.Condition()

    def register(self, desc: CacheDesc, tensors: Iterable[Any]) -> Cache:
        return self._add(desc, Layout.of(desc), checks.items("tensors", tensors), allocated=False)

    def allocate(self, desc: CacheDesc) -> Cache:
        layout = Layout.of(desc)
        wanted = layout.num_tensors * layout.tensor_bytes
        with self._changed:
            if self._pool_bytes is not None:
                taken = [entry.region.layout for entry in self._entries.values() if entry.allocated]
                free = self._pool_bytes - sum(other.num_tensors * other.tensor_bytes for other in taken)
                if wanted > free:
                    message = f"the cache needs {wanted} bytes and the pool has {free} left; raise buf_pool_size"
                    raise TransferError(Status.OUT_OF_MEMORY, message)
            try:
                tensors = [layout.zeros() for _ in range(layout.num_tensors)]
            except MemoryError:
                raise TransferError(Status.OUT_OF_MEMORY, f"the system cannot give {wanted} bytes") from None
            return self._add(desc, layout, tensors, allocated=True)

    def release(self, cache_id: int, allocated: bool, patience: float) -> None:
        """Returns once nothing touches the memory. A peer that still does after `patience` seconds is interrupted."""
        with self._changed:
            entry = self._entries.get(cache_id)
            if entry is None or entry.allocated != allocated:
                return
            entry.released = True
            self._changed.wait_for(lambda: not entry.pins, patience)
            late = [interrupt for interrupt in entry.pins if interrupt]
        for interrupt in late:
            interrupt()
        with self._changed:
            self._changed.wait_for(lambda: not entry.pins)
            self._entries.pop(cache_id, None)
            entry.region.flats.clear()  # the caller may now close or resize the buffers

    def close(self) -> None:
        with self._changed:
            entries = list(self._entries.items())
        for cache_id, entry in entries:
            self.release(cache_id, entry.allocated, patience=0)

    @contextmanager
    def pinned(self, cache_id: int, interrupt: Interrupt | None = None) -> Iterator[Region]:
        """`interrupt` must make the holder let go soon. Local calls need none, because they have a deadline."""
        with self._changed:
            entry = self._entries.get(cache_id)
            if entry is None or entry.released:
                raise TransferError(Status.KV_CACHE_NOT_EXIST, f"there is no cache {cache_id}")
            entry.pins.append(interrupt)
        try:
            yield entry.region
        finally:
            with self._changed:
                entry.pins.remove(interrupt)
                self._changed.notify_all()

    def _add(self, desc: CacheDesc, layout: Layout, tensors: list[Any], allocated: bool) -> Cache:
        entry = _Entry(Region(layout, tensors), allocated)
        with self._changed:
            cache_id = next(self._ids)
            self._entries[cache_id] = entry
        return Cache(cache_id, tensors, desc)
