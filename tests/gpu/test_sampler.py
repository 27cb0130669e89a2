"""The sampler in PyTorch against the native one, whose noise it shares. So the very tokens must agree."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvell.backends.cpu import CpuBackend
from kvell.backends.pytorch.backend import _output_rows
from kvell.backends.pytorch.device import Device, Gpu
from kvell.backends.pytorch.sampler import predict
from kvell.models import load_model
from kvell.program.step import BIAS, NO_TOKEN, Sampling, Work
from tests.ops.cases import seeded
from tests.support.models import write_tiny_model

VOCAB = 301
HISTORY = np.array([5, 9, 9, 40, 41, 41, 41, 9, 300, 5], np.int32)
tokens = st.sampled_from([5, 9, 41, 300]) | st.integers(0, VOCAB - 1)
samplings = st.builds(
    Sampling,
    prompt_tokens=st.integers(0, 10),
    logit_bias=st.dictionaries(tokens, st.sampled_from([-100.0, 3.0, 8.0]), max_size=3).map(
        lambda d: np.fromiter(d.items(), BIAS)
    ),
    repetition_penalty=st.sampled_from([1.0, 0.5, 3.0]),
    presence_penalty=st.sampled_from([0.0, -2.0, 1.0]),
    frequency_penalty=st.sampled_from([0.0, -2.0, 1.0]),
    min_tokens=st.integers(0, 6),
    stop_tokens=st.sets(tokens, max_size=3).map(lambda ids: np.int32([*ids])),
    temperature=st.sampled_from([1.0, 0.0, 1e-5, 0.5, 3.0, 100.0]),
    top_k=st.sampled_from([0, -1, 1, 5, VOCAB]),
    top_p=st.sampled_from([1.0, 1e-9, 0.3, 0.9]),
    min_p=st.sampled_from([0.0, 0.2, 1.0]),
    seed=st.integers(0, 2**64 - 1),
    logprobs=st.sampled_from([-1, 0, 3, 400]),
    prompt_logprobs=st.sampled_from([-1, 0, 2]),
)


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    return CpuBackend(load_model(write_tiny_model(tmp_path_factory.mktemp("odd"), vocab_size=VOCAB)).program, "none", 1)


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    return Device(1) if request.param == "cpu" else Gpu(torch.device(request.getfixturevalue("gpu")).index, 1)


@settings(seeded, max_examples=60)
@given(st.lists(st.tuples(samplings, st.integers(1, 6), st.integers(0, 2)), min_size=1, max_size=4))
def test_predictions_are_those_of_the_native_sampler(native, device, spans):
    batch = []
    for page, (sampling, outputs, masked) in enumerate(spans):
        masks = np.random.default_rng(page).integers(2**32, size=(min(masked, outputs), 10), dtype=np.uint32)
        batch.append(Work(HISTORY, np.int32([page]), 0, 10, outputs, sampling, masks if masked else None))
    logits = np.empty((sum(work.outputs for work in batch), VOCAB), np.float32)
    wanted = [each for span in native.step(batch, native.reserve_pages(4), logits) for each in span]

    there = device.upload(logits.copy())
    got = predict(there, _output_rows(batch), device)
    np.testing.assert_array_equal(there.cpu(), logits)
    for (token, logprob, top), (wanted_token, wanted_logprob, wanted_top) in zip(got, wanted, strict=True):
        assert [token, *dict(top)] == [wanted_token, *dict(wanted_top)]
        assert [logprob, *dict(top).values()] == pytest.approx([wanted_logprob, *dict(wanted_top).values()], abs=1e-5)


@pytest.mark.parametrize("spoilt", [np.nan, np.inf])
@pytest.mark.parametrize(
    "options", [{}, {"temperature": 1.0, "top_p": 0.5, "logprobs": 2}, {"min_tokens": 10, "stop_tokens": np.int32([7])}]
)
def test_logits_that_are_not_finite_fail_their_own_row_only(device, spoilt, options):
    logits = np.zeros((2, VOCAB), np.float32)
    logits[:, 7] = spoilt, 50
    rows = _output_rows([Work(HISTORY, np.int32([0]), 0, 10, 2, Sampling(0, **options))])
    assert [token for token, _, _ in predict(device.upload(logits), rows, device)] == [NO_TOKEN, 7]
