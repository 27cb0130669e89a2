"""A real `kvell route` process, requests to send through it, and stand-ins for replicas that misbehave on cue."""

import json
import random
import re
import signal
import socket
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import numpy as np

from tests.support.server import KVELL, Server


class Router(Server):
    def __init__(self, *flags, env=None, command="route"):
        super().__init__(env=env)
        self._command = [*KVELL, command, "--port", "0", *flags]

    def start(self):
        with suppress(httpx.HTTPStatusError):  # it has no replica yet
            super().start()

    def connect(self):
        return socket.create_connection(("127.0.0.1", int(self.url.rpartition(":")[2])), timeout=60)

    def count(self, name, about=""):
        """The sum of one of the router's metrics, over the label sets that hold the value `about`."""
        lines = re.findall(rf"^kvell:router_{name}[ {{].*", self.http.get("/metrics").text, re.MULTILINE)
        return sum(float(line.split()[-1]) for line in lines if not about or f'"{about}"' in line)


def over(*replicas, flags=()):
    return Router(*(part for replica in replicas for part in ("--replica", replica.url)), *flags)


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def blocks(router, count):
    until(lambda: router.count("index_blocks") == count)


def restart(server, how=signal.SIGTERM):
    """On the same port, and with the same cache folder."""
    server._command += ["--port", server.url.rpartition(":")[2]]
    server.stop(how)
    server.start()


@contextmanager
def paused(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


def prompt(seed, length=200):
    return random.Random(seed).choices(range(3, 320), k=length)


class Answer:
    def __init__(self, response):
        assert response.status_code == 200, response.text
        # Logprobs are float32. vllm-router writes them out again, at times with another 17th digit.
        body, self.replica = response.json(parse_float=np.float32), response.headers.get("x-kvell-replica")
        self.bits = [(choice.get("text"), choice.get("message"), choice["logprobs"]) for choice in body["choices"]]
        details = body["usage"]["prompt_tokens_details"]
        self.cached, self.by_tier = details["cached_tokens"], details["cached_by_tier"]


def ask(server, tokens, headers=None, **fields):
    body = {"prompt": tokens, "max_tokens": 6, "temperature": 0, "logprobs": 1, "ignore_eos": True, **fields}
    return Answer(server.http.post("/v1/completions", json=body, headers=headers))


def chat(server, messages, headers=None, **fields):
    body = {"messages": messages, "max_tokens": 6, "temperature": 0, "logprobs": True, "ignore_eos": True, **fields}
    return Answer(server.http.post("/v1/chat/completions", json=body, headers=headers))


class Stub(ThreadingHTTPServer):
    """Passes health checks as vLLM does. `behave` gets every other request, which `seen` also keeps."""

    def __init__(self, behave=lambda request: request.reply({})):
        super().__init__(("127.0.0.1", 0), _Request)
        self.behave, self.seen, self.pages = behave, [], {"/health": b"", "/metrics": b""}
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        pass

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Request(BaseHTTPRequestHandler):
    def handle_any(self):
        self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
        if self.path in self.server.pages:
            self.reply(self.server.pages[self.path])
        else:
            self.server.seen.append(self)
            self.server.behave(self)

    do_GET = do_POST = do_DELETE = handle_any

    def reply(self, body, status=200, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.begin(status, **{"content-type": "application/json", "content-length": len(data), **headers})
        self.wfile.write(data)

    def begin(self, status=200, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def break_off(self, data, kind="text/event-stream"):
        self.begin(**{"content-type": kind, "content-length": len(data) + 1})
        self.wfile.write(data)

    def log_message(self, *_):
        pass


class Tripwire(Stub):
    """Stands before a prefill server. When `armed` with a signal, it sends that between the two legs of a hand-over."""

    def __init__(self, server):
        super().__init__(self._forward)
        self._server, self.armed = server, None

    def _forward(self, request):
        answer = self._server.http.request(request.command, request.path, content=request.body)
        if self.armed and request.command == "POST":
            self._server.process.send_signal(self.armed)
            self.armed = None
        request.reply(answer.content, answer.status_code)
