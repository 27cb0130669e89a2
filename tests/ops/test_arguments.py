"""A bad argument is named, by the op and by its twin, and nothing is written."""

import inspect
import subprocess
import sys
from typing import Any

import numpy as np
import pytest

from kvell import _native, ops
from tests.ops.cases import OPS, assert_same_bits, packed_case, valid_arguments

ARRAYS = [(op, name) for op in OPS for name, value in valid_arguments(op).items() if isinstance(value, np.ndarray)]


def assert_refused(op: str, name: str, value: object, error: type[Exception]) -> None:
    for function in (getattr(ops, op), getattr(ops, f"ref_{op}")):
        arguments = valid_arguments(op)
        written = list(arguments.values())[-1]
        before = written.copy()
        with pytest.raises(error, match=rf"\b{name}\b"):
            function(**arguments | {name: value})
        assert_same_bits(written, before)


@pytest.mark.parametrize(("op", "name"), ARRAYS)
def test_wrong_kind_type_or_rank(op: str, name: str) -> None:
    valid = valid_arguments(op)[name]
    assert_refused(op, name, valid.tolist(), TypeError)
    assert_refused(op, name, valid.astype(np.float64), TypeError)
    assert_refused(op, name, valid.astype(bool), TypeError)
    assert_refused(op, name, valid[None], ValueError)


@pytest.mark.parametrize("op", OPS)
def test_what_is_written_must_be_writable(op: str) -> None:
    name, target = list(valid_arguments(op).items())[-1]
    assert_refused(op, name, np.lib.stride_tricks.as_strided(target, strides=(0, *target.strides[1:])), ValueError)
    target.flags.writeable = False
    assert_refused(op, name, target, ValueError)


@pytest.mark.parametrize("op", OPS)
def test_what_is_read_may_be_read_only(op: str) -> None:
    arguments = valid_arguments(op)
    for value in list(arguments.values())[:-1]:
        if isinstance(value, np.ndarray):
            value.flags.writeable = False
    assert_same_bits(getattr(ops, op)(**arguments), getattr(ops, op)(**valid_arguments(op)))


def zeros(*shape: int, dtype: Any = np.float32) -> np.ndarray:
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("op", "name", "value", "error"),
    [
        ("token_attention", "query", zeros(2, 5, 24), ValueError),
        ("token_attention", "query", zeros(2, 0, 24), ValueError),
        ("token_attention", "query", zeros(2, 6, 24, dtype=">f4"), TypeError),
        ("token_attention", "key_cache", zeros(10, 2, 23), ValueError),
        ("token_attention", "key_cache", zeros(10, 2, 24, dtype=np.float16), TypeError),
        ("token_attention", "value_cache", zeros(9, 2, 24), ValueError),
        ("token_attention", "reg_tokens", np.full((2, 6), 10), IndexError),
        ("token_attention", "reg_tokens", np.full((2, 6), -1), IndexError),
        ("token_attention", "reg_tokens", np.full((2, 6), 2**32), IndexError),
        ("token_attention", "b_req_idx", np.array([0, 2]), IndexError),
        ("token_attention", "b_req_idx", np.array([-1, 0]), IndexError),
        ("token_attention", "b_req_idx", np.array([0]), ValueError),
        ("token_attention", "b_seq_len", np.array([7, 1]), ValueError),
        ("token_attention", "b_seq_len", np.array([1, -1]), ValueError),
        ("token_attention", "scale", float("nan"), ValueError),
        ("token_attention", "scale", "1", TypeError),
        ("token_attention", "output", zeros(2, 6, 23), ValueError),
        ("token_attention", "output", zeros(2, 6, 24, dtype=np.float16), TypeError),
        ("varlen_attention", "cu_seqlens_q", np.array([0, 1, 3]), ValueError),
        ("varlen_attention", "cu_seqlens_q", np.array([0, 3, 2]), ValueError),
        ("varlen_attention", "cu_seqlens_q", np.array([1, 1, 2]), ValueError),
        ("varlen_attention", "cu_seqlens_q", np.array([], np.int32), ValueError),
        ("varlen_attention", "cu_seqlens_k", np.array([0, 5]), ValueError),
        ("varlen_attention", "cu_seqlens_k", np.array([0, 5, 2**63 - 1]), ValueError),
        ("varlen_attention", "block_table", zeros(2, 1, dtype=np.int32), ValueError),
        ("varlen_attention", "block_table", zeros(1, 2, dtype=np.int32), ValueError),
        ("varlen_attention", "block_table", np.full((2, 2), 5), IndexError),
        ("varlen_attention", "causal", "no", TypeError),
        ("destindex_copy_kv", "mem_idx", np.array([0, 4]), IndexError),
        ("destindex_copy_kv", "mem_idx", np.array([0, -1]), IndexError),
        ("destindex_copy_kv", "mem_idx", np.array([0]), ValueError),
        ("destindex_copy_kv", "output", zeros(4, 3, 6), ValueError),
        ("destindex_copy_kv", "output", zeros(4, 3, 5, dtype=np.float16), TypeError),
        ("apply_penalty", "presence_penalty", zeros(1), ValueError),
        ("apply_penalty", "frequency_penalty", zeros(3), ValueError),
        ("apply_penalty", "p_token_ids", np.array([1, 2, 7]), IndexError),
        ("apply_penalty", "p_token_ids", np.array([1, 2, -1]), IndexError),
        ("apply_penalty", "p_token_counts", np.array([1, 2]), ValueError),
        ("apply_penalty", "p_token_counts", np.array([1, 2, -1]), ValueError),
        ("apply_penalty", "p_cumsum_seq_len", np.array([0, 2, 4]), ValueError),
        ("apply_penalty", "p_cumsum_seq_len", np.array([0, 4, 3]), ValueError),
        ("apply_penalty", "p_cumsum_seq_len", np.array([0, 3]), ValueError),
        ("glm2_rope", "x", zeros(3, 2, 3), ValueError),
        ("glm2_rope", "cos", zeros(2, 1, 2), ValueError),
        ("glm2_rope", "sin", zeros(3, 1, 1), ValueError),
    ],
)
def test_a_bad_value(op: str, name: str, value: object, error: type[Exception]) -> None:
    assert_refused(op, name, value, error)


def test_packed_keys_must_fill_their_borders() -> None:
    arguments = packed_case(np.random.default_rng(0), [(2, 3)])
    with pytest.raises(ValueError, match="cu_seqlens_k must end at 3"):
        ops.varlen_attention(**arguments | {"cu_seqlens_k": np.array([0, 4])})


@pytest.mark.parametrize(("page_ids", "queries", "keys"), [([2], 1, 4), ([-1], 1, 4), ([0], 1, 5), ([0], 2, 4)])
def test_native_attention_checks_its_own_bounds(page_ids: list[int], queries: int, keys: int) -> None:
    query, pages, cpu = zeros(1, 1, 8), zeros(2, 4, 1, 8), _native.Cpu("portable", 1)
    counts = np.array([queries]), np.array([keys])
    with pytest.raises(ValueError, match="do not fit"):
        _native.attend(cpu, query, pages, pages, np.array(page_ids), *counts, 1.0, False, query.copy())


@pytest.mark.parametrize("op", OPS)
def test_twins_and_aliases(op: str) -> None:
    function = getattr(ops, op)
    assert inspect.signature(getattr(ops, f"ref_{op}")) == inspect.signature(function)
    if op != "varlen_attention":
        assert getattr(ops, "lightllm_" + op.replace("token_attention", "tokenattention")) is function


def test_importing_the_ops_does_not_import_torch() -> None:
    subprocess.run([sys.executable, "-c", "import sys, kvell.ops; sys.exit('torch' in sys.modules)"], check=True)
