"""The scheduler and the cache, with a stand-in for the model whose KV is a hash of everything before it."""

import threading
import zlib

import numpy as np

from kvell.cache.keys import root_key
from kvell.cache.prefix import PrefixCache
from kvell.program.layout import StatePages
from kvell.program.step import RECENT_ROWS
from kvell.scheduler.budget import StepLimits
from kvell.scheduler.core import Scheduler
from kvell.scheduler.request import Request, Terms

PAGE = 4
PAGE_BYTES = 4 * PAGE


class Runner:
    """Its clock moves only by the cost of steps: `base` seconds, plus `rate` for each token."""

    def __init__(self, pages=64, max_running=8, step_tokens=16, tiers=(), base=0.01, rate=0.001, side=None):
        self.now, self.base, self.rate = 0.0, base, rate
        self.kv = np.zeros((pages, PAGE), np.uint32)
        self.cache = PrefixCache(pages, PAGE, self.kv.view(np.uint8), tiers, side=side)
        self.scheduler = Scheduler(self.cache, StepLimits(max_running, step_tokens), clock=lambda: self.now)
        self.load_ended = threading.Event()
        self.cache.on_load = self.load_ended.set
        self.roots = {}
        self.finished = []
        self.computed = 0
        self.draft = lambda request: ()  # the tokens to try after a stream's last

    def add(self, prompt, new_tokens=1, salt=None, score_prompt=False, **terms):
        root = root_key("model", terms.get("tenant"), salt)
        request = Request(prompt, len(prompt) + new_tokens, root, PAGE, Terms(**terms), score_prompt)
        self.roots[request] = root
        self.scheduler.add(request)
        return request

    def step(self):
        self.load_ended.clear()
        spans = self.scheduler.plan()
        tokens = sum(span.length for span in spans)
        assert tokens <= self.scheduler.limits.step_tokens
        assert len({span.request for span in spans}) == len(spans)
        assert all(
            start == request.computed and 0 < length <= request.known - start for request, start, length in spans
        )
        spans = [self._with_drafts(span) for span in spans]
        for request, start, length in spans:
            content = zlib.crc32(self.roots[request])
            if isinstance(self.cache.shape, StatePages):
                self._carry(request, start, start + length)
            for position in range(start + length):
                content = zlib.crc32(request.tokens[position].tobytes(), content)
                near = position >= start - getattr(self.cache.shape, "depths", 0) * PAGE
                for table, pages in enumerate(request.tables if near else request.tables[:1]):
                    slot = pages[position // PAGE], position % PAGE
                    assert not table or position // PAGE in request.near, "a page would be used that is not held"
                    if position >= start:
                        assert not self.cache.pool.has_key(slot[0]), "a shared page would be overwritten"
                        self.kv[slot] = content ^ table
                    assert self.kv[slot] == content ^ table, "a request would attend to another sequence's KV"
        if spans:
            self.computed += tokens
            self.now += (seconds := self.base + self.rate * tokens)
            self.scheduler.cost.observe(tokens, seconds)
        for span in spans:
            self._take(span)
        self.scheduler.audit()
        return spans

    def finish(self):
        for _ in range(10_000):
            preemptions = self.scheduler.preemptions
            if not self.step() and self.scheduler.preemptions == preemptions:
                if not self.scheduler.loading:
                    break
                assert self.load_ended.wait(30)
        assert not self.scheduler.running and not self.scheduler.waiting
        assert self.cache.pool.held == 0

    def ask(self, prompt, **options):
        """Runs one request to its end, lets the tiers catch up, and returns what the cache had."""
        request = self.add(prompt, **options)
        self.finish()
        self.cache.flush()
        return request.reuse

    def _with_drafts(self, span):
        request, end = span.request, span.start + span.length
        for token in self.draft(request) if request.streaming else ():
            fits = end + 1 < len(request.tokens) and self.cache.side.allow_drafts(request, 0)
            if not (fits and self.cache.grow(request, end + 1)):
                break
            request.tokens[end], end = token, end + 1
        return span._replace(length=end - span.start)

    def _carry(self, request, start, end):
        """A state is the hash of the tokens so far, in each of its pages, and can only be taken further."""
        (pages, settled, firm), count = self.cache.side.carry(request, end, request.known), self.cache.shape.pages
        assert settled <= start and settled <= firm <= min(end, request.known) and end - firm <= RECENT_ROWS
        assert set(pages.tolist()) <= set(request.all_pages), "a page would be used that is not held"
        source, target, recent = np.split(pages, [count, 2 * count])
        assert not any(map(self.cache.pool.has_key, pages[count:].tolist())), "a snapshot would be overwritten"

        def row(position):
            return recent[position % RECENT_ROWS // PAGE], position % PAGE

        def state_after(tokens):
            return [zlib.crc32(tokens.tobytes(), zlib.crc32(self.roots[request])) ^ part for part in range(count)]

        assert not settled or self.kv[source, 0].tolist() == state_after(request.tokens[:settled]), "a wrong state"
        assert all(self.kv[row(position)] == request.tokens[position] for position in range(settled, start))
        self.kv[target, 0] = state_after(request.tokens[:firm])
        for position in range(max(start, firm), end):
            self.kv[row(position)] = request.tokens[position]

    def _take(self, span):
        request, end = span.request, span.start + span.length
        while request.known <= end:
            position, token = request.known, int(request.tokens[: request.known].sum()) % 2
            if position < end and request.tokens[position] != token:
                end = position
            request.append(token)
        self.scheduler.commit(span._replace(length=end - span.start))
        if request.known == len(request.tokens):
            self.scheduler.remove(request)
            self.finished.append(request)
