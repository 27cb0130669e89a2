"""A digest of everything that decides the bits of a KV page. Stored keys depend on it, so it must not change."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import MISSING, fields, is_dataclass
from typing import Any

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from kvell.program.blocks import Attention, Experts, GatedMlp, Program
from kvell.program.layout import PageLayout

# The back ends add these fields themselves, each in the order that its first stored keys had.
_ADDED_BY_BACK_ENDS: dict[type, set[str]] = {
    Attention: {"norm", "query", "key", "value", "output", "window", "keeps_all", "query_norm", "key_norm", "after"},
    GatedMlp: {"norm", "gate", "up", "down", "after"},
    Experts: {"norm", "router", "gates", "ups", "downs", "chosen", "renormalize"},
}
_SHAPE = ("heads", "kv_heads", "head_dim", "scale", "rope")  # and these of the first block that attends


class Fingerprint:
    """Fed the very arrays that are packed, so it cannot describe a checkpoint that was replaced in between."""

    def __init__(self, threads: int) -> None:
        self._hash = blake3(derive_key_context="kvell model", max_threads=threads)

    def add(self, *values: str | float) -> None:
        self._hash.update(ascii(values).encode())

    def add_array(self, array: NDArray[Any]) -> None:
        self.add("bfloat16" if array.dtype == np.uint16 else array.dtype.name, *array.shape)
        self._hash.update(np.ascontiguousarray(array).view(np.uint8).data.cast("B"))

    def add_options(self, program: Program, layout: PageLayout) -> None:
        """All that the back ends do not add. A field enters only if it is in use, so a new one changes no key."""
        first = program.attending[0]
        for number, block in enumerate(program.blocks):
            usual = _ADDED_BY_BACK_ENDS.get(type(block), set())
            if isinstance(block, Attention):
                usual = usual | {name for name in _SHAPE if _same(getattr(block, name), getattr(first, name))}
                usual -= {"value"} if block.value is None else set()
            if options := _described(block, usual):
                self.add(number, type(block).__name__, ascii(options))
        if layout.tables > 1:
            self.add(ascii([(slot.table, slot.offset) for slot in layout.slots]))
        for cells in layout.cells:
            self.add_array(cells)

    def hexdigest(self) -> str:
        return self._hash.hexdigest()


def _same(one: object, other: object) -> bool:
    return one is other or _described(one) == _described(other)


def _described(value: Any, skipped: Container[str] = ()) -> Any:
    """As plain values. Of a matrix only the shape, since its bytes are added as it is packed."""
    if hasattr(value, "read"):
        return value.shape
    if isinstance(value, np.ndarray):
        return blake3(np.ascontiguousarray(value).tobytes()).hexdigest(16)
    if isinstance(value, tuple):
        return [*map(_described, value)]
    if not is_dataclass(value):
        return value
    given = ((field, getattr(value, field.name)) for field in fields(value) if field.name not in skipped)
    return {field.name: _described(part) for field, part in given if not _is_default(part, field.default)}


def _is_default(value: object, default: object) -> bool:
    return value is default if default is None or default is MISSING else value == default
