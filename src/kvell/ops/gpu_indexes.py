"""Indexes for tensors on a GPU: taken there, or picked from a table that is there."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from kvell.ops.arrays import Array, Indexes


def beside(other: Tensor, indexes: Array) -> Tensor:
    tensor: Tensor = torch.from_numpy(np.ascontiguousarray(indexes)) if isinstance(indexes, np.ndarray) else indexes
    return tensor.to(other.device)


def leading_entries(table: Tensor, rows: Indexes, counts: Indexes) -> Tensor:
    """table[row, :count] for each row and count, end to end, as int64."""
    total, starts = int(counts.sum()), counts.cumsum() - counts
    owners = torch.repeat_interleave(beside(table, counts), output_size=total)
    columns = torch.arange(total, device=table.device) - beside(table, starts)[owners]
    signed = table if table.dtype.is_signed or table.dtype == torch.uint8 else table.long()  # these cannot be indexed
    return signed[beside(table, rows)[owners], columns].long()
