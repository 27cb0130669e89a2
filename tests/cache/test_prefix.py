"""Eviction order, tiers and miss reasons."""

import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvell import CacheMiss
from kvell.cache.disk.folder import Folder
from kvell.cache.disk.store import DiskTier
from kvell.cache.eviction import EvictionQueue
from kvell.cache.host import HostTier
from kvell.cache.keys import root_key, space_of
from kvell.scheduler.request import Request
from tests.support.runner import PAGE, PAGE_BYTES, Runner

FILE_BYTES = 80 + PAGE_BYTES + 4 * PAGE + 16


def kept(runner, prompt):
    """The leading pages that the lowest tier has, found without using them."""
    keys = list(map(Request(prompt, len(prompt), root_key("model"), PAGE).key, range(len(prompt) // PAGE)))
    writers = runner.cache.writers
    return len(list(writers[-1].tier.fetch(keys))) if writers else len(runner.cache.pool.match(keys))


@pytest.fixture(params=["device", "host", "disk"])
def with_room_for(request, tmp_path):
    """Makes a runner whose lowest tier has room for so many pages, beside the one in which a prompt ends."""

    def make(pages):
        if request.param == "device":
            return Runner(pages + 1)
        if request.param == "host":
            return Runner(tiers=[HostTier(pages * PAGE_BYTES, PAGE_BYTES)])
        return Runner(tiers=[DiskTier(Folder(tmp_path), pages * FILE_BYTES, 2**30, PAGE_BYTES, {})])

    return make


@given(st.lists(st.tuples(st.sampled_from(["add", "add", "discard", "pop"]), st.integers(0, 5), st.integers(0, 300))))
def test_the_eviction_queue_matches_a_plain_dictionary(actions):
    queue, stamps = EvictionQueue(), {}
    for action, item, stamp in actions:
        if action == "add":
            queue.add(item, stamp)
            stamps[item] = max(stamp, stamps.get(item, 0))
        elif action == "discard":
            queue.discard(item)
            stamps.pop(item, None)
        elif stamps:
            assert min(stamps.values()) == stamps.pop(queue.pop())
        assert set(queue) == stamps.keys()


def test_eviction_takes_only_the_tail_of_the_least_recently_used_prompt(with_room_for):
    runner = with_room_for(7)
    for prompt in ([1] * 13, [2] * 13, [1] * 13, [3] * 9):
        runner.ask(prompt)
    assert [kept(runner, [i] * 12) for i in (1, 2, 3)] == [3, 2, 2]


def test_a_conversation_outlasts_one_off_prompts_that_share_its_opening(with_room_for):
    runner, system = with_room_for(14), [0] * 8
    for i in range(3):
        runner.ask(system + [50 + i] * 9)
    conversation = system + [1] * 8
    runner.ask([*conversation, 0])
    conversation += [2] * 8
    runner.ask([*conversation, 0])
    for i in range(30):
        runner.ask(system * (i % 2) + [100 + i] * 13)
    assert kept(runner, conversation) == 6


def test_a_prompt_longer_than_a_tier_keeps_its_head():
    runner = Runner(tiers=[HostTier(3 * PAGE_BYTES, PAGE_BYTES)])
    runner.ask(prompt := list(range(41)))
    assert kept(runner, prompt) == 3


def test_one_prompt_is_pieced_together_from_three_tiers(tmp_path):
    tiers = [HostTier(4 * PAGE_BYTES, PAGE_BYTES), DiskTier(Folder(tmp_path), 2**20, 2**30, PAGE_BYTES, {})]
    runner, prompt = Runner(pages=8, tiers=tiers), list(range(29))
    runner.ask(prompt), runner.ask(prompt)
    runner.ask([99] * 21)
    assert runner.ask(prompt) == ({"device": 8, "host": 8, "disk": 12, "peer": 0}, None)


def test_a_page_that_leaves_the_pool_before_it_is_written_is_not_lost():
    class BusyTier(HostTier):
        free = threading.Event()

        def touch(self, key, stamp):
            self.free.wait()
            return super().touch(key, stamp)

    runner = Runner(pages=4, tiers=[BusyTier(2**20, PAGE_BYTES)])
    for prompt in ([1] * 13, [2] * 13, [1] * 13):
        request = runner.add(prompt)
        runner.finish()
    assert request.reuse.by_tier["host"] == 12
    BusyTier.free.set()
    runner.cache.flush()
    assert runner.ask([2] * 13).by_tier["host"] == 12


def test_each_miss_has_its_reason():
    runner, prompt = Runner(pages=8), list(range(17))
    assert runner.ask(prompt).miss == CacheMiss("new", 0)
    assert runner.ask(prompt).miss is None
    assert runner.ask(prompt + [7] * 4).miss == CacheMiss("new", 16)
    assert runner.ask(prompt[:10] + [7] * 7).miss == CacheMiss("diverged", 10)
    runner.ask([9] * 25)
    assert runner.ask(prompt).miss == CacheMiss("evicted", 4)


def test_salts_and_tenants_see_nothing_of_each_other():
    runner = Runner(tiers=[HostTier(2**20, PAGE_BYTES)])
    owners = [{}, {"salt": ""}, {"salt": "a"}, {"tenant": "a"}, {"tenant": "a", "salt": "a"}]
    for owner in owners:
        assert runner.ask([7] * 9, **owner).miss == CacheMiss("new", 0)
    space = space_of(root_key("model", "a"))
    runner.cache.forget(space)
    runner.cache.forget_below(space)
    assert [runner.ask([7] * 9, **owner).tokens for owner in owners] == [8, 8, 8, 0, 0]


def test_a_divergence_is_placed_against_the_closest_branch():
    runner, prompt = Runner(), list(range(17))
    runner.ask(prompt), runner.ask(prompt[:9] + [99] * 8)
    assert runner.ask(prompt[:11] + [99] * 6).miss == CacheMiss("diverged", 11)
