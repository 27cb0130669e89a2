"""What the readers share: taking a quantised module's parts out of a folder's tensors, by their headers alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvell.errors import ModelError
from kvell.models.settings import Settings, brief
from kvell.models.views import Stored
from kvell.program.weights import ALL

Tensors = dict[str, Stored]
Reader = Callable[[Tensors], None]  # puts one `Stored` in place of each module's parts

WORDS = ("I32", "U32")
_SMALLEST_PIECE = 1 << 19  # weights
_MOST_PIECES = 32  # each maps its tensors anew


class Module:
    """The tensors whose names start with `stem`."""

    def __init__(self, tensors: Tensors, stem: str, found_by: str) -> None:
        self._tensors, self.stem = tensors, stem
        self.path = tensors[stem + found_by].path

    def has(self, part: str) -> bool:
        return self.stem + part in self._tensors

    def take(self, part: str, types: Collection[str], shape: tuple[int, ...] | None = None) -> Stored:
        if (tensor := self._tensors.pop(self.stem + part, None)) is None:
            raise self.fault(part, "is missing")
        if tensor.dtype not in types:
            raise self.fault(part, f"has type {brief(tensor.dtype)} in place of {' or '.join(types)}")
        if 0 in tensor.shape:
            raise self.fault(part, "is empty")
        if shape is not None and tensor.shape != shape:
            raise self.misshapen(part, tensor, list(shape))
        return tensor

    def matrix(self, part: str, types: Collection[str], stacks: bool = True) -> Stored:
        tensor = self.take(part, types)
        if len(tensor.shape) not in (2, 2 + stacks):
            raise self.misshapen(part, tensor, "a matrix")
        return tensor

    def by_row(self, part: str, types: Collection[str], shape: tuple[int, ...], block: tuple[int, int]) -> Stored:
        """A tensor with a value for each block of a weight, as one with a row for each of the weight's rows."""
        tensor, (*stack, height, width) = self.take(part, types), shape
        grid = (*stack, -(-height // block[0]), -(-width // block[1]))
        if tensor.shape + (1,) * (len(grid) - len(tensor.shape)) != grid:  # savers drop the last sides if they are 1
            raise self.misshapen(part, tensor, list(grid))
        tensor = replace(tensor, shape=grid)
        return (
            tensor if block[0] == 1 else _Repeated(self.path, tensor.dtype, (*shape[:-1], grid[-1]), tensor, block[0])
        )

    def dtype(self, part: str) -> str | None:
        return self._tensors[self.stem + part].dtype if self.has(part) else None

    def size(self, part: str) -> int:
        return math.prod(self._tensors[self.stem + part].shape) if self.has(part) else 0

    def drop(self, part: str) -> None:
        self._tensors.pop(self.stem + part, None)

    def put(self, part: str, weight: Stored) -> None:
        if self._tensors.setdefault(self.stem + part, weight) is not weight:
            raise self.fault(part, "is stored both quantised and not")

    def misshapen(self, part: str, tensor: Stored, expected: object) -> ModelError:
        return self.fault(part, f"has shape {brief(tensor.shape)} where its module and config.json imply {expected}")

    def fault(self, part: str, what: str) -> ModelError:
        return ModelError(f"{self.path}: {brief(self.stem + part)} {what}; use matching config and weights")


def modules(tensors: Tensors, part: str) -> Iterator[Module]:
    """Those that have this part. Their stems end in a dot."""
    for name in [name for name in tensors if name.endswith(f".{part}")]:
        yield Module(tensors, name.removesuffix(part), part)


def choice(config: Settings, key: str, default: Any, allowed: Collection[Any], fix: str = "") -> Any:
    """An option that must have one of a few values, in any case."""
    value = config.get(key, default, lambda value: type(value) in (int, str), "a name or a whole number")
    if (value := value.lower() if isinstance(value, str) else value) not in allowed:
        raise config.unsupported(key, fix or f"{key} {' or '.join(map(str, allowed))}")
    return value


def group_size(config: Settings, default: int | None = None) -> int | None:
    """None if a row is one group."""
    return None if config.values.get("group_size") == -1 else config.count("group_size", default)


def block_size(config: Settings, key: str) -> tuple[int, int]:
    def is_pair(value: Any) -> bool:
        return isinstance(value, list) and len(value) == 2 and all(type(side) is int and side > 0 for side in value)

    rows, columns = config.get(key, None, is_pair, "two whole numbers above 0")
    return rows, columns


def in_pieces(weight: Stored, rows: slice, make: Callable[[slice], NDArray[Any]]) -> NDArray[Any]:
    """What `make(rows)` gives, but with small temporary arrays."""
    first, end, _ = rows.indices(weight.height)
    # Whole words of the formats that pack along the outputs.
    step = -(-max(_SMALLEST_PIECE // weight.width, (end - first) // _MOST_PIECES, 1) // 32) * 32
    piece = make(slice(first, min(end, first + step)))
    if len(piece) == end - first:
        return piece
    whole = np.empty((end - first, piece.shape[1]), piece.dtype)
    whole[:step] = piece
    for start in range(first + step, end, step):
        whole[start - first :][:step] = make(slice(start, min(end, start + step)))
    return whole


@dataclass(frozen=True, eq=False)
class _Repeated(Stored):
    """Each matrix of a stack starts a block of its own."""

    blocks: Stored
    times: int

    def read(self, rows: slice = ALL) -> NDArray[Any]:
        matrix, row = np.divmod(np.arange(*rows.indices(self.height)), self.shape[-2])
        numbers = matrix * self.blocks.shape[-2] + row // min(self.times, self.shape[-2])
        return self.blocks.pick(numbers).read()
