"""Layers with a window, through the scheduler. The runner checks every page that a step would read."""

import pytest

from kvell.cache.disk import upkeep
from kvell.cache.disk.folder import Folder
from kvell.cache.disk.store import DiskTier
from kvell.cache.events.journal import Journal
from kvell.cache.host import HostTier
from kvell.program.layout import Window
from tests.support.runner import PAGE, PAGE_BYTES, Runner

WINDOW = Window(tables=5, depths=4)
LONG = [*range(1000, 1400)]  # 100 pages


def on_disk(folder, pages=400):
    return Runner(pages, tiers=[DiskTier(Folder(folder), 2**20, 2**30, PAGE_BYTES, {})], side=WINDOW)


def churn(runner):
    """Fills the pool with others' pages that are worth keeping."""
    for token in range(runner.cache.pool.size // 10):
        runner.ask([token] * 9)


def test_a_long_sequence_holds_little_more_than_its_full_layers_and_windows_need():
    runner, most = Runner(1000, step_tokens=8, side=WINDOW), 0
    request = runner.add(LONG, new_tokens=40)
    while request not in runner.finished:
        runner.step()
        most = max(most, runner.cache.pool.held)
    assert 110 + 5 * 4 <= most <= 1.2 * (110 + 5 * 4)


@pytest.mark.parametrize("pages", [150, 400, 2400], ids=["barely fits", "evicting", "a quarter full"])
def test_a_conversation_hits_at_each_turn(pages):
    runner, said = Runner(pages, step_tokens=8, side=WINDOW), LONG[:200]
    for turn in range(4):
        request = runner.add(said, new_tokens=30)
        runner.finish()
        assert request.reuse.tokens == (len(said) - 11) // PAGE * PAGE * bool(turn)
        said = [*request.tokens.tolist(), *[turn] * 10]


def test_a_turn_whose_answer_was_rewritten_resumes_at_the_end_of_its_prompt():
    runner = Runner(300, step_tokens=8, side=WINDOW)
    churn(runner)
    runner.ask(LONG, new_tokens=100)
    assert runner.ask([*LONG[:-3], *[7] * 50]).tokens == 396


def test_a_shared_opening_is_kept_once_it_is_seen_to_be_shared():
    runner = Runner(300, step_tokens=8, side=WINDOW)
    churn(runner)
    reuses = [runner.ask([*LONG[:100], *[user] * 200]) for user in range(3)]
    assert [reuse.tokens for reuse in reuses] == [0, 0, 100]
    assert reuses[1].miss.reason == "evicted"


def test_requests_that_arrive_together_compute_a_shared_opening_once_in_a_full_pool():
    runner = Runner(400, step_tokens=16, side=WINDOW)
    churn(runner)
    requests = [runner.add([*LONG[:102], *[user] * 100]) for user in range(3)]
    runner.finish()
    assert [request.reuse.tokens for request in requests] == [0, 100, 100]


def test_any_prefix_hits_after_a_restart(tmp_path):
    first = on_disk(tmp_path)
    first.ask(LONG)
    first.cache.close()
    assert {finding.fault for finding in upkeep.check(Folder(tmp_path))} == {None}
    for length in (400, 201, 9):
        assert on_disk(tmp_path).ask([*LONG[:length], 1]).by_tier["disk"] == length // PAGE * PAGE


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(b"?")])
def test_a_lost_window_page_is_a_shorter_hit(tmp_path, damage):
    first = on_disk(tmp_path)
    request = first.add(LONG)
    first.finish()
    first.cache.close()
    damage(Folder(tmp_path).path(first.cache.side.labels(request.key(98), 98)[2].key))
    assert on_disk(tmp_path).ask([*LONG, 1]).tokens == 98 * PAGE


def test_main_pages_in_the_pool_resume_with_a_window_from_below():
    runner = Runner(200, step_tokens=8, tiers=[HostTier(2**20, PAGE_BYTES)], side=WINDOW)
    runner.ask(LONG[:300])
    assert runner.ask([*LONG[:100], 1]).by_tier == {"device": 100, "host": 0, "disk": 0, "peer": 0}


def test_routers_hear_of_main_pages_only(tmp_path):
    runner, journal = on_disk(tmp_path), Journal(lambda: None)
    runner.cache.keep_journal(journal, [])
    runner.ask(LONG[:41])
    assert [len(change.label.tokens) for change in journal.snapshot()[1]] == [4 * PAGE] * 20
