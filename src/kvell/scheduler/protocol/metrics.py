"""Two Prometheus registries, `scheduler_` and `kvc2_`, each with a listener on loopback if it has a port."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, start_http_server

from kvell.cache.prefix import PrefixCache
from kvell.errors import OptionError
from kvell.scheduler.protocol.settings import Settings
from kvell.scheduler.request import Reuse

_MILLISECONDS = [step * 10.0**power for power in range(-1, 6) for step in (1, 2, 5)]
_TOKENS = [0, *(4**power for power in range(2, 11))]


class Metrics:
    def __init__(self, cache: PrefixCache, page_bytes: int, clock: Callable[[], float]) -> None:
        self._scheduler, self._cache = CollectorRegistry(), CollectorRegistry()
        self._listeners = ExitStack()
        self.tokens = self.finished = 0
        self.busy_seconds = 0.0
        self._register_scheduler(clock)
        self._register_cache(cache, page_bytes)

    def listen(self, settings: Settings) -> None:
        with ExitStack() as listeners:
            for name, registry in (("sched_metrics_port", self._scheduler), ("kvc2_metrics_port", self._cache)):
                if port := getattr(settings, name):
                    try:
                        server, thread = start_http_server(port, "127.0.0.1", registry)
                    except OSError as error:
                        raise OptionError(f"cannot listen on {name} {port} ({error}); choose another") from error
                    for closing in (thread.join, server.server_close, server.shutdown):
                        listeners.callback(closing)
            self._listeners = listeners.pop_all()

    def close(self) -> None:
        self._listeners.close()

    def note_token(self, first: bool, seconds: float) -> None:
        self.tokens += 1
        self._generated.inc()
        (self._first_token if first else self._between_tokens).observe(1000 * seconds)

    def note_lookup(self, reuse: Reuse, prompt_tokens: int, seconds: float) -> None:
        self._lookup_time.observe(1000 * seconds)
        self._matched.observe(reuse.tokens)
        self._matched_share.observe(100 * reuse.tokens / prompt_tokens)
        for tier, tokens in reuse.by_tier.items():
            self._cached.labels(tier).inc(tokens)

    def _register_scheduler(self, clock: Callable[[], float]) -> None:
        registry, started = self._scheduler, clock()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"scheduler_{name}", meaning, labels, registry=registry)

        def times(name: str, meaning: str) -> Histogram:
            return Histogram(f"scheduler_{name}", meaning, registry=registry, buckets=_MILLISECONDS)

        def uptime() -> float:
            return max(clock() - started, 1e-9)

        self.events = counter("event_count", "Calls.", "type")
        self.statuses = counter("query_count", "Queries that have entered a state.", "status")
        self.batches = counter("batch_count", "Batches that hold work.", "type")
        self._generated = counter("generated_tokens", "Generated tokens.")
        self.schedule_time = times("schedule_time_ms", "Planning one step.")
        self._first_token = times("TTFT_ms", "From add_query to the report of the first token.")
        self._between_tokens = times("TBT_ms", "Between the reports of two tokens.")
        gauges: list[tuple[str, str, Callable[[], float]]] = [
            ("uptime_ms", "Since create_scheduler.", lambda: 1000 * uptime()),
            ("throughput_query", "Finished queries per second of uptime.", lambda: self.finished / uptime()),
            ("throughput_generated_tokens", "Tokens per second of uptime.", lambda: self.tokens / uptime()),
            ("gpu_utilization_ratio", "Share of uptime with a step out.", lambda: self.busy_seconds / uptime()),
        ]
        for name, meaning, read in gauges:
            Gauge(f"scheduler_{name}", meaning, registry=registry).set_function(read)

    def _register_cache(self, cache: PrefixCache, page_bytes: int) -> None:
        registry, pool = self._cache, cache.pool

        def histogram(name: str, meaning: str, buckets: list[float] | list[int]) -> Histogram:
            return Histogram(f"kvc2_{name}", meaning, registry=registry, buckets=buckets)

        def used(tier: str) -> int:
            return sum(writer.tier.used for writer in cache.writers if writer.name == tier)

        def findable() -> int:
            return sum(map(pool.has_key, range(pool.size)))

        self._cached = Counter("kvc2_cached_tokens", "Prompt tokens found in a tier.", ["tier"], registry=registry)
        self._lookup_time = histogram("lookup_time_ms", "From Preparing to Ready.", _MILLISECONDS)
        self._matched = histogram("lookup_prefixmatch_length", "A prompt's cached tokens.", _TOKENS)
        self._matched_share = histogram("matched_length_percentage", "As a share of it.", list(range(0, 101, 10)))
        self.publish_time = histogram("append_tokens_time_ms", "Publishing an update's full pages.", _MILLISECONDS)
        gauges: list[tuple[str, str, Callable[[], float]]] = [
            ("prefix_block_count", "Pool pages that a lookup can find.", findable),
            ("prefix_nodes", "The same: each page is a node.", findable),
            ("gpu_page_count", "Pool pages that queries hold.", lambda: pool.held),
            ("lru_entry_count", "Cached pool pages that no query holds.", lambda: pool.filled - pool.held),
            ("memory_pool_size", "Bytes in the host tier.", lambda: used("host")),
            ("memory_pool_node_count", "Pages in the host tier.", lambda: used("host") // page_bytes),
            ("disk_usage", "Bytes in the disk tier.", lambda: used("disk")),
        ]
        for name, meaning, read in gauges:
            Gauge(f"kvc2_{name}", meaning, registry=registry).set_function(read)
