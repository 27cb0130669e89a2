"""The native decoder, called as the engine calls it."""

import numpy as np
import pytest

from kvell import _native
from kvell.backends.cpu import CpuBackend
from kvell.models import load_model
from kvell.program.step import BIAS, Carry, Sampling, Work
from tests.support.models import write_tiny_model

QUANTS = ["int8", "int4", "none"]
TOKENS = np.random.default_rng(0).integers(0, 300, 601, np.int32)
SCORED = Sampling(prompt_tokens=len(TOKENS), prompt_logprobs=2)
PAGES = np.arange(19, dtype=np.int32)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    """No size is a multiple of a panel, a block or a vector."""
    sizes = {"hidden_size": 72, "intermediate_size": 150, "head_dim": 22, "num_attention_heads": 6, "vocab_size": 301}
    return load_model(write_tiny_model(tmp_path_factory.mktemp("odd"), attention_bias=True, **sizes)).program


def carry_in(first_page, layout, settled, firm):
    """For a state that stays in the pages from this one on. None for a model that has none."""
    own = np.arange(first_page, first_page + sum(layout.state), dtype=np.int32)
    return Carry(np.concatenate([own[: layout.state.pages], own]), settled, firm) if len(own) else None


def score(backend, lengths, pages=PAGES):
    layout = backend.layout
    pool = backend.reserve_pages(32 * layout.tables + sum(layout.state))
    pages = pages + 32 * np.arange(layout.tables, dtype=np.int32)[:, None]
    pool[:] = 0xFF  # NaN in fp16: a slot that was never written must never be read
    predictions, start = [], 0
    for length in lengths:
        carry = carry_in(32 * layout.tables, layout, start, start + length)
        predictions += backend.step([Work(TOKENS, pages, start, length, length, SCORED, carry=carry)], pool)[0]
        start += length
    return predictions


@pytest.mark.parametrize("quant", QUANTS)
@pytest.mark.parametrize("isa", _native.instruction_sets())
def test_chunks_threads_and_page_order_change_no_bit(program, quant, isa):
    wanted = score(CpuBackend(program, quant, 1, isa), [600])
    assert [token for token, _, _ in wanted] == TOKENS[1:].tolist()
    rng = np.random.default_rng(1)
    for threads in (2, 5):
        lengths = rng.permutation([*range(1, 19), 33, 97, 296, 1, 1, 1]).tolist()
        assert score(CpuBackend(program, quant, threads, isa), lengths, rng.permutation(PAGES)) == wanted


@pytest.mark.parametrize("quant", QUANTS)
def test_builds_that_fuse_alike_give_the_same_bits(program, quant):
    by_kind = {}
    for isa in _native.instruction_sets():
        backend = CpuBackend(program, quant, 2, isa)
        predictions = score(backend, [600])
        assert by_kind.setdefault(backend.cpu.fused, predictions) == predictions
    first, *others = ([logprob for _, logprob, _ in predictions] for predictions in by_kind.values())
    for other in others:
        assert np.abs(np.subtract(first, other)).mean() < (0.3 if quant == "int4" else 0.1)


@pytest.mark.parametrize(
    "change",
    [
        {"start": -1},
        {"length": 0},
        {"length": 602},
        {"outputs": 41},
        {"pages": PAGES[:1]},
        {"pages": PAGES + 31},
        {"pages": PAGES - 1},
        {"tokens": TOKENS + 200},
        {"tokens": -TOKENS},
        {"sampling": Sampling(prompt_tokens=700)},
        {"sampling": Sampling(prompt_tokens=1, logit_bias=np.array([(301, 1.0)], BIAS))},
        {"sampling": Sampling(prompt_tokens=1, stop_tokens=np.int32([-1]))},
    ],
)
def test_an_index_out_of_range_raises_before_anything_is_written(program, change):
    backend = CpuBackend(program, "int8", 1)
    pool, good = backend.reserve_pages(32), Work(TOKENS, PAGES, 0, 40, 1, SCORED)
    with pytest.raises(ValueError, match=r"span|outside"):
        backend.step([good, good._replace(**change)], pool)
    assert not pool.any()
