"""What the proxy does to requests and answers, seen from stand-ins for replicas."""

import gzip
import signal
import subprocess
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from kvell import OptionError
from kvell.router.proxy.prompts import MOST_TOKENS, estimate, read_fields
from kvell.router.proxy.settings import Address, parse_address
from tests.router.proxy.support import Router, Stub, over, prompt, until
from tests.support.server import KVELL

EVENT = b'data: {"choices": []}\n\n'


@pytest.fixture(scope="module")
def running():
    with Stub() as a, Stub() as b, Stub() as decoy:
        variables = {"KVELL_REPLICA": f"{a.url}/v1/ {b.url}", "KVELL_MAX_BODY_SIZE": "64KiB"}
        with Router(env=variables | {"http_proxy": decoy.url, "no_proxy": "", "NO_PROXY": ""}) as router:
            yield router, a, b, decoy
            assert "Traceback" not in router.log()


@pytest.fixture
def proxy(running):
    """Sets what both replicas do, and gives the router and the list of the requests that reach either."""
    router, a, b, decoy = running

    def behaving(behave=lambda request: request.reply({})):
        a.behave = b.behave = behave
        a.seen = b.seen = []
        until(lambda: router.count("replica_up") == 2)
        return router, a.seen

    yield behaving
    assert not decoy.seen


def first_then(misbehave):
    turns = iter([misbehave])
    return lambda request: next(turns, lambda request: request.reply({"second": True}))(request)


def test_bodies_and_end_to_end_headers_pass_unchanged(proxy):
    packed = gzip.compress(b"{}")
    extra = {"content-encoding": "gzip", "set-cookie": "a=b", "connection": "x-hop", "x-hop": "1", "keep-alive": "9"}
    router, seen = proxy(lambda request: request.reply(packed, 418, **extra))
    body = b'{"prompt" : "a",  "seed": 1e400, "later": [18446744073709551617]}'
    headers = {"x-api-key": "k", "connection": "x-mine", "x-mine": "1", "te": "trailers", "x-kvell-signature": "0"}
    for _ in range(3):
        answer = router.http.post("/v1/later%2Froute?a=%20b", content=body, headers=headers)
        router.http.cookies.clear()
        assert (seen[-1].path, seen[-1].body, seen[-1].headers["x-api-key"]) == ("/v1/later%2Froute?a=%20b", body, "k")
        assert not {"x-mine", "te", "x-kvell-signature", "cookie", "content-type"} & {*map(str.lower, seen[-1].headers)}
    assert (answer.status_code, answer.json(), answer.headers["x-kvell-replica"]) == (418, {}, seen[-1].server.url)
    assert answer.headers["set-cookie"] == "a=b" and not {"x-hop", "keep-alive"} & {*answer.headers}
    assert router.http.delete("/v1/things/1", headers={"x-odd": b"\xff"}).status_code == 418


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[1]",
        b'{"prompt": "\xff"}',
        b'{"prompt": "\\ud800", "cache_salt": "\\ud800"}',
        b'{"prompt": [-1, 99999999999999999999999], "max_tokens": -5}',
        b'{"prompt": [1, "a"], "max_tokens": 99999999999999999999999, "stream": "yes", "model": []}',
        b'{"prompt": [], "messages": 3}',
        b'{"prompt": [[]], "temperature": NaN}',
        pytest.param(b'{"messages": ' + b"[" * 30_000 + b"]" * 30_000 + b"}", id="deep"),
    ],
)
def test_a_bad_body_is_for_the_replica_to_judge(proxy, body):
    router, seen = proxy(lambda request: request.reply({}, 400))
    assert router.http.post("/v1/completions", content=body).status_code == 400
    assert [request.body for request in seen] == [body]


@pytest.mark.parametrize("start", [b"GET /\xff HTTP/1.1", b"GET / HTTP/1.1\r\ncontent-length: -1", b"\x16\x03"])
def test_malformed_http_is_refused(proxy, start):
    router, seen = proxy()
    with router.connect() as connection:
        connection.sendall(start + b"\r\nhost: a\r\n\r\n")
        assert connection.recv(12).endswith(b" 400") and not seen


def test_a_redirect_is_not_followed(proxy, running):
    router, _ = proxy(lambda request: request.reply({}, 307, location=running[3].url))
    assert router.http.post("/v1/completions", json={"prompt": "a"}).status_code == 307


def test_a_redirect_to_the_replica_itself_leads_back_to_the_router(proxy):
    router, _ = proxy(lambda request: request.reply({}, 307, location=f"{request.server.url}//v1/models?a"))
    assert router.http.get("/v1/models/").headers["location"] == "/v1/models?a"


def test_its_own_errors_on_anthropic_s_routes_have_anthropic_s_envelope(proxy):
    router, _ = proxy(lambda request: None)
    for path, body, status, kind in (
        ("/v1/messages", b"{}", 503, "api_error"),
        ("/v1/messages/count_tokens", bytes(65_537), 413, "request_too_large"),
    ):
        answer = router.http.post(path, content=body)
        assert (answer.status_code, answer.json()["type"], answer.json()["error"]["type"]) == (status, "error", kind)


@pytest.mark.parametrize(
    ("path", "booked"), [("/v1/responses/input_tokens", 0), ("/v1/messages/count_tokens", 0), ("/v1/responses/", 1)]
)
def test_a_count_is_not_booked_as_a_generation(proxy, path, booked):
    router, _ = proxy(lambda request: request.reply({"booked": router.count("requests_in_flight")}))
    assert router.http.post(path, json={"input": "a"}).json() == {"booked": booked}


def test_with_allowed_origins_a_page_can_read_every_answer():
    def allowed(answer):
        return answer.status_code, answer.headers.get("access-control-allow-origin")

    asked = {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key"}
    ours, theirs = {"origin": "https://a.test"}, {"origin": "https://b.test"}
    with (
        Stub(lambda request: request.reply({}, **{"access-control-allow-origin": "*"})) as replica,
        over(replica, flags=("--allowed-origins", "https://A.test/", "--max-body-size", "1KiB")) as router,
    ):
        preflight = router.http.options("/v1/messages", headers=ours | asked)
        assert allowed(preflight) == (200, "https://a.test")
        assert preflight.headers["access-control-allow-headers"] == "x-api-key" and not replica.seen
        assert allowed(router.http.options("/v1/messages", headers=theirs | asked)) == (400, None)
        assert allowed(router.http.get("/v1/models", headers=ours)) == (200, "https://a.test")
        assert allowed(router.http.get("/v1/models", headers=theirs)) == (200, None)
        assert allowed(router.http.get("/health", headers=ours)) == (200, "https://a.test")
        assert allowed(router.http.post("/v1/messages", content=bytes(2000), headers=ours)) == (413, "https://a.test")


def test_internal_routes_and_large_bodies_reach_no_replica(proxy):
    router, seen = proxy()
    for path in (b"/kv/snapshot", b"//kv/offer", b"/%6bv%2fsnapshot", b"/v1/../kv/snapshot", b"/./server_info?a"):
        with router.connect() as connection:
            connection.sendall(b"GET %b HTTP/1.1\r\nhost: a\r\n\r\n" % path)
            assert connection.recv(12) == b"HTTP/1.1 404"
    for content in (bytes(65_537), iter([bytes(40_000)] * 2)):
        answer = router.http.post("/v1/completions", content=content)
        assert (answer.status_code, answer.json()["error"]["code"]) == (413, "request_too_large")
    assert not seen
    with router.connect() as connection:
        connection.sendall(b"POST /a HTTP/1.1\r\nhost: a\r\nexpect: 100-continue\r\ncontent-length: 65536\r\n\r\n")
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(bytes(65_536))
        assert connection.recv(12) == b"HTTP/1.1 200"


@pytest.mark.parametrize(
    "misbehave",
    [
        lambda request: None,
        lambda request: request.wfile.write(b"nonsense\r\n\r\n"),
        lambda request: request.break_off(b""),
        lambda request: request.break_off(b'{"half": ', "application/json"),
        lambda request: request.break_off(b'data: {"error":{"message":"","code":"engine_stopped"}}\n\n'),
        lambda request: request.reply({}, 429),
        lambda request: request.reply({}, 503),
    ],
)
def test_a_failure_before_the_first_byte_goes_to_another_replica(proxy, misbehave):
    router, seen = proxy(first_then(misbehave))
    answer = router.http.post("/v1/completions", json={"prompt": "a"})
    assert answer.json() == {"second": True}
    assert answer.headers["x-kvell-replica"] == seen[1].server.url != seen[0].server.url


def test_when_all_refuse_the_client_hears_why(proxy):
    router, seen = proxy(lambda request: request.reply({"full": True}, 429, **{"retry-after": "7"}))
    answer = router.http.post("/v1/completions", json={"prompt": "a"})
    assert (answer.status_code, answer.headers["retry-after"], answer.json(), len(seen)) == (
        429,
        "7",
        {"full": True},
        2,
    )


def test_a_request_that_breaks_replicas_is_given_up(proxy):
    router, seen = proxy(lambda request: None)
    error = router.http.post("/v1/completions", json={"prompt": "a"}).json()["error"]
    assert error.keys() == {"message", "type", "param", "code"} and error["code"] == "no_replica"
    assert len(seen) <= 3


@pytest.mark.parametrize(
    ("path", "sent", "ending"),
    [
        ("/v1/completions", EVENT, b'data: {"error":{"message":"The replica was lost'),
        ("/v1/messages", EVENT, b'event: error\ndata: {"type":"error"'),
        ("/v1/completions", EVENT[:9], None),
    ],
)
def test_a_stream_that_has_begun_is_never_repeated_or_passed_off_as_whole(proxy, path, sent, ending):
    heard = threading.Event()

    def stream(request):
        request.begin(**{"content-type": "text/event-stream", "transfer-encoding": "chunked"})
        request.wfile.write(b"%x\r\n%b\r\n" % (len(sent), sent))
        heard.wait(60)

    router, seen = proxy(stream)
    with router.http.stream("POST", path, json={"prompt": "a", "stream": True}) as answer:
        chunks = answer.iter_raw()
        assert next(chunks) == sent
        heard.set()
        if ending:
            assert b"".join(chunks).startswith(ending)
        else:
            with pytest.raises(httpx.TransportError):
                list(chunks)
    assert len(seen) == 1


def test_a_burst_is_spread_and_others_traffic_is_avoided(proxy, running):
    release, (_, a, b, _) = threading.Event(), running
    router, seen = proxy(lambda request: release.wait(60) and request.reply({}))

    def send(seed):
        return router.http.post("/v1/completions", json={"prompt": prompt(seed)}).headers["x-kvell-replica"]

    with ThreadPoolExecutor(8) as clients:
        homes = clients.map(send, range(8))
        until(lambda: len(seen) == 8)
        release.set()
        assert {*homes} == {a.url, b.url}
    a.pages["/metrics"] = b'# HELP\nvllm:num_requests_waiting{engine="0",model_name="m} 1"} 50.0\n'
    seeds = iter(range(8, 10**6))
    until(lambda: all(send(next(seeds)) == b.url for _ in range(20)))
    a.pages["/metrics"] = b""


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_requests_finish_and_a_second_ends_them(how):
    releases = {"/short": threading.Event(), "/long": threading.Event()}

    def stream(request):
        request.begin(**{"content-type": "text/event-stream"})
        request.wfile.write(EVENT)
        releases[request.path].wait(60)

    def refuses():
        with suppress(ConnectionError), router.connect():
            return False
        return True

    with (
        Stub(stream) as replica,
        over(replica, flags=("--drain-timeout", "60")) as router,
        router.http.stream("GET", "/short") as short,
        router.http.stream("GET", "/long") as long,
    ):
        router.process.send_signal(how)
        until(refuses)
        releases["/short"].set()
        assert short.read() == EVENT
        router.process.send_signal(how)
        assert long.read().startswith(EVENT + b'data: {"error"')
        assert router.process.wait(30) == 0 and "Traceback" not in router.log()
        releases["/long"].set()


@pytest.mark.parametrize(
    "body",
    [
        b'{"prompt": [%b1]}' % (b"1," * 4_000_000),
        b'{"prompt": [%b1]}' % (b"1," * 400_000),
        b'{"prompt": [%b[]]}' % (b"[]," * 2_500_000),
        b'{"messages": ["%b"]}' % (b"a" * 8_000_000),
    ],
    ids=["ids", "fewer ids", "lists", "text"],
)
def test_the_work_that_a_large_body_causes_is_bounded(body):
    tracemalloc.start()
    try:
        demand = estimate("/v1/completions", read_fields(body), {})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(demand.ids) == MOST_TOKENS and not demand.single and peak < 20 * 2**20


def test_a_body_with_endless_fields_is_not_read():
    fields = [b'"%d": 0' % number for number in range(100_000)]
    assert len(read_fields(b"{%b}" % b",".join(fields[:1000]))) == 1000
    assert read_fields(b"{%b}" % b",".join(fields)) == {}


def test_addresses():
    assert parse_address("https://[::1]:8/a/v1/", "--replica") == Address("https://[::1]:8/a")
    assert parse_address("http://a,events=tcp://a:1,replay=ipc:///b", "") == Address(
        "http://a", "tcp://a:1", "ipc:///b"
    )
    bad = ["", "a:8000", "ftp://a", "http://", "http://a:99999", "http://a?b", "http://me:secret@a", "http://a..b"]
    bad += [f"http://a,{extra}" for extra in ("http://b", "events=tcp://*:1", "events=tcp://a:0", "replay=tcp://a:1")]
    for text in bad:
        with pytest.raises(OptionError) as error:
            parse_address(text, "--replica")
        assert "secret" not in str(error.value)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("", "--replica"),
        ("--prefill URL", "--decode"),
        ("--replica URL --prefill URL --decode URL", "either"),
        ("--replica URL --health-timeout nan", "--health-timeout"),
    ],
)
def test_bad_flags_are_named(running, flags, named):
    command = [*KVELL, "route", "--port", "0", *flags.replace("URL", running[1].url).split()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1 and named in result.stderr and result.stderr.count("\n") == 1
