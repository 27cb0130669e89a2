"""What the ops need in order to call kvell._native."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvell import _native
from kvell.ops.arrays import Array, on_gpu

_WORK_PER_THREAD = 1 << 21  # multiply-adds; less than this is done before a new thread would pay off


def cpu_for(work: int) -> _native.Cpu:
    """Threads for one call. As none outlives it, the ops are safe to fork and to call from several threads."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return _native.Cpu(_native.instruction_sets()[0], max(1, min(cores, work // _WORK_PER_THREAD)))


def dense(array: Array) -> Array:
    """Contiguous and aligned float32: the array itself if it is that already."""
    return array.float().contiguous() if on_gpu(array) else np.require(array, np.float32, ["C_CONTIGUOUS", "ALIGNED"])


def exportable(array: NDArray[Any]) -> NDArray[Any]:
    """NumPy cannot export bfloat16, so it crosses as uint16."""
    return array.view(np.uint16) if array.dtype.name == "bfloat16" else array
