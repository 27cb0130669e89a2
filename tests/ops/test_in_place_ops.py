"""The KV copy, the penalties and GLM's RoPE. Each equals its twin to the bit."""

from typing import Any

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvell import ops
from tests.ops import cases
from tests.ops.cases import LAYOUTS, assert_same_bits, borders, laid_out, normal


def assert_equals_twin(op: str, arguments: dict[str, Any], written: str, layout: str) -> None:
    ours, theirs = laid_out(arguments, layout), laid_out(arguments, "dense")
    assert getattr(ops, op)(**ours) is ours[written]
    assert getattr(ops, f"ref_{op}")(**theirs) is theirs[written]
    assert_same_bits(ours[written], theirs[written])


@cases.seeded
@given(cases.randoms, st.integers(0, 9), st.integers(1, 130), cases.float_types, cases.index_types, cases.layouts)
def test_copy(random: np.random.Generator, tokens: int, head_dim: int, dtype: Any, index: Any, layout: str) -> None:
    arguments = {
        "key_cache": normal(random, dtype, tokens, 2, head_dim),
        "mem_idx": random.permutation(12)[:tokens].astype(index),
        "output": normal(random, dtype, 12, 2, head_dim),
    }
    assert_equals_twin("destindex_copy_kv", arguments, "output", layout)


@pytest.mark.parametrize("copy", [ops.destindex_copy_kv, ops.ref_destindex_copy_kv])
def test_copy_within_one_pool(copy: Any) -> None:
    pool = np.arange(5, dtype=np.float16).reshape(5, 1, 1)
    assert copy(pool[:3], np.array([1, 2, 3]), pool).ravel().tolist() == [0, 0, 1, 2, 4]


@cases.seeded
@given(cases.randoms, st.lists(st.integers(0, 20), max_size=4), cases.float_types, cases.index_types, cases.layouts)
def test_penalty(random: np.random.Generator, lengths: list[int], dtype: Any, index: Any, layout: str) -> None:
    arguments = {
        "logits": normal(random, dtype, len(lengths), 37),
        "presence_penalty": normal(random, np.float32, len(lengths)),
        "frequency_penalty": normal(random, np.float32, len(lengths)),
        "p_token_ids": random.integers(0, 37, sum(lengths), index),
        "p_token_counts": random.integers(0, 9, sum(lengths), index),
        "p_cumsum_seq_len": borders(lengths, index),
        "p_max_len_in_batch": max(lengths, default=0),
    }
    assert_equals_twin("apply_penalty", arguments, "logits", layout)


@pytest.mark.parametrize("penalize", [ops.apply_penalty, ops.ref_apply_penalty])
def test_penalty_values(penalize: Any) -> None:
    logits = np.full((3, 4), 2, np.float32)
    presence, frequency = np.array([0.25, 9, -1], np.float32), np.array([0.5, 9, -1], np.float32)
    penalize(logits, presence, frequency, np.array([0, 1, 3, 3, 2]), np.array([3, 0, 1, 1, 2]), borders([4, 0, 1]))
    # Count 3; count 0; unlisted; listed twice. Then an empty row, and a reward.
    assert logits.tolist() == [[0.25, 1.75, 2, 0.5], [2, 2, 2, 2], [2, 2, 5, 2]]


@pytest.mark.usefixtures("instruction_set")
@cases.seeded
@given(
    cases.randoms,
    st.tuples(st.integers(0, 5), st.integers(0, 40), st.integers(0, 9)),
    cases.float_types,
    cases.float_types,
    cases.layouts,
)
def test_rope(random: np.random.Generator, sizes: tuple[int, int, int], dtype: Any, table: Any, layout: str) -> None:
    tokens, pairs, rest = sizes
    angles = random.uniform(0, 7, (tokens, 1, pairs))
    arguments = {
        "x": normal(random, dtype, tokens, 3, 2 * pairs + rest),
        "cos": np.cos(angles).astype(table),
        "sin": np.sin(angles).astype(table),
    }
    assert_equals_twin("glm2_rope", arguments, "x", layout)


@pytest.mark.parametrize("rotate", [ops.glm2_rope, ops.ref_glm2_rope])
def test_rope_turns_neighbours_and_leaves_the_rest(rotate: Any) -> None:
    x = LAYOUTS["every other"](np.arange(1, 9, dtype=np.float16).reshape(1, 1, 8))
    rotate(x, np.array([[[0, -1]]], np.float16), np.array([[[1, 0]]], np.float16))  # a quarter and a half turn
    assert x.ravel().tolist() == [-2, 1, -3, -4, 5, 6, 7, 8]
