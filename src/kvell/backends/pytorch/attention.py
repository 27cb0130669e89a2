"""The blocks that attend. New KV goes to the pool and is read back rounded, so cached and fresh tokens look alike."""

from __future__ import annotations

import torch
from torch import Tensor

from kvell.backends.pytorch.block import Block, Step
from kvell.backends.pytorch.weights import Linear, WeightReader, normed, scaled
from kvell.program import blocks as spec


class Attention(Block):
    def __init__(self, block: spec.Attention, reader: WeightReader) -> None:
        self._spec, self._slot, self._rope = block, next(reader.slots), reader.rope(block.rope)
        self._norm = reader.norm(block.norm)
        reader.fingerprint.add("attention", block.window)
        self._inputs, self._output = (
            reader.linear(block.query, block.key, block.value, block.gate),
            reader.linear(block.output),
        )
        norms = block.query_norm, block.key_norm, block.after
        self._query_norm, self._key_norm, self._after = map(reader.optional_norm, norms)
        self._value_norm, self._sinks = reader.unhashed_norm(block.value_norm), reader.unhashed_vector(block.sinks)
        self.width = len(self._inputs.weight) + block.head_dim  # the last for angles

    def addend(self, x: Tensor, step: Step) -> Tensor:
        block, table, (keys, values) = self._spec, self._slot.table, step.pool.split(self._slot)
        heads = self._inputs(self._norm(x)).unflatten(1, (-1, block.head_dim))
        if block.gate:
            heads, gate = heads[:, : -block.heads], heads[:, -block.heads :]
        turning = heads[:, : block.heads + block.kv_heads]
        query, key = turning[:, : block.heads], turning[:, block.heads :]  # no keys where another block stores them
        if block.key:
            # Without a matrix of their own, the last heads are the keys, not yet normed or turned.
            step.kernels.store(normed(heads[:, -block.kv_heads :], self._value_norm), step.batch.slots[table], values)
            if self._key_norm:
                key.copy_(self._key_norm(key))
        if self._query_norm:
            query.copy_(self._query_norm(query))
        step.rotate(turning, self._rope)
        if block.growth[0]:
            query *= step.growth(*block.growth)
        if block.key:
            step.kernels.store(key, step.batch.slots[table], keys)
        plan = step.batch.plan(block, table)
        attended = step.kernels.attend(query, keys, values, plan, block.scale, True, block.window, self._sinks)
        if block.gate:
            attended *= gate.sigmoid()
        return normed(self._output(attended.flatten(1)), self._after)


class LatentAttention(Block):
    def __init__(self, block: spec.LatentAttention, reader: WeightReader) -> None:
        self._spec, self._slot, self._rope = block, next(reader.slots), reader.rope(block.rope)
        self._norm, self._latent_norm = reader.norm(block.norm), reader.norm(block.latent_norm)
        self._query_down = reader.linear(block.query_down) if block.query_down else None
        self._query_norm = reader.optional_norm(block.query_norm)
        self._query, self._latent, self._output = map(reader.linear, (block.query, block.latent, block.output))
        self._keys, self._values = (reader.linear(*each).stacked(block.heads) for each in (block.keys, block.values))
        self.width = len(self._query.weight) + block.heads * block.head_dim + self._output.weight.shape[1]

    def addend(self, x: Tensor, step: Step) -> Tensor:
        block, table, (latents, _) = self._spec, self._slot.table, step.pool.split(self._slot)
        x, rank = self._norm(x), block.value_dim
        latent = self._latent(x)[:, None]
        latent[..., :rank] = self._latent_norm(latent[..., :rank])
        step.rotate(latent[..., rank:], self._rope)
        step.kernels.store(latent, step.batch.slots[table], latents)
        query, plan = self._queries(x, step), step.batch.plan(block, table)
        attended = step.kernels.attend(query, latents, latents[..., :rank], plan, block.scale, True, 0, None)
        return self._output(_by_head(attended, self._values).flatten(1))

    def _queries(self, x: Tensor, step: Step) -> Tensor:
        """[tokens, heads, the latent's channels]."""
        if self._query_down:
            x = normed(self._query_down(x), self._query_norm)
        given, plain = self._query(x).unflatten(1, (self._spec.heads, -1)), self._keys.weight.shape[2]
        step.rotate(given[..., plain:], self._rope)
        return torch.cat([_by_head(given[..., :plain], self._keys), given[..., plain:]], dim=2)


def _by_head(x: Tensor, stack: Linear) -> Tensor:
    """Each head of x [tokens, heads, inputs] through its own matrix."""
    products = torch.bmm(scaled(x, stack.gain).transpose(0, 1), stack.weight.mT).transpose(0, 1)
    return products if stack.bias is None else products + stack.bias
