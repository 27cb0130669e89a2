"""All that differs between a GPU and the CPU, so that the rest of the back end is the same code on both."""

from __future__ import annotations

import logging
import math
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvell.backends.base import Limits
from kvell.errors import OptionError
from kvell.kernels import plain
from kvell.kernels.carry import CarryPlan
from kvell.kernels.gating import ExpertWeights
from kvell.kernels.tiles import AttentionPlan
from kvell.machine import available_memory, usable_cores

logger = logging.getLogger("kvell")

_LEAST_CAPABILITY = (8, 0)  # Triton's own limit, and the first with bfloat16
_NO_MEMORY = ("can't allocate memory", "out of memory", "ALLOC_FAILED")  # as the CPU, CUDA and cuBLAS say it
_PROBE_BYTES = 1 << 29  # well beyond any cache, and within a step's working memory


class Kernels(Protocol):
    """A module: `kernels.cuda` or `kernels.plain`."""

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> None: ...

    def store(self, source: Tensor, slots: Tensor, pages: Tensor) -> None: ...

    def attend(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        plan: AttentionPlan,
        scale: float,
        causal: bool,
        window: int,
        sinks: Tensor | None,
    ) -> Tensor: ...

    def mix_experts(self, x: Tensor, experts: ExpertWeights, weights: Tensor, ids: Tensor) -> Tensor: ...

    def convolve(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        activated: bool,
        pool: Tensor,
        cells: Tensor,
        plan: CarryPlan,
    ) -> Tensor: ...

    def scan(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        decays: Tensor,
        strengths: Tensor,
        erases: bool,
        pool: Tensor,
        cells: Tensor,
        plan: CarryPlan,
    ) -> Tensor: ...


class Device:
    """The CPU, in float32."""

    kernels: Kernels = plain
    kernel_name = "pytorch"
    largest_head: float = math.inf
    launches_ops = False  # whether an op takes about as long as Python needs to start it, however small it is
    _pins = False
    _probe_side = 1024  # of a matrix that reaches full speed

    def __init__(self, threads: int | None) -> None:
        self.place = torch.device("cpu")
        self.threads = threads or usable_cores()

    def dtype_for(self, stored: torch.dtype) -> torch.dtype:
        return torch.float32

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Makes this the calling thread's device, whatever modes it is in. Lack of memory raises `MemoryError`."""
        try:
            with self._selected(), torch.inference_mode(False), torch.autocast(self.place.type, enabled=False):
                yield
        except RuntimeError as error:
            if any(words in str(error) for words in _NO_MEMORY):
                raise MemoryError(f"{self.place} is out of memory; lower --kv-cache") from error
            raise

    @contextmanager
    def copying(self) -> Iterator[None]:
        """Within it, a copy neither waits for a step nor delays one."""
        yield

    def wait(self) -> None:
        """Until what the calling thread has started on the device is done."""

    def free_memory(self) -> int:
        return available_memory()

    def upload(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(self.place, non_blocking=True)

    def host_buffer(self, size: int, dtype: torch.dtype) -> Tensor:
        """Pinned, for a GPU, as long as the system allows that."""
        if self._pins:
            try:
                with self.in_use():
                    return torch.empty(size, dtype=dtype, device="cpu", pin_memory=True)
            except (RuntimeError, MemoryError):
                self._pins = False
                logger.warning("No more host memory can be pinned, so further cached pages will move more slowly.")
        return torch.empty(size, dtype=dtype, device="cpu")

    def measure_limits(self, dtype: torch.dtype) -> Limits:
        reading = self._best_seconds(torch.ones(_PROBE_BYTES // 4, dtype=torch.float32, device=self.place).sum)
        matrix = torch.randn(self._probe_side, self._probe_side, dtype=dtype, device=self.place)
        operations = 2 * self._probe_side**3 / self._best_seconds(lambda: matrix @ matrix)
        return Limits(_PROBE_BYTES / reading, 0, operations)

    @contextmanager
    def _selected(self) -> Iterator[None]:
        earlier = torch.get_num_threads()
        torch.set_num_threads(self.threads)
        try:
            yield
        finally:
            torch.set_num_threads(earlier)

    def _best_seconds(self, work: Callable[[], object]) -> float:
        times = []
        for _ in range(5):
            self.wait()
            started = time.perf_counter()
            work()
            self.wait()
            times.append(time.perf_counter() - started)
        return min(times)


class Gpu(Device):
    """An NVIDIA GPU, in 16 bits."""

    kernel_name = "triton"
    launches_ops = _pins = True
    _probe_side = 8192

    def __init__(self, index: int, threads: int | None) -> None:
        from kvell.kernels import cuda

        super().__init__(threads)
        self.place = torch.device("cuda", index)
        self.kernels, self.largest_head = cuda, cuda.LARGEST_HEAD
        with self.in_use():
            self._copies = torch.cuda.Stream(self.place)
            torch.cuda.empty_cache()  # a weight cut from a dropped pool would keep all of it from being released

    def dtype_for(self, stored: torch.dtype) -> torch.dtype:
        return torch.float16 if stored == torch.float16 else torch.bfloat16

    @contextmanager
    def _selected(self) -> Iterator[None]:
        with torch.cuda.device(self.place):
            yield

    @contextmanager
    def copying(self) -> Iterator[None]:
        with self.in_use(), torch.cuda.stream(self._copies):  # a stream alone would open a context on the first GPU
            yield

    def wait(self) -> None:
        torch.cuda.current_stream(self.place).synchronize()

    def free_memory(self) -> int:
        with self.in_use():
            torch.cuda.empty_cache()  # what loading has left with PyTorch
            return torch.cuda.mem_get_info(self.place)[0]


def check_gpu(index: int) -> None:
    """Raises `OptionError` unless the kernels can run on it."""
    if torch.version.cuda is None:
        raise OptionError(
            f"--device cuda needs a CUDA build of PyTorch, not {torch.__version__}. Uninstall torch and run "
            'pip install ".[gpu]" in Kvell\'s folder, or use --device cpu.'
        )
    if not torch.cuda.is_available():
        raise OptionError(
            f"PyTorch finds no NVIDIA GPU. Check that nvidia-smi shows one with CUDA {torch.version.cuda} or later "
            "and that CUDA_VISIBLE_DEVICES does not hide it, or use --device cpu."
        )
    if index >= (count := torch.cuda.device_count()):
        raise OptionError(f"There is no cuda:{index}; the last GPU here is cuda:{count - 1}. Choose another --device.")
    if (capability := torch.cuda.get_device_capability(index)) < _LEAST_CAPABILITY:
        raise OptionError(
            f"cuda:{index} has compute capability {capability[0]}.{capability[1]}, and the kernels need 8.0 (Ampere) "
            "or later. Use --device cpu."
        )
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        raise OptionError("Triton needs a C compiler to launch kernels. Install gcc, or use --device cpu.")


def to_tensor(array: NDArray[Any]) -> Tensor:
    """A copy, since PyTorch cannot view read-only memory. As in a `Weight`, uint16 stands for bfloat16."""
    if array.dtype == np.uint16:
        return torch.from_numpy(array.view(np.int16).copy()).view(torch.bfloat16)
    return torch.from_numpy(array.copy())
