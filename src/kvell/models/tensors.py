"""One safetensors file: a checked header, and tensors that are mapped one at a time.

The safetensors package copies each tensor and keeps the whole file mapped, which doubles start-up memory.
"""

from __future__ import annotations

import json
import math
import mmap
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvell.errors import ModelError
from kvell.models.settings import FETCH_AGAIN, brief, refuse_lfs_pointer, unreadable

FLOAT_TYPES: dict[str, np.dtype[Any]] = {
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(np.uint16),  # importing ml_dtypes for a true bfloat16 would double the start-up time
}
_TYPES = FLOAT_TYPES | {"U8": np.dtype(np.uint8)}
_LENGTH_BYTES = 8  # a file opens with its header's length
_LONGEST_HEADER = 100_000_000  # bytes; the format's own limit
_COMPARED_AT_ONCE = 1 << 20  # bytes
# Faulting a range in with one call is several times faster than touching it page by page.
_MAP_FLAGS = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)


@dataclass(frozen=True)
class Tensor:
    """Where a tensor lies. It is a `Weight` when `dtype` is one of FLOAT_TYPES."""

    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int  # bytes from the start of the file
    size: int  # bytes

    @property
    def itemsize(self) -> int:
        return _TYPES[self.dtype].itemsize

    def read(self) -> NDArray[Any]:
        """A read-only view of the file, unmapped when the array is dropped."""
        lead = self.offset % mmap.ALLOCATIONGRANULARITY
        try:
            with self.path.open("rb") as file:
                mapping = mmap.mmap(
                    file.fileno(), lead + self.size, flags=_MAP_FLAGS, prot=mmap.PROT_READ, offset=self.offset - lead
                )
        except OSError as error:
            raise unreadable(self.path, error) from error
        except ValueError as error:
            raise ModelError(f"{self.path} shrank while it was being loaded; {FETCH_AGAIN}") from error
        array = np.frombuffer(mapping, _TYPES[self.dtype], offset=lead).reshape(self.shape)
        return array if array.flags.aligned else array.copy()

    def split(self, heights: Sequence[int]) -> list[Tensor]:
        """Its rows as matrices of these heights. Leading dimensions count as rows, and the others as columns."""
        row_bytes = self.size // sum(heights)
        width = row_bytes // self.itemsize
        return [
            Tensor(self.path, self.dtype, (height, width), self.offset + first * row_bytes, height * row_bytes)
            for first, height in zip(accumulate(heights, initial=0), heights, strict=False)
        ]

    def equals(self, other: Tensor) -> bool:
        """Compares piece by piece, so that neither tensor becomes resident."""
        if (self.dtype, self.shape) != (other.dtype, other.shape):
            return False
        with self.path.open("rb") as ours, other.path.open("rb") as theirs:
            ours.seek(self.offset)
            theirs.seek(other.offset)
            pieces = (min(_COMPARED_AT_ONCE, self.size - done) for done in range(0, self.size, _COMPARED_AT_ONCE))
            return all(ours.read(piece) == theirs.read(piece) for piece in pieces)


def read_header(path: Path) -> dict[str, Tensor]:
    try:
        with path.open("rb") as file:

            def opening(size: int) -> bytes:
                file.seek(0)
                return file.read(size)

            refuse_lfs_pointer(path, opening(64))
            return parse_header(path, os.fstat(file.fileno()).st_size, opening)
    except OSError as error:
        raise unreadable(path, error) from error


def parse_header(path: Path, file_size: int, opening: Callable[[int], bytes]) -> dict[str, Tensor]:
    """The file's tensors by name, each known to lie inside the file and apart from the others.

    `opening` gives so many bytes from the file's start, and is never asked for more than the header.
    """
    header_size = int.from_bytes(opening(_LENGTH_BYTES), "little")
    if header_size > _LONGEST_HEADER:
        raise _damaged(path, "it does not start with a header")
    data_start = _LENGTH_BYTES + header_size
    _require_size(path, file_size, data_start)
    text = opening(data_start)[_LENGTH_BYTES:]
    try:
        header = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _damaged(path, "its header is not JSON") from error
    if not isinstance(header, dict):
        raise _damaged(path, "its header is not a JSON object")

    header.pop("__metadata__", None)
    tensors = {name: _locate(path, name, entry, data_start) for name, entry in header.items()}
    end = data_start
    for tensor in sorted(tensors.values(), key=lambda tensor: (tensor.offset, tensor.size)):
        if tensor.offset < end:
            raise _damaged(path, "two of its tensors overlap")
        end = tensor.offset + tensor.size
    _require_size(path, file_size, end)
    return tensors


def _locate(path: Path, name: str, entry: object, data_start: int) -> Tensor:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(begin), int(end)]}:
            well_formed = 0 <= begin <= end and all(type(side) is int and side >= 0 for side in shape)
            # Other types are refused only if the model needs such a tensor.
            if well_formed and (dtype not in _TYPES or math.prod(shape) * _TYPES[dtype].itemsize == end - begin):
                return Tensor(path, dtype, tuple(shape), data_start + begin, end - begin)
    raise _damaged(path, f"the entry of {brief(name)} is malformed")


def _require_size(path: Path, actual: int, needed: int) -> None:
    if actual < needed:
        raise ModelError(f"{path} is truncated ({actual:,} bytes of at least {needed:,}); {FETCH_AGAIN}")


def _damaged(path: Path, reason: str) -> ModelError:
    return ModelError(f"{path} is not a valid safetensors file ({reason}); {FETCH_AGAIN}")
