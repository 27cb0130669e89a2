"""Which experts each token goes to."""

from __future__ import annotations

import torch
from torch import Tensor


def choose_experts(logits: Tensor, chosen: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """Float32 weights and int64 ids [tokens, chosen], likeliest first. Unlike `topk`, a stable sort settles ties."""
    ranked, ids = logits.to(torch.float32).sort(dim=1, descending=True, stable=True)
    weights = ranked[:, :chosen].softmax(1) if renormalize else ranked.softmax(1)[:, :chosen]
    return weights.contiguous(), ids[:, :chosen].contiguous()
