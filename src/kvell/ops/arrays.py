"""The callers' arrays, checked and seen as NumPy arrays over the same memory. A tensor on a GPU stays a tensor."""

from __future__ import annotations

import sys
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = Any  # a NumPy array or a torch tensor; torch is optional, so its type cannot be named
SameArray = TypeVar("SameArray")  # one of those, where the result has the argument's type
Indexes = NDArray[np.int64]
Side = int | str  # of an expected shape: a size, or a name for one that is free

_FLOAT_TYPES = ("float32", "float16", "bfloat16")


def on_gpu(array: Array) -> bool:
    return getattr(array, "is_cuda", False) is True


def floats(name: str, given: Array, *shape: Side, beside: Array = None, matching: Array = None) -> Array:
    """On the device of `beside`, or with both the device and the element type of `matching`."""
    array, other = _view(name, given), beside if matching is None else matching
    if _type_name(array) not in _FLOAT_TYPES:
        raise TypeError(f"{name} must be float32, float16 or bfloat16, not {_type_name(array)}")
    if other is not None and str(array.device) != str(other.device):
        raise TypeError(f"{name} must be on {other.device} like the other arrays, not on {array.device}")
    if matching is not None and array.dtype != matching.dtype:
        raise TypeError(f"{name} must be {_type_name(matching)} like the other arrays, not {_type_name(array)}")
    _check_shape(name, array, shape)
    return array


def writable(name: str, given: Array, *shape: Side, matching: Array = None) -> Array:
    """Floats that an op changes in place."""
    array = floats(name, given, *shape, matching=matching)
    if getattr(given, "requires_grad", False):
        raise ValueError(f"{name} is changed in place, which autograd cannot follow; detach it")
    strides = array.stride() if on_gpu(array) else array.strides
    broadcast = all(array.shape) and any(side > 1 and not step for side, step in zip(array.shape, strides, strict=True))
    if broadcast or not (on_gpu(array) or array.flags.writeable):
        raise ValueError(f"{name} is changed in place, so it cannot be read-only or broadcast; pass a copy")
    return array


def table(name: str, given: Array, *shape: Side) -> Array:
    """Integers of any width, not copied."""
    array = _view(name, given)
    if not (_type_name(array).startswith(("int", "uint")) if on_gpu(array) else array.dtype.kind in "iu"):
        raise TypeError(f"{name} must hold integers, not {_type_name(array)}")
    _check_shape(name, array, shape)
    return array


def indexes(name: str, given: Array, length: Side, limit: int, error: type[Exception] = IndexError) -> Indexes:
    """A vector with values in [0, limit). It is a copy, so no other thread can change it after the check."""
    vector = on_host(table(name, given, length)).astype(np.int64)
    check_range(name, vector, limit, error)
    return vector


def check_range(name: str, vector: Array, limit: int, error: type[Exception] = IndexError) -> None:
    outside = (vector < 0) | (vector >= limit)
    if outside.any():
        raise error(f"{name} holds {int(vector[outside][0])}, which is outside [0, {limit})")


def on_host(integers: Array) -> NDArray[Any]:
    return np.asarray(integers.cpu().numpy() if on_gpu(integers) else integers)


def lengths_between(name: str, given: Array, length: Side, total: int | None) -> Indexes:
    """The lengths of the runs whose borders rise from 0 to `total`."""
    borders = on_host(table(name, given, length)).astype(np.int64)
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


def _type_name(array: Array) -> str:
    return str(array.dtype).removeprefix("torch.")


def _view(name: str, given: Array) -> Array:
    if isinstance(given, np.ndarray):
        return np.asarray(given)
    torch = sys.modules.get("torch")  # whoever has a tensor has imported it
    if torch is None or not isinstance(given, torch.Tensor):
        raise TypeError(f"{name} must be a NumPy array or a torch tensor, not {type(given).__name__}")
    if given.is_cuda and given.layout == torch.strided:
        return given.detach()
    if given.device.type not in ("cpu", "cuda"):
        raise TypeError(f"{name} must be on the CPU or a CUDA device, not on {given.device}")
    try:
        if given.dtype != torch.bfloat16:
            return np.asarray(given.detach().numpy())
        import ml_dtypes  # here, because some releases take over a second to import

        return np.asarray(given.detach().view(torch.int16).numpy().view(ml_dtypes.bfloat16))
    except (TypeError, RuntimeError) as error:
        raise TypeError(f"{name} must be a dense tensor of ordinary floats or integers ({error})") from error


def _check_shape(name: str, array: Array, shape: tuple[Side, ...]) -> None:
    if array.ndim != len(shape) or any(
        isinstance(wanted, int) and wanted != side for wanted, side in zip(shape, array.shape, strict=True)
    ):
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], not {list(array.shape)}")
