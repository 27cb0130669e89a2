"""Continuous batching: `plan` gives one step's spans, `commit` records that one has been computed."""

from __future__ import annotations

from itertools import chain

from kvell.cache.pool import PagePool
from kvell.scheduler.request import Request, Span


class Scheduler:
    """Not thread-safe. A running request holds a page for each known token; a waiting one holds none."""

    def __init__(self, pool: PagePool, page_tokens: int, max_running: int, step_tokens: int) -> None:
        self.pool, self.page_tokens = pool, page_tokens
        self.max_running, self.step_tokens = max_running, step_tokens
        # Ordered sets, oldest first.
        self.running: dict[Request, None] = {}
        self.waiting: dict[Request, None] = {}
        self.preemptions = 0

    def add(self, request: Request) -> None:
        assert len(request.page_table) <= self.pool.size, "it could never finish"
        self.waiting[request] = None

    def remove(self, request: Request) -> None:
        """Ends a request in any state. Its full pages stay cached."""
        self.waiting.pop(request, None)
        self.running.pop(request, None)
        self.pool.release(request.pages)
        request.held = request.published = request.computed = 0

    def plan(self) -> list[Span]:
        preemptions = self.preemptions
        for request in list(self.running):
            while request in self.running and not self._grow(request):
                self._preempt(next(reversed(self.running)))
        if self.preemptions == preemptions:
            self._admit()

        # Streams go first, so that a long prompt only ever takes what they leave.
        spans, budget = [], self.step_tokens
        for request in sorted(self.running, key=lambda request: request.known - request.computed > 1):
            if length := min(request.known - request.computed, budget):
                budget -= length
                spans.append(Span(request, request.computed, length))
        return spans

    def commit(self, span: Span) -> None:
        request = span.request
        request.computed = span.start + span.length
        request.next_output = max(request.next_output, request.computed)
        for index in range(request.published, request.computed // self.page_tokens):
            request.page_table[index] = self.pool.publish(int(request.page_table[index]), request.key(index))
            request.published = index + 1

    def audit(self) -> None:
        assert not any(request.held for request in self.waiting)
        self.pool.audit(chain.from_iterable(request.pages for request in self.running))

    def _grow(self, request: Request) -> bool:
        while request.held * self.page_tokens < request.known:
            if not self.pool.available:
                return False
            request.page_table[request.held] = self.pool.allocate()
            request.held += 1
        return True

    def _preempt(self, request: Request) -> None:
        self.remove(request)
        self.waiting = {request: None} | self.waiting
        self.preemptions += 1

    def _admit(self) -> None:
        """In order of arrival, while the step has room. A request that does not fit the pool keeps its turn."""
        room = self.step_tokens - sum(request.known - request.computed for request in self.running)
        if room <= 0 or len(self.running) >= self.max_running:
            return
        for request in list(self.waiting):
            # A position whose prediction is wanted must be computed, even if its KV is cached.
            reusable = request.next_output // self.page_tokens
            hits = self.pool.match(map(request.key, range(reusable)))
            if len(hits) < reusable and self._is_being_computed(request, len(hits)):
                continue
            needed = -(-request.known // self.page_tokens) - len(hits) + self.pool.count_idle(hits)
            # A spare page for each running request, or the newcomer would soon be preempted.
            if needed + len(self.running) > self.pool.available:
                return
            self._start(request, hits)
            room -= request.known - request.computed
            if room <= 0 or len(self.running) >= self.max_running:
                return

    def _is_being_computed(self, request: Request, page: int) -> bool:
        key, end = request.key(page), (page + 1) * self.page_tokens
        return any(other.computed < end <= other.known and other.key(page) == key for other in self.running)

    def _start(self, request: Request, hits: list[int]) -> None:
        del self.waiting[request]
        self.running[request] = None
        self.pool.hold(hits)
        request.page_table[: len(hits)] = hits
        request.held = request.published = len(hits)
        request.computed = len(hits) * self.page_tokens
        if request.cached_tokens is None:
            request.cached_tokens = request.computed
        self._grow(request)
