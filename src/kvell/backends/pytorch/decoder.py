"""Replays a program's ops. With the Triton kernels, nothing here waits for the device or asks it for a size."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear, rms_norm, silu

from kvell.backends.pytorch.batch import Batch
from kvell.backends.pytorch.device import Kernels
from kvell.backends.pytorch.pool import DevicePages
from kvell.backends.pytorch.weights import Attention, Block, Experts, GatedMlp, Linear, Norm, Weights
from kvell.kernels.routing import choose_experts
from kvell.program.blocks import Program


class Decoder:
    """The residual stream, norms, angles and logits are float32, whatever the matrices are."""

    def __init__(self, program: Program, weights: Weights, kernels: Kernels) -> None:
        self._program, self._weights, self._kernels = program, weights, kernels
        self._shape = program.attending[0]
        self.dtype = weights.embedding.dtype
        # At most this much is alive for a token: a few float32 copies of the residual stream, and of a block's widest.
        self.token_bytes = 12 * (2 * weights.embedding.shape[1] + max(map(_width, weights.blocks)))

    def run(self, batch: Batch, pool: DevicePages) -> Tensor:
        """Stores the batch's KV, and returns its last hidden states [tokens, hidden]."""
        program, weights = self._program, self._weights
        angles = batch.positions[:, None, None] * weights.frequencies
        turns = _scaled(angles.cos(), self._shape.rope.gain), _scaled(angles.sin(), self._shape.rope.gain)
        x = _scaled(embedding(batch.tokens, weights.embedding).float(), program.embedding_gain)
        layers = iter(pool.layers)
        for block in weights.blocks:
            normed = _norm(x, block.norm)
            if isinstance(block, Attention):
                x += _norm(self._attention(block, normed, batch, turns, *next(layers)), block.after)
            elif isinstance(block, GatedMlp):
                x += _norm(_gated_mlp(block, normed), block.after)
            else:
                x += self._experts(block, normed)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        head = self._weights.head
        x = _scaled(_norm(hidden, self._weights.norm), head.gain).to(self.dtype)
        # Rounded to bfloat16, a logit near 20 would be off by up to 0.06.
        wide = self.dtype == torch.float32
        logits = torch.mm(x, head.weight.T) if wide else torch.mm(x, head.weight.T, out_dtype=torch.float32)
        return logits if head.bias is None else logits + head.bias

    def _attention(
        self, block: Attention, x: Tensor, batch: Batch, turns: tuple[Tensor, Tensor], keys: Tensor, values: Tensor
    ) -> Tensor:
        kernels = self._kernels
        heads = _project(x, block.query_key_value).unflatten(1, (-1, self._shape.head_dim))
        query, key, value = heads.split([self._shape.heads, self._shape.kv_heads, self._shape.kv_heads], dim=1)
        for part, norm in ((query, block.query_norm), (key, block.key_norm)):
            if norm:
                part.copy_(_norm(part, norm))
        kernels.rotate(heads[:, : self._shape.heads + self._shape.kv_heads], *turns, self._shape.rope.interleaved)
        # New K and V go to the pool first and are read back rounded, so a cached and a fresh token look alike.
        kernels.store(key, batch.slots, keys)
        kernels.store(value, batch.slots, values)
        attended = kernels.attend(query, keys, values, batch.attention, self._shape.scale, True, block.window)
        return _project(attended.flatten(1), block.output)

    def _experts(self, block: Experts, x: Tensor) -> Tensor:
        weights, ids = choose_experts(_project(x, block.router), block.chosen, block.renormalize)
        return self._kernels.mix_experts(x.to(self.dtype), block.gate_up, block.down, _scaled(weights, block.gain), ids)


def _gated_mlp(block: GatedMlp, x: Tensor) -> Tensor:
    gate, up = _project(x, block.gate_up).chunk(2, dim=1)
    return _project(silu(gate) * up, block.down)


def _width(block: Block) -> int:
    if isinstance(block, Attention):
        return len(block.query_key_value.weight)
    return block.down.weight.shape[1] if isinstance(block, GatedMlp) else block.chosen * sum(block.down.shape[1:])


def _norm(x: Tensor, norm: Norm | None) -> Tensor:
    return x if norm is None else rms_norm(x.float(), norm.weight.shape, norm.weight, norm.eps)


def _project(x: Tensor, matrix: Linear) -> Tensor:
    return linear(_scaled(x, matrix.gain).to(matrix.weight.dtype), matrix.weight, matrix.bias)


def _scaled(x: Tensor, gain: float) -> Tensor:
    return x if gain == 1 else x * gain
