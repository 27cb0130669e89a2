"""What the ops need in order to call kvell._native."""

from __future__ import annotations

import os
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvell import _native
from kvell.machine import usable_cores
from kvell.ops.arrays import Array, on_gpu

_WORK_PER_THREAD = 1 << 21  # multiply-adds; less than this is done before a new thread would pay off


def cpu_for(work: int) -> _native.Cpu:
    """Threads for one call. As none outlives it, the ops are safe to fork and to call from several threads."""
    threads = work // _WORK_PER_THREAD
    affinity = frozenset(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    return _native.Cpu(_native.instruction_sets()[0], min(_cores(affinity), threads) if threads > 1 else 1)


@lru_cache(1)
def _cores(affinity: frozenset[int] | None) -> int:
    """Counted again only when the affinity changes, since that reads a file for each core."""
    return usable_cores()


def dense(array: Array) -> Array:
    """Contiguous and aligned float32: the array itself if it is that already."""
    return array.float().contiguous() if on_gpu(array) else np.require(array, np.float32, ["C_CONTIGUOUS", "ALIGNED"])


def exportable(array: NDArray[Any]) -> NDArray[Any]:
    """NumPy cannot export bfloat16, so it crosses as uint16."""
    return array.view(np.uint16) if array.dtype.name == "bfloat16" else array
