"""Reads a Kvell server's /kv/snapshot: a msgpack map, then batches of events, each wrapped as a msgpack bin."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated

import aiohttp
import msgspec

MOST_BATCH_BYTES = 256 * 2**20
_MOST_HEADER_BYTES = 1024
_LENGTH_BYTES = {b"\xc4": 1, b"\xc5": 2, b"\xc6": 4}  # by the marker of a bin


class Header(msgspec.Struct):
    epoch: str
    seq: Annotated[int, msgspec.Meta(ge=0)]  # the first published batch that the snapshot does not cover


async def read_header(stream: aiohttp.StreamReader) -> Header:
    """A map does not state its size in bytes, so it is read until it is whole."""
    data = b""
    while len(data) < _MOST_HEADER_BYTES:
        data += await stream.readexactly(1)
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.msgpack.decode(data, type=Header)
    raise ValueError("the snapshot has no header")


async def read_batches(stream: aiohttp.StreamReader) -> AsyncIterator[bytes]:
    while marker := await stream.read(1):
        if marker not in _LENGTH_BYTES:
            raise ValueError("the snapshot is damaged")
        size = int.from_bytes(await stream.readexactly(_LENGTH_BYTES[marker]), "big")
        if size > MOST_BATCH_BYTES:
            raise ValueError(f"the snapshot has a batch of {size} bytes")
        yield await stream.readexactly(size)
