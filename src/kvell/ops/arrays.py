"""The callers' arrays, checked and seen as NumPy arrays over the same memory."""

from __future__ import annotations

import sys
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = Any  # a NumPy array or a CPU torch tensor; torch is optional, so its type cannot be named
SameArray = TypeVar("SameArray")  # one of those, where the result has the argument's type
Indexes = NDArray[np.int64]
Side = int | str  # of an expected shape: a size, or a name for one that is free

_FLOAT_TYPES = ("float32", "float16", "bfloat16")


def floats(name: str, given: Array, *shape: Side, dtype: np.dtype[Any] | None = None) -> NDArray[Any]:
    array = _view(name, given)
    if array.dtype.name not in _FLOAT_TYPES or not array.dtype.isnative:
        raise TypeError(f"{name} must be float32, float16 or bfloat16, not {array.dtype}")
    if dtype is not None and array.dtype != dtype:
        raise TypeError(f"{name} must be {dtype} like the other arrays, not {array.dtype}")
    _check_shape(name, array, shape)
    return array


def writable(name: str, given: Array, *shape: Side, dtype: np.dtype[Any] | None = None) -> NDArray[Any]:
    """Floats that an op changes in place."""
    array = floats(name, given, *shape, dtype=dtype)
    if getattr(given, "requires_grad", False):
        raise ValueError(f"{name} is changed in place, which autograd cannot follow; detach it")
    broadcast = array.size and any(side > 1 and not step for side, step in zip(array.shape, array.strides, strict=True))
    if broadcast or not array.flags.writeable:
        raise ValueError(f"{name} is changed in place, so it cannot be read-only or broadcast; pass a copy")
    return array


def table(name: str, given: Array, *shape: Side) -> NDArray[Any]:
    """Integers of any width, not copied."""
    array = _view(name, given)
    if array.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, not {array.dtype}")
    _check_shape(name, array, shape)
    return array


def indexes(name: str, given: Array, length: Side, limit: int, error: type[Exception] = IndexError) -> Indexes:
    """A vector with values in [0, limit). It is a copy, so no other thread can change it after the check."""
    vector = table(name, given, length).astype(np.int64)
    outside = (vector < 0) | (vector >= limit)
    if outside.any():
        raise error(f"{name} holds {vector[outside.argmax()]}, which is outside [0, {limit})")
    return vector


def lengths_between(name: str, given: Array, length: Side, total: int | None) -> Indexes:
    """The lengths of the runs whose borders rise from 0 to `total`."""
    borders = table(name, given, length).astype(np.int64)
    if len(borders) == 0 or borders[0] != 0 or (borders[1:] < borders[:-1]).any():
        raise ValueError(f"{name} must start at 0 and never fall")
    if total is not None and borders[-1] != total:
        raise ValueError(f"{name} must end at {total}, the length of what it divides, not at {borders[-1]}")
    return np.diff(borders)


def like(model: Array, array: NDArray[Any]) -> Array:
    """`array`, which has the dtype of `model`, as the same kind of array."""
    if isinstance(model, np.ndarray):
        return array
    return sys.modules["torch"].from_numpy(array.view(f"i{array.itemsize}")).view(model.dtype)


def same_kind(model: Array, array: NDArray[Any]) -> Array:
    """`array`, of any dtype that torch has, as the same kind of array as `model`."""
    return array if isinstance(model, np.ndarray) else sys.modules["torch"].from_numpy(array)


def _view(name: str, given: Array) -> NDArray[Any]:
    if isinstance(given, np.ndarray):
        return np.asarray(given)
    torch = sys.modules.get("torch")  # whoever has a tensor has imported it
    if torch is None or not isinstance(given, torch.Tensor):
        raise TypeError(f"{name} must be a NumPy array or a torch tensor, not {type(given).__name__}")
    if given.device.type != "cpu":
        raise TypeError(f"{name} must be on the CPU, not on {given.device}")
    try:
        if given.dtype != torch.bfloat16:
            return np.asarray(given.detach().numpy())
        import ml_dtypes  # here, because some releases take over a second to import

        return np.asarray(given.detach().view(torch.int16).numpy().view(ml_dtypes.bfloat16))
    except (TypeError, RuntimeError) as error:
        raise TypeError(f"{name} must be a dense tensor of ordinary floats or integers ({error})") from error


def _check_shape(name: str, array: NDArray[Any], shape: tuple[Side, ...]) -> None:
    if array.ndim != len(shape) or any(
        isinstance(wanted, int) and wanted != side for wanted, side in zip(shape, array.shape, strict=True)
    ):
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], not {list(array.shape)}")
