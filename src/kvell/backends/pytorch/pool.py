"""The KV pool in a device's memory, and the pinned host memory through which its pages come and go."""

from __future__ import annotations

import threading
import weakref

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvell.backends.pytorch.device import Device
from kvell.program.layout import PageLayout, Slot

_SLAB_BYTES = 64 << 20
_LEAST_SLAB_PAGES = 8


class DevicePages:
    """A copy in or out has ended when its call returns. It runs on a stream of its own, beside any step."""

    def __init__(self, count: int, layout: PageLayout, device: Device) -> None:
        self._device, self._host = device, _HostPages(layout.page_bytes, device)
        self._bytes = torch.empty(count, layout.page_bytes, dtype=torch.uint8, device=device.place)
        self.nbytes = self._bytes.nbytes
        self.floats = self._bytes.view(torch.float32)  # as states see it
        self._views = {slot: _views(slot, self._bytes.view(torch.float16)) for slot in layout.slots}
        device.wait()  # PyTorch may have handed us memory that queued work still uses, which copies would not wait for

    def split(self, slot: Slot) -> tuple[Tensor, Tensor]:
        """The keys and the values, each [pages, PAGE_TOKENS, heads, head_dim]."""
        return self._views[slot]

    def __len__(self) -> int:
        return len(self._bytes)

    def __getitem__(self, page: int, /) -> NDArray[np.uint8]:
        """A copy in pinned memory, which the host tier keeps as it is."""
        data = self._host.take()
        with self._device.copying():
            torch.from_numpy(data).copy_(self._bytes[page])
        return data

    def __setitem__(self, page: int, data: NDArray[np.uint8], /) -> None:
        if not self._host.owns(data):  # from disk or a peer
            data, source = self._host.take(), data
            data[...] = source
        with self._device.copying():
            self._bytes[page].copy_(torch.from_numpy(data))


def _views(slot: Slot, pages: Tensor) -> tuple[Tensor, Tensor]:
    """What `Slot.split` makes of an array, made of a tensor. The array's memory is never touched."""
    model = np.empty((1, pages.shape[1]), np.float16)

    def alike(view: NDArray[np.float16]) -> Tensor:
        strides = [pages.stride(0), *(stride // model.itemsize for stride in view.strides[1:])]
        offset = (view.ctypes.data - model.ctypes.data) // model.itemsize
        return pages.as_strided([len(pages), *view.shape[1:]], strides, offset)

    keys, values = slot.split(model)
    return alike(keys), alike(values)


class _HostPages:
    """Pages cut from slabs, since pinning is slow and PyTorch rounds each pinned buffer up to a power of two.

    A page is used again once nothing refers to its array, so whoever still reads it needs no lock.
    """

    def __init__(self, page_bytes: int, device: Device) -> None:
        self._page_bytes, self._device = page_bytes, device
        self._slab_bytes = max(_SLAB_BYTES, 1 << (_LEAST_SLAB_PAGES * page_bytes - 1).bit_length())
        self._lock = threading.Lock()  # finalisers do without it: they may run anywhere, and only append
        self._free: list[Tensor] = []
        self._rest = torch.empty(0, dtype=torch.uint8, device="cpu")  # of the newest slab
        self._lent: weakref.WeakValueDictionary[int, NDArray[np.uint8]] = weakref.WeakValueDictionary()

    def take(self) -> NDArray[np.uint8]:
        with self._lock:
            memory = self._free.pop() if self._free else self._cut()
            data = memory.numpy()
            self._lent[id(data)] = data
        weakref.finalize(data, self._free.append, memory).atexit = False
        return data

    def owns(self, data: NDArray[np.uint8]) -> bool:
        return id(data) in self._lent

    def _cut(self) -> Tensor:
        if len(self._rest) < self._page_bytes:
            self._rest = self._device.host_buffer(self._slab_bytes, torch.uint8)
        memory, self._rest = self._rest[: self._page_bytes], self._rest[self._page_bytes :]
        return memory
