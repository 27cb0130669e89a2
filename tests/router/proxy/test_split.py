"""Prefill and decode servers, behind `kvell route` and behind vllm-router."""

import json
import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

import httpx
import pytest

from tests.router.proxy.support import Router, Stub, Tripwire, ask, chat, paused, prompt, until
from tests.support.server import Server


@contextmanager
def pair(model, *prefill_flags):
    common = ("--threads", "1", "--disk-cache", "0", "--cluster-key", "shared")
    with (
        Server("--role", "prefill", *common, *prefill_flags, model=model) as prefill,
        Server("--role", "decode", "--peer", prefill.url, *common, model=model) as decode,
    ):
        yield prefill, decode


def kvell_route(prefill, decode):
    return Router("--prefill", prefill.url, "--decode", decode.url, "--health-timeout", "1")


@contextmanager
def vllm_router(prefill, decode):
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        port, metrics_port = (str(listener.getsockname()[1]) for listener in listeners)
    command = ["vllm-router", "--vllm-pd-disaggregation", "--prefill", prefill.url, "--decode", decode.url]
    command += ["--host", "127.0.0.1", "--port", port, "--prometheus-host", "127.0.0.1"]
    command += ["--prometheus-port", metrics_port, "--worker-startup-check-interval", "1", "--log-level", "warning"]

    def ready():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return http.get("/health").is_success

    with (
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as http,
        subprocess.Popen(command) as process,
    ):
        try:
            until(ready)
            yield SimpleNamespace(http=http)
        finally:
            process.kill()


PEER_TOKENS = 'kvell:cache_hit_tokens_total(?=.*tier="peer")'
NEEDS_VLLM_ROUTER = pytest.mark.skipif(not shutil.which("vllm-router"), reason="vllm-router is not on PATH")


@pytest.mark.parametrize("front", [kvell_route, pytest.param(vllm_router, marks=NEEDS_VLLM_ROUTER)])
def test_a_pair_gives_one_server_s_bits_whatever_befalls_the_prefill_server(tiny_model, reference, front):
    def borrowed(seed):
        before = decode.metric(PEER_TOKENS)
        answer = ask(router, prompt(seed, 1000))
        assert answer.bits == ask(reference, prompt(seed, 1000)).bits
        tokens = decode.metric(PEER_TOKENS) - before
        # vllm-router puts the prefill server's prompt_tokens_details in place of the decode server's.
        assert answer.by_tier["peer"] == tokens or front is vllm_router
        return tokens

    with pair(tiny_model) as (prefill, decode), Tripwire(prefill) as wire, front(wire, decode) as router:
        assert borrowed(1) == 992
        messages = [{"role": "user", "content": "0123456789" * 30}]
        assert chat(router, messages, n=2).bits == chat(reference, messages, n=2).bits
        before = decode.metric(PEER_TOKENS)
        assert before >= 992 + 288

        body = {"prompt": prompt(2), "temperature": 0, "ignore_eos": True, "max_tokens": 6, "min_tokens": 4}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        *events, done = router.http.post("/v1/completions", json=body).text.strip().split("\n\n")
        *chunks, last = (json.loads(event.removeprefix("data: ")) for event in events)
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == ask(reference, prompt(2)).bits[0][0]
        assert done == "data: [DONE]" and last["usage"]["completion_tokens"] == 6
        assert decode.metric(PEER_TOKENS) == before + 192

        wire.armed = signal.SIGSTOP
        try:
            assert borrowed(3) == 0
        finally:
            prefill.process.send_signal(signal.SIGCONT)
        assert [borrowed(seed) for seed in range(4, 9)] == [992] * 5
        assert prefill.metric("vllm:kv_cache_usage_perc") == 0

        wire.armed = signal.SIGKILL
        assert borrowed(9) == 0
        assert decode.metric("vllm:kv_cache_usage_perc") == 0


def test_a_prefill_leg_that_fails_falls_through(tiny_model, reference):
    def borrowed(seed, length=200):
        answer = ask(router, prompt(seed, length))
        assert answer.bits == ask(reference, prompt(seed, length)).bits and answer.replica == decode.url
        return answer.by_tier["peer"]

    with pair(tiny_model, "--max-model-len", "256") as (prefill, decode), kvell_route(prefill, decode) as router:
        assert borrowed(1, 600) == 0
        assert prefill.metric("vllm:kv_cache_usage_perc") == decode.metric("vllm:kv_cache_usage_perc") == 0
        assert borrowed(2) == 192
        with paused(prefill):
            assert borrowed(3) == 0
        until(lambda: router.count("replica_up") == 2)
        assert borrowed(4) == 192
        prefill.process.kill()
        assert borrowed(5) == 0
        assert (router.count("handovers_total", "ok"), router.count("handovers_total", "failed")) == (2, 3)
        assert router.http.get("/health").status_code == 200
        decode.process.kill()
        assert router.http.post("/v1/completions", json={"prompt": "a"}).status_code == 503


def test_messages_and_responses_are_handed_over_too(tiny_model):
    with pair(tiny_model) as (prefill, decode), kvell_route(prefill, decode) as router:
        for path, body in (
            ("/v1/messages", {"messages": [{"role": "user", "content": "1" * 200}], "max_tokens": 3}),
            ("/v1/responses", {"input": "2" * 200, "max_output_tokens": 3}),
        ):
            assert "kv_transfer_params" not in router.http.post(path, json=body).raise_for_status().json()
        assert router.count("borrowed_tokens_total", decode.url) == 2 * 192
        assert (router.count("handovers_total", "ok"), router.count("handovers_total", "failed")) == (2, 0)


def test_pages_of_another_quantisation_are_not_used(tiny_model, reference):
    with pair(tiny_model, "--quant", "int4") as (prefill, decode), kvell_route(prefill, decode) as router:
        answer = ask(router, prompt(1))
        assert answer.bits == ask(reference, prompt(1)).bits and answer.cached == 0


def test_the_legs_are_vllm_s():
    params = {"do_remote_prefill": True, "remote_block_ids": [[3, 4]], "of_a_later_release": 2**70}
    body = {"messages": [], "max_completion_tokens": 9, "min_tokens": 5, "stream": True, "stream_options": {}, "x": 1}
    with (
        Stub(lambda request: request.reply({"kv_transfer_params": params})) as prefill,
        Stub() as decode,
        kvell_route(prefill, decode) as router,
    ):
        own = {"kv_transfer_params": {"remote_host": "the client's"}}
        router.http.post("/v1/chat/completions", json=body | own, headers={"authorization": "Bearer k"})
        (first,), (second,) = prefill.seen, decode.seen
        asked = {"do_remote_decode": True, "do_remote_prefill": False}
        asked |= dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port"))
        limits = {"max_tokens": 1, "max_completion_tokens": 1, "min_tokens": 1, "stream": False}
        assert json.loads(first.body) == {"messages": [], "x": 1, **limits, "kv_transfer_params": asked}
        assert json.loads(second.body) == body | {"kv_transfer_params": params}
        assert first.headers["x-request-id"] == second.headers["x-request-id"] is not None
        assert first.headers["authorization"] == second.headers["authorization"] == "Bearer k"

        for answer in (b"not JSON", b'{"kv_transfer_params": null}', b'{"kv_transfer_params": 7}'):
            prefill.behave = lambda request, answer=answer: request.reply(answer)
            assert router.http.post("/v1/chat/completions", json=body | own).status_code == 200
            assert json.loads(decode.seen[-1].body) == body
