"""The callers' arguments, checked, and token ids put back in the form they came in."""

from __future__ import annotations

import math
import sys
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from kvell.ranges import Range

Ids = TypeVar("Ids")  # a list, NumPy array or torch tensor, [length] or [batch, length]
Tokens: TypeAlias = NDArray[np.int64]  # [batch, length]
Seed: TypeAlias = int | np.random.Generator | None


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")  # whoever has a tensor has imported it
    return torch is not None and isinstance(value, torch.Tensor)


def read_ids(given: Any) -> Tokens:
    """A copy, which always has a batch axis."""
    if not (is_tensor(given) or isinstance(given, list | tuple | np.ndarray)):
        raise TypeError(f"input_ids must be token ids in a list, array or tensor, not {type(given).__name__}.")
    try:
        array = np.asarray(given.tolist() if is_tensor(given) else given)
    except ValueError:
        raise ValueError("The rows of input_ids must have one length. Run other lengths separately.") from None
    if array.ndim not in (1, 2):
        raise ValueError(f"input_ids must have shape [length] or [batch, length], not {list(array.shape)}.")
    if not array.size:
        raise ValueError("input_ids is empty; it needs at least one token.")
    if array.dtype.kind not in "iu":
        raise TypeError(f"input_ids must hold integers, not {array.dtype}.")
    tokens = np.atleast_2d(array).astype(np.int64)
    if tokens.min() < 0:
        raise ValueError(f"input_ids holds {tokens.min()}, but no token id is negative.")
    return tokens


def ids_like(given: Any, tokens: Tokens) -> Any:
    """`tokens` with the type, rank and device of `given`. An integer type too narrow for them becomes int64."""
    rank = given.ndim if hasattr(given, "ndim") else 1 + np.ndim(given[0])
    shaped = tokens if rank == 2 else tokens[0]
    if isinstance(given, list):
        return shaped.tolist()
    if isinstance(given, tuple):
        return tuple(map(tuple, shaped.tolist()) if rank == 2 else shaped.tolist())
    library = sys.modules["torch"] if is_tensor(given) else np
    dtype = given.dtype if tokens.max() <= library.iinfo(given.dtype).max else library.int64
    return library.asarray(shaped, dtype=dtype, device=given.device, copy=True)


def whole_number(name: str, value: Any, least: int = 0) -> int:
    return int(_within(name, _scalar(value), Range("integer", least)))


def real_number(name: str, value: Any, most: float = math.inf) -> float:
    return float(_within(name, _scalar(value), Range("number", 0, most)))


def _within(name: str, value: Any, allowed: Range) -> Any:
    if not allowed.admits(value) or value == math.inf:
        error = ValueError if allowed.is_of_kind(value) else TypeError
        raise error(f"{name} must be {'finite, and ' * (allowed.kind == 'number')}{allowed}, not {value!r:.40}.")
    return value


def generator(seed: Seed) -> np.random.Generator:
    if seed is None or isinstance(seed, np.random.Generator):
        return np.random.default_rng(seed)
    return np.random.default_rng(whole_number("seed", seed, -(2**63)) % 2**64)  # signed, as in SamplingParams


def _scalar(value: Any) -> Any:
    """Counts are often computed with arrays, as in `rollback(accepted.sum())`."""
    return value.item() if getattr(value, "ndim", None) == 0 else value
