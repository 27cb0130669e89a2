import threading
from contextlib import closing
from dataclasses import replace

import pytest

from kvell import LLM, SamplingParams
from kvell.engine import ahead
from kvell.engine.streams import Stream
from tests.support.processes import eventually

ONE = SamplingParams(max_tokens=1, temperature=0, logprobs=0)
OPENING, NEXT = [5] * 40, [5] * 40 + [6] * 600


@pytest.fixture
def llm(tiny_model, monkeypatch):
    monkeypatch.setattr(ahead, "QUIET_SECONDS", 0)
    monkeypatch.setattr(ahead, "_STEP_SECONDS", -1)  # the shortest steps
    with LLM(tiny_model, kv_cache="512KiB", disk_cache=0) as opened:
        yield opened


def ended_job(llm, prompt=OPENING):
    with closing(Stream(llm._engine, [prompt], ONE)) as stream:
        list(stream)
        return stream._job


def watch_steps(llm, on_step=lambda steps: None):
    """For each step from now on, whether it read ahead."""
    backend, steps = llm._engine.backend, []
    step = backend.step

    def watched(batch, pages):
        steps.append(not batch[0].outputs and batch[0].tokens[-1] == 0)
        on_step(steps)
        return step(batch, pages)

    backend.step = watched
    return steps


def test_it_gives_way_at_once_waits_for_the_last_request_and_goes_on(llm):
    job, arrived, streams = ended_job(llm), threading.Event(), []

    def arrive(steps):
        if len(steps) == 12:
            streams.append(Stream(llm._engine, [[9]], SamplingParams(max_tokens=30, ignore_eos=True, temperature=1)))
            arrived.set()

    steps = watch_steps(llm, arrive)
    llm._engine.read_ahead(job, lambda: NEXT)
    assert arrived.wait(60)
    list(streams[0])
    eventually(lambda: llm._engine.stats.read_ahead_tokens == 640 - 32)
    real = [number for number, reads_ahead in enumerate(steps) if not reads_ahead]
    assert real == list(range(12, 12 + len(real))) and steps[-1]
    warm, cold = llm.generate([[*NEXT, 7]] * 2, [ONE, replace(ONE, cache_salt="cold")])
    assert (warm.usage.cached_tokens, warm.logprobs) == (640, cold.logprobs)
    llm._engine._loop.call(llm._engine._scheduler.audit)


def test_a_busy_engine_does_not_even_render(llm, monkeypatch):
    job, rendered = ended_job(llm), []
    monkeypatch.setattr(ahead, "QUIET_SECONDS", 3600)
    llm._engine.read_ahead(job, lambda: rendered.append(1) or NEXT)
    llm.generate("a", SamplingParams(max_tokens=200, ignore_eos=True))
    assert not rendered
    monkeypatch.setattr(ahead, "QUIET_SECONDS", 0)
    llm.generate("a", ONE)
    eventually(lambda: rendered)


@pytest.mark.parametrize("loss", ["reset", "eviction"])
def test_a_conversation_that_has_left_the_cache_is_not_brought_back(llm, monkeypatch, loss):
    monkeypatch.setattr(ahead, "QUIET_SECONDS", 3600)
    rendered, opening = [], OPENING if loss == "eviction" else [5]  # with no full page, only a reset can tell
    job = ended_job(llm, opening)
    llm._engine.read_ahead(job, lambda: rendered.append(1) or NEXT)
    llm.reset_prefix_cache() if loss == "reset" else llm.generate([8] * (llm.max_model_len - 1), ONE)
    monkeypatch.setattr(ahead, "QUIET_SECONDS", 0)
    llm.generate("a", ONE)
    eventually(lambda: not llm._engine._loop._ahead._wishes)
    assert not rendered and not llm._engine.stats.read_ahead_tokens
