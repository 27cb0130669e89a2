"""Copies between the caches of one endpoint. Every source byte is read before it is overwritten."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from kvell.transfer import checks
from kvell.transfer.memory import Region, Spans, align
from kvell.transfer.status import Status, TransferError, invalid


def copy_row(src: Region, dst: Region, src_row: int, dst_row: int, offset: int, size: int) -> None:
    _check_alike(src, dst)
    src_row = checks.integer("src_batch_index", src_row, 0, src.layout.rows - 1)
    dst_row = checks.integer("dst_batch_index", dst_row, 0, dst.layout.rows - 1)
    shorter = min(src.layout.stride, dst.layout.stride)
    offset = checks.integer("offset", offset, 0, shorter - 1)
    if checks.integer("size", size, -1) == -1:
        size = src.layout.stride - offset
    lengths = np.array([checks.integer("size", size, 1, shorter - offset)])
    source = Spans(src.flats, np.array([src_row * src.layout.stride + offset]), lengths)
    target = Spans(dst.flats, np.array([dst_row * dst.layout.stride + offset]), lengths)
    _copy(source, [target], overlapping=src_row == dst_row if src is dst else _share_memory(src, dst))


def copy_blocks(src: Region, dst: Region, src_blocks: Any, dst_blocks_list: Iterable[Any]) -> None:
    _check_alike(src, dst)
    if src.layout.stride != dst.layout.stride:
        message = f"blocks of {src.layout.stride} bytes cannot be copied to blocks of {dst.layout.stride}"
        raise TransferError(Status.FAILED, message)
    rows = checks.blocks("src_blocks", src_blocks)
    lists = [checks.blocks("each of dst_blocks_list", d) for d in checks.items("dst_blocks_list", dst_blocks_list)]
    if not lists:
        raise invalid("dst_blocks_list is empty")
    for dst_rows in lists:
        checks.paired(rows, dst_rows)
        dst.check_rows(dst_rows)
    src.check_rows(rows)
    overlapping = bool(np.isin(np.concatenate(lists), rows).any()) if src is dst else _share_memory(src, dst)
    tensors, size = range(src.layout.num_tensors), len(rows) * src.layout.stride
    _copy(src.spans(tensors, rows, size), [dst.spans(tensors, d, size) for d in lists], overlapping)


def _copy(source: Spans, targets: list[Spans], overlapping: bool) -> None:
    if overlapping or not source.on_host or not targets[0].on_host:
        stage = source.gathered()
        for target in targets:
            target.scatter(stage)
        return
    for target in targets:
        aligned = align((source.offsets, source.lengths), (target.offsets, target.lengths), source.size)
        pieces = np.stack(aligned, axis=1).tolist()
        for read, written in zip(source.flats, target.flats, strict=True):
            for start, to, length in pieces:
                written[to : to + length] = read[start : start + length]


def _check_alike(src: Region, dst: Region) -> None:
    first, second = (f"{side.layout.num_tensors} tensors of {side.layout.data_type.name}" for side in (src, dst))
    if first != second:
        raise invalid(f"the source has {first}, but the destination has {second}")
    dst.check_writable()


def _share_memory(src: Region, dst: Region) -> bool:
    """Two caches may have been registered over the same buffers."""
    read, written = (
        np.array([flat.ctypes.data for flat in side.flats if isinstance(flat, np.ndarray)]) for side in (src, dst)
    )
    gaps = written[:, None] - read
    return bool(((gaps > -dst.layout.tensor_bytes) & (gaps < src.layout.tensor_bytes)).any())
