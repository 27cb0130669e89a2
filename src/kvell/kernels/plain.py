"""The back end's kernels in PyTorch alone. `kernels.cuda` documents their arguments."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import linear, pad, scaled_dot_product_attention

from kvell.kernels.gating import ExpertWeights, activate
from kvell.kernels.tiles import AttentionPlan


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> None:
    pairs = cos.shape[2]
    turning = x[..., : 2 * pairs]
    a, b = (turning[..., ::2], turning[..., 1::2]) if interleaved else (turning[..., :pairs], turning[..., pairs:])
    a[...], b[...] = a * cos - b * sin, b * cos + a * sin


def store(source: Tensor, slots: Tensor, pages: Tensor) -> None:
    real, largest, page_size = slots >= 0, torch.finfo(pages.dtype).max, pages.shape[1]
    slots = slots[real]
    pages[slots // page_size, slots % page_size] = source[real].clamp(-largest, largest).to(pages.dtype)


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    plan: AttentionPlan,
    scale: float,
    causal: bool,
    window: int = 0,
    sinks: Tensor | None = None,
) -> Tensor:
    sequences, output = plan.sequences, query.new_zeros(*query.shape[:2], values.shape[3])
    query_counts, page_counts = sequences.query_counts.tolist(), sequences.page_counts.tolist()
    tables = plan.page_ids[plan.table :: plan.tables][: sum(page_counts)].split(page_counts)
    for queries, results, table, end in zip(
        query.split(query_counts), output.split(query_counts), tables, sequences.key_counts.tolist(), strict=True
    ):
        if not (end and len(queries)):
            continue
        skipped = max(0, end - len(queries) - window + 1) // sequences.page_size if window else 0  # pages
        begin = skipped * sequences.page_size
        seen = [
            pages.index_select(0, table[skipped:]).flatten(0, 1)[: end - begin].to(query.dtype).transpose(0, 1)[None]
            for pages in (keys, values)
        ]
        mask = query.new_ones(len(queries), end - begin, dtype=torch.bool)
        diagonal = end - begin - len(queries)
        mask = mask.tril(diagonal) if causal else mask
        mask = mask.triu(diagonal - window + 1) if window else mask
        if sinks is not None:  # one more key and value of zeros, whose score comes from the mask
            seen = [pad(each, (0, 0, 0, 1)) for each in seen]
            mask = pad(mask.to(query.dtype).log(), (0, 1)).repeat(1, len(sinks), 1, 1)
            mask[..., -1] = sinks[:, None]
        attended = scaled_dot_product_attention(
            queries.transpose(0, 1)[None], seen[0], seen[1], mask, scale=scale, enable_gqa=True
        )
        results[...] = attended[0].transpose(0, 1)
    return output


def mix_experts(x: Tensor, experts: ExpertWeights, weights: Tensor, ids: Tensor) -> Tensor:
    results = x.new_empty(*ids.shape, x.shape[1])
    for expert in sorted(set(ids.flatten().tolist())):
        tokens, ranks = torch.where(ids == expert)
        biases = [None if each is None else each[expert] for each in (experts.gate_up_bias, experts.down_bias)]
        gate, up = linear(x[tokens], experts.gate_up[expert], biases[0]).chunk(2, dim=1)
        results[tokens, ranks] = linear(activate(gate, up, experts.activation), experts.down[expert], biases[1])
    return (results * weights[..., None]).sum(1)
