import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule

from kvell import ops
from tests.ops import cases
from tests.ops.cases import assert_close, assert_same_bits, laid_out, normal

convolutions = st.tuples(st.integers(0, 2), st.integers(0, 9), st.sampled_from([0, 1, 16, 37, 300]), st.integers(1, 5))
nets = st.tuples(
    st.integers(0, 2),
    st.integers(0, 9),
    st.integers(1, 2),
    st.integers(1, 3),
    st.sampled_from([1, 20, 64]),
    st.sampled_from([1, 16, 40, 70]),
)
PER_TOKEN = ("x", "query", "key", "value", "a", "b")


def convolution(random, batch, tokens, channels, taps, dtype=np.float32):
    shapes = {"x": (batch, tokens, channels), "weight": (channels, taps), "bias": (channels,)}
    return {name: normal(random, dtype, *shape) for name, shape in shapes.items()} | {
        "state": normal(random, np.float32, batch, taps - 1, channels)
    }


def delta_net(random, batch, tokens, key_heads, group, key_dim, value_dim, dtype=np.float32):
    heads = key_heads * group
    shapes = dict.fromkeys(("query", "key"), (batch, tokens, key_heads, key_dim)) | {
        "value": (batch, tokens, heads, value_dim)
    }
    shapes |= dict.fromkeys("ab", (batch, tokens, heads)) | dict.fromkeys(("a_log", "dt_bias"), (heads,))
    state = normal(random, np.float32, batch, heads, key_dim, value_dim)
    return {name: normal(random, dtype, *shape) for name, shape in shapes.items()} | {"state": state}


def check(op, arguments, layout, cut):
    """Against its twin, and in two chunks. Nothing that it is given changes."""
    given, run = laid_out(arguments, layout), getattr(ops, op)
    output, state = run(**given)
    for got, wanted in zip((output, state), getattr(ops, f"ref_{op}")(**arguments), strict=True):
        assert_close(got, wanted)
    np.testing.assert_equal(given, arguments)
    first, between = run(**{name: each[:, :cut] if name in PER_TOKEN else each for name, each in given.items()})
    rest = {name: each[:, cut:] if name in PER_TOKEN else each for name, each in given.items()}
    second, last = run(**rest | {"state": between})
    assert_same_bits(np.concatenate([first, second], axis=1), output)
    assert_same_bits(last, state)


@cases.seeded
@given(cases.randoms, convolutions, cases.float_types, cases.layouts, st.integers(0, 9), st.booleans())
def test_the_convolution(instruction_set, random, shape, dtype, layout, cut, silu):
    check("causal_conv1d", convolution(random, *shape, dtype) | {"silu": silu}, layout, cut)


@cases.seeded
@given(cases.randoms, nets, cases.float_types, cases.layouts, st.integers(0, 9))
def test_the_delta_net(instruction_set, random, shape, dtype, layout, cut):
    check("gated_delta_net", delta_net(random, *shape, dtype), layout, cut)


def test_tensors_give_what_pytorch_and_transformers_do():
    random = np.random.default_rng(0)
    x, weight, bias, _ = map(torch.from_numpy, convolution(random, 2, 30, 20, 4).values())
    wanted = torch.nn.functional.conv1d(x.mT, weight[:, None], bias, padding=3, groups=20)[..., :30].mT
    torch.testing.assert_close(ops.causal_conv1d(x, weight, bias, silu=False)[0], wanted)

    *given, _ = query, key, value, a, b, a_log, dt_bias, _ = [
        *map(torch.from_numpy, delta_net(random, 2, 30, 3, 1, 16, 24).values())
    ]
    decays = -a_log.exp() * torch.nn.functional.softplus(a + dt_bias)
    options = {"initial_state": None, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    wanted = torch_recurrent_gated_delta_rule(query, key, value, g=decays, beta=b.sigmoid(), **options)
    torch.testing.assert_close(ops.gated_delta_net(*given), wanted)


@pytest.mark.parametrize("prefix", ["", "ref_"])
@pytest.mark.parametrize(
    ("op", "make", "shape"),
    [("causal_conv1d", convolution, (2, 5, 7, 4)), ("gated_delta_net", delta_net, (2, 5, 2, 2, 6, 7))],
)
def test_a_wrong_argument_is_named(op, make, shape, prefix):
    arguments = make(np.random.default_rng(0), *shape)
    for name, good in arguments.items():
        for error, bad in ((TypeError, good.tolist()), (TypeError, good.astype(int)), (ValueError, good[None])):
            with pytest.raises(error, match=f"^{name} must"):
                getattr(ops, prefix + op)(**arguments | {name: bad})
