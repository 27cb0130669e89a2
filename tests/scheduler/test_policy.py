"""Pause targets, order and fairness, on a simulated clock."""

import random
from collections import Counter

import pytest

from kvell.scheduler.cost import StepCost
from kvell.scheduler.fairness import MOST_OVERTAKES
from tests.support.runner import Runner


def pauses_beside_a_prompt(runner, target):
    stream = runner.add([1], new_tokens=400, pause_seconds=target)
    for _ in range(5):
        runner.step()
    prompt, pauses = runner.add([2] * 900), []
    while prompt not in runner.finished:
        before = runner.now
        assert {span.request for span in runner.step()} == {stream, prompt}
        pauses.append(runner.now - before)
    return pauses


@pytest.mark.parametrize(("base", "rate"), [(0.01, 0.0007), (0.04, 0.007), (0.1, 0.02)])
def test_chunks_fill_the_pause_target_and_keep_it_on_fast_and_slow_machines(base, rate):
    pauses = pauses_beside_a_prompt(Runner(pages=400, step_tokens=512, base=base, rate=rate), 0.25)
    assert max(pauses) <= 0.25
    assert max(pauses) > 0.15


def test_an_impossible_pause_target_does_not_halt_prompts():
    assert len(pauses_beside_a_prompt(Runner(pages=400, step_tokens=512), 1e-6)) < 900 / 3


def test_alone_a_prompt_takes_whole_steps():
    runner = Runner(pages=400, step_tokens=512)
    runner.add([2] * 1100, pause_seconds=0.001)
    assert [runner.step()[0].length for _ in range(3)] == [512, 512, 76]


def test_the_cost_model_follows_a_machine_that_slows_down():
    cost, rng = StepCost(), random.Random(0)
    for slowness in (1, 4):
        for _ in range(60):
            work = rng.choice([1, 2, 200])
            cost.observe(work, slowness * max(0.01, 0.001 * work) * rng.uniform(0.9, 1.1))
        assert cost.seconds(1) == pytest.approx(slowness * 0.01, rel=0.2)
        assert cost.work_within(slowness * 0.2) == pytest.approx(200, rel=0.2)


def test_priority_then_deadline_then_arrival_order_the_queue():
    runner = Runner(max_running=1)
    terms = [{"priority": 1}, {}, {"first_token_seconds": 5}, {}, {"first_token_seconds": 1}, {"priority": -1}]
    requests = [runner.add([i] * 5, **each) for i, each in enumerate(terms)]
    runner.finish()
    assert [requests.index(request) for request in runner.finished] == [5, 4, 2, 1, 3, 0]


def test_a_short_prompt_passes_a_long_one_unless_it_ranks_lower():
    for priority, passes in ((0, True), (1, False)):
        runner = Runner(pages=200)
        long = runner.add([1] * 400)
        runner.step()
        short = runner.add([2] * 20, priority=priority)
        runner.finish()
        assert runner.finished == ([short, long] if passes else [long, short])


def test_a_flood_of_urgent_requests_starves_nobody():
    runner = Runner(max_running=1)
    humble = runner.add([0] * 5, priority=9)
    for i in range(MOST_OVERTAKES + 1):
        runner.add([i + 1] * 5)
        runner.step()
    assert runner.finished.index(humble) == MOST_OVERTAKES


def test_a_large_request_is_not_starved_by_small_ones():
    runner = Runner(pages=16, step_tokens=64)
    runner.add([1] * 9, new_tokens=5)
    runner.step()
    large = runner.add([0] * 60)
    for i in range(10):
        runner.add([i + 2] * 9, new_tokens=5)
        runner.step()
    assert large in runner.finished


def test_tenants_share_the_tokens_whatever_their_queues_and_priorities():
    runner = Runner(pages=200, max_running=4)
    for i in range(60):
        runner.add([i] * 50, tenant="greedy", priority=-100)
    for i in range(20):
        runner.add([i] * 25, tenant="modest")
    tokens = Counter()
    for _ in range(50):
        for span in runner.step():
            tokens[span.request.terms.tenant] += span.length
    assert abs(tokens["greedy"] - tokens["modest"]) <= 100 < tokens["modest"]


@pytest.mark.parametrize(("pages", "max_running"), [(400, 4), (44, 16)], ids=["places", "pages"])
def test_a_tenant_gets_in_while_another_fills_the_machine(pages, max_running):
    runner = Runner(pages, max_running, step_tokens=200)
    for i in range(8):
        runner.add([i] * 33, new_tokens=100, tenant="greedy")
    runner.step()
    newcomer = runner.add([9] * 20, new_tokens=2, tenant="modest")
    runner.step(), runner.step()
    assert runner.finished == [newcomer]
    runner.finish()
