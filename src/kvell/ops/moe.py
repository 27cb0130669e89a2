"""Mixture of experts: choosing each token's experts, and running them."""

from __future__ import annotations

from numbers import Integral

import numpy as np

from kvell import _native
from kvell.ops.arrays import Array, Indexes, floats, indexes, like, on_gpu, same_kind, table
from kvell.ops.host_copies import on_host_copies
from kvell.ops.native import cpu_for, dense, exportable

_BLOCK = 64  # the kernels pad rows to a multiple of it


def moe_topk_softmax(gating_output: Array, top_k: int, renormalize: bool = True) -> tuple[Array, Array]:
    """The float32 weights and int32 ids [tokens, top_k] of the likeliest experts under logits [tokens, experts]."""
    logits = _check_routing(gating_output, top_k)
    if on_gpu(logits):
        from kvell.kernels.routing import choose_experts

        chosen, places = choose_experts(logits, int(top_k), bool(renormalize))
        return chosen, places.int()
    weights, ids = np.empty((len(logits), top_k), np.float32), np.empty((len(logits), top_k), np.int32)
    _native.route(cpu_for(0), logits, bool(renormalize), weights, ids)
    return same_kind(gating_output, weights), same_kind(gating_output, ids)


@on_host_copies
def ref_moe_topk_softmax(gating_output: Array, top_k: int, renormalize: bool = True) -> tuple[Array, Array]:
    """The plain form of `moe_topk_softmax`."""
    logits = _check_routing(gating_output, top_k).astype(np.float64)
    ids = np.argsort(-logits, axis=1, kind="stable")[:, :top_k]
    every = np.exp(logits - logits.max(axis=1, keepdims=True))
    chosen = np.take_along_axis(every, ids, axis=1)
    weights = chosen / (chosen if renormalize else every).sum(axis=1, keepdims=True)
    return same_kind(gating_output, weights.astype(np.float32)), same_kind(gating_output, ids.astype(np.int32))


def fused_moe(hidden_states: Array, w13: Array, w2: Array, topk_weights: Array, topk_ids: Array) -> Array:
    """Each token's weighted sum of gated MLPs. w13 is [experts, 2 * inner, hidden], gate rows first."""
    x, gate_up, down, weights, ids = _check_experts(hidden_states, w13, w2, topk_weights, topk_ids)
    if on_gpu(x):
        from kvell.ops import gpu

        return gpu.mix_experts(x, gate_up, down, weights, ids)
    tokens, width = x.shape
    padded, output = np.zeros((2, tokens, -(-width // _BLOCK) * _BLOCK), np.float32)
    if x.size and down.size and ids.size:
        padded[:, :width] = x
        used, places = np.unique(ids.reshape(-1), return_inverse=True)
        stacks = (exportable(np.require(stack, requirements=["C_CONTIGUOUS", "ALIGNED"])) for stack in (gate_up, down))
        cpu = cpu_for(3 * ids.size * down[0].size)
        _native.mix_experts(cpu, padded, next(stacks), next(stacks), used, places, weights.reshape(-1), output)
    return like(hidden_states, output[:, :width].astype(x.dtype))


@on_host_copies
def ref_fused_moe(hidden_states: Array, w13: Array, w2: Array, topk_weights: Array, topk_ids: Array) -> Array:
    """The plain form of `fused_moe`."""
    x, gate_up, down, weights, ids = _check_experts(hidden_states, w13, w2, topk_weights, topk_ids)
    output = np.zeros(x.shape)
    for (token, rank), expert in np.ndenumerate(ids):
        gate, up = np.split(gate_up[expert].astype(np.float64) @ x[token].astype(np.float64), 2)
        silu = gate * 0.5 * (1 + np.tanh(gate / 2))
        output[token] += weights[token, rank] * (down[expert].astype(np.float64) @ (silu * up))
    return like(hidden_states, output.astype(x.dtype))


def _check_routing(gating_output: Array, top_k: int) -> Array:
    logits = floats("gating_output", gating_output, "tokens", "experts")
    if not isinstance(top_k, Integral) or not 1 <= int(top_k) <= logits.shape[1]:
        raise ValueError(f"top_k must be a whole number from 1 to the {logits.shape[1]} experts, not {top_k!r}")
    return dense(logits)


def _check_experts(
    hidden_states: Array, w13: Array, w2: Array, topk_weights: Array, topk_ids: Array
) -> tuple[Array, Array, Array, Array, Indexes]:
    x = floats("hidden_states", hidden_states, "tokens", "hidden")
    down = floats("w2", w2, "experts", x.shape[1], "inner", beside=x)
    gate_up = floats("w13", w13, len(down), 2 * down.shape[2], x.shape[1], beside=x)
    weights = floats("topk_weights", topk_weights, len(x), "top_k", beside=x)
    ids = table("topk_ids", topk_ids, *weights.shape).reshape(-1)
    return x, gate_up, down, dense(weights), indexes("topk_ids", ids, len(ids), len(down)).reshape(weights.shape)
