"""A real `kvell serve` process on a free port."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

from tests.support.models import SMALL_MODEL

KVELL = [os.environ["KVELL_COMMAND"]] if "KVELL_COMMAND" in os.environ else [sys.executable, "-m", "kvell"]


class Server:
    def __init__(self, *flags, model=SMALL_MODEL, env=None, launcher=()):
        self._folder = tempfile.TemporaryDirectory()
        self.cache_dir = Path(self._folder.name, "cache")
        self._log = Path(self._folder.name, "log")
        self._command = [*launcher, *KVELL, "serve", model, "--port", "0", "--cache-dir", self.cache_dir, *flags]
        self._env = os.environ | (env or {})

    def start(self):
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                self._command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=self._env
            )
        deadline = time.monotonic() + 600
        while not (found := re.search(r"at (http://\S+)/v1", self.log())):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.process.kill()
                raise RuntimeError(f"the server did not start: {self.log()}")
            time.sleep(0.02)
        self.url = found[1]
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        self.http.get("/health").raise_for_status()

    def stop(self, how=signal.SIGTERM):
        self.http.close()
        self.process.send_signal(how)
        try:
            self.process.wait(30)
        finally:
            self.process.kill()

    def log(self):
        return self._log.read_text(errors="replace")

    def metric(self, name):
        """The sum of a metric over its label sets."""
        lines = [line for line in self.http.get("/metrics").text.splitlines() if re.match(rf"{name}[ {{]", line)]
        assert lines, f"/metrics has no {name}"
        return sum(float(line.split()[-1]) for line in lines)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self._folder.cleanup()
