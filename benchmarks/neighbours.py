"""The longest pause of one stream, and the slowest /health, beside each costly request of `hostile.py`.

It exits with 1 if a pause passes the server's default target.
"""

import argparse
import http.client
import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise
from typing import Any

from hostile import requests
from server import Server

TARGET_SECONDS = 0.25
STAY_SECONDS = 6  # then the costly request's client leaves
AFTER_SECONDS = 1  # since cleaning up may be costly too


def call(port: int, key: str, path: str, body: bytes | None = None) -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=STAY_SECONDS)
    connection.request("POST" if body else "GET", path, body, {"Authorization": f"Bearer {key}"})
    return connection


def stream(port: int, started: threading.Event, done: threading.Event) -> float:
    """Its longest pause. Every token has an event, since it has logprobs."""
    body = {"prompt": "Once upon a time", "max_tokens": 4000, "ignore_eos": True, "logprobs": 0, "stream": True}
    times = []
    with closing(call(port, "calm", "/v1/completions", json.dumps(body).encode())) as connection:
        for line in connection.getresponse():
            if line.startswith(b"data:"):
                times.append(time.perf_counter())
                started.set()
            if done.is_set():
                return max(later - earlier for earlier, later in pairwise(times))
    raise RuntimeError("the stream ended too soon; use a larger model")


def health(port: int, done: threading.Event) -> float:
    slowest = 0.0
    while not done.wait(0.05):
        began = time.perf_counter()
        with closing(call(port, "calm", "/health")) as connection:
            connection.getresponse().read()
        slowest = max(slowest, time.perf_counter() - began)
    return slowest


def costly(port: int, body: bytes) -> str:
    leaving = time.monotonic() + STAY_SECONDS
    with closing(call(port, "costly", "/v1/completions", body)) as connection:
        try:
            response = connection.getresponse()
            while response.read1(2**16):
                if time.monotonic() > leaving:
                    return "left"
        except TimeoutError:
            return "left"
        return str(response.status)


def beside(port: int, fields: dict[str, Any], clients: int) -> tuple[float, float, str]:
    body = json.dumps({"prompt": "a", "max_tokens": 200, "stream": True} | fields, separators=(",", ":")).encode()
    started, done = threading.Event(), threading.Event()
    with ThreadPoolExecutor(2 + clients) as threads:
        pause, slowest = threads.submit(stream, port, started, done), threads.submit(health, port, done)
        started.wait()
        outcomes = {*threads.map(costly, [port] * clients, [body] * clients)}
        time.sleep(AFTER_SECONDS)
        done.set()
        return pause.result(), slowest.result(), ", ".join(sorted(outcomes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--clients", type=int, default=1, help="that send each costly request at once")
    parser.add_argument("--vocab-size", type=int, default=49_152)
    parser.add_argument("--long-prompt", type=int, default=7_900, help="tokens")
    options = parser.parse_args()
    command = f"{sys.executable} -m kvell serve {options.model} --port {{port}} --cache-dir {{dir}}"
    with Server(f"{command} --api-key calm --api-key costly", key="calm") as server:
        longest = 0.0
        print(f"{'':40}    pause  /health  outcome")
        for name, fields in ({"a plain request": {}} | requests(options.vocab_size, options.long_prompt)).items():
            pause, slowest, outcomes = beside(server.port, fields, options.clients)
            print(f"{name:40} {pause * 1000:5.0f} ms {slowest * 1000:5.0f} ms  {outcomes}", flush=True)
            longest = max(longest, pause)
    sys.exit(longest > TARGET_SECONDS)


if __name__ == "__main__":
    main()
