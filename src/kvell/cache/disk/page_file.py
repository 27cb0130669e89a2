"""One page as a file. docs/cache.md describes the format, which every later release must go on reading."""

from __future__ import annotations

import os
import stat
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128

from kvell.cache.eviction import Stamp
from kvell.cache.keys import KEY_BYTES, Key, Label, page_key
from kvell.cache.tier import Bytes, DamagedPageError

MAGIC, VERSION = b"KVELLKV\n", 1
PARTIAL_SUFFIX = ".partial"
_HEADER = struct.Struct(f"<8sIIQQ{KEY_BYTES}s{KEY_BYTES}s")
_CHECKSUM_BYTES = 16
_MOST_TOKEN_BYTES = 1 << 22
_PIECE_BYTES = 1 << 22


class _Header(NamedTuple):
    """The KV, the tokens and a checksum of it all follow."""

    magic: bytes
    version: int
    depth: int
    data_bytes: int
    token_bytes: int
    key: Key
    parent: Key


class NewerFormatError(DamagedPageError):
    """A later release wrote the file. It is a miss here, and is left for that release."""


def file_size(label: Label, data: Bytes) -> int:
    return _HEADER.size + data.nbytes + len(label.tokens) + _CHECKSUM_BYTES


def write(path: Path, label: Label, stamp: Stamp, data: Bytes) -> None:
    """The file appears whole or not at all. It is not synced: after a power cut, the checksum tells."""
    header = _HEADER.pack(MAGIC, VERSION, label.depth, data.nbytes, len(label.tokens), label.key, label.parent)
    checksum = xxh3_128()
    descriptor, partial = tempfile.mkstemp(PARTIAL_SUFFIX, f"{path.stem}.", path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            for part in (header, data.data, label.tokens):
                checksum.update(part)
                file.write(part)
            file.write(checksum.digest())
        os.utime(partial, ns=(stamp, stamp))
        Path(partial).replace(path)
    except OSError:
        with suppress(OSError):
            Path(partial).unlink()
        raise


def read(path: Path, key: Key, out: Bytes | None = None) -> None:
    """Checks a file, and leaves its KV in `out` if given. Raises `OSError` or `DamagedPageError`."""
    with _open(path, key) as (descriptor, header):
        if out is not None and out.nbytes != header.data_bytes:
            raise DamagedPageError("holds another page")
        checksum = xxh3_128(_HEADER.pack(*header))
        for start in range(0, header.data_bytes, _PIECE_BYTES):
            end = min(header.data_bytes, start + _PIECE_BYTES)
            piece = (np.empty(end - start, np.uint8) if out is None else out[start:end]).data
            checksum.update(piece[: os.readv(descriptor, [piece])])
        checksum.update(os.read(descriptor, header.token_bytes))
        if os.read(descriptor, _CHECKSUM_BYTES) != checksum.digest():
            raise DamagedPageError("wrong checksum")


def read_label(path: Path, key: Key) -> Label:
    """Does not read the KV. The key, being their hash, vouches for the parent and the tokens."""
    with _open(path, key) as (descriptor, header):
        tokens = os.pread(descriptor, header.token_bytes, _HEADER.size + header.data_bytes)
    if page_key(header.parent, tokens) != key:
        raise DamagedPageError("wrong tokens")
    return Label(key, header.parent, header.depth, tokens)


@contextmanager
def _open(path: Path, key: Key) -> Iterator[tuple[int, _Header]]:
    # Without these flags, a pipe or a link in the file's place could block us or lead elsewhere.
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    try:
        status = os.fstat(descriptor)
        opening = os.read(descriptor, _HEADER.size) if stat.S_ISREG(status.st_mode) else b""
        header = _Header(*_HEADER.unpack(opening.ljust(_HEADER.size, b"\0")))
        if header.magic != MAGIC:
            raise DamagedPageError("not a page file")
        if header.version > VERSION:
            raise NewerFormatError(f"written in format {header.version}; this release reads up to {VERSION}")
        size = _HEADER.size + header.data_bytes + header.token_bytes + _CHECKSUM_BYTES
        if status.st_size != size or header.token_bytes > _MOST_TOKEN_BYTES:
            raise DamagedPageError("wrong length")
        if header.key != key:
            raise DamagedPageError("holds another page")
        yield descriptor, header
    finally:
        os.close(descriptor)
