import random
import threading

import pytest

from kvell.cache.disk.folder import Folder
from kvell.cache.disk.store import DiskTier
from kvell.cache.host import HostTier
from kvell.program.layout import StatePages, Window
from kvell.scheduler.core import LOAD_GRACE_SECONDS
from tests.support.runner import PAGE, PAGE_BYTES, Runner


def spoil_a_file(rng, folder):
    if files := sorted(folder.rglob("*.kv")):
        file = rng.choice(files)
        try:
            data = bytearray(file.read_bytes())
        except FileNotFoundError:  # evicted meanwhile
            return
        if data:
            data[rng.randrange(len(data))] ^= 1
        spoilt = rng.choice([data, data[: len(data) // 2], None])
        file.unlink(missing_ok=True) if spoilt is None else file.write_bytes(spoilt)


@pytest.mark.parametrize("seed", range(300))
def test_random_traffic_keeps_the_books_and_always_finishes(seed, tmp_path, caplog):
    """Arrivals, drafts, cancels, preemptions, evictions and faults. The runner audits all pages at each step."""
    rng = random.Random(seed)
    side = [Window(), Window(rng.randint(1, 3), rng.randint(1, 4)), StatePages(rng.randint(1, 4), 8)][seed % 3]
    tiers = [
        HostTier(rng.randint(1, 20) * PAGE_BYTES * (1 + side[0]), PAGE_BYTES),
        DiskTier(Folder(tmp_path), 5000 * (1 + side[0]), rng.choice([2**30, 10**5]), PAGE_BYTES, {}),
    ]
    tiers = [tier for tier in tiers if rng.random() < 0.6]
    step_tokens = rng.choice([1, 3, 8, 64])
    pages = rng.randint(12, 40) + side.most_pages(12, -(-step_tokens // PAGE))
    runner = Runner(pages, rng.randint(1, 6), step_tokens, tiers, side=side)
    if seed % 2:
        runner.draft = lambda request: [int(rng.random() < 0.2) for _ in range(rng.choice([0, 1, 3, 15]))]
    stems = [[rng.randrange(2) for _ in range(30)] for _ in range(3)]
    tenants, requests, cancelled = "abc"[: rng.randint(1, 3)], [], set()
    for _ in range(150):
        action = rng.random()
        if action < 0.25:
            prompt = rng.choice(stems)[: rng.randint(1, 30)] + [rng.randrange(2)] * rng.randrange(3)
            terms = {"tenant": rng.choice(tenants), "priority": rng.randrange(2)}
            terms |= {"first_token_seconds": rng.choice([0.1, 9]), "pause_seconds": rng.choice([0.001, 0.02, 9])}
            salt, scored = rng.choice([None, None, "a"]), rng.random() < 0.1
            requests.append(runner.add(prompt, rng.randint(1, 16), salt, scored, **terms))
        elif action < 0.30 and requests:
            cancelled.add(request := rng.choice(requests))
            runner.scheduler.remove(request)
        elif action < 0.31 and requests:
            space = runner.roots[rng.choice(requests)][:8]
            runner.cache.forget(space)
            runner.cache.forget_below(space)
        elif action < 0.36:
            runner.cache.flush()
            spoil_a_file(rng, tmp_path)
        else:
            runner.step()
    runner.finish()
    runner.cache.close()
    assert set(requests) - cancelled <= set(runner.finished)
    assert not caplog.records


def test_generated_tokens_are_reused():
    runner = Runner()
    first = runner.add([1] * 6, new_tokens=11)
    runner.finish()
    assert runner.ask(first.tokens.tolist()).tokens == 16


def test_requests_that_arrive_together_compute_a_shared_prefix_once():
    runner = Runner()
    for last in range(5):
        runner.add([7] * 40 + [last])
    runner.finish()
    assert runner.computed == 40 + 5


def test_a_follower_carries_on_when_its_leader_is_cancelled():
    runner = Runner(step_tokens=8)
    leader, follower = runner.add([7] * 41), runner.add([7] * 41)
    runner.step(), runner.step()
    runner.scheduler.remove(leader)
    runner.finish()
    assert follower.reuse.tokens == 16 and runner.computed == 41


def test_a_stream_is_in_every_step_of_a_long_prompt():
    runner = Runner(step_tokens=8)
    stream = runner.add([1], new_tokens=30)
    runner.step()
    prompt = runner.add([2] * 100)
    while prompt.known == 100:
        assert {span.request for span in runner.step()} == {stream, prompt}


def test_a_full_pool_preempts_the_youngest():
    runner = Runner(pages=8)
    old, young = runner.add([1] * 4, new_tokens=24), runner.add([2] * 4, new_tokens=24)
    while not runner.scheduler.preemptions:
        runner.step()
    assert list(runner.scheduler.running) == [old] and list(runner.scheduler.waiting) == [young]
    runner.finish()
    assert old.known == young.known == 28


class HangingTier(HostTier):
    """Hands over one page of each load, and the rest only once `released` is set."""

    def __init__(self):
        super().__init__(2**20, PAGE_BYTES)
        self.hanging, self.released = threading.Event(), threading.Event()

    def fetch(self, keys):
        for number, data in enumerate(super().fetch(keys)):
            if number:
                self.hanging.set()
                self.released.wait()
            yield data


@pytest.mark.parametrize("cancel", [False, True])
def test_a_tier_that_hangs_is_given_up_and_writes_nothing_later(cancel):
    tier = HangingTier()
    runner = Runner(pages=6, tiers=[tier])
    runner.ask([1] * 21), runner.ask([2] * 21)
    request = runner.add([1] * 21)
    assert not runner.step() and tier.hanging.wait(30)
    runner.now += 2 * LOAD_GRACE_SECONDS
    if cancel:
        runner.scheduler.remove(request)
    runner.finish()
    assert cancel or request.reuse.by_tier["host"] == 4

    runner.kv[:] = 0
    runner.load_ended.clear()
    tier.released.set()
    assert runner.load_ended.wait(30) and not runner.kv.any()
