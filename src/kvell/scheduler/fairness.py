"""Whose turn it is: tenants take turns by the tokens computed for them, and each tenant's requests go by rank."""

from __future__ import annotations

import heapq
from bisect import bisect_left, insort
from collections.abc import Hashable, Iterable, Iterator, Set
from dataclasses import dataclass, field
from itertools import takewhile
from operator import attrgetter

from kvell.scheduler.request import Request

MOST_OVERTAKES = 32  # after this many later starts, the request that has waited longest goes next

_rank = attrgetter("rank")


@dataclass(eq=False)
class _Tenant:
    served: int  # tokens
    requests: int = 0
    waiting: list[Request] = field(default_factory=list)  # by rank


class Turns:
    def __init__(self) -> None:
        self.waiting: dict[Request, None] = {}  # an ordered set, longest wait first
        self._tenants: dict[Hashable, _Tenant] = {}
        self._overtakes = 0

    @property
    def tenants(self) -> Set[Hashable]:
        return self._tenants.keys()

    def join(self, request: Request) -> None:
        if request.terms.tenant not in self._tenants:
            # Level with the least served, so that idling earns no credit.
            served = min((tenant.served for tenant in self._tenants.values()), default=0)
            self._tenants[request.terms.tenant] = _Tenant(served)
        self._tenants[request.terms.tenant].requests += 1
        self.wait(request)

    def leave(self, request: Request) -> None:
        if request in self.waiting:
            self._unqueue(request)
        tenant = self._tenants[request.terms.tenant]
        tenant.requests -= 1
        if not tenant.requests:
            del self._tenants[request.terms.tenant]

    def wait(self, request: Request) -> None:
        self.waiting[request] = None
        insort(self._tenants[request.terms.tenant].waiting, request, key=_rank)

    def start(self, request: Request) -> None:
        self._overtakes = 0 if request is next(iter(self.waiting)) else self._overtakes + 1
        self._unqueue(request)

    def charge(self, request: Request, tokens: int) -> None:
        self._tenants[request.terms.tenant].served += tokens

    def order(self, started: Iterable[Request], closed: Set[Hashable]) -> Iterator[Request]:
        """Requests with a prompt to read, most deserving first, without the waiting ones of tenants in `closed`.

        Meanwhile the caller may start and preempt requests, and close tenants.
        """
        if self.waiting and self._overtakes >= MOST_OVERTAKES:
            yield next(iter(self.waiting))
        lines: dict[Hashable, list[Request]] = {name: [] for name in self._tenants}
        for request in sorted(started, key=_rank):
            lines[request.terms.tenant].append(request)
        for *_, request in heapq.merge(*(self._turns(name, line, closed) for name, line in lines.items())):
            yield request

    def _turns(
        self, name: Hashable, started: list[Request], closed: Set[Hashable]
    ) -> Iterator[tuple[int, int, Request]]:
        served = self._tenants[name].served
        waiting = takewhile(lambda _: name not in closed, () if name in closed else self._tenants[name].waiting.copy())
        for request in heapq.merge(started, waiting, key=_rank):
            yield served, request.number, request
            served += request.known - request.computed

    def _unqueue(self, request: Request) -> None:
        del self.waiting[request]
        line = self._tenants[request.terms.tenant].waiting
        del line[bisect_left(line, request.rank, key=_rank)]


class Shares:
    """Each tenant's running requests, and its share of whichever it uses more of: places in the batch, or pages."""

    def __init__(self, running: Iterable[Request], places: int, pages: int) -> None:
        self._places, self._pages = places, pages
        self._running: dict[Hashable, list[Request]] = {}
        for request in sorted(running, key=_rank):
            self._running.setdefault(request.terms.tenant, []).append(request)

    def of(self, tenant: Hashable, more_places: int = 0, more_pages: int = 0) -> float:
        requests = self._running.get(tenant, [])
        pages = sum(request.page_count for request in requests)
        return max((len(requests) + more_places) / self._places, (pages + more_pages) / self._pages)

    def pop_victim(self) -> Request:
        """The last in rank of the tenant with the largest share."""
        return self._running[max(self._running, key=self.of)].pop()
