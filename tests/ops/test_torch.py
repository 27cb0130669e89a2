"""Torch tensors as arguments, and PyTorch's attention as an independent oracle. Only this file needs torch."""

from typing import Any

import numpy as np
import pytest
import torch

from kvell import ops
from tests.ops.cases import FLOAT_TYPES, OPS, assert_close, packed_case, valid_arguments


def tensor(array: np.ndarray) -> torch.Tensor:
    """A copy that is not contiguous."""
    values = torch.from_numpy(array.astype(np.float64)).to(getattr(torch, array.dtype.name))
    return values.repeat_interleave(2, dim=-1)[..., ::2]


def tensors(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: tensor(value) if isinstance(value, np.ndarray) else value for name, value in arguments.items()}


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("prefix", ["", "ref_"])
@pytest.mark.parametrize("op", OPS)
def test_tensors_are_changed_in_place_like_arrays(op: str, prefix: str, dtype: Any) -> None:
    function, arguments = getattr(ops, prefix + op), tensors(valid_arguments(op, dtype))
    written = list(arguments.values())[-1]
    assert function(**arguments) is written
    torch.testing.assert_close(written, tensor(function(**valid_arguments(op, dtype))), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("lengths", [[(3, 5)], []])
def test_a_new_result_is_a_tensor_like_the_query(dtype: Any, lengths: list[tuple[int, int]]) -> None:
    packed = packed_case(np.random.default_rng(0), lengths, dtype=dtype)
    arguments = tensors(packed) | {"scale": torch.tensor(0.5)}
    arguments["query"].requires_grad_()
    expected = tensor(ops.varlen_attention(**packed, scale=0.5))
    torch.testing.assert_close(ops.varlen_attention(**arguments), expected, rtol=0, atol=0)


@pytest.mark.parametrize("attend", [ops.varlen_attention, ops.ref_varlen_attention])
@pytest.mark.parametrize("causal", [False, True])
def test_attention_equals_pytorch(attend: Any, causal: bool) -> None:
    packed = packed_case(np.random.default_rng(0), [(50, 300)])
    heads_first = [torch.from_numpy(packed[name]).transpose(0, 1) for name in ("query", "key", "value")]
    mask = torch.ones(50, 300, dtype=torch.bool).tril(250) if causal else None
    expected = torch.nn.functional.scaled_dot_product_attention(*heads_first, mask, enable_gqa=True)
    assert_close(attend(**packed, causal=causal), expected.transpose(0, 1).numpy())


@pytest.mark.parametrize(
    ("x", "error"),
    [
        (torch.zeros(3, 2, 8, device="meta"), TypeError),
        (torch.zeros(3, 2, 8).to_sparse(), TypeError),
        (torch.zeros(3, 2, 8, dtype=torch.float8_e4m3fn), TypeError),
        (torch.zeros(3, 2, 8, requires_grad=True), ValueError),
        (torch.zeros(1, 2, 8).expand(3, 2, 8), ValueError),
    ],
)
def test_a_tensor_that_cannot_be_used_is_named(x: torch.Tensor, error: type[Exception]) -> None:
    with pytest.raises(error, match=r"^x "):
        ops.glm2_rope(**valid_arguments("glm2_rope") | {"x": x})
