"""Random arguments for the ops, and the memory layouts that they may come in."""

from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

FLOAT_TYPES = [np.float32, np.float16, ml_dtypes.bfloat16]
GARBAGE = -(2**31)


def _misaligned(array: np.ndarray) -> np.ndarray:
    moved = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


# Each gives a new array with the same values.
LAYOUTS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "dense": np.copy,
    "transposed": lambda array: array.copy(order="F"),
    "every other": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "misaligned": _misaligned,
}

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
randoms = st.integers(0, 2**32).map(np.random.default_rng)
float_types = st.sampled_from(FLOAT_TYPES)
index_types = st.sampled_from([np.int32, np.int64])
layouts = st.sampled_from(list(LAYOUTS))


def laid_out(arguments: dict[str, Any], layout: str) -> dict[str, Any]:
    return {name: LAYOUTS[layout](it) if isinstance(it, np.ndarray) else it for name, it in arguments.items()}


def normal(random: np.random.Generator, dtype: Any, *shape: int) -> np.ndarray:
    return random.standard_normal(shape, np.float32).astype(dtype)


def borders(lengths: Sequence[int], dtype: Any = np.int32) -> np.ndarray:
    return np.cumsum([0, *lengths]).astype(dtype)


def packed_case(
    random: np.random.Generator,
    lengths: Sequence[tuple[int, int]],
    kv_heads: int = 2,
    group: int = 3,
    head_dim: int = 24,
    dtype: Any = np.float32,
    index_type: Any = np.int32,
) -> dict[str, Any]:
    """Arguments of varlen_attention, for sequences of (queries, keys)."""
    query_borders, key_borders = (borders([pair[side] for pair in lengths], index_type) for side in (0, 1))
    return {
        "query": normal(random, dtype, query_borders[-1], kv_heads * group, head_dim),
        "key": normal(random, dtype, key_borders[-1], kv_heads, head_dim),
        "value": normal(random, dtype, key_borders[-1], kv_heads, head_dim),
        "cu_seqlens_q": query_borders,
        "cu_seqlens_k": key_borders,
    }


def paged_case(random: np.random.Generator, packed: dict[str, Any], page_size: int) -> dict[str, Any]:
    """The same keys and values in scattered pages. Whatever must not be read is NaN or a wild index."""
    starts = packed["cu_seqlens_k"]
    page_counts = -(-np.diff(starts) // page_size)
    free = random.permutation(page_counts.sum() + 2)
    table = np.full((len(page_counts), page_counts.max(initial=0) + 1), GARBAGE, starts.dtype)
    shape, dtype = (len(free), page_size, *packed["key"].shape[1:]), packed["key"].dtype
    pools = {"key": np.full(shape, np.nan, dtype), "value": np.full(shape, np.nan, dtype)}
    for sequence, count in enumerate(page_counts):
        table[sequence, :count], free = free[:count], free[count:]
        positions = np.arange(starts[sequence + 1] - starts[sequence])
        for name, pool in pools.items():
            pool[table[sequence, positions // page_size], positions % page_size] = packed[name][
                starts[sequence] + positions
            ]
    return packed | pools | {"block_table": table}


def token_case(random: np.random.Generator, packed: dict[str, Any]) -> dict[str, Any]:
    """Arguments of token_attention, from a packed case with one query in each sequence."""
    paged = paged_case(random, packed, page_size=1)
    rows = random.permutation(len(packed["query"])).astype(packed["cu_seqlens_k"].dtype)
    return {
        "query": packed["query"],
        "key_cache": paged["key"][:, 0],
        "value_cache": paged["value"][:, 0],
        "reg_tokens": paged["block_table"][np.argsort(rows)],
        "b_req_idx": rows,
        "b_seq_len": np.diff(packed["cu_seqlens_k"]),
        "scale": packed["query"].shape[2] ** -0.5,
    }


def valid_arguments(op: str, dtype: Any = np.float32) -> dict[str, Any]:
    """A small call of the op. Its last array is the one that is written."""
    random = np.random.default_rng(0)
    packed = packed_case(random, [(1, 5), (1, 3)], dtype=dtype)
    output = {"output": np.zeros_like(packed["query"])}
    return {
        "token_attention": token_case(random, packed) | output,
        "varlen_attention": paged_case(random, packed, page_size=4) | output,
        "destindex_copy_kv": {
            "key_cache": normal(random, dtype, 2, 3, 5),
            "mem_idx": np.array([3, 0], np.int32),
            "output": normal(random, dtype, 4, 3, 5),
        },
        "apply_penalty": {
            "presence_penalty": normal(random, np.float32, 2),
            "frequency_penalty": normal(random, np.float32, 2),
            "p_token_ids": np.array([1, 6, 0], np.int32),
            "p_token_counts": np.array([2, 1, 3], np.int32),
            "p_cumsum_seq_len": borders([2, 1]),
            "logits": normal(random, dtype, 2, 7),
        },
        "glm2_rope": {
            "cos": normal(random, dtype, 3, 1, 2),
            "sin": normal(random, dtype, 3, 1, 2),
            "x": normal(random, dtype, 3, 2, 8),
        },
    }[op]


OPS = ["token_attention", "varlen_attention", "destindex_copy_kv", "apply_penalty", "glm2_rope"]


def assert_same_bits(actual: np.ndarray, expected: np.ndarray) -> None:
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(actual.view(f"u{actual.itemsize}"), expected.view(f"u{actual.itemsize}"), strict=True)


def assert_close(actual: np.ndarray, expected: np.ndarray) -> None:
    """Within float32 accumulation error and one rounding to the arrays' type."""
    assert actual.dtype == expected.dtype
    rounding = float(ml_dtypes.finfo(actual.dtype).eps)
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_allclose(actual, expected, rtol=rounding, atol=1e-5, equal_nan=False, strict=True)
