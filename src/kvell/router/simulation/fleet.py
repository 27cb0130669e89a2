"""Runs a trace through several replicas behind one routing policy, on a simulated clock."""

from __future__ import annotations

import heapq
import math
import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvell.errors import OptionError
from kvell.router.events import Batch
from kvell.router.index import PrefixIndex
from kvell.router.simulation.replica import Job, Replica, Watcher
from kvell.router.simulation.setup import Setup
from kvell.router.simulation.trace import Arrival, Trace

Route = Callable[[Arrival], tuple[int, Watcher | None]]  # gives the number of a replica


@dataclass(frozen=True)
class Result:
    hit_rate: float  # of prompt tokens
    mean_ttft: float  # seconds to first token, as are the next two
    median_ttft: float
    p99_ttft: float
    token_gap: float  # mean seconds between two tokens
    preemptions: int


class Fleet:
    """For one run. Each replica's events reach `index` as its step ends."""

    def __init__(self, trace: Trace, setup: Setup, seed: int = 0, skip: bool = True) -> None:
        check_fit(trace, setup)
        self.trace, self.setup, self.random = trace, setup, random.Random(seed)
        self.now = 0.0
        self.replicas = [Replica(setup, trace.block_tokens, self.clock, skip) for _ in range(setup.replicas)]
        self.index = PrefixIndex(trace.block_tokens)
        self.jobs: list[Job] = []
        self._alarms: list[tuple[float, int]] = []  # entries that disagree with their replica's `due` are stale

    def clock(self) -> float:
        return self.now

    def prompt_ids(self, arrival: Arrival) -> NDArray[np.uint32]:
        blocks = np.array([*arrival.blocks, 0], np.uint32)  # a trace may give no id for a partial block
        return np.repeat(blocks, self.trace.block_tokens)[: arrival.prompt_tokens]

    def run(self, route: Route, speed: float = 1.0) -> Result:
        """Requests arrive `speed` times as fast as in the trace."""
        for arrival in self.trace.arrivals:
            self._run_until(arrival.seconds / speed)
            self.now = arrival.seconds / speed
            number, watcher = route(arrival)
            self.jobs.append(job := Job(arrival, len(self.jobs), self.now, watcher))
            self.replicas[number].submit(job)
            self._follow(number)
        self._run_until(math.inf)
        assert not any(replica.in_flight for replica in self.replicas)
        return self._result()

    def _run_until(self, end: float) -> None:
        while self._alarms and self._alarms[0][0] <= end:
            due, number = heapq.heappop(self._alarms)
            if self.replicas[number].due == due:
                self.now = due
                self.replicas[number].wake()
                self._follow(number)

    def _follow(self, number: int) -> None:
        replica = self.replicas[number]
        if events := replica.cache.outbox.take():
            self.index.apply_batch(number, Batch(events))
        if replica.due < math.inf:
            heapq.heappush(self._alarms, (replica.due, number))

    def _result(self) -> Result:
        jobs = self.jobs
        waits = np.array([job.first_token - job.arrived for job in jobs])
        gaps = sum(job.arrival.output_tokens - 1 for job in jobs)
        return Result(
            hit_rate=sum(job.cached_tokens for job in jobs) / sum(job.arrival.prompt_tokens for job in jobs),
            mean_ttft=float(waits.mean()),
            median_ttft=float(np.median(waits)),
            p99_ttft=float(np.quantile(waits, 0.99)),
            token_gap=sum(job.finished - job.first_token for job in jobs) / max(1, gaps),
            preemptions=sum(replica.scheduler.preemptions for replica in self.replicas),
        )


def check_fit(trace: Trace, setup: Setup) -> None:
    longest = max(arrival.prompt_tokens + arrival.output_tokens for arrival in trace.arrivals)
    page_bytes = trace.block_tokens * setup.token_bytes
    needed = (-(-longest // trace.block_tokens) + 2 * -(-setup.state_bytes // page_bytes)) * page_bytes
    if needed > setup.kv_cache:
        raise OptionError(
            f"The longest request has {longest} tokens and does not fit a replica. "
            f"Give --kv-cache {math.ceil(needed / 2**20)}MiB or more, or lower --kv-bytes-per-token."
        )


def round_robin_rate(trace: Trace, setup: Setup) -> float:
    """The requests per second that round robin sustains.

    Every request is offered at once, and a replica counts as busy until it gives its last first token.
    """
    fleet = Fleet(trace, setup)
    fleet.run(lambda arrival: (len(fleet.jobs) % setup.replicas, None), speed=math.inf)
    shares = (fleet.jobs[number :: setup.replicas] for number in range(setup.replicas))
    return len(fleet.jobs) / statistics.mean(max(job.first_token for job in jobs) for jobs in shares if jobs)


def speed_for(load: float, trace: Trace, setup: Setup) -> float:
    """The speed at which the trace's mean rate is `load` times what round robin sustains."""
    if not trace.seconds:
        raise OptionError("--load cannot spread requests that all have one timestamp. Leave it out.")
    return load * round_robin_rate(trace, setup) * trace.seconds / len(trace.arrivals)


def hit_rate_bound(trace: Trace) -> float:
    """The share of prompt tokens that one endless cache would have."""
    seen, found, size = set[int](), 0, trace.block_tokens
    for arrival in trace.arrivals:
        found += size * len(seen.intersection(arrival.blocks[: (arrival.prompt_tokens - 1) // size]))
        seen.update(arrival.blocks[: arrival.prompt_tokens // size])
    return found / sum(arrival.prompt_tokens for arrival in trace.arrivals)
