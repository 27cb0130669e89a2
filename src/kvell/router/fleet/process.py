"""One server, as a child process of a Ray Serve replica."""

from __future__ import annotations

import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from kvell.errors import KvellError

STOP_SECONDS = 30  # a server takes up to 20 to write its last pages


@dataclass(frozen=True)
class Launch:
    """How to start a server: Python's arguments, and variables, which other users cannot read."""

    arguments: Sequence[str]
    variables: Mapping[str, str] = field(repr=False)


class ServerProcess:
    """The engine has its own process, so that Ray's threads never hold up a step."""

    def __init__(self, launch: Launch, host: str) -> None:
        self._process = subprocess.Popen(
            [sys.executable, *launch.arguments],
            env={**os.environ, **launch.variables, "KVELL_HOST": host, "KVELL_PORT": "0"},
            stdin=subprocess.PIPE,  # see `stop_with_parent`
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
        assert self._process.stderr
        last = ""
        for line in self._process.stderr:
            _log([line])
            if found := re.search(r"^Serving .* at (http://\S+)/v1$", line):
                self.url = found[1]
                break
            last = line.strip() or last
        else:
            cause = last.removeprefix("kvell: ") or f"It ended with status {self._process.wait()}."
            raise KvellError(f"A replica did not start: {cause}")
        threading.Thread(target=_log, args=(self._process.stderr,), daemon=True).start()

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def stop(self) -> None:
        self._process.terminate()
        try:
            self._process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()


def stop_with_parent() -> None:
    """For the child to call. Its input closes however its parent dies, SIGKILL included."""

    def watch() -> None:
        while os.read(0, 1):
            pass
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


def _log(lines: Iterable[str]) -> None:
    for line in lines:
        print(line, end="", file=sys.stderr, flush=True)
