"""The scheduler and the pool, with a stand-in for the model that writes down what each slot of each page holds."""

import random

import pytest

from kvell.cache.keys import root_key
from kvell.cache.pool import PagePool
from kvell.scheduler.core import Scheduler
from kvell.scheduler.request import Request

PAGE = 4


class Runner:
    def __init__(self, pages=64, max_running=8, step_tokens=16):
        self.scheduler = Scheduler(PagePool(pages), PAGE, max_running, step_tokens)
        self.slots = {}
        self.salts = {}
        self.computed = 0

    def add(self, prompt, new_tokens=1, salt=None, **options):
        request = Request(prompt, len(prompt) + new_tokens, root_key(salt), PAGE, **options)
        self.salts[request] = salt
        self.scheduler.add(request)
        return request

    def step(self):
        spans = self.scheduler.plan()
        assert sum(span.length for span in spans) <= self.scheduler.step_tokens
        for request, start, length in spans:
            for position in range(start + length):
                slot = request.page_table[position // PAGE], position % PAGE
                content = self.salts[request], request.tokens[: position + 1].tobytes()
                if position >= start:
                    self.slots[slot] = content
                assert self.slots[slot] == content, "a request would attend to another sequence's KV"
            self.computed += length
        for span in spans:
            request = span.request
            self.scheduler.commit(span)
            if request.computed == request.known:
                request.append(int(request.tokens.sum()) % 2)
                if request.known == len(request.tokens):
                    self.scheduler.remove(request)
        self.scheduler.audit()
        return spans

    def finish(self):
        for _ in range(10_000):
            if not self.step():
                break
        assert not self.scheduler.running and not self.scheduler.waiting
        assert self.scheduler.pool.held == 0


@pytest.mark.parametrize("seed", range(60))
def test_random_traffic_keeps_the_books_and_always_finishes(seed):
    rng = random.Random(seed)
    runner = Runner(rng.randint(12, 40), rng.randint(1, 6), rng.choice([1, 3, 8, 64]))
    stems = [[rng.randrange(2) for _ in range(30)] for _ in range(3)]
    requests = []
    for _ in range(80):
        action = rng.random()
        if action < 0.35:
            prompt = rng.choice(stems)[: rng.randint(1, 30)] + [rng.randrange(2)] * rng.randrange(3)
            salt, scored = rng.choice([None, None, "a"]), rng.random() < 0.1
            requests.append(runner.add(prompt, rng.randint(1, 16), salt, score_prompt=scored))
        elif action < 0.42 and requests:
            runner.scheduler.remove(rng.choice(requests))
        elif action < 0.44:
            runner.scheduler.pool.forget()
        else:
            runner.step()
    runner.finish()


def test_generated_tokens_are_reused():
    runner = Runner()
    first = runner.add([1] * 6, new_tokens=11)
    runner.finish()
    second = runner.add(first.tokens.tolist())
    runner.finish()
    assert second.cached_tokens == 16


def test_requests_that_arrive_together_compute_a_shared_prefix_once():
    runner = Runner()
    for last in range(5):
        runner.add([7] * 40 + [last])
    runner.finish()
    assert runner.computed == 40 + 5


def test_a_salt_keeps_prefixes_apart():
    runner = Runner()
    requests = []
    for salt in (None, "", "a", "a"):
        requests.append(runner.add([7] * 9, salt=salt))
        runner.finish()
    assert [request.cached_tokens for request in requests] == [0, 0, 0, 8]


def test_eviction_takes_the_tail_of_the_least_recently_used_prompt():
    runner = Runner(pages=8)
    for prompt in ([1] * 13, [2] * 13, [1] * 13, [3] * 9):
        runner.add(prompt)
        runner.finish()
    pool = runner.scheduler.pool
    kept = [len(pool.match(map(Request([i] * 12, 12, root_key(None), PAGE).key, range(3)))) for i in (1, 2, 3)]
    assert kept == [3, 2, 2]


def test_a_stream_is_in_every_step_of_a_long_prompt():
    runner = Runner(step_tokens=8)
    stream = runner.add([1], new_tokens=30)
    runner.step()
    prompt = runner.add([2] * 100)
    while prompt.known == 100:
        assert stream in [span.request for span in runner.step()]


def test_a_full_pool_preempts_the_youngest():
    runner = Runner(pages=8)
    old, young = runner.add([1] * 4, new_tokens=24), runner.add([2] * 4, new_tokens=24)
    while not runner.scheduler.preemptions:
        runner.step()
    assert list(runner.scheduler.running) == [old] and list(runner.scheduler.waiting) == [young]
    runner.finish()
    assert old.known == young.known == 28
