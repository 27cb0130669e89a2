"""What only the back end asks of the kernels, in Triton and in plain PyTorch, against NumPy in float64."""

import numpy as np
import pytest
import torch

from kvell.backends.pytorch.device import Device, Gpu
from kvell.kernels.gating import ExpertWeights
from kvell.kernels.routing import choose_by_sigmoid
from kvell.kernels.tiles import AttentionPlan, Sequences
from kvell.program.blocks import GELU, SILU, Activation
from kvell.program.step import PAGE_TOKENS


@pytest.fixture(params=["plain", "triton"])
def device(request):
    chosen = Device(1) if request.param == "plain" else Gpu(torch.device(request.getfixturevalue("gpu")).index, 1)
    with chosen.in_use():
        yield chosen


def normal(random, *shape, gain=1.0):
    return (gain * random.standard_normal(shape)).astype(np.float16)


def inputs(device, array):
    return device.upload(array).to(device.dtype_for(torch.float16))


def attended(queries, keys, values, scale, window, sinks):
    """One sequence, whose queries are its last tokens."""
    group = queries.shape[1] // keys.shape[1]
    keys, values = (each.astype(np.float64).repeat(group, axis=1) for each in (keys, values))
    for end, query in enumerate(queries, len(keys) - len(queries) + 1):
        seen = slice(max(0, end - window) if window else 0, end)
        weights = np.exp(scale * np.einsum("hd,khd->kh", query, keys[seen]))
        total = weights.sum(0) + (0 if sinks is None else np.exp(sinks))
        yield np.einsum("kh,khd->hd", weights / total, values[seen])


@pytest.mark.parametrize("programs", [1, 24], ids=["whole", "split"])
@pytest.mark.parametrize(
    ("kv_heads", "head_dim", "value_dim", "window", "with_sinks", "spans"),
    [
        (2, 64, 64, 0, True, [(1, 150), (3, 3)]),
        (1, 16, 16, 40, True, [(20, 220), (1, 72), (0, 90)]),  # stale pages share a block of keys with needed ones
        (1, 512, 512, 33, False, [(1, 100), (2, 2)]),
        (1, 576, 512, 0, False, [(1, 50), (5, 5)]),
        (1, 42, 32, 0, False, [(20, 90)]),
    ],
    ids=["sinks", "window", "wide", "latent", "narrow latent"],
)
def test_attention(device, programs, kv_heads, head_dim, value_dim, window, with_sinks, spans, monkeypatch):
    """The pool holds NaN in slots not yet written, in pages behind the window, and in the other table's page."""
    monkeypatch.setattr("kvell.kernels.cuda.attention._ENOUGH_PROGRAMS", programs)
    random, scale, latent = np.random.default_rng(0), head_dim**-0.5, value_dim < head_dim
    sinks = np.array([3, -1, 5, 0], np.float32) if with_sinks else None
    sequences = Sequences(*np.array(spans).T, PAGE_TOKENS, 4 // kv_heads, head_dim, key_itemsize=2)
    page_ids = 1 + random.permutation(sequences.page_counts.sum()).astype(np.int32)
    pool, queries, wanted = np.full((2, 1 + len(page_ids), PAGE_TOKENS, kv_heads, head_dim), np.nan, np.float16), [], []
    for (count, end), table in zip(spans, np.split(page_ids, sequences.page_counts.cumsum()[:-1]), strict=True):
        queries.append(normal(random, count, 4, head_dim))
        keys, values = both = normal(random, 2, end, kv_heads, head_dim)
        wanted += attended(queries[-1], keys, keys[..., :value_dim] if latent else values, scale, window, sinks)
        kept = np.arange(max(0, end - count - window + 1) // PAGE_TOKENS * PAGE_TOKENS if window else 0, end)
        pool[:, table[kept // PAGE_TOKENS], kept % PAGE_TOKENS] = both[:, kept]

    tables = np.stack([np.zeros_like(page_ids), page_ids], axis=1).ravel()
    plan = AttentionPlan(sequences, device.upload(sequences.tiles()), device.upload(tables), tables=2, table=1)
    (keys, values), query = device.upload(pool), inputs(device, np.concatenate(queries))
    values, sinks = keys[..., :value_dim] if latent else values, None if sinks is None else device.upload(sinks)
    got = device.kernels.attend(query, keys, values, plan, scale, True, window, sinks)
    np.testing.assert_allclose(got.cpu(), wanted, atol=3e-3, equal_nan=False)


@pytest.mark.parametrize(("value_dim", "channel"), [(48, 0), (32, 0), (32, 40)], ids=["heads", "latent", "its rest"])
def test_a_query_beyond_fp16_keeps_its_scores(device, value_dim, channel):
    """One channel of one head is huge, and so small in the keys that the other channels still count."""
    random, dtype = np.random.default_rng(0), device.dtype_for(torch.bfloat16)
    query, keys = random.integers(-3, 4, (1, 2, 48)).astype(np.float32), normal(random, PAGE_TOKENS, 1, 48)
    query[0, 1, channel] = -(2.0**20)
    keys[..., channel] *= 2.0**-18
    sequences = Sequences(np.array([1]), np.array([PAGE_TOKENS]), PAGE_TOKENS, 2, 48, key_itemsize=2)
    plan = AttentionPlan(sequences, device.upload(sequences.tiles()), device.upload(np.int32([0])))
    pages = device.upload(keys[None])
    got = device.kernels.attend(device.upload(query).to(dtype), pages, pages[..., :value_dim], plan, 0.1, True, 0, None)
    wanted = [*attended(query, keys, keys[..., :value_dim], 0.1, 0, None)]
    np.testing.assert_allclose(got.float().cpu(), wanted, atol=0.02, equal_nan=False)


@pytest.mark.parametrize(
    "activation",
    [SILU, GELU, Activation(1.702, 0.0, 0.8, 1.0), Activation(0.5, 0.3)],
    ids=["silu", "gelu", "oss", "cubic"],
)
def test_experts_with_biases(device, activation):
    random, (tokens, count, hidden, inner) = np.random.default_rng(0), (5, 3, 70, 66)
    x, gate_up = normal(random, tokens, hidden), normal(random, count, 2 * inner, hidden, gain=0.1)
    down = normal(random, count, hidden, inner, gain=0.1)
    biases = [normal(random, count, width).astype(np.float32) for width in (2 * inner, hidden)]
    ids, weights = random.random((tokens, count)).argsort()[:, :2].copy(), random.random((tokens, 2), np.float32)

    gate, up = np.split(np.einsum("tcoi,ti->tco", gate_up[ids], x.astype(np.float64)) + biases[0][ids], 2, axis=2)
    gate, up = np.minimum(gate, activation.limit), up.clip(-activation.limit, activation.limit) + activation.shift
    activated = gate / (1 + np.exp(-gate * (activation.slope + activation.cubic * gate**2))) * up
    wanted = np.einsum("tc,tco->to", weights, np.einsum("tcoi,tci->tco", down[ids], activated) + biases[1][ids])

    experts = ExpertWeights(inputs(device, gate_up), inputs(device, down), *map(device.upload, biases), activation)
    got = device.kernels.mix_experts(inputs(device, x), experts, device.upload(weights), device.upload(ids))
    np.testing.assert_allclose(got.cpu(), wanted, atol=3e-3)


@pytest.mark.parametrize(
    ("bias", "kept_groups", "chosen"),
    [
        ([0, 0, 0, 0, 0, 0], 2, [0, 3]),  # a tie goes to the first
        ([0, 0, 0, 0, 0, 0], 1, [3, 4]),  # the best expert's group has the lower sum of two
        ([-2, -2, -2, -2, -2, -1], 1, [5, 3]),  # no dropped expert returns when all merits are negative
    ],
)
def test_sigmoid_routing(device, bias, kept_groups, chosen):
    sigmoids = np.array([0.9, 0.1, 0.1, 0.6, 0.6, 0.2], np.float32)
    logits, bias = device.upload(np.log(sigmoids / (1 - sigmoids))[None]), device.upload(np.float32(bias))
    for renormalize, total in ((False, 1), (True, sigmoids[chosen].sum())):
        weights, ids = choose_by_sigmoid(logits, bias, 2, renormalize, 2, kept_groups, 1e-20)
        assert ids.tolist() == [chosen]
        np.testing.assert_allclose(weights.cpu()[0], sigmoids[chosen] / total, rtol=1e-5)
