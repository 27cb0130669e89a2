"""Constrained output: which tokens may come next under a schema, a pattern or a grammar.

All the work is done in worker processes. One has read the vocabulary; a fork of it compiles a constraint, and is kept
for a while; a fork of that follows one request. So whatever a constraint does, it does to its own request alone.
"""

from __future__ import annotations

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from kvell.effort import checkpoint
from kvell.errors import EngineStoppedError, QueueFullError, RequestError
from kvell.sampling.worker import MEMORY_BYTES, CallError, Worker, WorkerLostError, wait_for_any

FIELD = "structured_outputs"
# Free whitespace lets a small model pad for ever. The separators are those with which templates print JSON, so that a
# replayed call has the tokens that were generated and is found in the cache.
JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
COMPILE_SECONDS = 10  # of processor time
MASK_SECONDS = 2  # for one token of one choice

_LOAD_SECONDS = 300
_SLOW_COMPILE_SECONDS, _SLOW_MASKS_SECONDS = 1.0, 0.1  # a worker that takes longer is demoted
_QUICK_COMPILES = 2  # at a time, before they are demoted
_KEPT_WORKERS = 32
_POLL_SECONDS = 0.02


class Compiled(NamedTuple):
    text: str  # `structured_outputs` as JSON
    first_mask: bytes  # a bit for each token that may come, in words of 32


class Grammars:
    """Compiles constraints for one model. Any thread may use it."""

    def __init__(self, tokenizer_json: Callable[[], str], vocab_size: int, eos_tokens: Set[int]) -> None:
        self._tokenizer_json, self._vocab_size, self._eos_tokens = tokenizer_json, vocab_size, eos_tokens
        self._starting, self._quick = threading.Lock(), threading.Semaphore(_QUICK_COMPILES)
        self._lock = threading.Lock()  # guards the three fields below, and is never held for long
        self._vocabulary: Worker | None = None  # started on first use: most servers never need it
        self._kept: OrderedDict[str, tuple[Compiled, Worker]] = OrderedDict()  # least recently used first
        self._closed = False

    def compile(self, text: str) -> Compiled:
        """Raises `RequestError`. It can take seconds, unless the constraint was seen lately."""
        with self._lock:
            if text in self._kept:
                self._kept.move_to_end(text)
                return self._kept[text][0]
        with _explained(), self._new_worker() as worker:
            with self._quick:
                worker.ask(COMPILE_SECONDS, "compile", text)
                quick = _wait(worker, _SLOW_COMPILE_SECONDS)
            if not quick:
                worker.demote()
                _wait(worker)
            compiled = Compiled(text, worker.answer())
            with self._lock:
                if self._closed or self._kept.setdefault(text, (compiled, worker))[1] is not worker:
                    worker.close()
                if len(self._kept) > _KEPT_WORKERS:
                    self._kept.popitem(last=False)[1][1].close()
        return compiled

    def follower(self, compiled: Compiled) -> Follower:
        """Never blocks. Raises `RequestError` or `QueueFullError`."""
        with self._lock, _explained():
            if kept := self._kept.get(compiled.text):
                with suppress(WorkerLostError):
                    return Follower(kept[1].fork())
                self._kept.pop(compiled.text)[1].close()
            if not self._vocabulary:
                raise WorkerLostError
            return Follower(self._vocabulary.fork(), compiled.text)

    def close(self) -> None:
        with self._lock:
            workers = [*(worker for _, worker in self._kept.values()), self._vocabulary]
            self._kept, self._vocabulary, self._closed = OrderedDict(), None, True
        for worker in filter(None, workers):
            worker.close()

    @contextmanager
    def _new_worker(self) -> Iterator[Worker]:
        with self._starting:
            worker = self._fork_vocabulary() or self._load_vocabulary()
        try:
            yield worker
        except BaseException:
            worker.close()
            raise

    def _fork_vocabulary(self) -> Worker | None:
        with self._lock, suppress(WorkerLostError):
            if self._closed:
                raise EngineStoppedError("The engine has been shut down.")
            return self._vocabulary and self._vocabulary.fork()
        return None

    def _load_vocabulary(self) -> Worker:
        if not self._eos_tokens:
            raise RequestError("This model has no end token, which constrained output needs.", FIELD)
        worker: Worker | None = Worker.start("kvell.sampling.matcher")
        assert worker
        try:
            worker.ask(_LOAD_SECONDS, "load", self._tokenizer_json(), self._vocab_size, sorted(self._eos_tokens))
            while not worker.poll():  # whether or not this caller stays, since the next one needs it too
                wait_for_any([worker], _POLL_SECONDS)
            worker.answer()
            fork = worker.fork()
            with self._lock:
                if not self._closed:
                    self._vocabulary, worker = worker, self._vocabulary
        finally:
            if worker:
                worker.close()
        return fork


class Follower:
    """Follows the choices of one request through its constraint. It never blocks."""

    def __init__(self, worker: Worker, uncompiled: str | None = None) -> None:
        self.worker, self._compiling = worker, uncompiled is not None
        if self._compiling:
            worker.ask(2 * COMPILE_SECONDS, "compile", uncompiled)  # it has been accepted, so with a margin

    @property
    def busy(self) -> bool:
        return self.worker.asked_at is not None

    def ask(self, wanted: list[tuple[int, list[int], list[int]]], ended: list[int]) -> None:
        """See `Matchers.masks`."""
        self.worker.ask(MASK_SECONDS * len(wanted), "masks", wanted, ended)

    def answer(self) -> list[bytes] | None:
        """None while it is busy. Raises `RequestError`."""
        if (asked_at := self.worker.asked_at) is None:
            return None
        if not self.worker.poll():
            if time.monotonic() - asked_at > (_SLOW_COMPILE_SECONDS if self._compiling else _SLOW_MASKS_SECONDS):
                self.worker.demote()
            return None
        with _explained():
            masks: list[bytes] = self.worker.answer()
        compiled, self._compiling = self._compiling, False
        return [] if compiled else masks


def _wait(worker: Worker, seconds: float = math.inf) -> bool:
    deadline = time.monotonic() + seconds
    while not (done := worker.poll()) and time.monotonic() < deadline:
        checkpoint()
        wait_for_any([worker], _POLL_SECONDS)
    return done


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except CallError as error:
        raise RequestError(str(error), FIELD) from None
    except WorkerLostError:
        limits = f"{COMPILE_SECONDS} s to compile, {MASK_SECONDS} s for a token, {MEMORY_BYTES // 2**30} GiB of memory"
        message = f"The constraint passed a limit ({limits}) or crashed its process. Simplify it."
        raise RequestError(message, FIELD) from None
    except OSError as error:
        raise QueueFullError(f"No process could be started for the constraint: {error}. Try again later.") from None
