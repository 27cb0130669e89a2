"""Storing new keys or values in a flat pool."""

from __future__ import annotations

from kvell.ops.arrays import Array, Indexes, SameArray, floats, indexes, on_gpu, writable
from kvell.ops.host_copies import on_host_copies


def destindex_copy_kv(key_cache: Array, mem_idx: Array, output: SameArray) -> SameArray:
    """output[mem_idx[i]] = key_cache[i], in place. key_cache is [tokens, heads, dim], output [slots, heads, dim]."""
    source, slots, pool = _check(key_cache, mem_idx, output)
    if on_gpu(pool):
        from kvell.ops import gpu

        gpu.copy_rows(source, slots, pool)
        return output
    # There is no arithmetic to share with the engine. As integers, NumPy moves each contiguous row as one block.
    bits = f"u{pool.itemsize}"
    pool.view(bits)[slots] = source.view(bits)
    return output


@on_host_copies
def ref_destindex_copy_kv(key_cache: Array, mem_idx: Array, output: SameArray) -> SameArray:
    """The plain form of `destindex_copy_kv`."""
    source, slots, pool = _check(key_cache, mem_idx, output)
    for slot, row in zip(slots, source.copy(), strict=True):  # the source may be a part of the pool
        pool[slot] = row
    return output


def _check(key_cache: Array, mem_idx: Array, output: Array) -> tuple[Array, Indexes, Array]:
    source = floats("key_cache", key_cache, "tokens", "kv_heads", "head_dim")
    pool = writable("output", output, "slots", *source.shape[1:], matching=source)
    return source, indexes("mem_idx", mem_idx, len(source), limit=len(pool)), pool
