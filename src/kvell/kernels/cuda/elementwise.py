"""RoPE, storing KV, and penalties. Each works in place, with any strides."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 512  # elements for one program


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> None:
    """Turns the first channel pairs of x [tokens, heads, dim] by cos and sin [tokens, 1, pairs]."""
    (tokens, heads, _), pairs = x.shape, cos.shape[2]
    if tokens * heads * pairs:
        strides = x.stride(), cos.stride(), sin.stride()
        _rotate[tokens, triton.cdiv(heads * pairs, _BLOCK)](x, cos, sin, *strides, heads, pairs, interleaved, _BLOCK)


def store(source: Tensor, slots: Tensor, pages: Tensor) -> None:
    """Puts each token of source [tokens, heads, dim] in its slot of pages [pages, page_size, heads, dim].

    Slot -1 is for padding, which goes nowhere. A value that is too large for the pages' type saturates.
    """
    tokens, heads, head_dim = source.shape
    if source.numel():
        shape, largest = (heads, head_dim, pages.shape[1]), torch.finfo(pages.dtype).max
        _store[tokens, triton.cdiv(heads * head_dim, _BLOCK)](
            source, slots, pages, source.stride(), pages.stride(), *shape, largest, _BLOCK
        )


def penalize(logits: Tensor, presence: Tensor, frequency: Tensor, rows: Tensor, ids: Tensor, counts: Tensor) -> None:
    """logits[rows, ids] -= counts * frequency[rows] + presence[rows], in float32. The vectors are contiguous."""
    if len(ids):
        _penalize[(triton.cdiv(len(ids), _BLOCK),)](
            logits, presence, frequency, rows, ids, counts, logits.stride(), len(ids), _BLOCK
        )


@triton.jit
def _rotate(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    x_strides: tl.tuple,
    cos_strides: tl.tuple,
    sin_strides: tl.tuple,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, places = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    heads, pairs, real = (places // PAIRS).to(tl.int64), (places % PAIRS).to(tl.int64), places < HEADS * PAIRS
    first = x + token * x_strides[0] + heads * x_strides[1] + (2 * pairs if INTERLEAVED else pairs) * x_strides[2]
    second = first + tl.cast(1 if INTERLEAVED else PAIRS, tl.int64) * x_strides[2]
    a, b = tl.load(first, real).to(tl.float32), tl.load(second, real).to(tl.float32)
    cosines = tl.load(cos + token * cos_strides[0] + pairs * cos_strides[2], real).to(tl.float32)
    sines = tl.load(sin + token * sin_strides[0] + pairs * sin_strides[2], real).to(tl.float32)
    tl.store(first, a * cosines - b * sines, real)
    tl.store(second, b * cosines + a * sines, real)


@triton.jit
def _store(
    source: tl.tensor,
    slots: tl.tensor,
    pages: tl.tensor,
    source_strides: tl.tuple,
    page_strides: tl.tuple,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    LARGEST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, places = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    heads, dims = (places // HEAD_DIM).to(tl.int64), (places % HEAD_DIM).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    real = (places < HEADS * HEAD_DIM) & (slot >= 0)
    data = tl.load(source + token * source_strides[0] + heads * source_strides[1] + dims * source_strides[2], real)
    if source.dtype != pages.dtype:
        data = data.to(tl.float32)
        data = tl.where(data > LARGEST, LARGEST, tl.where(data < -LARGEST, -LARGEST, data))  # NaN stays NaN
    target = pages + slot // PAGE_SIZE * page_strides[0] + slot % PAGE_SIZE * page_strides[1]
    tl.store(target + heads * page_strides[2] + dims * page_strides[3], data, real)


@triton.jit(do_not_specialize=["entries"])
def _penalize(
    logits: tl.tensor,
    presence: tl.tensor,
    frequency: tl.tensor,
    rows: tl.tensor,
    ids: tl.tensor,
    counts: tl.tensor,
    strides: tl.tuple,
    entries: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    real = places < entries
    row, token = tl.load(rows + places, real, 0).to(tl.int64), tl.load(ids + places, real, 0).to(tl.int64)
    charge = tl.load(counts + places, real, 0).to(tl.float32) * tl.load(frequency + row) + tl.load(presence + row)
    # Atomic, because an id that a row lists twice is charged twice.
    tl.atomic_add(logits + row * strides[0] + token * strides[1], -charge, real, sem="relaxed")
