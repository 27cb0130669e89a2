"""Paged attention for sequences of any lengths: one kernel serves prefill, decode and draft checks."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvell.kernels.tiles import AttentionPlan

LARGEST_HEAD = 512  # channels of 16 bits; the tiles of a wider one do not fit shared memory
_MOST_SPLITS = 32
_ENOUGH_PROGRAMS = 512  # a few for each multiprocessor of a large GPU
_BLOCK_BYTES = 16384  # of keys in one turn of the loop, and as much of values


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    plan: AttentionPlan,
    scale: float,
    causal: bool,
    window: int = 0,
    sinks: Tensor | None = None,
) -> Tensor:
    """query is [tokens, heads, dim], and keys and values [pages, page_size, kv_heads, dim], all with any strides.

    Values that are narrower than the keys must be their first channels, and are read once for both.
    With a `window`, a query sees only that many of the keys up to its own, and pages behind all windows are not read.
    One that sees no key gives zeros. `sinks` is contiguous float32 [heads]: the score of a key without a value.
    """
    (tokens, heads, head_dim), sequences, value_dim = query.shape, plan.sequences, values.shape[3]
    tiles, kv_heads, width = len(plan.tiles), keys.shape[2], _padded(value_dim)
    output = query.new_empty(tokens, heads, value_dim)
    if not tiles:
        return output
    # With too few tiles to fill a GPU, several programs share each one's keys, and leave their sums to `_merge`.
    splits = max(1, min(_MOST_SPLITS, _ENOUGH_PROGRAMS // (tiles * kv_heads)))
    parts = tokens * heads * splits if splits > 1 else 1
    sums, totals = (query.new_empty(parts, each, dtype=torch.float32) for each in (value_dim, 2))
    _attend[tiles, kv_heads, splits](
        query,
        keys,
        values,
        sinks,
        plan.page_ids,
        plan.tiles,
        output,
        sums,
        totals,
        query.stride(),
        keys.stride(),
        values.stride(),
        scale,
        window,
        plan.table,
        TABLES=plan.tables,
        TILE_FIELDS=plan.tiles.shape[1],
        HEAD_DIM=head_dim,
        VALUE_DIM=value_dim,
        GROUP=sequences.group,
        PAGE_SIZE=sequences.page_size,
        CAUSAL=causal,
        ROWS=sequences.tile_rows,
        KEYS=min(64, _BLOCK_BYTES // (width * keys.element_size())),
        WIDTH=width,
        REST_WIDTH=_padded(head_dim - value_dim),
        num_stages=2,
        num_warps=8 if width > 256 else 4,
    )
    if splits > 1:
        _merge[(tokens * heads,)](sums, totals, output, splits, HEAD_DIM=value_dim, SPLITS=_MOST_SPLITS, WIDTH=width)
    return output


def _padded(channels: int) -> int:
    """To a side of a tile that tensor cores take."""
    return max(16, 1 << (channels - 1).bit_length())


@triton.jit(do_not_specialize=["window", "table_number"])
def _attend(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor | None,
    page_ids: tl.tensor,
    tiles: tl.tensor,
    output: tl.tensor,
    partial_sums: tl.tensor,
    totals: tl.tensor,
    query_strides: tl.tuple,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    scale: tl.tensor,
    window: tl.tensor,
    table_number: tl.tensor,
    TABLES: tl.constexpr,
    TILE_FIELDS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    CAUSAL: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
    REST_WIDTH: tl.constexpr,
) -> None:
    """A program takes one tile of rows, one KV head, and every n-th block of keys."""
    tile = tiles + tl.program_id(0).to(tl.int64) * TILE_FIELDS
    kv_head, split, splits = tl.program_id(1).to(tl.int64), tl.program_id(2), tl.num_programs(2)
    query_count, key_count = tl.load(tile + 1), tl.load(tile + 2)
    table = page_ids + tl.load(tile + 3) * TABLES + table_number
    rows = tl.load(tile + 4) + tl.arange(0, ROWS)
    real = rows < query_count * GROUP
    tokens, heads = (tl.load(tile) + rows // GROUP).to(tl.int64), kv_head * GROUP + rows % GROUP
    dims = tl.arange(0, WIDTH).to(tl.int64)
    in_head = dims < VALUE_DIM

    # A row sees keys [begins, ends).
    ends = tl.where(real, key_count - (query_count - 1 - rows // GROUP if CAUSAL else 0), 0)
    begins = tl.where(window > 0, tl.maximum(ends - window, 0), 0)
    begin, end = tl.min(tl.where(real, begins, key_count)), tl.max(ends)

    starts = query + tokens * query_strides[0] + heads * query_strides[1]
    queries = tl.load(starts[:, None] + dims[None, :] * query_strides[2], real[:, None] & in_head[None, :], 0.0)
    peaks = tl.max(tl.abs(queries.to(tl.float32)), 1)
    if VALUE_DIM < HEAD_DIM:  # in one tile, 576 channels would be padded to 1,024
        rest = VALUE_DIM + tl.arange(0, REST_WIDTH).to(tl.int64)
        in_rest = (rest < HEAD_DIM)[None, :]
        rest_queries = tl.load(starts[:, None] + rest[None, :] * query_strides[2], real[:, None] & in_rest, 0.0)
        peaks = tl.maximum(peaks, tl.max(tl.abs(rest_queries.to(tl.float32)), 1))
    # Keys may be fp16, which ends at 2**16. A larger row hands a power of two over to its scale, and loses no digit.
    powers = (peaks.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    excess = tl.maximum(powers / 16384.0, 1.0)[:, None]
    queries, scales = (queries.to(tl.float32) / excess).to(keys.dtype.element_ty), scale * excess
    if VALUE_DIM < HEAD_DIM:
        rest_queries = (rest_queries.to(tl.float32) / excess).to(keys.dtype.element_ty)
    largest = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    if sinks is not None:  # the first split has seen them already
        largest = tl.where(split == 0, tl.load(sinks + heads), largest)
        total = tl.where(split == 0, 1.0, total)
    sums = tl.zeros([ROWS, WIDTH], tl.float32)
    for block in range(begin // KEYS + split, tl.cdiv(end, KEYS), splits):
        positions = block * KEYS + tl.arange(0, KEYS)
        # Keys are read by whole pages: a finer mask would forbid wide loads where they lie along positions.
        entries = positions // PAGE_SIZE
        paged = (entries >= begin // PAGE_SIZE) & (entries < tl.cdiv(end, PAGE_SIZE))
        pages = tl.load(table + entries * TABLES, paged, 0).to(tl.int64)
        slots = (positions % PAGE_SIZE).to(tl.int64)
        keys_at = keys + pages * key_strides[0] + slots * key_strides[1] + kv_head * key_strides[2]
        at = values + pages * value_strides[0] + slots * value_strides[1] + kv_head * value_strides[2]
        needed = ((positions >= begin) & (positions < end))[:, None]  # others may hold NaN, which no weight cancels
        some_values = tl.load(at[:, None] + dims[None, :] * value_strides[3], needed & in_head[None, :], 0.0)
        if VALUE_DIM < HEAD_DIM:
            some_keys = tl.load(keys_at[:, None] + rest[None, :] * key_strides[3], needed & in_rest, 0.0)
            scores = tl.dot(rest_queries, tl.trans(some_keys), input_precision="ieee")
            scores = tl.dot(queries, tl.trans(some_values), scores, input_precision="ieee")
        else:
            readable = paged[None, :] & in_head[:, None]
            some_keys = tl.load(keys_at[None, :] + dims[:, None] * key_strides[3], readable, 0.0)
            scores = tl.dot(queries, some_keys, input_precision="ieee")

        seen = (positions[None, :] >= begins[:, None]) & (positions[None, :] < ends[:, None])
        scores = tl.where(seen, scores * scales, float("-inf"))
        earlier, largest = largest, tl.maximum(largest, tl.max(scores, 1))
        shift = tl.where(largest == float("-inf"), 0.0, largest)
        weights, fading = tl.exp(scores - shift[:, None]), tl.exp(earlier - shift)
        total = total * fading + tl.sum(weights, 1)
        sums = tl.dot(weights.to(some_values.dtype), some_values, sums * fading[:, None], input_precision="ieee")

    places = (tokens * tl.num_programs(1) * GROUP + heads) * splits + split
    offsets, inside = places[:, None] * VALUE_DIM + dims[None, :], real[:, None] & in_head[None, :]
    if splits > 1:
        tl.store(totals + 2 * places, largest, real)
        tl.store(totals + 2 * places + 1, total, real)
        tl.store(partial_sums + offsets, sums, inside & (total != 0)[:, None])
    else:
        tl.store(output + offsets, sums / tl.where(total == 0, 1.0, total)[:, None], inside)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    sums: tl.tensor,
    totals: tl.tensor,
    output: tl.tensor,
    splits: tl.tensor,
    HEAD_DIM: tl.constexpr,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A program takes one query's head, and weighs each split by its largest score."""
    row, split, dims = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS), tl.arange(0, WIDTH)
    places = row * splits + split
    largest = tl.load(totals + 2 * places, split < splits, float("-inf"))
    parts = tl.load(totals + 2 * places + 1, split < splits, 0.0)
    shift = tl.max(largest)
    weights = tl.exp(largest - tl.where(shift == float("-inf"), 0.0, shift))
    written = (parts != 0)[:, None] & (dims < HEAD_DIM)[None, :]
    merged = tl.sum(weights[:, None] * tl.load(sums + places[:, None] * HEAD_DIM + dims[None, :], written, 0.0), 0)
    total = tl.sum(weights * parts)
    tl.store(output + row * HEAD_DIM + dims, merged / tl.where(total == 0, 1.0, total), dims < HEAD_DIM)
