"""Turns queries into the core's requests, and its spans into batches."""

from __future__ import annotations

import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import replace
from typing import Self

from kvell.cache.keys import root_key
from kvell.cache.prefix import PrefixCache
from kvell.errors import EngineStoppedError, OptionError, RequestError
from kvell.scheduler.budget import StepLimits
from kvell.scheduler.core import Scheduler
from kvell.scheduler.protocol import checks
from kvell.scheduler.protocol.messages import BatchQueryTodo, InferenceContext, QueryAdd, QueryUpdate
from kvell.scheduler.protocol.metrics import Metrics
from kvell.scheduler.protocol.pools import Pools
from kvell.scheduler.protocol.query import Query, Status
from kvell.scheduler.protocol.settings import PREFILLS_AT_ONCE, Settings, layout_of
from kvell.scheduler.protocol.tiers import model_identity, tiers_for
from kvell.scheduler.protocol.timer import StepTimer
from kvell.scheduler.request import Request, Span

logger = logging.getLogger("kvell")

_CALLS_TO_RETURN = 2  # a step has run by the second call after the one that handed it out
_LOAD_WAIT_SECONDS = 0.02  # for all loads, before a step starts with those that have ended


def create_scheduler(settings: Settings) -> QueryScheduler:
    """Allocates the pools for a derived copy of `settings`. Raises `OptionError`."""
    return QueryScheduler(settings)


class QueryScheduler:
    """Any thread may call any method. A step is planned when the runner asks for it, so there is no event thread."""

    def __init__(self, settings: Settings, clock: Callable[[], float] = time.monotonic) -> None:
        if not isinstance(settings, Settings):
            raise OptionError(f"settings must be a Settings, not a {type(settings).__name__}")
        self._settings = settings = deepcopy(settings)
        settings.auto_derive()
        assert settings.total_kvcache_pages
        self._model, self._clock = model_identity(settings), clock
        self._pools = pools = Pools(layout_of(settings), settings.total_kvcache_pages)
        tiers = tiers_for(settings, pools.page_bytes)
        self._cache = PrefixCache(settings.total_kvcache_pages, settings.page_size, pools, tiers)
        self._cache.on_load = self._wake
        limits = StepLimits(settings.max_batch_size, step_tokens=0, prompts=PREFILLS_AT_ONCE[settings.strategy_name])
        self._core = Scheduler(self._cache, limits, clock=clock)
        self._timer = StepTimer(self._core.cost)
        self._metrics = Metrics(self._cache, pools.page_bytes, clock)

        self._changed = threading.Condition()  # guards the core, the cache and the fields below
        self._queries: dict[int, Query] = {}  # all that the core has, including ended ones with a step out
        self._query_of: dict[Request, Query] = {}
        self._ids, self._salts = itertools.count(1), itertools.count()
        self._calls = 0
        self._busy_since: float | None = None
        self._listening = self._stopped = False

    def __enter__(self) -> Self:
        try:
            self.run()
        except OptionError:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def run(self) -> None:
        """Opens the metrics ports that are set."""
        with self._changed:
            self._refuse_if_stopped()
            if not self._listening:
                self._metrics.listen(self._settings)
                self._listening = True

    def stop(self) -> None:
        """Cancels every query, waits for the disk tier to take its pages, and ends the threads."""
        with self._changed:
            if self._stopped:
                return
            self._stopped = True
            for query in list(self._queries.values()):
                self._release(query)
            self._changed.notify_all()
        self._cache.close()
        self._metrics.close()

    def get_inference_context(self) -> InferenceContext:
        return self._pools.context()

    def add_query(self, query: QueryAdd) -> int:
        """Returns an id, from 1. Raises `RequestError` if the query is invalid or could never fit."""
        # With a salt of its own, a query neither finds another's pages nor waits for them.
        root = root_key(self._model, salt=str(next(self._salts)) if self._settings.gpu_only else None)
        added = Query(query, self._settings, root, self._clock())
        with self._changed:
            self._refuse_if_stopped()
            added.id = next(self._ids)
            self._queries[added.id] = self._query_of[added.request] = added
            self._core.add(added.request)
            self._metrics.events.labels("AddQuery").inc()
            self._enter(added, "Received")
        return added.id

    def cancel_query(self, query_id: int) -> None:
        """The query is in no later batch. Its pages are freed once the steps that were handed out have run."""
        with self._changed:
            self._metrics.events.labels("CancelQuery").inc()
            query = self._queries.get(query_id)
            if query is None or query.ended:
                logger.info("Query %s cannot be cancelled: it is unknown, or has ended.", query_id)
                return
            self._end(query, "Cancelled")
            self._changed.notify_all()

    def update_last_batch(self, updates: Iterable[QueryUpdate]) -> BatchQueryTodo:
        """Takes the results of the latest batch or the one before, and returns the next, which may be empty.

        Raises `RequestError`, and changes nothing, if an update cannot be the result of a step that was handed out.
        """
        if not isinstance(updates, Iterable):
            raise RequestError(f"updates must be a list, empty at first, not a {type(updates).__name__}", "updates")
        updates = list(updates)
        with self._changed:
            for update in updates:
                checks.instance("update", update, QueryUpdate)
                checks.whole("id", update.id, 0)
                if update.id in self._queries:
                    self._queries[update.id].check(update)
            self._metrics.events.labels("UpdateQuery").inc()
            self._calls += 1
            self._take_results(updates)
            while not (spans := self._plan()) and self._core.loading and not self._step_is_out():
                self._changed.wait_for(self._loads_have_ended, _LOAD_WAIT_SECONDS)
            return self._hand_out(spans)

    def audit(self) -> None:
        """Checks the ownership of every page."""
        with self._changed:
            self._core.audit()
            assert self._query_of.keys() == self._core.running.keys() | self._core.waiting.keys()
            assert all(query.steps_out for query in self._queries.values() if query.ended)

    def _take_results(self, updates: list[QueryUpdate]) -> None:
        now = self._clock()
        for update in updates:
            if query := self._queries.get(update.id):
                query.note_return(update)
                if not query.ended:
                    self._apply(query, update, now)
        self._timer.stop(now, reported=not self._step_is_out())
        if self._busy_since is not None:
            self._metrics.busy_seconds += now - self._busy_since
        for query in self._running():
            if query.ended and (not query.steps_out or self._calls >= query.last_call + _CALLS_TO_RETURN):
                self._release(query)

    def _apply(self, query: Query, update: QueryUpdate, now: float) -> None:
        if not update.ok:
            logger.warning("Query %d failed in the runner, and has been dropped.", query.id)
            self._end(query, "Failed")
            return
        request = query.request
        if query.confirm(int(update.active_position), update.generated_token):
            self._metrics.note_token(query.confirmed == request.prompt_tokens, now - query.token_time)
            query.token_time = now
        full_pages = min(query.confirmed, query.real) // self._settings.page_size
        if full_pages > request.published and not self._settings.gpu_only:
            started = self._clock()
            self._cache.publish(request, full_pages)
            self._metrics.publish_time.observe(1000 * (self._clock() - started))
        if update.decode_done or query.confirmed == query.last_position:
            self._metrics.finished += 1
            self._end(query, "Done")

    def _plan(self) -> list[Span]:
        """Fits the core's plan to what a runner has room for: every decode, and two chunks of prompt."""
        core, chunk, started = self._core, self._settings.recommended_chunk_prefill_token_count, self._clock()
        decodes = sum(request.streaming and not request.paused for request in core.running)
        chunks = 2 if decodes <= core.limits.running - 2 else 1
        core.limits = replace(core.limits, step_tokens=decodes + chunks * chunk)
        spans = core.plan()
        while self._note_admissions():  # the newcomers may now share the step, or start further on
            spans = core.plan()
        if len(spans) - decodes > 1:
            spans = [span._replace(length=min(span.length, chunk)) for span in spans]
        if spans:
            self._metrics.schedule_time.observe(1000 * (self._clock() - started))
            self._metrics.batches.labels("Generated").inc()
        return spans

    def _note_admissions(self) -> bool:
        """Returns whether a query has become ready."""
        any_ready = False
        for query in self._running():
            request = query.request
            if query.status == "Received":
                self._enter(query, "Preparing")
            if query.status == "Preparing" and request.reuse is not None:
                request.reuse.by_tier["device"] += self._copy_last_page(request)
                self._metrics.note_lookup(request.reuse, request.prompt_tokens, self._clock() - query.status_time)
                self._enter(query, "Ready")
                query.page_table[:] = request.page_table
                query.confirmed, any_ready = request.computed, True
        return any_ready

    def _copy_last_page(self, request: Request) -> int:
        """A prompt that is cached whole needs just its last token computed, but never into a page that others read.

        Returns the tokens saved.
        """
        depth, size = request.published, self._settings.page_size
        if request.prompt_tokens != (depth + 1) * size or not (twins := self._cache.pool.match([request.key(depth)])):
            return 0
        self._pools[int(request.page_table[depth])] = self._pools[twins[0]]
        request.computed += size - 1
        return size - 1

    def _hand_out(self, spans: list[Span]) -> BatchQueryTodo:
        now, earlier_out = self._clock(), self._step_is_out()
        self._timer.start(now, self._core.cost.work_of(spans), earlier_out)
        self._busy_since = now if spans or earlier_out else None
        if not spans:
            return BatchQueryTodo()
        self._metrics.batches.labels("Taken").inc()
        prefills, decodes = [], []
        for span in spans:
            query = self._query_of[span.request]
            if span.start < span.request.prompt_tokens:
                prefills.append((query.id, span.start, span.length))
            else:
                decodes.append(query.id)
            self._advance(query, span)
        active = [query for query in self._running() if query.active]
        width = max(1, self._settings.max_batch_size - 1)
        return BatchQueryTodo(
            query_ids=[query.id for query in active],
            query_tokens=[query.tokens for query in active],
            query_lengths=[query.request.prompt_tokens for query in active],
            block_indexes=[query.page_table for query in active],
            sample_options=[query.sample_options for query in active],
            stop_criteria=[query.stop_criteria for query in active],
            prefill_mini_batches=prefills,
            decode_mini_batches=[decodes[first : first + width] for first in range(0, len(decodes), width)],
        )

    def _advance(self, query: Query, span: Span) -> None:
        request = query.request
        self._core.advance(span)
        query.steps_out.append(request.computed)
        query.last_call = self._calls
        if query.status == "Ready":
            self._enter(query, "Prefill")
        if request.computed == request.prompt_tokens:
            self._enter(query, "Decode")
        if request.computed == request.known < query.last_position:
            request.append(0)  # stands in for the token that this step will give

    def _enter(self, query: Query, status: Status) -> None:
        query.status, query.status_time = status, self._clock()
        self._metrics.statuses.labels(status).inc()

    def _end(self, query: Query, status: Status) -> None:
        self._enter(query, status)
        query.request.paused = True
        if not query.steps_out:
            self._release(query)

    def _release(self, query: Query) -> None:
        self._core.remove(query.request)
        del self._queries[query.id], self._query_of[query.request]

    def _running(self) -> list[Query]:
        return [self._query_of[request] for request in self._core.running]

    def _step_is_out(self) -> bool:
        """Whether any result of the latest step is still to come."""
        return any(query.steps_out and query.last_call >= self._calls - 1 for query in self._running())

    def _loads_have_ended(self) -> bool:
        return all(loading.load.ended for loading in self._core.loading.values())

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _refuse_if_stopped(self) -> None:
        if self._stopped:
            raise EngineStoppedError("the scheduler has been stopped; create another")
