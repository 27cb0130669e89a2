"""One GGUF file's header: its metadata, and where its tensors lie. Every length is checked against the file's.

The gguf package's reader takes many seconds and half a gigabyte for a large vocabulary.
"""

from __future__ import annotations

import math
import os
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from kvell.errors import ModelError
from kvell.models.gguf.types import TYPES, tensor_at
from kvell.models.settings import FETCH_AGAIN, Settings, brief, refuse_lfs_pointer, unreadable
from kvell.models.views import Stored

MAGIC = b"GGUF"

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
# Limits far above any model's. The largest vocabularies take 16 MB, and under a million strings.
_LONGEST_HEADER, _MOST_STRINGS, _MOST_KEYS, _MOST_TENSORS, _MOST_DIMENSIONS = 1 << 28, 1 << 22, 1 << 16, 1 << 17, 4
_FIRST_READ = 1 << 16  # bytes


@dataclass(frozen=True)
class Array:
    """A metadata array. It stays bytes until it is needed, which most are only once."""

    count: int
    kind: int
    data: bytes

    def tolist(self) -> list[Any]:
        """Bytes that are not UTF-8 become U+FFFD."""
        if self.kind != _STRING:
            return list(np.frombuffer(self.data, f"<{_NUMBERS[self.kind]}").tolist())
        data, end, texts = self.data, 0, []
        for _ in range(self.count):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(data, end)[0]
            texts.append(data[start:end].decode(errors="replace"))
        return texts


@dataclass(frozen=True)
class Header:
    path: Path
    metadata: Settings  # numbers, flags and strings, by their whole keys
    arrays: dict[str, Array]
    tensors: dict[str, Stored]  # with the slowest dimension first, as in NumPy
    unknown_types: dict[str, int]  # of the other tensors, which are refused only if the model needs them


def read_header(path: Path) -> Header:
    try:
        status = path.stat()
        return _read_unless_seen(path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    except OSError as error:
        raise unreadable(path, error) from error


@lru_cache(maxsize=2)  # the weights, the tokenizer and the template each ask
def _read_unless_seen(path: Path, *version: int) -> Header:
    with path.open("rb") as file:
        return parse_header(path, os.fstat(file.fileno()).st_size, lambda size: os.pread(file.fileno(), size, 0))


def parse_header(path: Path, file_size: int, opening: Callable[[int], bytes]) -> Header:
    """`opening` gives so many bytes from the file's start."""
    cursor = _Cursor(path, file_size, opening)
    refuse_lfs_pointer(path, cursor.data)
    if not cursor.data.startswith(MAGIC):
        raise cursor.damaged("it does not start with GGUF")
    cursor.take(len(MAGIC))
    if (version := cursor.number("I")) not in (2, 3):
        found = f"version {version}" if version & 0xFFFF else "big-endian"
        raise ModelError(f"{path} is {found} GGUF; use a little-endian file of version 2 or 3")
    tensor_count, key_count = cursor.count("tensors", _MOST_TENSORS), cursor.count("keys", _MOST_KEYS)
    values = cursor.named(key_count, cursor.value)
    entries = cursor.named(tensor_count, cursor.tensor)
    arrays = {key: values.pop(key) for key in [*values] if isinstance(values[key], Array)}
    metadata = Settings(path, values)
    alignment = metadata.count("general.alignment", 32)
    start = end = -(-cursor.at // alignment) * alignment

    header = Header(path, metadata, arrays, {}, {})
    for name, (offset, shape, number) in sorted(entries.items(), key=lambda entry: entry[1]):
        if not (kind := TYPES.get(number)):
            header.unknown_types[name] = number
            continue
        if not all(shape) or shape[-1] % kind.weights:
            raise cursor.damaged(f"{brief(name)} has the shape {list(shape)}, which {kind.name} cannot hold")
        if start + offset < end:
            raise cursor.damaged("two of its tensors overlap")
        end = start + offset + math.prod(shape) // kind.weights * kind.size
        header.tensors[name] = tensor_at(path, start + offset, shape, number)
    if header.tensors:
        cursor.require(end)
    return header


class _Cursor:
    def __init__(self, path: Path, file_size: int, opening: Callable[[int], bytes]) -> None:
        self._path, self._size, self._opening, self._strings = path, file_size, opening, 0
        self.data, self.at = opening(min(file_size, _FIRST_READ)) if file_size else b"", 0

    def damaged(self, reason: str) -> ModelError:
        return ModelError(f"{self._path} is not a valid GGUF file ({reason}); {FETCH_AGAIN}")

    def require(self, end: int) -> None:
        if end > self._size:
            raise ModelError(f"{self._path} is truncated ({self._size:,} bytes of at least {end:,}); {FETCH_AGAIN}")

    def take(self, size: int) -> bytes:
        self._reach(self.at + size)
        self.at += size
        return self.data[self.at - size : self.at]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def count(self, what: str, most: int, code: str = "Q") -> int:
        if (count := self.number(code)) > most:
            raise self.damaged(f"it claims {count:,} {what}, and the limit is {most:,}")
        return int(count)

    def text(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def named(self, count: int, read: Callable[[], Any]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for _ in range(count):
            if (name := self.text()) in found:
                raise self.damaged(f"it has {brief(name)} twice")
            found[name] = read()
        return found

    def value(self) -> object:
        if (kind := self.number("I")) != _ARRAY:
            return self.text() if kind == _STRING else self.number(self._code(kind))
        kind, count = self.number("I"), self.number("Q")
        if kind != _STRING:
            return Array(count, kind, self.take(count * struct.calcsize(f"<{self._code(kind)}")))
        self._strings += count
        if self._strings > _MOST_STRINGS:
            raise self.damaged(f"it claims {self._strings:,} strings, and the limit is {_MOST_STRINGS:,}")
        end, data = self.at, self.data
        for _ in range(count):
            if end + _LENGTH.size > len(data):
                data = self._reach(end + _LENGTH.size)
            end += _LENGTH.size + _LENGTH.unpack_from(data, end)[0]
        return Array(count, kind, self.take(end - self.at))

    def tensor(self) -> tuple[int, tuple[int, ...], int]:
        """Its offset, shape and type."""
        sides = [self.number("Q") for _ in range(self.count("dimensions", _MOST_DIMENSIONS, "I"))]
        number, offset = self.number("I"), self.number("Q")
        return offset, tuple(sides[::-1]) or (1,), number

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise self.damaged(
                "it has an array of arrays" if kind == _ARRAY else f"a value has the unknown type {kind}"
            )
        return _NUMBERS[kind]

    def _reach(self, end: int) -> bytes:
        if end > len(self.data):
            self.require(end)
            if end > _LONGEST_HEADER:
                raise self.damaged(f"its header is longer than {_LONGEST_HEADER:,} bytes")
            self.data = self._opening(min(self._size, _LONGEST_HEADER, max(end, 4 * len(self.data))))
            if end > len(self.data):
                raise ModelError(f"{self._path} shrank while it was being loaded; {FETCH_AGAIN}")
        return self.data
