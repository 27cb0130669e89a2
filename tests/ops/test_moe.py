import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvell import ops


def experts(rng, tokens, count, chosen, hidden, inner, dtype=np.float32):
    x = rng.normal(size=(tokens, hidden)).astype(dtype)
    w13 = rng.normal(0, hidden**-0.5, (count, 2 * inner, hidden)).astype(dtype)
    w2 = rng.normal(0, inner**-0.5, (count, hidden, inner)).astype(dtype)
    return x, w13, w2, *ops.moe_topk_softmax(rng.normal(size=(tokens, count)).astype(dtype), chosen)


@given(st.integers(0, 9), st.integers(1, 70), st.booleans(), st.sampled_from([1, 200]), st.data())
def test_routing_matches_its_reference_with_ties_and_huge_gaps(tokens, count, renormalize, spread, data):
    logits = np.random.default_rng(count).integers(-3, 4, (tokens, count)).astype(np.float32) * spread
    top_k = data.draw(st.integers(1, count))
    (weights, ids), (wanted, wanted_ids) = (
        op(logits, top_k, renormalize) for op in (ops.moe_topk_softmax, ops.ref_moe_topk_softmax)
    )
    np.testing.assert_array_equal(ids, wanted_ids)
    np.testing.assert_allclose(weights, wanted, atol=1e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 4e-3), (ml_dtypes.bfloat16, 3e-2)])
@pytest.mark.parametrize("shape", [(0, 3, 1, 8, 8), (1, 40, 2, 70, 33), (130, 5, 3, 64, 100), (9, 1, 1, 1, 1)])
def test_experts_match_their_reference(shape, dtype, tolerance):
    arguments = experts(np.random.default_rng(0), *shape, dtype)
    got, wanted = ops.fused_moe(*arguments), ops.ref_fused_moe(*arguments)
    assert got.dtype == dtype
    np.testing.assert_allclose(got.astype(np.float32), wanted.astype(np.float32), atol=tolerance, rtol=tolerance)


def test_a_token_s_result_does_not_depend_on_the_others():
    x, w13, w2, weights, ids = experts(np.random.default_rng(0), 60, 6, 3, 70, 50)
    alone = [ops.fused_moe(x[[i]], w13, w2, weights[[i]], ids[[i]])[0] for i in range(60)]
    np.testing.assert_array_equal(ops.fused_moe(x, w13, w2, weights, ids), alone)


def test_torch_in_gives_torch_out():
    x, w13, w2, _, _ = (torch.from_numpy(array) for array in experts(np.random.default_rng(0), 4, 5, 2, 16, 8))
    weights, ids = ops.moe_topk_softmax(logits := x[:, :5], 2, renormalize=False)
    torch.testing.assert_close((weights, ids.long()), tuple(logits.softmax(-1).topk(2)))
    assert ops.fused_moe(x.bfloat16(), w13, w2, weights, ids).dtype == torch.bfloat16


@pytest.mark.parametrize("op", [ops.fused_moe, ops.ref_fused_moe])
def test_bad_arguments_raise(op):
    x, w13, w2, weights, ids = experts(np.random.default_rng(0), 4, 5, 2, 16, 8)
    for bad in (ids + 5, ids - 5):
        with pytest.raises(IndexError, match="topk_ids"):
            op(x, w13, w2, weights, bad)
    with pytest.raises(ValueError, match="w13 must have shape"):
        op(x, w13[:, 1:], w2, weights, ids)
    with pytest.raises(ValueError, match="top_k"):
        ops.moe_topk_softmax(x, 17)
