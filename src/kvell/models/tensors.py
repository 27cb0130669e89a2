"""One safetensors file: a checked header, and tensors that are mapped one at a time.

The safetensors package copies each tensor and keeps the whole file mapped, which doubles start-up memory.
"""

from __future__ import annotations

import json
import math
import mmap
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvell.errors import ModelError
from kvell.models.settings import FETCH_AGAIN, brief, refuse_lfs_pointer, unreadable
from kvell.models.views import Stored
from kvell.program.weights import ALL, FLOAT_TYPES

_INTEGERS = {"I8": np.int8, "I32": np.int32, "U32": np.uint32, "I64": np.int64}
_BYTES = dict.fromkeys(("U8", "F8_E4M3", "F8_E5M2", "F8_E8M0"), np.uint8)
_TYPES = FLOAT_TYPES | {name: np.dtype(kind) for name, kind in (_INTEGERS | _BYTES).items()}
_LENGTH_BYTES = 8  # a file opens with its header's length
_LONGEST_HEADER = 100_000_000  # bytes; the format's own limit
# Faulting a range in with one call is several times faster than touching it page by page.
_MAP_FLAGS = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)


@dataclass(frozen=True, eq=False)
class Tensor(Stored):
    """Values as they lie in a file."""

    offset: int  # bytes from the start of the file

    def read(self, rows: slice = ALL) -> NDArray[Any]:
        """A read-only view of the file, unmapped when the array is dropped."""
        (first, end, _), kind = rows.indices(self.height), _TYPES[self.dtype]
        start, count = self.offset + first * self.width * kind.itemsize, (end - first) * self.width
        lead = start % mmap.ALLOCATIONGRANULARITY
        try:
            with self.path.open("rb") as file:
                length = lead + count * kind.itemsize
                mapping = mmap.mmap(file.fileno(), length, flags=_MAP_FLAGS, prot=mmap.PROT_READ, offset=start - lead)
        except OSError as error:
            raise unreadable(self.path, error) from error
        except ValueError as error:
            raise ModelError(f"{self.path} shrank while it was being loaded; {FETCH_AGAIN}") from error
        array = np.frombuffer(mapping, kind, count, lead).reshape(end - first, self.width)
        return array if array.flags.aligned else array.copy()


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
    located = {name: _locate(path, name, entry, data_start) for name, entry in header.items()}
    end = data_start
    for offset, size in sorted((tensor.offset, size) for tensor, size in located.values()):
        if offset < end:
            raise _damaged(path, "two of its tensors overlap")
        end = offset + size
    _require_size(path, file_size, end)
    return {name: tensor for name, (tensor, _) in located.items()}


def _locate(path: Path, name: str, entry: object, data_start: int) -> tuple[Tensor, int]:
    """And its size in bytes."""
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(begin), int(end)]}:
            well_formed = 0 <= begin <= end and all(type(side) is int and side >= 0 for side in shape)
            # Other types are refused only if the model needs such a tensor.
            if well_formed and (dtype not in _TYPES or math.prod(shape) * _TYPES[dtype].itemsize == end - begin):
                return Tensor(path, dtype, tuple(shape), data_start + begin), end - begin
    raise _damaged(path, f"the entry of {brief(name)} is malformed")


def _require_size(path: Path, actual: int, needed: int) -> None:
    if actual < needed:
        raise ModelError(f"{path} is truncated ({actual:,} bytes of at least {needed:,}); {FETCH_AGAIN}")


def _damaged(path: Path, reason: str) -> ModelError:
    return ModelError(f"{path} is not a valid safetensors file ({reason}); {FETCH_AGAIN}")
