"""The hit rate of a single cache that takes a trace's requests one at a time."""

from __future__ import annotations

from kvell.cache.keys import root_key
from kvell.cache.prefix import ONE_OFF_SECONDS, PrefixCache
from kvell.router.simulation.trace import Trace
from kvell.scheduler.budget import StepLimits
from kvell.scheduler.core import Scheduler
from kvell.scheduler.request import Request


def block_hit_rate(trace: Trace, capacity: int | None, one_off_seconds: float = ONE_OFF_SECONDS) -> float:
    """The share of all blocks that are found as a leading run. A partial block counts, and outputs take no room."""
    total = sum(len(arrival.blocks) for arrival in trace.arrivals)
    capacity = total if capacity is None else capacity
    now = found = 0
    # A block is a page of one token. One more token follows, since a prompt's last is never taken from the cache; its
    # page is never published, so the pool has one to spare for it.
    cache = PrefixCache(capacity + 1, 1, clock=lambda: now, one_off_seconds=one_off_seconds)
    scheduler, root = Scheduler(cache, StepLimits(1, capacity + 1), clock=lambda: now / 1e9), root_key("trace")
    for arrival in trace.arrivals:
        now = int((arrival.seconds + one_off_seconds + 1) * 1e9)  # stamps must stay above 0
        prompt = [*arrival.blocks[:capacity], -1]
        scheduler.add(request := Request(prompt, len(prompt), root, 1))
        (span,) = scheduler.plan()
        scheduler.commit(span._replace(length=span.length - 1))
        scheduler.remove(request)
        found += span.start
    return found / max(1, total)
