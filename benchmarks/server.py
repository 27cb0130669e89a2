"""Start an OpenAI-compatible server on loopback and talk to it. Standard library only."""

import http.client
import json
import os
import shlex
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

Json = dict[str, Any]
PATIENCE = 1800  # seconds; a large model on a small CPU is silent for minutes over a long prompt


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class Server:
    """A server process. In its command, {port} is a free port and {dir} a folder that outlives restarts."""

    def __init__(self, command: str, key: str | None = None) -> None:
        if "{port}" not in command:
            raise SystemExit(f"put {{port}} where this command takes its port: {command}")
        self.port = free_port()
        self._headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        self._scratch = tempfile.TemporaryDirectory()
        self._log, state = Path(self._scratch.name, "log"), Path(self._scratch.name, "state")
        state.mkdir()
        self._words = shlex.split(command.replace("{port}", str(self.port)).replace("{dir}", str(state)))

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._scratch.cleanup()

    def start(self) -> None:
        began = time.perf_counter()
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                self._words, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        try:
            while not self._healthy():
                if self._process.poll() is not None or time.perf_counter() - began > PATIENCE:
                    raise RuntimeError(f"the server did not come up: {self._log.read_text(errors='replace')[-600:]}")
                time.sleep(0.05)
            self.startup_seconds = time.perf_counter() - began
            with self._open("/v1/models") as response:
                self._model = json.load(response)["data"][0]["id"]
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        """End the server, then any children that it left."""
        with suppress(subprocess.TimeoutExpired):
            self._process.terminate()
            self._process.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def restart(self) -> None:
        self.stop()
        self.start()

    def complete(self, prompt: list[int] | str, **options: object) -> Any:
        with self._post(prompt=prompt, **options) as response:
            return json.load(response)

    def stream(self, prompt: list[int] | str, tokens: int, **fields: object) -> Generator[Json, None, None]:
        """The events of a greedy completion of exactly so many tokens."""
        options = {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        with self._post(prompt=prompt, max_tokens=tokens, **options, **fields) as response:
            for line in response:
                if line.startswith(b"data:"):
                    if line[5:].strip() == b"[DONE]":
                        return
                    yield json.loads(line[5:])
        raise RuntimeError("the stream ended without [DONE]")

    def metric(self, name: str) -> float:
        """The sum of a Prometheus metric over its label sets."""
        with self._open("/metrics") as response:
            return sum(float(line.split()[-1]) for line in response if line.startswith(f"{name}{{".encode()))

    def resident_bytes(self) -> int:
        return int(Path(f"/proc/{self._process.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    def _healthy(self) -> bool:
        with suppress(OSError, RuntimeError, http.client.HTTPException), self._open("/health"):
            return True
        return False

    def _post(self, **body: object) -> AbstractContextManager[http.client.HTTPResponse]:
        return self._open("/v1/completions", json.dumps({"model": self._model, "temperature": 0, **body}).encode())

    @contextmanager
    def _open(self, path: str, body: bytes | None = None) -> Iterator[http.client.HTTPResponse]:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)) as connection:
            connection.request("POST" if body else "GET", path, body, self._headers)
            with connection.getresponse() as response:
                if response.status != 200:
                    raise RuntimeError(f"{path} answered {response.status}: {response.read(300)!r}")
                yield response
