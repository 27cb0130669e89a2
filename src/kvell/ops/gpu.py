"""Hands checked CUDA tensors to the Triton kernels, on their device's current stream."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from kvell.kernels.gating import ExpertWeights
from kvell.kernels.tiles import AttentionPlan, Sequences
from kvell.ops.arrays import Array, Indexes
from kvell.ops.attention_job import AttentionJob

try:
    from kvell.kernels import cuda
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("kvell.ops needs Triton for CUDA tensors; run pip install triton") from error

_LARGEST_HEAD = 256  # channels that fit shared memory in every float type


def attend(job: AttentionJob) -> Tensor:
    (_, heads, head_dim), (_, page_size, kv_heads, _) = job.queries.shape, job.keys.shape
    if head_dim > _LARGEST_HEAD:
        raise ValueError(f"query has {head_dim} channels; on a GPU, a head can have at most {_LARGEST_HEAD}")
    if not len(job.page_ids):
        return torch.zeros_like(job.queries)
    sequences = Sequences(
        job.query_counts, job.key_counts, page_size, heads // kv_heads, head_dim, job.keys.element_size()
    )
    plan = AttentionPlan(sequences, _beside(job.keys, sequences.tiles()), _beside(job.keys, job.page_ids))
    with torch.cuda.device(job.keys.device):
        return cuda.attend(job.queries, job.keys, job.values, plan, job.scale, job.causal)


def copy_rows(source: Tensor, slots: Indexes, pool: Tensor) -> None:
    if source.untyped_storage().data_ptr() == pool.untyped_storage().data_ptr():
        source = source.clone()  # else a row might be overwritten before it is read
    with torch.cuda.device(pool.device):
        cuda.store(source, _beside(pool, slots), pool[:, None])


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    with torch.cuda.device(x.device):
        cuda.rotate(x, cos, sin, interleaved=True)


def penalize(logits: Tensor, presence: Tensor, frequency: Tensor, *entries: Indexes) -> None:
    charged, (rows, ids, counts) = logits.float(), (_beside(logits, vector) for vector in entries)
    with torch.cuda.device(logits.device):
        cuda.penalize(charged, presence, frequency, rows, ids, counts)
    if logits.dtype != torch.float32:
        logits[rows, ids] = charged[rows, ids].to(logits.dtype)


def mix_experts(x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, ids: Indexes) -> Tensor:
    if not (down.numel() and ids.size):
        return torch.zeros_like(x)
    with torch.cuda.device(x.device):
        return cuda.mix_experts(x, ExpertWeights(gate_up, down), weights, _beside(x, ids)).to(x.dtype)


def leading_entries(table: Tensor, rows: Indexes, counts: Indexes) -> Tensor:
    """table[row, :count] for each row and count, end to end, as int64."""
    total, starts = int(counts.sum()), counts.cumsum() - counts
    owners = torch.repeat_interleave(_beside(table, counts), output_size=total)
    columns = torch.arange(total, device=table.device) - _beside(table, starts)[owners]
    signed = table if table.dtype.is_signed or table.dtype == torch.uint8 else table.long()  # these cannot be indexed
    return signed[_beside(table, rows)[owners], columns].long()


def _beside(other: Tensor, indexes: Array) -> Tensor:
    tensor: Tensor = torch.from_numpy(np.ascontiguousarray(indexes)) if isinstance(indexes, np.ndarray) else indexes
    return tensor.to(other.device)
