"""SamplingParams takes what Python and NumPy users pass, or names the field at fault."""

import math
from dataclasses import asdict

import numpy as np
import pytest

from kvell import SamplingParams
from kvell.errors import RequestError
from kvell.sampling.params import RANGES


def with_number(name, value):
    return SamplingParams(**{name: {"logit_bias": {3: value}, "stop_token_ids": [value]}.get(name, value)})


@pytest.mark.parametrize("name", RANGES)
def test_each_range_holds_at_both_ends(name):
    kind, low, high = RANGES[name]
    step = 1 if kind == "integer" else 1e-4
    with_number(name, low)
    with_number(name, min(high, 10**400))
    wrong = [low - step, math.nan, True, "1", np.array([1, 1])]
    wrong += [high + step] * (high < math.inf) + [low + 0.5] * (kind == "integer")
    for value in wrong:
        with pytest.raises(RequestError, match=f"{name} must be an? {kind}") as caught:
            with_number(name, value)
        assert caught.value.param == name


def test_numpy_values_become_plain_ones():
    given = SamplingParams(
        n=np.int8(2),
        seed=np.uint64(2**64 - 1),
        max_tokens=np.array(7),
        temperature=np.float16(0.5),
        stop=np.array(["a", "bc"]),
        stop_token_ids=np.array([0, 5]),
        logit_bias={np.int32(4): np.float32(-2)},
        ignore_eos=np.True_,
    )
    plain = SamplingParams(
        n=2,
        seed=2**64 - 1,
        max_tokens=7,
        temperature=0.5,
        stop=["a", "bc"],
        stop_token_ids=[0, 5],
        logit_bias={4: -2},
        ignore_eos=True,
    )
    assert repr(asdict(given)) == repr(asdict(plain))
    assert SamplingParams(stop_token_ids=np.array([0])).stop_token_ids == (0,)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("stop", 5),
        ("stop", np.array([1, 2])),
        ("stop_token_ids", 5),
        ("stop_token_ids", np.zeros((2, 2), int)),
        ("logit_bias", np.zeros(8)),
        ("logit_bias", {"4": 1}),
        ("ignore_eos", np.array([True, False])),
        ("ignore_eos", "false"),
        ("n", None),
    ],
)
def test_a_value_of_the_wrong_shape_names_its_field(name, value):
    with pytest.raises(RequestError) as caught:
        SamplingParams(**{name: value})
    assert caught.value.param == name
