"""The one check of a number against its bounds. Each library raises its own error with the words that this gives."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple


class Range(NamedTuple):
    """Both bounds are allowed, and `high` is infinite where there is none."""

    kind: Literal["integer", "number"]  # as in JSON Schema
    low: float
    high: float = math.inf

    def is_of_kind(self, value: object) -> bool:
        return isinstance(value, Integral if self.kind == "integer" else Real) and not isinstance(value, bool)

    def admits(self, value: Any) -> bool:
        return self.is_of_kind(value) and bool(self.low <= value <= self.high)

    def __str__(self) -> str:
        bounds = f"of at least {self.low}" if self.high == math.inf else f"from {self.low} to {self.high}"
        return f"{'an' if self.kind == 'integer' else 'a'} {self.kind} {bounds}"
