"""Hands checked CUDA tensors to the Triton kernels, on their device's current stream."""

from __future__ import annotations

import torch
from torch import Tensor

from kvell.kernels.gating import ExpertWeights
from kvell.kernels.tiles import AttentionPlan, Sequences
from kvell.ops.arrays import Indexes
from kvell.ops.attention_job import AttentionJob
from kvell.ops.gpu_indexes import beside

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
    plan = AttentionPlan(sequences, beside(job.keys, sequences.tiles()), beside(job.keys, job.page_ids))
    with torch.cuda.device(job.keys.device):
        return cuda.attend(job.queries, job.keys, job.values, plan, job.scale, job.causal)


def copy_rows(source: Tensor, slots: Indexes, pool: Tensor) -> None:
    if source.untyped_storage().data_ptr() == pool.untyped_storage().data_ptr():
        source = source.clone()  # else a row might be overwritten before it is read
    with torch.cuda.device(pool.device):
        cuda.store(source, beside(pool, slots), pool[:, None])


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    with torch.cuda.device(x.device):
        cuda.rotate(x, cos, sin, interleaved=True)


def penalize(logits: Tensor, presence: Tensor, frequency: Tensor, *entries: Indexes) -> None:
    charged, (rows, ids, counts) = logits.float(), (beside(logits, vector) for vector in entries)
    with torch.cuda.device(logits.device):
        cuda.penalize(charged, presence, frequency, rows, ids, counts)
    if logits.dtype != torch.float32:
        logits[rows, ids] = charged[rows, ids].to(logits.dtype)


def mix_experts(x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, ids: Indexes) -> Tensor:
    if not (down.numel() and ids.size):
        return torch.zeros_like(x)
    with torch.cuda.device(x.device):
        return cuda.mix_experts(x, ExpertWeights(gate_up, down), weights, beside(x, ids)).to(x.dtype)
