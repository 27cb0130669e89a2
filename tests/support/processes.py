"""The processes below one, as Linux shows them."""

import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def workers(pid, level):
    """The live descendants at a level: 1 has the vocabulary, 2 a compiled constraint, 3 follows a request."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if b"kvell.sampling.matcher" in (folder / "cmdline").read_bytes():
                found[int(folder.name)] = int((folder / "stat").read_text().rpartition(")")[2].split()[1])
    parents = [pid]
    for _ in range(level):
        parents = [child for child, parent in found.items() if parent in parents]
    return parents


def eventually(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result
