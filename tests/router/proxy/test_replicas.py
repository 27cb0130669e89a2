"""Real replicas behind the router."""

import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import openai
import pytest

from tests.router.proxy.support import ask, blocks, chat, over, paused, prompt, restart, until
from tests.support.models import write_tiny_model
from tests.support.server import Server

ENDLESS = {"prompt": [5], "max_tokens": 100_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("long"), max_position_embeddings=131_072)


@contextmanager
def two(model, *flags):
    with ExitStack() as stack:
        with ThreadPoolExecutor() as starters:
            servers = [Server("--threads", "1", *flags, model=model) for _ in range(2)]
            started = list(starters.map(stack.enter_context, servers))
        yield started


def test_every_repeat_is_a_hit_for_a_late_router_and_after_a_restart(model):
    with two(model, "--kv-events", "on") as (a, b):
        homes = {seed: (a, b)[seed % 2] for seed in range(6)}
        for seed, home in homes.items():
            ask(home, prompt(seed))
        with over(a, b) as router:
            blocks(router, 36)
            for seed in range(6, 12):
                homes[seed] = a if ask(router, prompt(seed)).replica == a.url else b
            for restarted in (False, True):
                if restarted:
                    restart(a)
                    until(lambda: router.count("syncs_total", a.url) == 2 and router.count("replica_events") == 2)
                blocks(router, 72)
                for seed, home in homes.items():
                    answer = ask(router, prompt(seed))
                    assert (answer.replica, answer.cached) == (home.url, 192)
                    assert bool(answer.by_tier["disk"]) <= (restarted and home is a)
            assert router.count("predicted_hit_tokens_total") == router.count("actual_hit_tokens_total") == 24 * 192
            assert router.count("mispredicted_tokens_total") == router.count("skipped_events_total") == 0

            assert router.http.post("/reset_prefix_cache").json() == {"success": True}
            blocks(router, 0)
            assert ask(a, prompt(0)).cached == ask(b, prompt(1)).cached == 0


def test_a_restarted_replica_s_pages_are_forgotten_and_its_new_ones_learned(model):
    whole = prompt(1, 1000)
    with two(model, "--kv-events", "on", "--disk-cache", "0") as (a, b), over(a, b) as router:
        ask(a, whole)
        ask(b, whole[:500])
        blocks(router, 31)
        restart(a, signal.SIGKILL)
        ask(a, prompt(2))
        blocks(router, 15 + 6)
        assert ask(router, whole).replica == b.url
        for seed in range(3, 7):
            ask(a, prompt(seed))
        blocks(router, 31 + 30)
        assert {ask(router, prompt(seed)).replica for seed in range(2, 7)} == {a.url}


@pytest.mark.parametrize("cluster_key", [("--cluster-key", "shared"), ()])
def test_tenants_and_salts_are_routed_to_their_own_pages(model, cluster_key):
    keys = [{"authorization": "Bearer one"}, {"x-api-key": "two"}]
    callers = [(keys[0], None), (keys[1], None), (keys[1], "salt"), (keys[0], "salt")]
    messages = [{"role": "user", "content": "0123456789" * 20}]
    with two(model, "--kv-events", "on", "--api-key", "one", "--api-key", "two", *cluster_key) as (a, b):
        for number, (key, salt) in enumerate(callers):
            chat((a, b)[number % 2], messages, key, cache_salt=salt)
        with over(a, b, flags=cluster_key) as router:
            blocks(router, 4 * 7)  # one of each is read ahead, for the next turn
            for number, (key, salt) in enumerate(callers):
                answer = chat(router, messages, key, cache_salt=salt)
                assert (answer.replica, answer.cached) == ((a, b)[number % 2].url, 192)
            assert router.count("mispredicted_tokens_total") == 0
            assert ("--cluster-key" in router.log()) == (not cluster_key)

            refusal = router.http.post("/v1/chat/completions", json={"messages": messages})
            assert (refusal.status_code, refusal.headers["www-authenticate"]) == (401, "Bearer")
            assert router.http.post("/v1/completions", json={"prompt": "a" * 8_000_000}).status_code == 401
            assert router.http.get("/v1/models").status_code == 401
            assert router.count("failures_total") == 0
            assert router.http.get("/v1/models", headers=keys[0]).json()["data"][0]["id"] == str(model)


def test_without_events_history_routes_and_disconnects_cancel(model):
    with two(model, "--disk-cache", "0") as (a, b), over(a, b) as router:
        talks = [[{"role": "user", "content": f"{number}." * 150}] for number in range(4)]
        homes = [chat(router, talk).replica for talk in talks]
        for talk, home in zip(talks, homes, strict=True):
            answer = chat(router, [*talk, {"role": "assistant", "content": "Yes"}, {"role": "user", "content": "And?"}])
            assert (answer.replica, answer.cached) == (home, 288)

        def running():
            return [server.metric("vllm:num_requests_running") for server in (a, b)]

        with (
            router.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}),
            router.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}),
        ):
            assert running() == [1, 1]
        until(lambda: running() == [0, 0] and router.count("requests_in_flight") == 0)

        with router.connect() as connection:
            body = json.dumps(ENDLESS).encode()
            connection.sendall(b"POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: %d\r\n\r\n" % len(body))
            connection.sendall(body)
            until(lambda: sum(running()) == 1)
        until(lambda: running() == [0, 0] and router.count("requests_in_flight") == 0)
        assert "Traceback" not in router.log()


def test_losing_a_replica_fails_no_request_that_had_not_begun(model):
    with (
        two(model, "--kv-events", "on", "--disk-cache", "0") as (a, b),
        over(a, b, flags=("--health-timeout", "0.5")) as router,
        ThreadPoolExecutor(4) as clients,
    ):
        wanted = ask(a, prompt(0, 1000)).bits
        blocks(router, 31)
        with paused(a):
            answer = ask(router, prompt(0, 1000))
            assert (answer.replica, answer.bits) == (b.url, wanted)
        until(lambda: router.count("replica_up") == 2)

        served, stop = [], threading.Event()

        def load(client):
            while not stop.is_set():
                served.append(ask(router, prompt(f"{client} {len(served)}"), max_tokens=50).replica)

        loads = [clients.submit(load, client) for client in range(4)]
        try:
            until(lambda: served.count(a.url) >= 3)
            a.process.kill()
            enough = len(served) + 12
            until(lambda: len(served) >= enough or any(client.done() for client in loads))
        finally:
            stop.set()
        assert [client.result() for client in loads] == [None] * 4

        with openai.OpenAI(base_url=f"{router.url}/v1", api_key="none", max_retries=0) as client:
            messages = [{"role": "user", "content": "Go on"}]
            stream = client.chat.completions.create(model="", messages=messages, stream=True, extra_body=ENDLESS)
            b.process.kill()
            with pytest.raises(openai.APIError, match=r"replica was lost|Connection"):
                list(stream)
        refusal = router.http.post("/v1/completions", json={"prompt": "a"})
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (503, "no_replica")
        assert router.http.get("/health").status_code == router.http.get("/v1/models").status_code == 503

        restart(b)
        until(lambda: router.http.get("/health").is_success)
        assert ask(router, prompt(0, 1000)).bits == wanted
        assert router.count("requests_in_flight") == 0 and "Traceback" not in router.log()
