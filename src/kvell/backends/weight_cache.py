"""Packed weights on disk, which a later start maps instead of packing again. Nothing depends on their being there.

A file is the bytes of a decoder's arena, then a JSON record, its length and checksum, and `_MAGIC`. The record comes
last so that the weights start on a huge page. A file is never changed once it has its name, since servers map it.
"""

from __future__ import annotations

import errno
import fcntl
import json
import logging
import mmap
import os
import re
import shutil
import struct
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64

from kvell.backends.base import Progress, unwatched
from kvell.program.identity import supersedes

logger = logging.getLogger("kvell")

Bytes = NDArray[np.uint8]

_MAGIC = b"kvellw\x00\x01"  # the last byte is the version
_TAIL = struct.Struct("<Q8s8s")
_FILE_NAME = re.compile(r"[0-9a-f]{48}(\.packed|\.\w+\.partial)")
_PIECE = 32 << 20  # bytes under one checksum, so that all cores can check them
_LONGEST_RECORD = 1 << 24
_LEFT_FREE = 1 << 30  # of the disk
_POPULATE_READ = 22  # Linux's advice to read a mapping in, which fails where touching it would kill the process

_in_use: WeakValueDictionary[str, Bytes] = WeakValueDictionary()  # by key


class DamagedWeightsError(Exception):
    pass


class Packed(NamedTuple):
    data: Bytes
    fingerprint: str


class Listing(NamedTuple):
    path: Path
    size: int  # bytes
    last_used: float  # seconds since 1970


class WeightCache:
    def __init__(self, cache_dir: Path, capacity: int = 0, about: Mapping[str, str] | None = None) -> None:
        """`about` is kept with what is saved, for listings."""
        self.root, self._capacity, self._about = cache_dir / "weights", capacity, dict(about or {})

    def load(self, key: str, threads: int) -> Packed | None:
        path = self._path(key)
        try:
            packed = _read(path, threads)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, DamagedWeightsError) as error:
            logger.warning("Cannot use %s (%s), so the weights are packed again.", path, _reason(error))
            with suppress(OSError):
                path.unlink()
            return None
        with suppress(OSError):
            os.utime(path)
            self._make_room(path, len(packed.data))
        _in_use.setdefault(key, packed.data)
        return packed

    def save(self, key: str, pieces: Sequence[Bytes], fingerprint: str, progress: Progress = unwatched) -> bool:
        """Whether they are there now."""
        size = sum(map(len, pieces))
        try:
            if size > self._capacity:
                raise OSError(errno.EFBIG, f"their {size:,} bytes are more than --weight-cache")
            self.root.parent.mkdir(0o700, parents=True, exist_ok=True)
            self.root.mkdir(0o700, exist_ok=True)
            if not self._path(key).exists():  # else another server was quicker, and both will share its file
                self._write(key, pieces, {"key": key, "fingerprint": fingerprint, "about": self._about}, progress)
        except OSError as error:
            message = "The packed weights are not kept in %s (%s), so the next start packs them again."
            logger.warning(message, self.root, _reason(error))
            return False
        return True

    def files(self) -> list[Listing]:
        """Least recently used first. Those that are being written are among them."""
        found = []
        for path in self.root.iterdir() if self.root.is_dir() else ():
            with suppress(FileNotFoundError):
                if _FILE_NAME.fullmatch(path.name) and not path.is_dir():
                    found.append(Listing(path, (status := path.lstat()).st_size, status.st_mtime))
        return sorted(found, key=lambda file: file.last_used)

    def check(self, threads: int) -> Iterator[tuple[Path, str | None]]:
        """Each whole file, and its fault if it has one."""
        for path in (file.path for file in self.files() if file.path.suffix == ".packed"):
            try:
                _read(path, threads)
            except FileNotFoundError:  # evicted meanwhile
                continue
            except (OSError, DamagedWeightsError) as error:
                yield path, _reason(error)
            else:
                yield path, None

    def _path(self, key: str) -> Path:
        return self.root / f"{key}.packed"

    def _write(self, key: str, pieces: Sequence[Bytes], record: dict[str, object], progress: Progress) -> None:
        descriptor, name = tempfile.mkstemp(".partial", f"{key}.", self.root)
        with ExitStack() as cleanup, os.fdopen(descriptor, "wb") as file:
            cleanup.callback(Path(name).unlink, missing_ok=True)
            fcntl.flock(file, fcntl.LOCK_EX)  # tells it from what a dead writer has left
            file.truncate(size := sum(map(len, pieces)))  # so that other writers count it in full
            if not self._make_room(Path(name), size):
                raise OSError(errno.EBUSY, "other servers are filling --weight-cache")
            if shutil.disk_usage(self.root).free - size < _LEFT_FREE:
                raise OSError(errno.ENOSPC, "they would leave under 1 GiB of its disk free")
            checksums: list[str] = []
            for parts in _regrouped(pieces):
                progress(len(checksums) * _PIECE, size)
                checksums.append(_checksum(parts).hex())
                file.writelines(part.data for part in parts)
            text = json.dumps(record | {"checksums": checksums}).encode()
            file.write(text + _TAIL.pack(len(text), _checksum([text]), _MAGIC))
            file.flush()  # no fsync: after a power cut, the checksums tell
            os.fchmod(file.fileno(), 0o400)
            try:
                os.link(name, self._path(key))  # of two writers the first wins, so that both map one file
            except OSError:
                if not self._path(key).exists():  # some file systems have no links
                    Path(name).rename(self._path(key))

    def _make_room(self, own: Path, size: int) -> bool:
        """Removes what is of no more use, and then the least recently used. Whether `own` is within the cap now."""
        kept, room = [], self._capacity - size
        for file in self.files():
            partial = file.path.suffix == ".partial"
            if file.path == own:
                continue
            if partial and _is_locked(file.path):
                room -= file.size
            elif partial or supersedes(own.name, file.path.name):
                file.path.unlink(missing_ok=True)
            else:
                kept.append(file)
        if room < 0:  # no eviction would make it fit
            return False
        while sum(file.size for file in kept) > room:
            kept.pop(0).path.unlink(missing_ok=True)
        return True


def mapped_bytes() -> int:
    """Of this process's weights. The system counts them as available, since it could read them again."""
    return sum(map(len, _in_use.values()))


def _read(path: Path, threads: int) -> Packed:
    """Maps a file and checks every byte. Raises `OSError` or `DamagedWeightsError`."""
    with _open(path) as file:
        record, size = _read_record(file)
        match record:
            case {"key": path.stem, "fingerprint": str(fingerprint), "checksums": list(checksums)} if size:
                mapping = mmap.mmap(file.fileno(), size, prot=mmap.PROT_READ)
            case _:
                raise DamagedWeightsError("it holds other weights")
    with suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    data = np.frombuffer(mapping, np.uint8)

    def checksum(start: int) -> str:
        try:
            if sys.platform == "linux":
                mapping.madvise(_POPULATE_READ, start, _PIECE)
        except OSError as error:
            if error.errno != errno.EINVAL:  # older kernels lack it
                raise
        return _checksum([data[start : start + _PIECE]]).hex()

    with ThreadPoolExecutor(threads) as pool:
        if [*pool.map(checksum, range(0, size, _PIECE))] != checksums:
            raise DamagedWeightsError("it does not match its checksums")
    return Packed(data, fingerprint)


def about(path: Path) -> dict[str, str]:
    with suppress(OSError, DamagedWeightsError), _open(path) as file:
        match _read_record(file)[0]:
            case {"about": dict(facts)}:
                return {name: str(value) for name, value in facts.items()}
    return {}


def _open(path: Path) -> BinaryIO:
    return os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb")  # a pipe of that name must not hold up a start


def _read_record(file: BinaryIO) -> tuple[object, int]:
    """And the size of the weights."""
    end = os.fstat(file.fileno()).st_size - _TAIL.size
    if end >= 0:
        length, checksum, magic = _TAIL.unpack(os.pread(file.fileno(), _TAIL.size, end))
        if magic == _MAGIC and length <= min(end, _LONGEST_RECORD):
            text = os.pread(file.fileno(), length, end - length)
            with suppress(ValueError, RecursionError):
                if _checksum([text]) == checksum:
                    return json.loads(text), end - length
    raise DamagedWeightsError("its end is damaged or cut off")


def _regrouped(pieces: Sequence[Bytes]) -> Iterator[list[Bytes]]:
    """The same bytes, as runs of `_PIECE`."""
    parts, room = list[Bytes](), _PIECE
    for piece in pieces:
        while len(piece):
            parts.append(piece[:room])
            piece, room = piece[room:], room - len(parts[-1])
            if not room:
                yield parts
                parts, room = [], _PIECE
    if parts:
        yield parts


def _checksum(parts: Iterable[Bytes | bytes]) -> bytes:
    state = xxh3_64()
    for part in parts:
        state.update(memoryview(part))  # type: ignore[arg-type]
    return state.digest()


def _is_locked(path: Path) -> bool:
    try:
        with _open(path) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
