"""Where the disk tier's files lie. Nothing here touches a file whose name we would not have given it."""

from __future__ import annotations

import errno
import fcntl
import json
import os
import re
import struct
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import NamedTuple

from platformdirs import user_cache_path
from xxhash import xxh3_64_digest

from kvell.cache.disk.page_file import PARTIAL_SUFFIX
from kvell.cache.keys import KEY_BYTES, SPACE_BYTES, Key, Space, space_of

_SPACE_NAME = re.compile(f"[0-9a-f]{{{2 * SPACE_BYTES}}}")
_FILE_NAME = re.compile(rf"[0-9a-f]{{{2 * (KEY_BYTES - SPACE_BYTES)}}}(\.kv|\.\w+{re.escape(PARTIAL_SUFFIX)})")
_LEDGER = struct.Struct("<qqq")
_LEDGER_NAME = "kvell-ledger"
_DAY_SECONDS = 86400
LOCK_SECONDS = 2  # the longest wait for another process, which holds the ledger's lock for one page or one scan
_BRIEF_SECONDS = 0.02  # the wait while that lock seems stuck
_POLL_SECONDS = 0.001


def default_cache_dir() -> Path:
    return Path(os.environ.get("KVELL_CACHE_DIR") or user_cache_path("kvell"))


class Entry(NamedTuple):
    """A page file, or what is left of one whose writer died."""

    path: str
    status: os.stat_result

    @property
    def partial(self) -> bool:
        return self.path.endswith(PARTIAL_SUFFIX)


def key_of(path: str) -> Key:
    file = Path(path)
    return bytes.fromhex(file.parent.name + file.stem)


@dataclass
class Ledger:
    """What the servers on a folder must agree on. It is only a hint: a scan corrects `used`."""

    used: int = -1  # bytes; -1 if unknown
    day: int = 0  # since 1970, in UTC
    written: int = 0  # bytes, on that day


class Folder:
    def __init__(self, cache_dir: str | os.PathLike[str] | None) -> None:
        self.cache_dir = Path(cache_dir or default_cache_dir()).expanduser().absolute()
        self.root = self.cache_dir / "pages"
        self._lock_stuck = False

    def path(self, key: Key) -> Path:
        return self.root / space_of(key).hex() / f"{key[SPACE_BYTES:].hex()}.kv"

    def create(self) -> None:
        self.cache_dir.mkdir(0o700, parents=True, exist_ok=True)
        self.root.mkdir(0o700, exist_ok=True)

    def create_space(self, space: Space, about: Mapping[str, str]) -> None:
        path = self._about_path(space)
        if not os.path.lexists(path):
            path.parent.mkdir(0o700, exist_ok=True)
            path.touch(0o600)
            path.write_text(json.dumps(about))

    def about(self, space: Space) -> dict[str, str]:
        with suppress(OSError, ValueError, RecursionError):
            if isinstance(about := json.loads(self._about_path(space).read_bytes()), dict):
                return {name: str(value) for name, value in about.items()}
        return {}

    def spaces(self) -> list[Space]:
        folders = [entry for entry in _listing(self.root) if entry.is_dir(follow_symlinks=False)]
        return sorted(bytes.fromhex(entry.name) for entry in folders if _SPACE_NAME.fullmatch(entry.name))

    def entries(self, space: Space) -> Iterator[Entry]:
        for entry in _listing(self.root / space.hex()):
            with suppress(FileNotFoundError):
                if _FILE_NAME.fullmatch(entry.name) and not entry.is_dir(follow_symlinks=False):
                    yield Entry(entry.path, entry.stat(follow_symlinks=False))

    def holds_pages(self, space: Space) -> bool:
        """True as well if its folder can be reached but not listed, since pages are opened by name."""
        try:
            return any(not entry.partial for entry in self.entries(space))
        except OSError:
            return os.path.lexists(self._about_path(space))

    def remove_space(self, space: Space) -> tuple[int, int]:
        """Returns the pages and the bytes that were removed."""
        pages = size = 0
        with self.ledger() as ledger:
            for entry in self.entries(space):
                Path(entry.path).unlink(missing_ok=True)
                pages, size = pages + (not entry.partial), size + entry.status.st_size
            ledger.used = max(-1, ledger.used - size)
            self._about_path(space).unlink(missing_ok=True)
            with suppress(OSError):  # it holds somebody else's files
                self._about_path(space).parent.rmdir()
        return pages, size

    @contextmanager
    def ledger(self) -> Iterator[Ledger]:
        """Locks out other processes, or raises `TimeoutError`, and saves the changes.

        The system frees the lock of a process that dies, but not that of one which is stopped.
        """
        descriptor = os.open(self.root / _LEDGER_NAME, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            self._lock(descriptor)
            ledger = _parse_ledger(os.pread(descriptor, _LEDGER.size + 8, 0))
            yield ledger
            record = _LEDGER.pack(*astuple(ledger))
            os.pwrite(descriptor, record + xxh3_64_digest(record), 0)
        finally:
            with suppress(OSError):  # closing is not enough: a child forked meanwhile would keep the lock
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)

    def read_ledger(self) -> Ledger:
        try:
            with (self.root / _LEDGER_NAME).open("rb") as file:
                return _parse_ledger(file.read(_LEDGER.size + 8))
        except OSError:
            return Ledger()

    def _lock(self, descriptor: int) -> None:
        """Only the first to meet a stuck lock waits long, so that the waits of those behind it do not add up."""
        deadline = time.monotonic() + (_BRIEF_SECONDS if self._lock_stuck else LOCK_SECONDS)
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._lock_stuck = False
                return
            if time.monotonic() > deadline:
                self._lock_stuck = True
                raise TimeoutError(errno.ETIMEDOUT, f"another process holds the lock on pages/{_LEDGER_NAME}")
            time.sleep(_POLL_SECONDS)

    def _about_path(self, space: Space) -> Path:
        return self.root / space.hex() / "about.json"


def _parse_ledger(data: bytes) -> Ledger:
    record, checksum = data[: _LEDGER.size], data[_LEDGER.size :]
    ledger = Ledger(*_LEDGER.unpack(record)) if checksum == xxh3_64_digest(record) else Ledger()
    today = int(time.time() // _DAY_SECONDS)
    return ledger if ledger.day == today else Ledger(ledger.used, today)


def _listing(folder: Path) -> Iterator[os.DirEntry[str]]:
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        yield from entries
