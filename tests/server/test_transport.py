"""HTTP as ordinary clients send it, to a server and through the router."""

import http.client
import json
import resource
import socket
import sys
from contextlib import ExitStack, closing, suppress
from urllib.parse import urlsplit

import httpx
import pytest

from kvell.cli.listening import served_names
from tests.router.proxy.support import Router, ask, over, prompt, until
from tests.server.calls import CHAT, TEXT, body, generate, post
from tests.support.server import Server

KEY = {"authorization": "Bearer the-key"}
SMALL = ("--threads", "1", "--disk-cache", "0")


@pytest.fixture(scope="module")
def server(tiny_model):
    names = ("--served-model-name", "first", "--served-model-name", "the last/", "--served-model-name", "*")
    with Server(*SMALL, *names, "--api-key", "the-key", model=tiny_model) as running:
        yield running
        assert "Traceback" not in running.log()


@pytest.fixture(scope="module", params=["server", "router"])
def front(request, server):
    with ExitStack() as stack:
        yield server if request.param == "server" else stack.enter_context(over(server))


def connect(front):
    return socket.create_connection(("127.0.0.1", urlsplit(front.url).port), timeout=60)


@pytest.mark.parametrize(
    ("given", "variable", "names"),
    [
        (None, "", ("MODEL", [])),
        (None, "my own model", ("my own model", [])),
        (None, "*", ("MODEL", ["*"])),
        (["a", "b", "*"], "unused", ("b", ["a", "*"])),
        (["*"], "unused", ("MODEL", ["*"])),
    ],
)
def test_the_last_name_is_shown_and_never_the_star(monkeypatch, given, variable, names):
    monkeypatch.setenv("KVELL_SERVED_MODEL_NAME", variable)
    assert served_names(given, "MODEL") == names


def test_a_closing_slash_brings_no_redirect(front):
    cards = front.http.get("/v1/models/", headers=KEY).json()["data"]
    assert [card["id"] for card in cards] == ["the last/", "first"]
    assert front.http.get("/v1/models/the last/", headers=KEY).json()["id"] == "the last/"
    assert front.http.get("/health/").status_code == 200
    assert front.http.post(f"{TEXT}/", json=body(TEXT), headers=KEY).json()["model"] == "the last/"


def test_any_name_is_accepted_beside_a_star_and_the_answer_carries_the_last(front):
    for name in ("FIRST", "claude-haiku", "*"):
        assert front.http.post(TEXT, json=body(TEXT, model=name), headers=KEY).json()["model"] == "the last/"


@pytest.mark.parametrize("chunked", [False, True])
def test_an_offer_to_upgrade_is_answered_in_http_1_1(front, chunked):
    data = json.dumps({"prompt": "1" * 50}).encode()
    framing = b"Transfer-Encoding: chunked" if chunked else b"Content-Length: %d" % len(data)
    data = b"%x\r\n%b\r\n0\r\n\r\n" % (len(data), data) if chunked else data
    head = b"POST /tokenize HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer the-key\r\nHTTP2-Settings: AAEAAEAA\r\n"
    head += b"%b\r\nUpgrade: h2c\r\nConnection: Upgrade, HTTP2-Settings" % framing
    with connect(front) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for ending, cut in ((b"", 0), (b"", len(data)), (b"", 9), (b", close", 0)):
            connection.sendall(head + ending + b"\r\n\r\n" + data[:cut])
            front.http.get("/health")  # so that the rest comes in another read
            connection.sendall(data[cut:])
            answer = http.client.HTTPResponse(connection)
            answer.begin()
            assert (answer.version, answer.status, json.load(answer)["count"]) == (11, 200, 50)
    assert "upgrade" not in front.log().lower()


def test_a_head_without_end_is_cut_off(front):
    with connect(front) as connection, pytest.raises(ConnectionError):
        connection.sendall(b"GET / HTTP/1.1\r\nx: ")
        for _ in range(1000):
            connection.sendall(b"a" * 2**16)


def test_each_4xx_is_one_line_without_the_prompt_or_a_key(front):
    start = len(front.log())
    front.http.post(TEXT, json=body(TEXT), headers=KEY).raise_for_status()
    front.http.post(TEXT, json={"prompt": "private", "temperature": -1}, headers=KEY)
    front.http.post("/v1/messages?key=the-key", json={}, headers={"x-api-key": "a-wrong-key"})
    front.http.get("/a%0Akvell: b%1B", headers=KEY)
    front.http.post(TEXT, content=bytes(2**23 + 1), headers=KEY)
    assert front.log()[start:].splitlines() == [
        "kvell: POST /v1/completions: 400, param 'temperature'",
        "kvell: POST /v1/messages: 401, code 'invalid_api_key'",
        r"kvell: GET /a\nkvell: b\x1b: 404",
        "kvell: POST /v1/completions: 413, code 'request_too_large'",
    ]


def test_the_log_level_adds_and_removes_lines(tiny_model):
    with (
        Server(*SMALL, model=tiny_model, env={"KVELL_LOG_LEVEL": "ERROR"}) as quiet,
        over(quiet, flags=("--log-level", "debug")) as loud,
    ):
        assert [loud.http.get(path).status_code for path in ("/v1/models", "/nothing")] == [200, 404]
        assert loud.log().endswith("kvell: GET /v1/models: 200\nkvell: GET /nothing: 404\n")
        assert "404" not in quiet.log().replace(quiet.url, "").replace(str(tiny_model), "")


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="this machine has no IPv6")
def test_the_ipv6_wildcard_takes_ipv4_too_for_requests_events_and_pages(tiny_model):
    shared = (*SMALL, "--cluster-key", "shared")
    with Server(*shared, "--host", "::", "--kv-events", "on", model=tiny_model) as lender:
        url = lender.url.replace("[::]", "127.0.0.1")
        with (
            Router("--replica", url, "--cluster-key", "shared", "--host", "::") as router,
            Server(*shared, "--peer", url, model=tiny_model) as borrower,
        ):
            for host in ("127.0.0.1", "[::1]"):
                assert httpx.get(router.url.replace("[::]", host) + "/v1/models", trust_env=False).status_code == 200
            ask(lender, prompt(1))
            until(lambda: router.count("index_blocks") >= 6)
            assert ask(borrower, prompt(1)).by_tier["peer"] == 192


def limited(running, soft, hard):
    program = f"import os, resource, sys; resource.setrlimit(resource.RLIMIT_NOFILE, ({soft}, {hard}));"
    running._command[:0] = [sys.executable, "-c", program + "os.execvp(sys.argv[1], sys.argv[1:])"]
    return running


def answers(connection):
    with suppress(ConnectionError):
        connection.sendall(b"GET /health HTTP/1.1\r\nhost: a\r\n\r\n")
        return bool(connection.recv(1000))
    return False


@pytest.mark.skipif(0 <= resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 200, reason="too few files may be open")
def test_the_soft_limit_on_files_is_raised_and_the_hard_one_does_no_lasting_damage(tiny_model):
    with (
        limited(Server(*SMALL, "--kv-events", "on", model=tiny_model), 64, 150) as server,
        limited(Router("--replica", server.url), 64, 150) as router,
    ):
        for seed, front in enumerate((server, router)):
            with ExitStack() as stack:
                answered = sum(answers(stack.enter_context(connect(front))) for _ in range(160))
                assert 80 < answered < 150
                with suppress(httpx.TransportError):
                    front.http.post(TEXT, json=body(TEXT))
            until(lambda front=front: answers(connect(front)))
            ask(router, prompt(seed))
            assert ask(router, prompt(seed)).cached == 192
        until(lambda: router.count("index_blocks") >= 12)


@pytest.mark.skipif(0 <= resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 200, reason="too few files may be open")
def test_a_first_chat_at_the_limit_on_files_spoils_no_later_one(tiny_model):
    messages = [{"role": "system", "content": "S"}, {"role": "user", "content": "U"}]
    with limited(Server(*SMALL, model=tiny_model), 150, 150) as server:
        for route, fields in ((CHAT, {"messages": messages}), (TEXT, {"guided_choice": ["yes"]})):
            with ExitStack() as stack:
                early = stack.enter_context(closing(http.client.HTTPConnection(urlsplit(server.url).netloc)))
                early.connect()
                assert not all(answers(stack.enter_context(connect(server))) for _ in range(160))
                early.request("POST", route, json.dumps(body(route, **fields)))
                status = early.getresponse().status
                assert status in (200, 429)  # not a 400, since the request is not to blame
            until(lambda: answers(connect(server)))
        tokens = post(server, f"{CHAT}/render", messages=messages)["token_ids"]
        turns = "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\n"
        assert post(server, "/detokenize", tokens=tokens)["prompt"] == turns
        assert generate(server, CHAT, guided_choice=["yes"])["choices"][0]["message"]["content"] == "yes"
