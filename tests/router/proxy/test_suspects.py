"""Requests that kill replicas."""

import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from kvell.router.proxy import suspects
from kvell.router.proxy.replica import Replica
from kvell.router.proxy.settings import Address
from kvell.router.proxy.wire import ProxyError
from tests.router.proxy.support import Router, Stub, over, until
from tests.router.proxy.test_feeds import publishing
from tests.support.server import KVELL, Server

EVENT = b'data: {"choices": []}\n\n'
FAILED = {"error": {"message": "The engine failed (ValueError: a). Restart it.", "code": "engine_stopped"}}


class Mortal(Stub):
    """The prompt "poison" kills it. It holds other requests until `finish` is set, and loses them if it dies."""

    def __init__(self, finish, death="crash"):
        super().__init__(self._answer)
        self.dead, self._finish, self._death = False, finish, death

    def _answer(self, request):
        if request.path == "/health":
            return request.reply({}, 503)
        if json.loads(request.body)["prompt"] == "poison":
            if self._death == "in a stream":
                request.break_off(EVENT)
            self.pages.pop("/health", None)
            self.dead = True
        while not self.dead and not self._finish.wait(0.01):
            pass
        if not self.dead:
            return request.reply({})
        return request.reply(FAILED, 503) if self._death == "engine" else None


@contextmanager
def mortals(count, death="crash"):
    finish = threading.Event()
    with ExitStack() as stack:
        stack.callback(finish.set)
        yield [stack.enter_context(Mortal(finish, death)) for _ in range(count)], finish


def send(router, prompt, **fields):
    return router.http.post("/v1/completions", json={"prompt": prompt, **fields})


def assert_barred(answer):
    assert (answer.status_code, answer.json()["error"]["code"]) == (400, "request_barred")


@pytest.mark.parametrize("death", ["crash", "engine"])
def test_it_is_barred_after_two_deaths_and_those_beside_it_are_served(death):
    with mortals(3, death) as (replicas, finish), over(*replicas) as router, ThreadPoolExecutor(12) as clients:
        innocents = [clients.submit(send, router, f"innocent {number % 10}") for number in range(12)]
        until(lambda: sum(len(replica.seen) for replica in replicas) == 12)
        time.sleep(0.3)  # so that it is clearly the latest to arrive
        for _ in range(3):
            assert_barred(send(router, "poison"))
        finish.set()
        assert [innocent.result().status_code for innocent in innocents] == [200] * 12
        assert sum(replica.dead for replica in replicas) == 2
        assert router.count("barred_total") == 3 and router.log().count("barred for 300 seconds") == 1


FRAGILE = """
import os, signal
from kvell.cli import main
from kvell.engine.core import Engine
from kvell.engine.loop import StepLoop

def prepare(self, prompts, params, *rest, prepare=Engine.prepare, **more):
    if params.seed == 666:
        %s
    return prepare(self, prompts, params, *rest, **more)

Engine.prepare = prepare
main()
"""


@pytest.mark.parametrize("fault", ["os.kill(os.getpid(), signal.SIGKILL)", "StepLoop._turn = None"])
def test_one_of_three_real_servers_outlives_it(tiny_model, fault):
    servers = [Server("--threads", "1", "--disk-cache", "0", "--kv-events", "on", model=tiny_model) for _ in range(3)]
    with ExitStack() as stack:
        for server in servers:
            server._command[: len(KVELL)] = [sys.executable, "-c", FRAGILE % fault]
        router = stack.enter_context(over(*map(stack.enter_context, servers)))
        for _ in range(3):
            assert_barred(send(router, "a", seed=666, max_tokens=50, ignore_eos=True))
        until(lambda: router.count("replica_up") == 1)
        assert send(router, "a", seed=1).status_code == 200


def test_a_client_s_own_retries_of_a_stream_count():
    with mortals(3, "in a stream") as (replicas, _), over(*replicas) as router:
        for dead in (1, 2):
            assert "replica_lost" in send(router, "poison", stream=True).text
            until(lambda dead=dead: router.count("replica_up") == 3 - dead)
        assert_barred(send(router, "poison", stream=True))
        assert sum(replica.dead for replica in replicas) == 2


@pytest.mark.parametrize("leg", ["render", "prefill"])
def test_deaths_on_the_router_s_own_legs_count(leg):
    with mortals(4) as (replicas, _), publishing() as events:
        suffix = ",events=tcp://127.0.0.1:{},replay=tcp://127.0.0.1:{}".format(*events.ports) if leg == "render" else ""
        flags = ["--replica"] * 4 if leg == "render" else ["--prefill", "--decode", "--decode", "--decode"]
        with Router(*(f"{flag}={each.url}{suffix}" for flag, each in zip(flags, replicas, strict=True))) as router:
            until(lambda: router.count("replica_events") == (4 if suffix else 0))
            assert_barred(send(router, "poison"))
            assert sum(replica.dead for replica in replicas) == 2
            paths = {request.path for replica in replicas for request in replica.seen}
            assert ("/v1/completions/render" in paths) == (leg == "render")


def test_broken_connections_to_living_replicas_bar_nothing():
    with Stub(lambda request: None) as a, Stub(lambda request: None) as b, over(a, b) as router:
        assert [send(router, "a").status_code for _ in range(2)] == [503, 503]


def die_with(record, digest, port):
    with record.attempt(digest, Replica(Address(f"http://127.0.0.1:{port}"))) as attempt:
        record.accuse(attempt)
    return attempt


def test_an_answer_clears_a_suspect_and_a_bar_ends(monkeypatch):
    record = suspects.Suspects()
    record.acquit(die_with(record, b"a", 1))
    die_with(record, b"a", 2)
    record.check(b"a")
    die_with(record, b"a", 3)
    with pytest.raises(ProxyError, match="2 replicas died"):
        record.check(b"a")
    later = time.monotonic() + 301
    monkeypatch.setattr(time, "monotonic", lambda: later)
    record.check(b"a")
    die_with(record, b"a", 4)
    with pytest.raises(ProxyError, match=r"wait 60[01] seconds"):
        record.check(b"a")


def test_only_the_latest_suspects_are_remembered():
    record, digests = suspects.Suspects(), [b"%d" % number for number in range(suspects.MOST_CASES + 10)]
    for digest in digests:
        die_with(record, digest, 1)
    assert [digest for digest in digests if digest in record] == digests[10:]
