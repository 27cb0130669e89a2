"""No request hurts another. How long the others pause is measured by benchmarks/neighbours.py."""

import json
import os
import select
import signal
import socket
import sys
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest

from benchmarks.hostile import ENDLESS_REGEX, requests
from tests.support.models import write_tiny_model
from tests.support.processes import eventually, needs_proc, workers
from tests.support.server import Server

pytestmark = needs_proc

CONTEXT = 131_072
VOCAB = 49_152
HOSTILE = requests(VOCAB, 120_000)
CALM = {"prompt": "a", "max_tokens": 40, "ignore_eos": True, "temperature": 0}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5}
REPLY = {"role": "assistant", "content": "Yes?"}
# A test cannot wait for the real interval.
PATCHED = """import sys, kvell.cli, kvell.server.answer
kvell.server.answer.PING_SECONDS = 0.05
sys.argv[1:] = sys.argv[sys.argv.index("serve"):]
kvell.cli.main()"""
SLOW_TEMPLATE = (  # quadratic, as real ones are
    "{% for a in messages %}{% for b in messages %}{% if a.role == b.name %}{% endif %}{% endfor %}"
    "{{ a.content }}{{ '-' * 1000 if messages[99] else '' }}{% endfor %}"
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_tiny_model(tmp_path_factory.mktemp("long"), max_position_embeddings=CONTEXT, vocab_size=VOCAB)
    (folder / "chat_template.jinja").write_text(SLOW_TEMPLATE)
    flags = "--api-key", "calm", "--api-key", "costly", "--max-model-len", str(CONTEXT), "--served-model-name", "tiny"
    with Server(*flags, model=folder, launcher=(sys.executable, "-c", PATCHED)) as running:
        running.http.headers["authorization"] = "Bearer calm"
        running.wanted = running.http.post("/v1/completions", json=CALM).json()["choices"]
        yield running
        assert "Traceback" not in running.log()


@contextmanager
def sent(server, path, body, key="costly"):
    """A request whose answer is not read, and whose client leaves at the end."""
    data = json.dumps(body, separators=(",", ":")).encode()
    head = (
        f"POST {path} HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {key}\r\ncontent-length: {len(data)}\r\n\r\n"
    )
    with closing(socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=120)) as connection:
        connection.sendall(head.encode() + data)
        yield connection


def assert_others_are_served(server):
    assert server.http.get("/health").status_code == 200
    assert server.http.post("/v1/completions", json=CALM).json()["choices"] == server.wanted
    assert server.http.post("/v1/chat/completions", json=CHAT | {"guided_choice": ["y"]}).status_code == 200


def memory(server, field):
    lines = Path(f"/proc/{server.process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


@pytest.mark.parametrize("name", [name for name in HOSTILE if "chained" in name])
def test_a_deep_constraint_is_refused_by_its_depth(server, name):
    answer = server.http.post("/v1/completions", json=CALM | HOSTILE[name] | {"stream": True})
    assert answer.status_code == 400 and "more than 512 times" in answer.text
    assert_others_are_served(server)


@pytest.mark.parametrize("name", ["2,001 choices", "510 optional properties"])
def test_a_wide_constraint_works(server, name):
    digits = {str(token): -5 for token in range(18, 28)}
    body = HOSTILE[name] | {"prompt": "a", "max_tokens": 60, "n": 4, "seed": 1, "logit_bias": digits}
    texts = [choice["text"] for choice in server.http.post("/v1/completions", json=body).json()["choices"]]
    assert all(text in body["guided_choice"] if "guided_choice" in body else text.startswith("{") for text in texts)
    assert max(map(len, texts)) > 20


@pytest.mark.parametrize("name", [name for name in HOSTILE if "1,024 choices" in name or "n 16" in name])
def test_others_are_served_beside_many_choices_which_share_what_they_can(server, name):
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # forgets the peak so far
    before, body = memory(server, "VmHWM"), {"prompt": "a", "max_tokens": 2000, "logit_bias": {"2": -100}}
    with sent(server, "/v1/completions", body | HOSTILE[name] | {"ignore_eos": True, "stream": True}) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
        assert_others_are_served(server)
    eventually(lambda: not server.metric("vllm:num_requests_running") and not workers(server.process.pid, 3))
    assert memory(server, "VmHWM") - before < 300 * 2**20


def test_a_stream_goes_on_while_another_tenants_masks_never_come(server):
    body = CALM | HOSTILE["an ambiguous grammar, n 16"] | {"max_tokens": 2000, "stream": True, "logit_bias": {2: -100}}
    with sent(server, "/v1/completions", body):
        (follower,) = eventually(lambda: workers(server.process.pid, 3))
        os.kill(follower, signal.SIGSTOP)
        assert_others_are_served(server)
        assert server.metric("vllm:num_requests_running")
    eventually(lambda: not workers(server.process.pid, 3))


def test_compiling_holds_up_nobody_and_stops_when_the_clients_leave(server):
    assert_others_are_served(server)
    kept = set(workers(server.process.pid, 2))
    with ExitStack() as clients:
        for _ in range(8):  # more than asyncio's own pool has threads here, and of the same tenant
            clients.enter_context(sent(server, "/v1/completions", CALM | {"guided_regex": ENDLESS_REGEX}, "calm"))
        compiling = eventually(lambda: len(new := set(workers(server.process.pid, 2)) - kept) == 8 and new)
        for pid in compiling:  # so that no time limit can be what ends them
            os.kill(pid, signal.SIGSTOP)
        assert_others_are_served(server)
    eventually(lambda: set(workers(server.process.pid, 2)) == kept)


def test_rendering_holds_up_nobody_and_stops_when_the_clients_leave(server):
    def busy_threads():
        def clocks():
            stats = {path: path.read_text().split() for path in Path(f"/proc/{server.process.pid}/task").glob("*/stat")}
            return {(path, *fields[13:15]) for path, fields in stats.items()}

        before = clocks()
        time.sleep(0.5)
        return len(clocks() - before)

    body = CHAT | {"messages": [*CHAT["messages"], REPLY] * 5000 + CHAT["messages"]}
    with ExitStack() as clients:
        connections = [clients.enter_context(sent(server, "/v1/chat/completions", body, "calm")) for _ in range(8)]
        eventually(lambda: busy_threads() >= 4)
        assert_others_are_served(server)
        assert not select.select(connections, [], [], 0)[0]
    eventually(lambda: not busy_threads())
    assert "chat template" not in server.log()  # which the time limit would have put there


@pytest.mark.parametrize(
    ("path", "ping"),
    [
        ("/v1/chat/completions", b": ping\n\n"),
        ("/v1/responses", b": ping\n\n"),
        ("/v1/messages", b'event: ping\ndata: {"type":"ping"}\n\n'),
    ],
)
def test_a_silent_stream_is_kept_alive(server, path, ping):
    turns = [*CHAT["messages"], REPLY] * 50 + CHAT["messages"]
    with sent(server, path, {"stream": True, "input" if "responses" in path else "messages": turns}) as connection:
        received = b""
        while received.count(ping) < 2:  # its prompt takes minutes
            received += (data := connection.recv(2**16))
            assert data and b"delta" not in data
