"""Sampling, against distributions worked out in NumPy from the model's raw logprobs."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from kvell import LLM, ModelError, SamplingParams
from kvell.backends.cpu import CpuBackend
from kvell.models import load_model
from kvell.program.step import BIAS, Sampling, Work
from tests.support.models import write_tiny_model

HISTORY = np.array([5, 9, 9, 40, 41, 41, 41, 9], np.int32)  # four of prompt, four of output
VOCAB, DRAWS = 320, 4000


@pytest.fixture(scope="module")
def predict(tiny_model):
    backend = CpuBackend(load_model(tiny_model).program, "none", 1)
    pool, pages = backend.reserve_pages(1), np.zeros(1, np.int32)
    backend.step([Work(HISTORY, pages, 0, 8, 0, Sampling(4))], pool)
    return lambda sampling: backend.step([Work(HISTORY, pages, 7, 1, 1, sampling)], pool)[0][0]


@pytest.fixture(scope="module")
def logprobs(predict):
    top = predict(Sampling(4, logprobs=VOCAB))[2]
    return np.array([logprob for _, logprob in sorted(top)], np.float64)


def distribution(logprobs, sampling):
    logits = logprobs.copy()
    for token, bias in sampling.logit_bias:
        logits[token] += bias
    counts = np.bincount(HISTORY[4:], minlength=VOCAB)
    logits -= counts * sampling.frequency_penalty + (counts > 0) * sampling.presence_penalty
    weights = np.exp((logits - logits.max()) / sampling.temperature)
    order = np.argsort(-weights)
    weights[order[sampling.top_k or VOCAB :]] = 0
    above = np.cumsum(weights[order]) - weights[order]
    weights[order[above >= sampling.top_p * weights.sum()]] = 0
    weights[weights < sampling.min_p] = 0
    return weights / weights.sum()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.5},
        {"temperature": 3.0, "top_p": 0.3},
        {"top_k": 5},
        {"top_k": 20, "top_p": 0.8},
        {"min_p": 0.2},
        {"logit_bias": np.array([(9, 9.0), (41, 12.0)], BIAS), "presence_penalty": 1.0, "frequency_penalty": 1.5},
    ],
    ids=str,
)
def test_draws_follow_the_distribution(predict, logprobs, settings):
    sampling = Sampling(4, **{"temperature": 1.0, **settings})
    expected = DRAWS * distribution(logprobs, sampling)
    drawn = np.bincount([predict(replace(sampling, seed=seed))[0] for seed in range(DRAWS)], minlength=VOCAB)
    assert not drawn[expected == 0].any()
    common = expected >= 5
    chi_square = ((drawn - expected)[common] ** 2 / expected[common]).sum()
    assert chi_square < common.sum() + 4 * np.sqrt(2 * common.sum())


def test_logprobs_are_the_raw_models(predict, logprobs):
    assert np.exp(logprobs).sum() == pytest.approx(1, abs=1e-5)
    token, logprob, top = predict(Sampling(4, logit_bias=np.array([(7, 100.0)], BIAS), temperature=0.3, logprobs=2))
    assert (token, logprob) == (7, logprobs[7])
    assert [token for token, _ in top] == np.argsort(-logprobs)[:2].tolist()


def test_repetition_penalty_counts_the_prompt_too(predict):
    favour_prompt = Sampling(4, logit_bias=np.array([(5, 100.0), (6, 70.0)], BIAS))
    assert predict(favour_prompt)[0] == 5
    assert predict(replace(favour_prompt, repetition_penalty=2.0))[0] == 6


def test_stop_tokens_are_banned_until_min_tokens(predict, logprobs):
    best, second = np.argsort(-logprobs)[:2].tolist()
    assert predict(Sampling(4, min_tokens=5, stop_tokens=np.int32([best])))[0] == second
    assert predict(Sampling(4, min_tokens=4, stop_tokens=np.int32([best])))[0] == best


@pytest.mark.parametrize("device", ["cpu", "torch-cpu"])
def test_one_nan_among_finite_logits_fails_however_the_token_is_chosen(tmp_path, device, monkeypatch):
    monkeypatch.delenv("LD_PRELOAD", raising=False)  # AddressSanitizer's shadow is over a grammar worker's memory limit
    path = write_tiny_model(tmp_path, dtype="float32") / "model.safetensors"
    weights = load_file(path)
    weights["lm_head.weight"][300, 0] = np.nan
    save_file(weights, path)
    banned = {"stop_token_ids": [300], "min_tokens": 2}, {"structured_outputs": {"regex": "a+"}}
    with LLM(tmp_path, device=device, quant="none") as llm:
        for temperature, settings in itertools.product((0, 1), ({}, {"logprobs": 1}, {"top_k": 1}, *banned)):
            with pytest.raises(ModelError, match="not finite"):
                llm.generate("a", SamplingParams(temperature=temperature, max_tokens=2, **settings))
