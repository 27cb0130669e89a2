"""The proxy's counters in Prometheus's format."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvell.router.proxy.pool import Pool

_PREFIX = "kvell:router_"
_REPLICA_COUNTERS = {
    "requests": "Requests sent to the replica.",
    "failures": "Requests that it lost before the first byte.",
    "refusals": "Requests that it turned away because it was full or stopping.",
    "broken_answers": "Answers that it broke off after the first byte.",
    "compared_requests": "Requests whose answers said how much was cached.",
    "predicted_hit_tokens": "Tokens of those requests that it was expected to have.",
    "borrowed_tokens": "Tokens of those requests that it took from a peer.",
    "actual_hit_tokens": "Tokens of those requests that it had, without asking a peer.",
    "mispredicted_tokens": "Predicted less actual tokens for each of those requests, summed without its sign.",
    "event_batches": "Batches of KV events taken in.",
    "syncs": "Times that its pages were learned afresh.",
}


class Metrics(Collector):
    def __init__(self, pools: Sequence[Pool]) -> None:
        self.handovers = Counter(ok=0, failed=0, skipped=0)
        self.unserved = self.barred = 0
        self._pools = pools

    def exposition(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield from self._replicas()
        blocks = GaugeMetricFamily(f"{_PREFIX}index_blocks", "Different blocks in the index.", labels=["role"])
        skipped = CounterMetricFamily(f"{_PREFIX}skipped_events", "Unusable KV events.", labels=["role", "reason"])
        for pool in self._pools:
            blocks.add_metric([pool.role], len(pool.policy.index))
            for reason, count in pool.policy.index.skipped.items():
                skipped.add_metric([pool.role, reason], count)
        handovers = CounterMetricFamily(f"{_PREFIX}handovers", "Prefill legs.", labels=["result"])
        for result, count in self.handovers.items():
            handovers.add_metric([result], count)
        yield from (blocks, skipped, handovers)
        yield CounterMetricFamily(f"{_PREFIX}unserved", "Requests for which no replica was left.", self.unserved)
        yield CounterMetricFamily(f"{_PREFIX}barred", "Requests refused for having killed replicas.", self.barred)

    def _replicas(self) -> Iterator[Metric]:
        labels = ["replica", "role"]
        up = GaugeMetricFamily(f"{_PREFIX}replica_up", "1 while the replica is given requests.", labels=labels)
        fed = GaugeMetricFamily(f"{_PREFIX}replica_events", "1 while its KV events are followed.", labels=labels)
        busy = GaugeMetricFamily(f"{_PREFIX}requests_in_flight", "Generations booked on it.", labels=labels)
        counters = {
            name: CounterMetricFamily(_PREFIX + name, meaning, labels=labels)
            for name, meaning in _REPLICA_COUNTERS.items()
        }
        for pool in self._pools:
            for replica in pool.replicas:
                values = [replica.url, pool.role]
                up.add_metric(values, bool(replica.healthy))
                fed.add_metric(values, replica.following)
                busy.add_metric(values, pool.policy.in_flight(replica))
                for name, counter in counters.items():
                    counter.add_metric(values, replica.counts[name])
        yield from (up, fed, busy, *counters.values())
