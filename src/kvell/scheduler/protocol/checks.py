"""Checks on single fields. Each raises `RequestError`, which names the field."""

from __future__ import annotations

import math
import reprlib
from typing import Any

import numpy as np

from kvell.errors import RequestError
from kvell.ranges import Range

LARGEST_TOKEN = 2**31 - 1


def invalid(name: str, value: object, wanted: str) -> RequestError:
    return RequestError(f"{name} must be {wanted}, not {reprlib.repr(value)}", name)


def whole(name: str, value: Any, least: int, most: float = math.inf) -> None:
    if not (allowed := Range("integer", least, most)).admits(value):
        raise invalid(name, value, str(allowed))


def number(name: str, value: Any, least: float, most: float = math.inf) -> None:
    if not (allowed := Range("number", least, most)).admits(value) or value == math.inf:
        raise invalid(name, value, f"finite, and {allowed}")


def instance(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise invalid(name, value, f"a {kind.__name__}")


def listed(name: str, value: Any) -> list[Any]:
    items = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(items, list | tuple | range):
        raise invalid(name, value, "a list")
    return list(items)


def tokens(name: str, value: Any) -> list[int]:
    items = listed(name, value)
    for index, token in enumerate(items):
        if type(token) is not int or not 0 <= token <= LARGEST_TOKEN:  # the full check is slow on a long prompt
            whole(f"{name}[{index}]", token, 0, LARGEST_TOKEN)
    return [int(token) for token in items]
