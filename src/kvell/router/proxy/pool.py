"""Replicas that do the same job: picks one for a request, and another if that one fails before it has answered."""

from __future__ import annotations

import asyncio
import random
from collections.abc import AsyncIterator, Awaitable, Iterable
from contextlib import asynccontextmanager, closing

import aiohttp

from kvell.router.index import PrefixIndex
from kvell.router.policy import Booking, Policy
from kvell.router.proxy.feed import Links
from kvell.router.proxy.prompts import Demand
from kvell.router.proxy.replica import Replica
from kvell.router.proxy.settings import Address
from kvell.router.proxy.upstream import FAILURES, Call, Reply, describe
from kvell.router.proxy.watch import Watch
from kvell.router.proxy.wire import no_replica

_MOST_LOSSES = 3  # a request that has been on this many replicas as they died may be what kills them
_RECHECK_SECONDS = 1.0
_SETTLE_SECONDS = 2.0


class Pool:
    def __init__(self, role: str, links: Links, addresses: Iterable[Address]) -> None:
        self.role, self._links = role, links
        self.policy = Policy[Replica](PrefixIndex())
        self._watches: dict[Replica, Watch] = {}
        for address in addresses:
            self.add(address)

    @property
    def replicas(self) -> list[Replica]:
        return list(self._watches)

    @property
    def healthy(self) -> list[Replica]:
        return [replica for replica in self._watches if replica.healthy]

    def add(self, address: Address) -> None:
        if all(replica.url != address.url for replica in self._watches):
            replica = Replica(address)
            self._watches[replica] = Watch(replica, self.policy, self._links)

    async def remove(self, replica: Replica) -> None:
        await self._watches.pop(replica).close()

    async def close(self) -> None:
        await asyncio.gather(*map(self.remove, self.replicas))

    async def settle(self) -> None:
        """Waits, though not for long, until each replica's health and pages are known."""
        await _wait_for_all((watch.settled() for watch in self._watches.values()), _SETTLE_SECONDS)

    def idlest(self, replicas: list[Replica]) -> Replica:
        return min(replicas, key=lambda replica: (self.policy.in_flight(replica), random.random()))

    @asynccontextmanager
    async def exchange(self, call: Call, demand: Demand | None, optional: bool = False) -> AsyncIterator[Reply]:
        """Gives the first answer that begins, or the last refusal, or raises a 503. The load stays booked meanwhile.

        An `optional` call is given up as soon as its replica is down, and waits for none to come back.
        """
        patience = 0 if optional else 2 * self._links.settings.health_timeout
        tried: set[Replica] = set()
        refusals: dict[Replica, Reply] = {}
        losses, rechecked = 0, optional
        while losses < _MOST_LOSSES:
            if not (candidates := [replica for replica in self.healthy if replica not in tried]):
                if rechecked or refusals:
                    break
                # One broken connection, or a replica that came back a moment ago, is no reason for a 503.
                await _wait_for_all((watch.recheck() for watch in self._watches.values()), _RECHECK_SECONDS)
                tried, rechecked = set(), True
                continue
            booking = self._book(demand, candidates) if demand else None
            replica = booking.node if booking else self.idlest(candidates)
            tried.add(replica)
            replica.counts["requests"] += 1
            try:
                try:
                    reply = await Reply.fetch(self._links.http, replica, call, patience)
                except FAILURES as error:
                    losses += not isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
                    replica.counts["failures"] += 1
                    replica.mark_down(describe(error))
                    replica.check_wanted.set()
                    continue
                with closing(reply):
                    if reply.refused:
                        replica.counts["refusals"] += 1
                        refusals[replica] = reply
                        continue
                    served = reply.status == 200
                    if booking and served and reply.is_stream:
                        booking.first_token()
                    yield reply
                    if booking and demand and served and reply.complete:
                        booking.finish(reply.cached_tokens if demand.single else None)
                        _count_hits(booking, demand, reply)
                    return
            finally:
                if booking:
                    booking.abort()
                    replica.counts["ended"] += 1
        if not (whole := [reply for reply in refusals.values() if not reply.is_stream]):
            raise no_replica()
        yield whole[-1]

    def _book(self, demand: Demand, candidates: list[Replica]) -> Booking[Replica]:
        is_adapter = any(demand.model in replica.adapters for replica in candidates)
        return self.policy.route(
            demand.ids,
            candidates,
            salt=demand.salt,
            adapter=demand.model if is_adapter else None,
            max_tokens=demand.max_tokens,
            exact=demand.exact,
            streamed=demand.streamed,
        )


def _count_hits(booking: Booking[Replica], demand: Demand, reply: Reply) -> None:
    """Only where both figures are known, so that the sums can be compared."""
    if demand.single and reply.cached_tokens is not None:
        counts, actual = reply.replica.counts, max(0, reply.cached_tokens - reply.borrowed_tokens)
        counts["compared_requests"] += 1
        counts["borrowed_tokens"] += reply.borrowed_tokens
        counts["predicted_hit_tokens"] += booking.cached_tokens
        counts["actual_hit_tokens"] += actual
        counts["mispredicted_tokens"] += abs(actual - booking.cached_tokens)


async def _wait_for_all(waits: Iterable[Awaitable[None]], seconds: float) -> None:
    try:
        await asyncio.wait_for(asyncio.gather(*waits), seconds)
    except TimeoutError:
        return
