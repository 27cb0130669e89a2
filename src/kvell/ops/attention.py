"""Grouped-query attention: one decode step over a flat pool, or any number of queries over packed or paged keys."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from kvell import _native
from kvell.ops.arrays import Array, like, on_gpu, writable
from kvell.ops.attention_job import AttentionJob, token_job, varlen_job
from kvell.ops.host_copies import on_host_copies
from kvell.ops.native import cpu_for, dense, exportable


def token_attention(
    query: Array,
    key_cache: Array,
    value_cache: Array,
    reg_tokens: Array,
    b_req_idx: Array,
    b_seq_len: Array,
    scale: float,
    max_context_len: int | None = None,
    partition: int | None = None,
    output: Array | None = None,
) -> Array:
    """Row b of query [batch, heads, dim] attends to slots reg_tokens[b_req_idx[b], :b_seq_len[b]] of the caches.

    The caches are [slots, kv_heads, dim]. Returns `output`, filled in place, or a new array like `query`.
    `max_context_len` and `partition` are accepted for ixformer's sake and have no effect.
    """
    job = token_job(query, key_cache, value_cache, reg_tokens, b_req_idx, b_seq_len, scale)
    return _deliver(_attend, job, query, output)


@on_host_copies
def ref_token_attention(
    query: Array,
    key_cache: Array,
    value_cache: Array,
    reg_tokens: Array,
    b_req_idx: Array,
    b_seq_len: Array,
    scale: float,
    max_context_len: int | None = None,
    partition: int | None = None,
    output: Array | None = None,
) -> Array:
    """The plain form of `token_attention`."""
    job = token_job(query, key_cache, value_cache, reg_tokens, b_req_idx, b_seq_len, scale)
    return _deliver(_attend_plainly, job, query, output)


def varlen_attention(
    query: Array,
    key: Array,
    value: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    scale: float | None = None,
    causal: bool = False,
    block_table: Array | None = None,
    output: Array | None = None,
) -> Array:
    """softmax(scale * q kᵀ) v for each of the sequences packed in query [tokens, heads, dim].

    key and value are [keys, kv_heads, dim], or [pages, page_size, kv_heads, dim] with a `block_table`.
    If `causal`, query i of Lq sees keys up to i + Lk - Lq. `scale` defaults to 1 / sqrt(dim).
    Returns `output`, filled in place, or a new array like `query`.
    """
    job = varlen_job(query, key, value, cu_seqlens_q, cu_seqlens_k, scale, causal, block_table)
    return _deliver(_attend, job, query, output)


@on_host_copies
def ref_varlen_attention(
    query: Array,
    key: Array,
    value: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    scale: float | None = None,
    causal: bool = False,
    block_table: Array | None = None,
    output: Array | None = None,
) -> Array:
    """The plain form of `varlen_attention`."""
    job = varlen_job(query, key, value, cu_seqlens_q, cu_seqlens_k, scale, causal, block_table)
    return _deliver(_attend_plainly, job, query, output)


def _deliver(attend: Callable[[AttentionJob], Array], job: AttentionJob, query: Array, output: Array | None) -> Array:
    """The result is complete before `output` is touched, so `output` may be one of the inputs."""
    if output is None:
        return attend(job) if on_gpu(query) else like(query, attend(job).astype(job.queries.dtype, copy=False))
    target = writable("output", output, *job.queries.shape, matching=job.queries)
    target[...] = attend(job)
    return output


def _attend(job: AttentionJob) -> Array:
    if on_gpu(job.queries):
        from kvell.ops import gpu

        return gpu.attend(job)
    if not (job.keys.flags.aligned and job.values.flags.aligned):
        # Native code needs whole elements at whole strides. Only the pages in use are copied.
        used, page_ids = np.unique(job.page_ids, return_inverse=True)
        job = replace(job, keys=job.keys[used], values=job.values[used], page_ids=page_ids)
    _, heads, head_dim = job.queries.shape
    result = np.empty(job.queries.shape, np.float32)
    _native.attend(
        cpu_for(2 * int(job.query_counts @ job.key_counts) * heads * head_dim),
        dense(job.queries),
        exportable(job.keys),
        exportable(job.values),
        job.page_ids,
        job.query_counts,
        job.key_counts,
        job.scale,
        job.causal,
        result,
    )
    return result


def _attend_plainly(job: AttentionJob) -> NDArray[np.float64]:
    _, page_size, kv_heads, head_dim = job.keys.shape
    result = np.zeros(job.queries.shape)
    row = first_page = 0
    for query_count, key_count in zip(job.query_counts, job.key_counts, strict=True):
        positions = np.arange(key_count)
        slots = job.page_ids[first_page + positions // page_size], positions % page_size
        keys, values = (pages[slots].astype(np.float64).swapaxes(0, 1) for pages in (job.keys, job.values))
        for i in range(query_count):
            seen = i + 1 + key_count - query_count if job.causal else key_count
            if seen > 0:
                query = job.queries[row].astype(np.float64).reshape(kv_heads, -1, head_dim)
                scores = job.scale * (query @ keys[:, :seen].mT)  # [kv_heads, group, seen]
                weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
                result[row] = (weights / weights.sum(axis=-1, keepdims=True) @ values[:, :seen]).reshape(-1, head_dim)
            row += 1
        first_page += -(-key_count // page_size)
    return result
