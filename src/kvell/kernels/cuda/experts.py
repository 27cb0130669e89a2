"""A mixture of experts, as two grouped multiplies whose grids do not depend on the routing."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvell.kernels.gating import ExpertWeights
from kvell.kernels.tiles import SHORT_SPAN
from kvell.program.blocks import SILU

_COLUMNS = 64
_DEPTH_BYTES = 128  # of each row, in one turn of the loop


def mix_experts(x: Tensor, experts: ExpertWeights, weights: Tensor, ids: Tensor) -> Tensor:
    """Each token's weighted sum of gated MLPs, in float32.

    x is [tokens, hidden], with any strides. weights (float32) and ids (int64) are contiguous [tokens, chosen].
    """
    gate_up, down, gate_up_bias, down_bias, gating = experts
    activation = gating or SILU
    (tokens, chosen), (count, hidden, inner) = ids.shape, down.shape
    # A *pair* is one token's use of one expert. `order` lists them expert by expert, and `borders` divides that.
    sorted_ids, order = ids.flatten().sort(stable=True)
    borders = torch.searchsorted(sorted_ids, torch.arange(count + 1, device=ids.device))
    dtype = x.dtype if x.dtype == gate_up.dtype == down.dtype else torch.float32
    rows, pairs = 64 if tokens > SHORT_SPAN and dtype.itemsize == 2 else 16, len(order)
    tiles = min(pairs, pairs // rows + count)  # at most; an expert leaves no more than one partly filled

    def multiply(inputs: Tensor, matrices: Tensor, biases: Tensor | None, output: Tensor, first: bool) -> Tensor:
        _multiply[tiles, triton.cdiv(output.shape[1], _COLUMNS)](
            inputs,
            matrices,
            biases,
            output,
            order,
            borders,
            weights,
            inputs.stride(),
            matrices.stride(),
            EXPERTS=count,
            OUTPUTS=output.shape[1],
            INPUTS=inputs.shape[1],
            PAIRS_PER_ROW=chosen if first else 1,
            GATED=first and gating is not None,
            SQUARED=first and gating is None,
            SLOPE=activation.slope,
            CUBIC=activation.cubic,
            LIMIT=activation.limit if math.isfinite(activation.limit) else None,
            SHIFT=activation.shift,
            ALL_EXPERTS=triton.next_power_of_2(count),
            ROWS=rows,
            COLUMNS=_COLUMNS,
            DEPTH=_DEPTH_BYTES // dtype.itemsize,
        )
        return output

    activated = multiply(x.to(dtype), gate_up, gate_up_bias, x.new_empty(pairs, inner, dtype=dtype), first=True)
    results = multiply(activated, down, down_bias, x.new_empty(pairs, hidden, dtype=torch.float32), first=False)
    return results.view(tokens, chosen, hidden).sum(1)


@triton.jit
def _multiply(
    x: tl.tensor,
    matrices: tl.tensor,
    biases: tl.tensor | None,
    output: tl.tensor,
    order: tl.tensor,
    borders: tl.tensor,
    weights: tl.tensor,
    x_strides: tl.tuple,
    matrix_strides: tl.tuple,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    GATED: tl.constexpr,
    SQUARED: tl.constexpr,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
    ALL_EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A program takes a tile of one expert's pairs, and some columns: of the activation, or of weight * product."""
    tile, every = tl.program_id(0), tl.arange(0, ALL_EXPERTS)
    pair_counts = tl.load(borders + every + 1, every < EXPERTS, 0) - tl.load(borders + every, every < EXPERTS, 0)
    tile_counts = tl.cdiv(pair_counts.to(tl.int32), ROWS)
    before = tl.cumsum(tile_counts, 0) <= tile
    expert = tl.sum(before.to(tl.int32)).to(tl.int64)
    if expert >= EXPERTS:
        return
    places = tl.load(borders + expert) + (tile - tl.sum(tl.where(before, tile_counts, 0))) * ROWS + tl.arange(0, ROWS)
    real = places < tl.load(borders + expert + 1)
    pairs = tl.load(order + places, real, 0)
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)

    inputs = x + (pairs // PAIRS_PER_ROW * x_strides[0])[:, None]
    matrix = matrices + expert * matrix_strides[0]
    product, up = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for step in range(tl.cdiv(INPUTS, DEPTH)):
        depths = (step * DEPTH + tl.arange(0, DEPTH)).to(tl.int64)
        left = tl.load(inputs + depths[None, :] * x_strides[1], real[:, None] & (depths < INPUTS)[None, :], 0.0)
        inside = (depths < INPUTS)[:, None] & (columns < OUTPUTS)[None, :]
        at = matrix + depths[:, None] * matrix_strides[2]
        right = tl.load(at + columns[None, :] * matrix_strides[1], inside, 0.0)
        product = tl.dot(left, right.to(left.dtype), product, input_precision="ieee")
        if GATED:
            right = tl.load(at + (columns + OUTPUTS)[None, :] * matrix_strides[1], inside, 0.0)
            up = tl.dot(left, right.to(left.dtype), up, input_precision="ieee")
    if biases is not None:
        own = biases + expert * (2 * OUTPUTS if GATED else OUTPUTS) + columns
        product += tl.load(own, columns < OUTPUTS, 0.0)[None, :]
        if GATED:
            up += tl.load(own + OUTPUTS, columns < OUTPUTS, 0.0)[None, :]
    if GATED:
        if LIMIT is not None:  # with `where`, NaN stays NaN
            product = tl.where(product > LIMIT, LIMIT, product)
            up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        product *= tl.sigmoid(product * (SLOPE + CUBIC * product * product if CUBIC != 0 else SLOPE)) * (up + SHIFT)
    elif SQUARED:
        product = tl.where(product < 0, 0.0, product * product)
    else:
        product *= tl.load(weights + pairs)[:, None]
    tl.store(
        output + pairs[:, None] * OUTPUTS + columns[None, :], product, real[:, None] & (columns < OUTPUTS)[None, :]
    )
