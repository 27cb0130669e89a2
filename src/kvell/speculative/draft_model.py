"""Guesses with a smaller model, which samples with the same noise as the target and so tends to draw the same token."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kvell.backends.base import Backend
from kvell.cache.chain import Chain
from kvell.cache.keys import Space
from kvell.cache.prefix import PrefixCache
from kvell.program.cost import Cost
from kvell.program.step import PAGE_TOKENS, Work
from kvell.scheduler.cost import StepCost
from kvell.speculative.drafter import Draftable, Guess

# A guess's odds, by the draft model's own logprob of it.
_LOGPROB_BOUNDS, _ODDS = (-1.6, -0.9, -0.5, -0.1), (0.3, 0.45, 0.6, 0.8, 0.95)
_OVERHEAD = 1.15  # a small model spends more of its step outside the matrices
_HORIZON = 128  # tokens, at most, over which reading a prompt must pay for itself
_MOST_TOKENS = 512  # in one step


class _Mirror(Chain):
    """A request as the draft model has read it."""

    def __init__(self, request: Draftable, vocab_size: int) -> None:
        super().__init__(len(request.tokens), request.root, PAGE_TOKENS)
        self.confirmed = 0  # tokens that are known to be the request's
        self.computed = 0  # positions with KV; those past `confirmed` are drafts
        self._vocab_size, sampling = vocab_size, request.sampling
        self.sampling = replace(
            sampling,
            logit_bias=sampling.logit_bias[sampling.logit_bias["token"] < vocab_size],
            stop_tokens=sampling.stop_tokens[sampling.stop_tokens < vocab_size],
            logprobs=0,
        )

    def follow(self, request: Draftable) -> None:
        """Takes the request's new tokens, and rolls back to the first draft that was wrong."""
        start, known = self.confirmed, request.known
        tokens = np.minimum(request.tokens[start:known], self._vocab_size - 1)  # the target may have more padding
        wrong = np.flatnonzero(tokens != self.tokens[start:known])
        self.computed = min(self.computed, start + int(wrong[0]) if len(wrong) else known, known - 1)
        self.tokens[start:known], self.confirmed = tokens, known


class ModelDrafter:
    """It has its own pool and prefix cache. A request that does not fit them goes without drafts."""

    runs_a_model = True

    def __init__(
        self, backend: Backend, pages: int, context: int, cost: StepCost, target: Cost, target_cost: StepCost
    ) -> None:
        self._backend, self._context, self._cost, self._target_cost = backend, context, cost, target_cost
        self._pages = backend.reserve_pages(pages)
        self._cache = PrefixCache(pages, PAGE_TOKENS, window=backend.layout.window)
        launches = backend.cost.launched_blocks / max(1, target.launched_blocks)
        self._reading_share = max(launches, _OVERHEAD * backend.cost.weight_bytes / target.weight_bytes)
        self._arithmetic_share = _OVERHEAD * backend.cost.body_operations / target.body_operations
        self._mirrors: dict[Draftable, _Mirror] = {}

    def seconds(self, requests: Sequence[Draftable]) -> float:
        # Scaled from the target's measured cost, which stays current while no draft is made.
        cost = self._cost
        cost.base = self._target_cost.base * self._reading_share
        cost.rate = self._target_cost.rate * self._arithmetic_share
        work = catching_up = 0.0
        for request in requests:
            mirror = self._mirror(request)
            work += cost.work(request.known, 1, 1)
            behind = max(0, request.known - 1 - mirror.computed)
            catching_up += cost.work(mirror.computed, behind) / min(_HORIZON, len(request.tokens) - request.known)
        return cost.seconds(work) + cost.rate * catching_up

    def guess(self, requests: Sequence[Draftable], depth: int, seconds: float) -> list[Guess | None]:
        batch: dict[Draftable, Work] = {}
        work_left = self._cost.work_within(min(seconds, self._cost.seconds(_MOST_TOKENS)))
        for request in requests:
            mirror, end = self._mirror(request), request.known + depth
            if not depth:
                mirror.follow(request)
                self._publish(mirror)
            start = mirror.computed
            length = min(end - start, max(2, self._cost.length_for(start, max(0.0, work_left), scored=False)))
            if end < self._context and self._cache.grow(mirror, start + length):
                work_left -= self._cost.work(start, length)
                outputs = int(start + length == end)
                batch[request] = Work(mirror.tokens[:end], mirror.tables, start, length, outputs, mirror.sampling)

        guesses: dict[Draftable, Guess] = {}
        results = self._backend.step(list(batch.values()), self._pages) if batch else []
        for (request, work), predictions in zip(batch.items(), results, strict=True):
            mirror = self._mirrors[request]
            mirror.computed = work.start + work.length
            self._publish(mirror)
            for token, logprob, _ in predictions:
                if token >= 0:
                    mirror.tokens[mirror.computed] = token
                    guesses[request] = Guess(token, _ODDS[bisect(_LOGPROB_BOUNDS, logprob)])
        return [guesses.get(request) for request in requests]

    def release(self, request: Draftable) -> None:
        if mirror := self._mirrors.pop(request, None):
            mirror.follow(request)
            self._publish(mirror)
            self._cache.release(mirror)

    def forget(self, space: Space) -> None:
        self._cache.forget(space)

    def _mirror(self, request: Draftable) -> _Mirror:
        if request not in self._mirrors:
            mirror = self._mirrors[request] = _Mirror(request, self._backend.vocab_size)
            mirror.follow(request)
            self._cache.attach(mirror, self._cache.match(mirror, (request.known - 1) // PAGE_TOKENS))
            mirror.computed = mirror.held * PAGE_TOKENS
        return self._mirrors[request]

    def _publish(self, mirror: _Mirror) -> None:
        """The page of the last confirmed token stays private, since a rollback may compute that token again."""
        self._cache.publish(mirror, min(mirror.computed, mirror.confirmed - 1) // PAGE_TOKENS)
