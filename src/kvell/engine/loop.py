"""The step loop: one thread that owns the scheduler and the pool. Other threads send it commands."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from typing import cast

import numpy as np
from numpy.typing import NDArray

from kvell.backends.cpu import CpuBackend
from kvell.backends.step import NO_TOKEN, Prediction, Work
from kvell.engine.choice import Choice, Job
from kvell.engine.outputs import Completion
from kvell.engine.stats import Stats
from kvell.errors import EngineStoppedError, KvellError, ModelError, QueueFullError
from kvell.scheduler.core import Scheduler
from kvell.scheduler.request import Span

logger = logging.getLogger("kvell")


class StepLoop:
    def __init__(self, backend: CpuBackend, pages: NDArray[np.uint8], scheduler: Scheduler, stats: Stats) -> None:
        self.backend, self._pages, self._scheduler, self._stats = backend, pages, scheduler, stats
        self._outbox: dict[Job, list[Completion]] = {}

        self._changed = threading.Condition()  # guards the four fields below
        self._arrivals: list[Job] = []
        self._commands: list[Callable[[], None]] = []
        self._arriving_choices = 0
        self.stopped: str | None = None  # why the loop takes no more work

        self._thread = threading.Thread(target=self._run, name="kvell-engine", daemon=True)
        self._thread.start()

    def submit(self, job: Job, max_waiting: int | None) -> None:
        with self._changed:
            if self.stopped:
                raise EngineStoppedError(self.stopped)
            if max_waiting and self._stats.waiting + self._arriving_choices + len(job.choices) > max_waiting:
                raise QueueFullError(f"The queue is full: at most {max_waiting} requests may wait. Try again later.")
            self._arrivals.append(job)
            self._arriving_choices += len(job.choices)
            self._changed.notify_all()

    def cancel(self, job: Job) -> None:
        self._send(lambda: self._abort(job))

    def call(self, command: Callable[[], None]) -> None:
        """Runs a command between two steps, and waits for it."""
        done = threading.Event()

        def run() -> None:
            command()
            done.set()

        self._send(run)
        while not done.wait(0.1):
            if self.stopped:
                raise EngineStoppedError(self.stopped)

    def close(self) -> None:
        self._stop("The engine has been shut down.")
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _send(self, command: Callable[[], None]) -> None:
        with self._changed:
            self._commands.append(command)
            self._changed.notify_all()

    def _stop(self, reason: str) -> None:
        with self._changed:
            self.stopped = self.stopped or reason
            self._changed.notify_all()

    def _run(self) -> None:
        try:
            while not self.stopped:
                self._turn()
        except Exception as error:
            logger.exception("The engine failed")
            self._stop(f"The engine failed ({type(error).__name__}: {error}). Restart it.")
        self._deliver()
        unfinished = [cast(Choice, choice).job for choice in (*self._scheduler.running, *self._scheduler.waiting)]
        for job in {*unfinished, *self._arrivals}:
            job.listener(EngineStoppedError(self.stopped))
        del self.backend, self._pages  # a closed engine gives its memory back, whoever still refers to it

    def _turn(self) -> None:
        scheduler, stats = self._scheduler, self._stats
        with self._changed:
            for job in self._arrivals:
                for choice in job.choices:
                    scheduler.add(choice)
            stats.waiting = len(scheduler.waiting)
            commands, self._commands, self._arrivals, self._arriving_choices = self._commands, [], [], 0
        for command in commands:
            command()

        spans = scheduler.plan()
        stats.running, stats.waiting = len(scheduler.running), len(scheduler.waiting)
        stats.held_pages, stats.preemptions = scheduler.pool.held, scheduler.preemptions
        batch = [self._work(span) for span in spans]
        # Listeners wake other threads. Doing that last lets them run during the native call instead of delaying it.
        self._deliver()
        if not spans:
            with self._changed:
                self._changed.wait_for(lambda: self._arrivals or self._commands or self.stopped)
            return
        results = self.backend.step(batch, self._pages)
        now = time.monotonic()
        for span, predictions in zip(spans, results, strict=True):
            self._take(span, predictions, now)

    def _work(self, span: Span) -> Work:
        choice = cast(Choice, span.request)
        if not choice.started:
            choice.started = True
            self._stats.queue_time.observe(time.monotonic() - choice.job.arrived_at)
            self._stats.prompt_tokens += choice.prompt_tokens
            self._stats.cached_tokens += choice.cached_tokens or 0
        tokens = choice.tokens[: choice.known]
        return Work(tokens, choice.page_table, span.start, span.length, span.outputs, choice.sampling)

    def _take(self, span: Span, predictions: list[Prediction], now: float) -> None:
        choice = cast(Choice, span.request)
        if choice not in self._scheduler.running:  # another choice of its job has just failed
            return
        if any(token == NO_TOKEN for token, _, _ in predictions):
            self._abort(choice.job, ModelError("The model's logits are not finite. Check its weights for NaN."))
            return
        self._scheduler.commit(span)
        piece = choice.take(choice.computed - len(predictions) + 1, predictions)
        if piece is None:
            return
        self._outbox.setdefault(choice.job, []).append(piece)
        self._record(choice, piece, now)
        if piece.finish_reason:
            self._scheduler.remove(choice)

    def _record(self, choice: Choice, piece: Completion, now: float) -> None:
        stats = self._stats
        stats.generated_tokens += len(piece.token_ids)
        if choice.first_token_at is None:
            choice.first_token_at = now
            stats.time_to_first_token.observe(now - choice.job.arrived_at)
        else:
            stats.inter_token_latency.observe(now - choice.last_token_at)
        choice.last_token_at = now
        if piece.finish_reason:
            stats.finished[piece.finish_reason] += 1
            stats.request_latency.observe(now - choice.job.arrived_at)
            if choice.generated > 1:
                stats.time_per_output_token.observe((now - choice.first_token_at) / (choice.generated - 1))

    def _abort(self, job: Job, error: KvellError | None = None) -> None:
        for choice in job.choices:
            if choice in self._scheduler.running or choice in self._scheduler.waiting:
                self._scheduler.remove(choice)
                self._stats.finished["abort"] += 1
        self._outbox.pop(job, None)
        if error:
            job.listener(error)

    def _deliver(self) -> None:
        outbox, self._outbox = self._outbox, {}
        for job, pieces in outbox.items():
            job.listener(pieces)
