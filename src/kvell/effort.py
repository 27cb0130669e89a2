"""Long work that a thread does for a client: it stops once the client has left, and shares the GIL with others."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from kvell.errors import KvellError

_SLICE_SECONDS = 0.004  # of processor time


class AbandonedError(KvellError):
    """Nobody waits for the result any more."""


class Pacer:
    """Hands out slices of time one after another. The step loop then meets one rival for the GIL, not dozens."""

    def __init__(self) -> None:
        self._lock, self._free_at = threading.Lock(), 0.0

    def book(self) -> float:
        """The seconds until the caller's slice begins."""
        with self._lock:
            start = max(now := time.monotonic(), self._free_at)
            self._free_at = start + _SLICE_SECONDS
        return start - now


@dataclass
class _Effort:
    client_left: threading.Event
    pacer: Pacer
    slice_end: float  # on the thread's clock


_current: ContextVar[_Effort | None] = ContextVar("effort", default=None)


@contextmanager
def effort(client_left: threading.Event, pacer: Pacer) -> Iterator[None]:
    """Gives `checkpoint` its meaning, in this block and thread."""
    token = _current.set(_Effort(client_left, pacer, time.thread_time() + _SLICE_SECONDS))
    try:
        checkpoint()
        yield
    finally:
        _current.reset(token)


def checkpoint() -> None:
    """A loop whose length a request decides calls this about once a millisecond. Raises `AbandonedError`."""
    if (current := _current.get()) is None:
        return
    if time.thread_time() >= current.slice_end:
        current.client_left.wait(current.pacer.book())
        current.slice_end = time.thread_time() + _SLICE_SECONDS
    if current.client_left.is_set():
        raise AbandonedError("The client has left.")
