"""Streams that wait: the replicas' keep-alives, and the router's own."""

import json
import sys
import threading
from types import SimpleNamespace

import pytest
from anthropic import Anthropic, APIStatusError
from hypothesis import given
from hypothesis import strategies as st

from kvell.router.proxy.upstream import Reply
from tests.router.proxy.support import Router, Stub, over
from tests.support.server import KVELL

EVENT = b'data: {"choices": [], "usage": {"cached_tokens": 32}}\n\n'
PINGS = {"/v1/completions": b": ping\n\n", "/v1/messages": b'event: ping\ndata: {"type":"ping"}\n\n'}
STREAM = {"prompt": "a", "stream": True}
STOPPED = b'data: {"error":{"message":"","code":"engine_stopped"}}\n\n'


def impatient(router):
    program = "from kvell.router.proxy import client; client.PING_SECONDS = 0.05; from kvell.cli import main; main()"
    router._command[: len(KVELL)] = [sys.executable, "-c", program]
    return router


def begin_stream(request, data=b""):
    request.begin(**{"content-type": "text/event-stream"})
    request.wfile.write(data)


@pytest.mark.parametrize("path", PINGS)
@pytest.mark.parametrize("ending", ["death", "refusal"])
def test_a_replica_s_ping_passes_at_once_and_another_replica_may_still_answer(path, ending):
    heard = threading.Event()

    def stream(request):
        if heard.is_set():
            return begin_stream(request, PINGS[path] + EVENT)
        request.begin(**{"content-type": "text/event-stream", "content-length": 1000})
        request.wfile.write(PINGS[path])
        heard.wait(60)
        return request.wfile.write(STOPPED if ending == "refusal" else b"")

    with Stub(stream) as a, Stub(stream) as b, over(a, b) as router:
        with router.http.stream("POST", path, json=STREAM) as answer:
            chunks = answer.iter_raw()
            assert next(chunks) == PINGS[path]
            heard.set()
            assert b"".join(chunks) == PINGS[path] + EVENT
        assert len(a.seen) == len(b.seen) == 1 and router.count("actual_hit_tokens_total") == 32


@pytest.mark.parametrize("path", PINGS)
def test_the_router_pings_while_any_leg_is_silent_but_never_inside_an_event(path):
    turn = threading.Semaphore(0)

    def read_prompt(request):
        turn.acquire(timeout=60)
        request.reply({})

    def answer(request):
        turn.acquire(timeout=60)
        begin_stream(request, EVENT[:9])
        threading.Event().wait(0.3)
        request.wfile.write(EVENT[9:])
        turn.acquire(timeout=60)

    with (
        Stub(read_prompt) as prefill,
        Stub(answer) as decode,
        impatient(Router("--prefill", prefill.url, "--decode", decode.url)) as router,
        router.http.stream("POST", path, json=STREAM) as response,
    ):
        assert response.headers["content-type"].startswith("text/event-stream")
        chunks, received = response.iter_raw(), b""
        for reached in (lambda _: prefill.seen, lambda _: decode.seen, lambda data: EVENT in data):
            while not reached(received):
                received += next(chunks)
            received += next(chunks) + next(chunks)
            turn.release()
        received += b"".join(chunks)
        assert received.replace(PINGS[path], b"") == EVENT and received.endswith(PINGS[path])
        assert "accept-encoding" not in decode.seen[0].headers


def test_a_refusal_after_a_ping_is_an_error_event_and_a_whole_answer_gets_no_ping():
    heard, refusal = threading.Event(), {"type": "error", "error": {"type": "invalid_request_error", "message": "Long"}}

    def refuse(request):
        heard.wait(60)
        threading.Event().wait(0.2)
        request.reply(json.dumps(refusal, indent=1).encode(), 400)

    with Stub(refuse) as replica, impatient(over(replica)) as router:
        client = Anthropic(base_url=router.url, api_key="unused", max_retries=0)
        events = client.messages.create(model="m", max_tokens=1, messages=[], stream=True)
        heard.set()
        with pytest.raises(APIStatusError) as caught:
            list(events)
        assert caught.value.body == refusal
        whole = router.http.post("/v1/messages", json={"messages": []})
        assert (whole.status_code, whole.json()) == (400, refusal)


SILENT = [
    *PINGS.values(),
    b": a\r\n\r\n",
    b"event: message_start\ndata: {}\n\n",
    b"event: response.created\ndata: 1\n\n",
]


@given(
    st.lists(st.sampled_from(SILENT), max_size=4),
    st.sampled_from([EVENT, b"event: content_block_start\ndata: {}\n\n", b"event: pinged\r\ndata: {}\r\n\r\n"]),
    st.integers(1, 60),
)
def test_only_a_real_event_is_the_first_token_however_the_bytes_are_cut(silent, real, size):
    reply = Reply(None, SimpleNamespace(status=200, headers={}, content_type="text/event-stream"), 0)
    data, places, read = b"".join(silent) + real + EVENT, [], 0
    reply.on_first_token(lambda: places.append(read))
    for read in range(size, len(data) + size, size):
        reply._look_for_token(data[read - size : read])
    (place,) = places
    assert 0 < place - len(b"".join(silent)) < len(real) + size
