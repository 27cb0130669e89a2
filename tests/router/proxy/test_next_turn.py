"""A server computes a chat's next prompt in idle time, and the router must bring that turn there."""

import time
from contextlib import ExitStack

import pytest

from tests.router.proxy.support import Router, chat, over, until
from tests.support.server import Server

SMALL = ("--threads", "1", "--disk-cache", "0")
AHEAD = "kvell:cache_read_ahead_tokens_total"


def first_turn(router, servers, number):
    """Gives the replica, the conversation, and its tokens in whole pages, once those have been read ahead.

    The random model's bytes are not UTF-8, so its answer comes back as other tokens than it wrote.
    """

    def progress():
        time.sleep(0.2)
        return sum(server.metric(AHEAD) for server in servers), router.count("event_batches_total")

    messages, before = [{"role": "user", "content": f"{number}" * 300}], progress()
    answer = chat(router, messages, max_tokens=100)
    until(lambda: (now := progress())[0] > before[0] and now == progress())
    messages += [{"role": "assistant", "content": answer.bits[0][1]["content"]}]
    tokens = servers[0].http.post("/tokenize", json={"messages": messages, "add_generation_prompt": False}).json()
    return answer.replica, messages, tokens["count"] // 32 * 32


def asking(messages, text="Go on"):
    return [*messages, {"role": "user", "content": text}]


@pytest.mark.parametrize("events", ["on", "off"])
def test_the_next_turn_goes_where_it_is_ready(tiny_model, events):
    with ExitStack() as stack:
        servers = [stack.enter_context(Server(*SMALL, "--kv-events", events, model=tiny_model)) for _ in range(2)]
        router, cached = stack.enter_context(over(*servers)), 0
        for home, messages, ready in [first_turn(router, servers, number) for number in range(4)]:
            answer = chat(router, asking(messages), max_tokens=1)
            assert answer.replica == home and answer.cached >= ready
            cached += answer.cached
        predicted, actual = (router.count(f"{kind}_hit_tokens_total") for kind in ("predicted", "actual"))
        assert actual == cached and router.count("mispredicted_tokens_total") == actual - predicted
        assert predicted == actual if events == "on" else 0 < predicted < actual


@pytest.mark.parametrize("events", ["on", "off"])
def test_in_a_split_fleet_it_goes_to_that_decode_server(tiny_model, reference, events):
    with ExitStack() as stack:
        prefill = stack.enter_context(Server(*SMALL, "--kv-events", events, "--role", "prefill", model=tiny_model))
        flags = (*SMALL, "--kv-events", events, "--role", "decode", "--peer", prefill.url)
        decoders = [stack.enter_context(Server(*flags, model=tiny_model)) for _ in range(2)]
        router = stack.enter_context(Router("--prefill", prefill.url, *(f"--decode={each.url}" for each in decoders)))
        for number, question in enumerate(["Go on", "Go on", "Go on", "9" * 600]):
            home, messages, ready = first_turn(router, decoders, number)
            skipped = router.count("handovers_total", "skipped")
            answer = chat(router, asking(messages, question), max_tokens=1)
            assert answer.bits == chat(reference, asking(messages, question), max_tokens=1).bits
            assert answer.replica == home and answer.by_tier["device"] >= ready
            assert router.count("handovers_total", "skipped") - skipped == (events == "on" and question == "Go on")
        assert prefill.metric(AHEAD) == router.count("handovers_total", "failed") == 0
