"""The back end's kernels in PyTorch alone. `kernels.cuda` documents their arguments."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import linear, pad, scaled_dot_product_attention, silu

from kvell.kernels.carry import NO_STORE, CarryPlan
from kvell.kernels.gating import ExpertWeights, activate_fused
from kvell.kernels.tiles import AttentionPlan
from kvell.program.step import RECENT_ROWS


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
        wide = activate_fused(linear(x[tokens], experts.gate_up[expert], biases[0]), experts.activation)
        results[tokens, ranks] = linear(wide, experts.down[expert], biases[1])
    return (results * weights[..., None]).sum(1)


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, activated: bool, pool: Tensor, cells: Tensor, plan: CarryPlan
) -> Tensor:
    (taps, channels), width, places = weight.shape, x.shape[1], cells.tolist()
    earlier, recent, output = places[: taps - 1], places[-RECENT_ROWS:], x.new_empty(len(plan.owners), width)
    for (token, row, settled, start, firm, end), pages in zip(plan.listed.tolist(), plan.pages.tolist(), strict=True):
        source, target, waiting = (pages[part * plan.state_pages :] for part in range(3))
        inputs = x.new_zeros(taps - 1 + end - settled, width)
        own = inputs[taps - 1 :]
        for i, (page, at) in enumerate(earlier if settled else ()):
            inputs[i, :channels] = pool[source[page], at : at + channels]
        for position in range(settled, start):
            page, at = recent[position % RECENT_ROWS]
            own[position - settled] = pool[waiting[page], at : at + width]
        own[start - settled :] = x[row : row + end - start]
        result = x.new_zeros(len(own), channels) if bias is None else bias.repeat(len(own), 1)
        for tap in range(taps):
            result.addcmul_(weight[tap], inputs[tap : tap + len(own), :channels])
        output[token : token + len(own)] = torch.cat([silu(result) if activated else result, own[:, channels:]], dim=1)
        if firm == NO_STORE:
            continue
        for i, (page, at) in enumerate(earlier):
            pool[target[page], at : at + channels] = inputs[firm - settled + i, :channels]
        for position in range(max(firm, start), end):
            page, at = recent[position % RECENT_ROWS]
            pool[waiting[page], at : at + width] = own[position - settled]
    return output


def scan(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    decays: Tensor,
    strengths: Tensor,
    erases: bool,
    pool: Tensor,
    cells: Tensor,
    plan: CarryPlan,
) -> Tensor:
    (_, heads, value_dim), (_, key_heads, key_dim) = values.shape, keys.shape
    queries, keys = (each.repeat_interleave(heads // key_heads, dim=1)[:, :, None] for each in (queries, keys))
    size, places, output = key_dim * value_dim, cells.tolist(), values.new_empty(values.shape)
    for (first, _, settled, _, firm, end), pages in zip(plan.listed.tolist(), plan.pages.tolist(), strict=True):
        state = values.new_zeros(heads, key_dim, value_dim)
        for head, (page, at) in enumerate(places if settled else ()):
            state[head].view(-1).copy_(pool[pages[page], at : at + size])
        for token, position in enumerate(range(settled, end + 1), first):
            for head, (page, at) in enumerate(places if position == firm else ()):
                pool[pages[plan.state_pages + page], at : at + size] = state[head].view(-1)
            if position < end:
                state *= decays[token, :, None, None]
                news = values[token, :, None] - keys[token] @ state if erases else values[token, :, None]
                state.addcmul_(keys[token].mT, news * strengths[token, :, None, None])
                output[token] = (queries[token] @ state)[:, 0]
    return output
