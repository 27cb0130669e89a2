"""Every form of attention arguments, checked and brought to one: queries, and pages of keys and values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from kvell.ops.arrays import Array, Indexes, check_range, floats, indexes, lengths_between, on_gpu, on_host, table

_LARGEST_SCALE = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class AttentionJob:
    """A flat pool, or packed keys, are pages of one slot."""

    queries: Array  # [sum of query_counts, heads, head_dim]
    keys: Array  # [pages, page_size, kv_heads, head_dim]; the caller's memory, with any strides
    values: Array
    page_ids: Array  # the pages that each sequence's keys fill, sequence after sequence; on the host or beside them
    query_counts: Indexes  # [sequences]
    key_counts: Indexes
    scale: float
    causal: bool


def token_job(
    query: Array,
    key_cache: Array,
    value_cache: Array,
    reg_tokens: Array,
    b_req_idx: Array,
    b_seq_len: Array,
    scale: float,
) -> AttentionJob:
    queries = floats("query", query, "batch", "heads", "head_dim")
    keys, values = _pages(queries, "key_cache", key_cache, "value_cache", value_cache, paged=False)
    slots = table("reg_tokens", reg_tokens, "requests", "width")
    rows = indexes("b_req_idx", b_req_idx, len(queries), limit=len(slots))
    key_counts = indexes("b_seq_len", b_seq_len, len(queries), limit=slots.shape[1] + 1, error=ValueError)
    page_ids = _entries_in_use("reg_tokens", slots, rows, key_counts, keys)
    query_counts = np.ones(len(queries), np.int64)
    return AttentionJob(queries, keys, values, page_ids, query_counts, key_counts, _scale(scale), causal=False)


def varlen_job(
    query: Array,
    key: Array,
    value: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    scale: float | None,
    causal: bool,
    block_table: Array | None,
) -> AttentionJob:
    if not isinstance(causal, bool | np.bool_):
        raise TypeError(f"causal must be True or False, not {type(causal).__name__}")
    paged = block_table is not None
    queries = floats("query", query, "tokens", "heads", "head_dim")
    keys, values = _pages(queries, "key", key, "value", value, paged)
    query_counts = lengths_between("cu_seqlens_q", cu_seqlens_q, "sequences + 1", len(queries))
    sequences = len(query_counts)
    key_counts = lengths_between("cu_seqlens_k", cu_seqlens_k, sequences + 1, None if paged else len(keys))
    if paged:
        blocks = table("block_table", block_table, sequences, "width")
        page_counts = -(-key_counts // keys.shape[1])
        if (most := page_counts.max(initial=0)) > blocks.shape[1]:
            raise ValueError(
                f"block_table is {blocks.shape[1]} wide, but a sequence of cu_seqlens_k fills {most} pages"
            )
        page_ids = _entries_in_use("block_table", blocks, np.arange(sequences), page_counts, keys)
    else:
        page_ids = np.arange(len(keys))
    scale = queries.shape[2] ** -0.5 if scale is None else _scale(scale)
    return AttentionJob(queries, keys, values, page_ids, query_counts, key_counts, scale, bool(causal))


def _pages(
    queries: Array, key_name: str, key: Array, value_name: str, value: Array, paged: bool
) -> tuple[Array, Array]:
    _, heads, head_dim = queries.shape
    if heads == 0 or head_dim == 0:
        raise ValueError(f"query needs at least one head and one channel, but has shape {list(queries.shape)}")
    leading = ("pages", "page_size") if paged else ("slots",)
    keys = floats(key_name, key, *leading, "kv_heads", head_dim, matching=queries)
    values = floats(value_name, value, *keys.shape, matching=queries)
    if not paged:
        keys, values = keys[:, None], values[:, None]
    _, page_size, kv_heads, _ = keys.shape
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"{key_name} has {kv_heads} heads, which must divide the {heads} heads of query")
    if page_size == 0:
        raise ValueError(f"{key_name} needs at least one slot in a page")
    return keys, values


def _entries_in_use(name: str, entries: Array, rows: Indexes, counts: Indexes, pages: Array) -> Array:
    """The first `count` entries of each row. The others are never looked at, so they may hold anything."""
    if on_gpu(entries) and on_gpu(pages):  # a table can be far larger than what a call uses of it, so it stays there
        from kvell.ops.gpu_indexes import leading_entries

        check_range(name, page_ids := leading_entries(entries, rows, counts), len(pages))
        return page_ids
    entries = on_host(entries)
    used = [entries[row, :count] for row, count in zip(rows.tolist(), counts.tolist(), strict=True)]
    return indexes(name, np.concatenate(used) if used else np.empty(0, np.int64), "entries", len(pages))


def _scale(given: Any) -> float:
    value = given.item() if getattr(given, "shape", None) == () else given  # NumPy scalars too
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"scale must be a number, not {type(given).__name__}")
    if not abs(value) <= _LARGEST_SCALE:  # also refuses NaN
        raise ValueError(f"scale must be finite in float32, not {value}")
    return float(value)
