"""A step's spans as index tensors, which reach the device in one copy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvell.backends.pytorch.device import Device
from kvell.kernels.tiles import AttentionPlan, Sequences
from kvell.program.blocks import Program
from kvell.program.step import PAGE_TOKENS, Work

_LEAST_ENTRIES = 1 << 18  # enough for 64 sequences of 100,000 tokens
_ALIGNMENT = 4  # entries; Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes


class Batch(NamedTuple):
    tokens: Tensor  # [tokens], as are the next two
    positions: Tensor
    slots: Tensor  # where each token's KV goes: page * PAGE_TOKENS + offset, or -1 for padding
    attention: AttentionPlan


def decode_size(streams: int) -> int:
    """The rows that a decode step is padded to: 1, 2, 4, or a multiple of 8."""
    return 1 << (streams - 1).bit_length() if streams <= 8 else -(-streams // 8) * 8


class Staging:
    """Decode steps of one `decode_size` have the same shapes at the same addresses, as a CUDA graph needs.

    That holds until a step outgrows the buffer. A batch is valid until the next is staged.
    """

    def __init__(self, program: Program, device: Device) -> None:
        self._program, self._shape, self._device = program, program.attending[0], device
        self._allocate(_LEAST_ENTRIES)

    def stage(self, batch: Sequence[Work], pool_pages: int) -> Batch:
        program, streams = self._program, len(batch)
        padding = decode_size(streams) - streams if all(work.length == 1 for work in batch) else 0
        # A padding row is a sequence of one query and no keys.
        query_counts = np.array([work.length for work in batch] + [1] * padding)
        key_counts = np.array([work.start + work.length for work in batch] + [0] * padding)
        group = self._shape.heads // self._shape.kv_heads
        sequences = Sequences(query_counts, key_counts, PAGE_TOKENS, group, self._shape.head_dim, key_itemsize=2)
        page_counts = sequences.page_counts[:streams]
        page_ids = np.concatenate([work.pages.ravel()[:count] for work, count in zip(batch, page_counts, strict=True)])
        tokens = np.concatenate([work.tokens[work.start : work.start + work.length] for work in batch])
        # On a GPU, a wild index would spoil other requests' pages, or end the process.
        _check("token", tokens, query_counts[:streams].sum(), program.vocab_size)
        _check("page", page_ids, page_counts.sum(), pool_pages)

        owners = np.arange(streams).repeat(query_counts[:streams])
        positions = np.arange(len(tokens)) + (key_counts - query_counts.cumsum())[owners]
        pages = page_ids[(page_counts.cumsum() - page_counts)[owners] + positions // PAGE_TOKENS]
        rows = np.zeros((3, len(tokens) + padding), np.int32)
        rows[:, : len(tokens)] = tokens, positions, pages * PAGE_TOKENS + positions % PAGE_TOKENS
        rows[2, len(tokens) :] = -1
        *vectors, tiles, table = self._send([*rows, sequences.tiles(), page_ids])
        return Batch(vectors[0], vectors[1], vectors[2], AttentionPlan(sequences, tiles, table))

    def _send(self, arrays: list[NDArray[Any]]) -> list[Tensor]:
        """The last one's tensor reaches to the buffer's end, so that its shape does not follow the array's."""
        starts = np.cumsum([0, *(-(-array.size // _ALIGNMENT) * _ALIGNMENT for array in arrays)]).tolist()
        if (used := starts.pop()) > len(self._host):
            self._allocate(1 << used.bit_length())
        host = self._host.numpy()
        for start, array in zip(starts, arrays, strict=True):
            host[start : start + array.size] = array.ravel()
        self._buffer[:used].copy_(self._host[:used], non_blocking=True)
        sized = zip(starts, arrays[:-1], strict=False)
        return [
            *(self._buffer[at : at + array.size].view(array.shape) for at, array in sized),
            self._buffer[starts[-1] :],
        ]

    def _allocate(self, entries: int) -> None:
        self._host = self._device.host_buffer(entries, torch.int32)
        self._buffer = torch.empty(entries, dtype=torch.int32, device=self._device.place)


def _check(kind: str, indexes: NDArray[np.int32], wanted: int, limit: int) -> None:
    if len(indexes) != wanted or indexes.min() < 0 or indexes.max() >= limit:
        raise ValueError(f"a span lacks a {kind}, or has one outside [0, {limit})")
