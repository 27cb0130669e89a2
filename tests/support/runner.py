"""The scheduler and the cache, with a stand-in for the model whose KV is a hash of everything before it."""

import threading
import zlib

import numpy as np

from kvell.cache.keys import root_key
from kvell.cache.prefix import PrefixCache
from kvell.scheduler.budget import StepLimits
from kvell.scheduler.core import Scheduler
from kvell.scheduler.request import Request, Terms

PAGE = 4
PAGE_BYTES = 4 * PAGE


class Runner:
    """Its clock moves only by the cost of steps: `base` seconds, plus `rate` for each token."""

    def __init__(self, pages=64, max_running=8, step_tokens=16, tiers=(), base=0.01, rate=0.001, window=None):
        self.now, self.base, self.rate = 0.0, base, rate
        self.kv = np.zeros((pages, PAGE), np.uint32)
        self.cache = PrefixCache(pages, PAGE, self.kv.view(np.uint8), tiers, window=window)
        self.scheduler = Scheduler(self.cache, StepLimits(max_running, step_tokens), clock=lambda: self.now)
        self.load_ended = threading.Event()
        self.cache.on_load = self.load_ended.set
        self.roots = {}
        self.finished = []
        self.computed = 0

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
        for request, start, length in spans:
            assert start == request.computed and 0 < length <= request.known - start
            content = zlib.crc32(self.roots[request])
            for position in range(start + length):
                content = zlib.crc32(request.tokens[position].tobytes(), content)
                near = position >= start - self.cache.window.depths * PAGE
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
            if not self.step():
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

    def _take(self, span):
        request = span.request
        self.scheduler.commit(span)
        if request.computed == request.known:
            request.append(int(request.tokens.sum()) % 2)
            if request.known == len(request.tokens):
                self.scheduler.remove(request)
                self.finished.append(request)
