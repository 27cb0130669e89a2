import tracemalloc
from itertools import pairwise
from typing import Any

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvell import _native, ops
from tests.ops import cases
from tests.ops.cases import assert_close, assert_same_bits, borders, laid_out, packed_case, paged_case, token_case

pytestmark = pytest.mark.usefixtures("instruction_set")

# Around the borders of a vector, a page and a segment.
key_counts = st.sampled_from([0, 1, 15, 16, 17, 31, 32, 33, 255, 256, 257, 513]) | st.integers(0, 600)
shapes = st.fixed_dictionaries(
    {
        "kv_heads": st.integers(1, 3),
        "group": st.sampled_from([1, 2, 3, 7]),
        "head_dim": st.sampled_from([1, 32, 64, 80, 128, 257]) | st.integers(1, 70),
        "dtype": cases.float_types,
        "index_type": cases.index_types,
    }
)


@cases.seeded
@given(cases.randoms, st.lists(key_counts, max_size=4), shapes, cases.layouts)
def test_token_attention(random: np.random.Generator, lengths: list[int], shape: dict[str, Any], layout: str) -> None:
    packed = packed_case(random, [(1, length) for length in lengths], **shape)
    arguments = laid_out(token_case(random, packed), layout)
    output = cases.LAYOUTS[layout](np.full_like(packed["query"], np.nan))
    assert (
        ops.token_attention(**arguments, max_context_len=max(lengths, default=0), partition=7, output=output) is output
    )
    assert_close(output, ops.ref_token_attention(**arguments))
    assert_same_bits(output, ops.varlen_attention(**packed))


@cases.seeded
@given(
    cases.randoms,
    st.lists(st.tuples(st.integers(0, 40), key_counts), max_size=3),
    shapes,
    st.booleans(),
    st.sampled_from([1, 5, 16, 32, 100]),
    cases.layouts,
)
def test_varlen_attention(
    random: np.random.Generator,
    lengths: list[tuple[int, int]],
    shape: dict[str, Any],
    causal: bool,
    page_size: int,
    layout: str,
) -> None:
    packed = packed_case(random, lengths, **shape) | {"causal": causal}
    paged = laid_out(paged_case(random, packed, page_size), layout)
    result = ops.varlen_attention(**laid_out(packed, layout))
    assert_close(result, ops.ref_varlen_attention(**paged))
    assert_same_bits(ops.varlen_attention(**paged), result)


@pytest.mark.parametrize("attend", [ops.token_attention, ops.ref_token_attention])
@pytest.mark.parametrize("length", [3, 300])
def test_padding_takes_no_weight_from_scores_of_minus_2000(attend: Any, length: int) -> None:
    keys = np.full((400, 1, 4), -500, np.float32)
    values = np.arange(400, dtype=np.float32).repeat(4).reshape(keys.shape)
    slots = np.arange(400)[None]
    # The rows share their slots, and the second is empty.
    result = attend(np.ones((2, 2, 4), np.float32), keys, values, slots, np.array([0, 0]), np.array([length, 0]), 1.0)
    np.testing.assert_allclose(result[0], (length - 1) / 2, rtol=1e-6)
    assert (result[1] == 0).all()


@pytest.mark.parametrize("attend", [ops.varlen_attention, ops.ref_varlen_attention])
def test_causality_aligns_to_the_end(attend: Any) -> None:
    values = np.array([2, 4, 6, 8, 10], np.float32).reshape(5, 1, 1)
    result = attend(np.zeros_like(values), values, values, borders([2, 3]), borders([3, 2]), causal=True)
    np.testing.assert_allclose(result.ravel(), [3, 4, 0, 8, 9], rtol=1e-6)


def test_one_far_larger_score_wins_in_any_segment() -> None:
    keys = np.zeros((700, 3, 1), np.float32)
    keys[[5, 300, 699], [0, 1, 2]] = 2000
    values = np.arange(700, dtype=np.float32).repeat(3).reshape(keys.shape)
    result = ops.varlen_attention(np.ones((1, 3, 1), np.float32), keys, values, borders([1]), borders([700]))
    assert result.ravel().tolist() == [5, 300, 699]


def test_batch_mates_chunking_and_threads_change_no_bit(monkeypatch: pytest.MonkeyPatch) -> None:
    batch = packed_case(np.random.default_rng(0), [(7, 90), (530, 530), (1, 300)])
    whole = ops.varlen_attention(**batch, causal=True)[7:537]
    query, key, value = batch["query"][7:537], batch["key"][90:620], batch["value"][90:620]
    for threads in (1, 3):
        cpu = _native.Cpu(_native.instruction_sets()[0], threads)
        monkeypatch.setattr("kvell.ops.attention.cpu_for", lambda work, cpu=cpu: cpu)
        chunks = [
            ops.varlen_attention(
                query[start:end], key[:end], value[:end], borders([end - start]), borders([end]), causal=True
            )
            for start, end in pairwise([0, 1, 33, 255, 257, 258, 529, 530])
        ]
        assert_same_bits(np.concatenate(chunks), whole)


def test_the_output_may_be_the_query() -> None:
    packed = packed_case(np.random.default_rng(0), [(40, 300)])
    expected = ops.varlen_attention(**packed)
    assert_same_bits(ops.varlen_attention(**packed, output=packed["query"]), expected)


@pytest.mark.parametrize("layout", cases.LAYOUTS)
def test_a_small_job_copies_no_large_pool_or_table(layout: str) -> None:
    pool = cases.LAYOUTS[layout](np.ones((20_000, 2, 32), np.float16))
    slots = cases.LAYOUTS[layout](np.zeros((4, 100_000), np.int32))
    query, one = np.ones((1, 2, 32), np.float16), np.array([1])
    ops.token_attention(query, pool, pool, slots, one, one, 1.0)  # NumPy imports some of its parts on first use
    tracemalloc.start()
    ops.destindex_copy_kv(query, one, pool)
    ops.token_attention(query, pool, pool, slots, one, one, 1.0)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 100_000
