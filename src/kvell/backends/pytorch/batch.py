"""A step's spans as index tensors, which reach the device in one copy."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvell.backends.pytorch.device import Device
from kvell.kernels.carry import NO_STORE, CarryPlan, list_spans
from kvell.kernels.tiles import AttentionPlan, Counts, Sequences
from kvell.program.blocks import Attending, Program
from kvell.program.layout import PageLayout
from kvell.program.step import PAGE_TOKENS, RECENT_ROWS, Work

_LEAST_ENTRIES = 1 << 18  # enough for 64 sequences of 100,000 tokens in one table
_ALIGNMENT = 4  # entries; Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes

Shape = tuple[int, int]  # of a block that attends: the heads of one KV head, and their channels


class Batch(NamedTuple):
    tokens: Tensor  # [tokens], as are the positions and each table's slots
    positions: Tensor
    slots: list[Tensor]  # where each token's KV goes: page * PAGE_TOKENS + offset, or -1 for padding
    plans: dict[Shape, AttentionPlan]
    predicting: tuple[Tensor, Batch] | None = None  # unless all rows do: their numbers, and a batch of them alone
    carry: CarryPlan | None = None
    given: Tensor | None = None  # [tokens, hidden], for a drafting head

    def plan(self, block: Attending, table: int) -> AttentionPlan:
        return self.plans[_shape(block)]._replace(table=table)


def decode_size(streams: int) -> int:
    """The rows that a decode step is padded to: 1, 2, 4, or a multiple of 8."""
    return 1 << (streams - 1).bit_length() if streams <= 8 else -(-streams // 8) * 8


class Staging:
    """Decode steps of one `decode_size` have the same shapes at the same addresses, as a CUDA graph needs.

    That holds if each span is one token that predicts and replays none, and until a step outgrows the buffer. A batch
    is valid until the next is staged.
    """

    def __init__(self, program: Program, layout: PageLayout, device: Device) -> None:
        self._vocab_size, self._tables, self._device = program.vocab_size, layout.tables, device
        self._state = layout.state
        self._shapes = sorted({_shape(block) for block in program.attending})
        self._sharing_shapes = sorted({_shape(block) for block in program.attending if block.source is not None})
        self._allocate(_LEAST_ENTRIES)

    def stage(self, batch: Sequence[Work], pool_pages: int) -> Batch:
        streams, tables = len(batch), self._tables
        padding = decode_size(streams) - streams if all(work.length == 1 for work in batch) else 0
        # A padding row is a sequence of one query and no keys.
        query_counts = np.array([work.length for work in batch] + [1] * padding)
        key_counts = np.array([work.start + work.length for work in batch] + [0] * padding)
        page_counts = -(-key_counts[:streams] // PAGE_TOKENS)
        used = (work.pages.reshape(tables, -1)[:, :count] for work, count in zip(batch, page_counts, strict=True))
        page_ids = np.concatenate([*used], axis=1)
        tokens = np.concatenate([work.tokens[work.start : work.start + work.length] for work in batch])
        # On a GPU, a wild index would spoil other requests' pages, or end the process.
        _check("token", tokens, query_counts[:streams].sum(), self._vocab_size)
        _check("page", page_ids, page_counts.sum(), pool_pages)

        owners = np.arange(streams).repeat(query_counts[:streams])
        positions = np.arange(len(tokens)) + (key_counts - query_counts.cumsum())[owners]
        pages = page_ids[:, (page_counts.cumsum() - page_counts)[owners] + positions // PAGE_TOKENS]
        rows = np.zeros((2 + tables, len(tokens) + padding), np.int32)
        rows[:, : len(tokens)] = tokens, positions, *(pages * PAGE_TOKENS + positions % PAGE_TOKENS)
        rows[2:, len(tokens) :] = -1
        everything = _sequences(self._shapes, query_counts, key_counts)
        arrays = [*rows, *(each.tiles() for each in everything.values())]

        outputs, fewer = np.array([work.outputs for work in batch]), None
        if outputs.sum() < len(tokens):
            kept = np.flatnonzero(positions >= (key_counts[:streams] - outputs)[owners])
            fewer = _sequences(self._sharing_shapes, outputs, key_counts[:streams])
            arrays += [*rows[:2, kept], *(each.tiles() for each in fewer.values()), kept]
        carried = self._list_carries(batch, padding, pool_pages) if self._state.pages else []
        *sent, table = self._send([*carried, *arrays, page_ids.T])
        carry = CarryPlan(carried[0], sent[0], sent[1], self._state.pages, sent[2], sent[3]) if carried else None
        sent, given = sent[len(carried) :], [work.given for work in batch if work.given is not None]

        def take(each: Iterator[Tensor], stored: int, shapes: dict[Shape, Sequences]) -> Batch:
            tokens, positions, *slots = (next(each) for _ in range(2 + stored))
            plans = {shape: AttentionPlan(lengths, next(each), table, tables) for shape, lengths in shapes.items()}
            return Batch(tokens, positions, slots, plans)

        whole = take(each := iter(sent), tables, everything)._replace(carry=carry)
        if given:
            whole = whole._replace(given=self._device.upload(np.pad(np.concatenate(given), [(0, padding), (0, 0)])))
        return whole if fewer is None else whole._replace(predicting=(sent[-1], take(each, 0, fewer)))

    def _list_carries(self, batch: Sequence[Work], padding: int, pool_pages: int) -> list[NDArray[np.int32]]:
        """The `spans`, `pages`, `owners` and `fresh` of a `CarryPlan`."""
        count, recent = self._state
        tables, positions = np.zeros((len(batch) + padding, 2 * count + recent), np.int32), []
        for table, work in zip(tables, batch, strict=False):
            pages, settled, firm = work.carry or (table[:0], 0, 0)
            end = work.start + work.length
            lag = max(work.start - settled, end - firm)
            if not (0 <= settled <= min(work.start, firm) and firm <= end and lag <= RECENT_ROWS):
                raise ValueError("a span is too far from its state")
            wanted = 2 * count + recent * (lag > 0)
            _check("page", pages[:wanted], wanted, pool_pages)
            table[:wanted] = pages[:wanted]
            positions.append((settled, work.start, firm, end))
        spans, owners, fresh = list_spans(positions + [(0, 0, NO_STORE, 1)] * padding)
        return [spans, tables, owners, fresh]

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


def _shape(block: Attending) -> Shape:
    return block.heads // block.kv_heads, block.head_dim


def _sequences(shapes: list[Shape], query_counts: Counts, key_counts: Counts) -> dict[Shape, Sequences]:
    return {shape: Sequences(query_counts, key_counts, PAGE_TOKENS, *shape, key_itemsize=2) for shape in shapes}


def _check(kind: str, indexes: NDArray[np.int32], wanted: int, limit: int) -> None:
    if indexes.shape[-1] != wanted or indexes.min() < 0 or indexes.max() >= limit:
        raise ValueError(f"a span lacks a {kind}, or has one outside [0, {limit})")
