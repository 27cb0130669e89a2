"""One simulated server: the real scheduler, whose steps take the time that the cost model gives them."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from kvell.router.simulation.cache import SimulatedCache, TraceRequest
from kvell.router.simulation.setup import Setup
from kvell.router.simulation.trace import Arrival
from kvell.scheduler.budget import StepLimits
from kvell.scheduler.core import Scheduler
from kvell.scheduler.request import Request, Span, Terms

_QUEUE_SHOWN = 128  # the scheduler sees this many waiting requests; the rest would only take memory


class Watcher(Protocol):
    """Whoever routed a request, and wants to hear how it goes."""

    def first_token(self) -> None: ...

    def finish(self, cached_tokens: int | None = None) -> None: ...


@dataclass(eq=False, slots=True)
class Job:
    arrival: Arrival
    number: int
    arrived: float
    watcher: Watcher | None = None
    first_token: float = math.inf
    finished: float = math.inf
    cached_tokens: int = 0


class Replica:
    """Call `wake` when the clock reaches `due`. With `skip`, a run of equal decode steps is planned once."""

    def __init__(self, setup: Setup, block_tokens: int, clock: Callable[[], float], skip: bool = True) -> None:
        self.cache = SimulatedCache(setup, block_tokens, clock)
        limits = StepLimits(setup.max_num_seqs, setup.step_tokens)
        self.scheduler = Scheduler(self.cache, limits, setup.step_cost(), clock)
        self.due = math.inf
        self._clock, self._skip, self._terms = clock, skip, Terms(pause_seconds=setup.pause_seconds)
        self._page_read_seconds = block_tokens * setup.token_bytes / setup.memory_speed
        self._jobs: dict[Request, Job] = {}
        self._backlog: deque[Job] = deque()
        self._spans: list[Span] = []  # under way since `_began`, for `_steps` steps of `_step_seconds` each
        self._began, self._steps, self._step_seconds = 0.0, 0, 0.0

    @property
    def waiting(self) -> int:
        return len(self.scheduler.waiting) + len(self._backlog)

    @property
    def in_flight(self) -> int:
        return len(self._jobs) + len(self._backlog)

    @property
    def kv_usage(self) -> float:
        return self.cache.pool.held / self.cache.pool.size

    def submit(self, job: Job) -> None:
        self._backlog.append(job)
        if self._spans:  # it is seen after the step that is under way
            self._steps = min(self._steps, int((self._clock() - self._began) / self._step_seconds) + 1)
            self.due = self._began + self._steps * self._step_seconds
        else:
            self._plan()

    def wake(self) -> None:
        for request, start, length in self._spans:
            self.scheduler.commit(Span(request, start, length * self._steps))
            if request.computed >= request.known:
                self._emit(request)
        self._plan()

    def _emit(self, request: Request) -> None:
        job = self._jobs[request]
        if request.known == request.prompt_tokens:
            assert request.reuse
            job.first_token, job.cached_tokens = self._clock(), request.reuse.tokens
            if job.watcher:
                job.watcher.first_token()
        request.known = request.computed + 1
        if request.known == len(request.tokens):
            self.scheduler.remove(request)
            del self._jobs[request]
            job.finished = self._clock()
            if job.watcher:
                job.watcher.finish(job.cached_tokens)
                job.watcher = None

    def _plan(self) -> None:
        scheduler, size, now = self.scheduler, self.cache.page_tokens, self._clock()
        while self._backlog and len(scheduler.waiting) < _QUEUE_SHOWN:
            job = self._backlog.popleft()
            scheduler.add(request := TraceRequest(job.arrival, job.number, size, self._terms))
            self._jobs[request] = job
        self.cache.end_loads()
        preemptions = scheduler.preemptions
        spans = self._spans = scheduler.plan()
        if not spans:
            self.due = now if scheduler.preemptions > preemptions else self.cache.next_load_end
            return
        streams = [span.request for span in spans if span.request.streaming]
        # Streams are charged by the page, which makes their steps equal until one of them ends or needs another.
        work = len(streams) + scheduler.cost.work_of(span for span in spans if not span.request.streaming)
        self._step_seconds = scheduler.cost.seconds(work) + self._page_read_seconds * sum(r.held for r in streams)
        self._began, self._steps = now, 1
        if self._skip and len(streams) == len(spans) and scheduler.preemptions == preemptions:
            self._steps = min(min(r.held * size, len(r.tokens) - 1) - r.computed for r in streams)
            if scheduler.loading:
                self._steps = min(self._steps, int((self.cache.next_load_end - now) / self._step_seconds) + 1)
        self.due = now + self._steps * self._step_seconds
