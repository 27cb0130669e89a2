"""One page as a file. docs/cache.md describes the format, which every later release must go on reading."""

from __future__ import annotations

import os
import stat
import struct
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from xxhash import xxh3_128

from kvell.cache.eviction import Stamp
from kvell.cache.keys import KEY_BYTES, Key, Label
from kvell.cache.tier import Bytes, DamagedPageError

MAGIC, VERSION = b"KVELLKV\n", 1
PARTIAL_SUFFIX = ".partial"
# Magic, version, depth, bytes of KV, bytes of tokens, key, parent. The KV, the tokens and a checksum of it all follow.
_HEADER = struct.Struct(f"<8sIIQQ{KEY_BYTES}s{KEY_BYTES}s")
_CHECKSUM_BYTES = 16
_MOST_TOKEN_BYTES = 1 << 22
_PIECE_BYTES = 1 << 22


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


def read(path: Path, key: Key, out: Bytes | None = None) -> Label:
    """Checks a file, and leaves its KV in `out` if given. Raises `OSError` or `DamagedPageError`."""
    # Without these flags, a pipe or a link in the file's place could block us or lead elsewhere.
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    try:
        return _read(descriptor, key, out)
    finally:
        os.close(descriptor)


def _read(descriptor: int, key: Key, out: Bytes | None) -> Label:
    status = os.fstat(descriptor)
    header = os.read(descriptor, _HEADER.size) if stat.S_ISREG(status.st_mode) else b""
    if not header.startswith(MAGIC):
        raise DamagedPageError("not a page file")
    _, version, depth, data_bytes, token_bytes, own_key, parent = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
    if version > VERSION:
        raise NewerFormatError(f"written in format {version}; this release reads up to {VERSION}")
    if status.st_size != _HEADER.size + data_bytes + token_bytes + _CHECKSUM_BYTES or token_bytes > _MOST_TOKEN_BYTES:
        raise DamagedPageError("wrong length")
    if own_key != key or (out is not None and out.nbytes != data_bytes):
        raise DamagedPageError("holds another page")

    checksum = xxh3_128(header)
    for start in range(0, data_bytes, _PIECE_BYTES):
        end = min(data_bytes, start + _PIECE_BYTES)
        piece = (np.empty(end - start, np.uint8) if out is None else out[start:end]).data
        checksum.update(piece[: os.readv(descriptor, [piece])])
    tokens = os.read(descriptor, token_bytes)
    checksum.update(tokens)
    if os.read(descriptor, _CHECKSUM_BYTES) != checksum.digest():
        raise DamagedPageError("wrong checksum")
    return Label(key, parent, depth, tokens)
