"""The filters and the rejection rule, on Markov chains whose distributions are known exactly."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvell import ModelError
from kvell.speculative import KVCacheModel, speculative_sample
from kvell.speculative.library import sample
from kvell.speculative.library.history import ProbabilityLog


class Chain:
    """Called like a transformers model. Row t of `table` is the distribution of the token after t."""

    def __init__(self, table):
        self.table = np.asarray(table, float)
        self.config = SimpleNamespace(vocab_size=len(self.table))
        self.lengths = []
        with np.errstate(divide="ignore"):
            self.logits = np.log(self.table)

    def __call__(self, input_ids, past_key_values, use_cache):
        self.lengths.append(input_ids.shape[1])
        keys = input_ids[:, None, :, None]
        if past_key_values is not None:
            keys = np.concatenate([past_key_values[0][0], keys], 2)
        return SimpleNamespace(logits=self.logits[input_ids], past_key_values=((keys, keys),))


def memoryless(probs):
    return Chain([probs] * len(probs))


def random_chain(size, seed):
    return Chain(0.5 / size + 0.5 * np.random.default_rng(seed).dirichlet(np.ones(size), size))


@pytest.mark.parametrize(
    ("probs", "settings", "weights"),
    [
        ([0.1, 0.4, 0.2, 0.3], {}, [1, 4, 2, 3]),
        ([0.1, 0.4, 0.2, 0.3], {"temperature": 0.5}, [1, 16, 4, 9]),
        ([0.1, 0.4, 0.4, 0.1], {"temperature": 0}, [0, 1, 0, 0]),
        ([0.1, 0.4, 0.2, 0.3], {"temperature": 1e-300}, [0, 1, 0, 0]),
        ([0.0, 0.5, 0.2, 0.3], {"temperature": 1e300}, [0, 1, 1, 1]),
        ([0.1, 0.4, 0.2, 0.3], {"top_k": 2}, [0, 4, 0, 3]),
        ([0.1, 0.5, 0.2, 0.2], {"top_k": 2}, [0, 5, 2, 2]),
        ([0.1, 0.4, 0.2, 0.3], {"top_k": 99, "top_p": 1}, [1, 4, 2, 3]),
        ([0.1, 0.4, 0.2, 0.3], {"top_p": 0.75}, [0, 4, 2, 3]),
        ([0.1, 0.4, 0.2, 0.3], {"top_p": 1e-9}, [0, 1, 0, 0]),
        ([0.25, 0.25, 0.25, 0.25], {"top_p": 0.5}, [1, 1, 1, 0]),
        ([0.1, 0.4, 0.2, 0.3], {"top_k": 2, "top_p": 0.5}, [0, 1, 0, 0]),
        ([0.1, 0.4, 0.2, 0.3], {"temperature": 0.5, "top_p": 0.75}, [0, 16, 0, 9]),
        ([1.0, 0.0, 0.0, 0.0], {}, [1, 0, 0, 0]),
    ],
)
@pytest.mark.filterwarnings("error")
def test_filters(probs, settings, weights):
    wrapped, expected = KVCacheModel(memoryless(probs), **settings, seed=0), np.divide(weights, sum(weights))
    tokens = wrapped.generate(np.zeros((4000, 1), int), 1)[:, 1]
    np.testing.assert_allclose(wrapped.past_probs[0, 0], expected, rtol=1e-5)
    assert expected[tokens].all()
    np.testing.assert_allclose(np.bincount(tokens, minlength=4) / 4000, expected, atol=0.03)


@pytest.mark.parametrize(
    "setting",
    [
        {"top_k": -1},
        {"top_k": 0.9},
        {"top_p": 1.1},
        {"temperature": -1},
        {"temperature": math.nan},
        {"temperature": None},
        {"keep_probs": 0},
        {"seed": "1"},
    ],
)
def test_bad_settings_are_named(setting):
    with pytest.raises((TypeError, ValueError), match=f"^{min(setting)} must be"):
        KVCacheModel(random_chain(3, 0), **setting)


@pytest.mark.parametrize(
    "setting", [{"max_tokens": -1}, {"gamma": -1}, {"seed": 0.5}, {"stop_token_ids": 2}, {"stop_token_ids": "."}]
)
def test_bad_arguments_are_named(setting):
    with pytest.raises((TypeError, ValueError), match=f"^{min(setting)} must be"):
        speculative_sample(random_chain(3, 0), random_chain(3, 1), [0], **{"max_tokens": 1} | setting)


def test_logits_that_are_not_finite():
    with pytest.raises(ModelError, match="not finite"):
        KVCacheModel(memoryless([0.5, math.nan]), temperature=0).generate([0], 1)


def test_only_new_positions_are_run():
    wrapped = KVCacheModel(chain := random_chain(4, 0))
    tokens = wrapped.generate([0, 1, 2], 3)
    wrapped.rollback(np.array(4))
    tokens = wrapped.generate([*tokens[:4], 0, 0], 2)
    assert chain.lengths == [3, 1, 1, 2, 1]
    assert wrapped.past_key_values[0][0].ravel().tolist() == tokens[:-1]


def test_a_narrow_integer_type_is_widened():
    assert KVCacheModel(memoryless(np.eye(300)[299])).generate(np.uint8([1]), 1).tolist() == [1, 299]


@given(st.none() | st.integers(1, 6), st.lists(st.tuples(st.integers(0, 9), st.integers(1, 9), st.booleans())))
def test_history_against_a_list(keep, steps):
    history, expected, end, held = ProbabilityLog(keep), [], 0, []
    for number, (dropped, added, hold) in enumerate(steps):
        end, rows = max(0, end - dropped), [10 * number + row for row in range(added)]
        history.truncate(end)
        history.append(end, np.float32(rows).reshape(1, -1, 1))
        end, expected = end + added, (expected[: max(0, len(expected) - dropped)] + rows)[-(keep or 0) :]
        assert history.view().ravel().tolist() == expected
        if hold:
            held.append((history.view()[0, :, 0], expected))
    assert all(view.tolist() == rows for view, rows in held)


def test_probabilities_are_rarely_moved():
    wrapped, tokens, addresses = KVCacheModel(random_chain(4, 0)), [0], set()
    while len(tokens) < 500:
        tokens = wrapped.generate(tokens, 2)[:-1]
        wrapped.rollback(len(tokens) - 1)
        addresses.add((wrapped.past_probs.ctypes.data, wrapped._state.history._buffer.shape))
    assert len(addresses) <= math.log2(500)


def misfit(target, draft, *, batch=4, calls=600, gamma=2):
    """Pearson's statistic for the next three tokens together, in standard deviations above what chance gives."""
    size, random = len(target.table), np.random.default_rng(0)
    prompts = np.zeros((batch, 1), int)
    tokens = np.vstack([speculative_sample(target, draft, prompts, 3, gamma, random) for _ in range(calls)])
    counts = np.bincount(np.ravel_multi_index(tokens[:, 1:].T, (size,) * 3), minlength=size**3)
    expected = len(tokens) * np.einsum("a,ab,bc->abc", target.table[0], target.table, target.table).ravel()
    assert expected.min() > 5
    freedom, statistic = size**3 - 1, ((counts - expected) ** 2 / expected).sum()
    variance = 2 / (9 * freedom)  # of the cube root, which is close to normal (Wilson and Hilferty)
    return ((statistic / freedom) ** (1 / 3) - 1 + variance) / math.sqrt(variance)


TARGET, DRAFT = random_chain(3, 0), random_chain(3, 1)
LIMIT = 3.1  # chance passes it once in a thousand seeds
CASES = {
    "one row": (DRAFT, {"batch": 1, "calls": 2400}),
    "batch": (DRAFT, {}),
    "one guess a round": (DRAFT, {"gamma": 1}),
    "deterministic draft": (Chain(np.eye(3)[[1, 2, 0]]), {}),
    "smaller vocabulary": (random_chain(2, 1), {}),
    "larger vocabulary": (random_chain(4, 1), {}),
}
BREAKAGES = {
    "accept everything": ("_accepts", lambda p, q, random: p > 0),
    "accept only when p >= q": ("_accepts", lambda p, q, random: p >= q),
    "the ratio upside down": ("_accepts", lambda p, q, random: random.random(len(p)) * p < q),
    "one draw for every test": ("_accepts", lambda p, q, random: np.random.default_rng(0).random() * q < p),
    "replace from p": ("_residual", lambda p, q: p),
    "replace from |p - q|": ("_residual", lambda p, q: abs(p - q)),
}


@pytest.mark.parametrize("case", CASES)
def test_samples_follow_the_target(case):
    draft, settings = CASES[case]
    assert misfit(TARGET, draft, **settings) < LIMIT


@pytest.mark.parametrize("breakage", BREAKAGES)
def test_a_broken_rule_fails_that_test(monkeypatch, breakage):
    monkeypatch.setattr(sample, *BREAKAGES[breakage])
    assert misfit(TARGET, DRAFT) > 2 * LIMIT


def test_a_replacement_exists_when_rounding_leaves_no_excess():
    p = np.float32([[0.25, 0.75]])
    assert (sample._residual(p, np.nextafter(p, 1)) == p).all()


def measure_rounds(q, gamma, count=3000):
    """The acceptance rate and the tokens per round. Without memory, acceptances are independent."""
    target, verdicts, accepts = memoryless([0.5, 0.3, 0.2]), [], sample._accepts
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sample, "_accepts", lambda *arguments: verdicts.append(accepts(*arguments)) or verdicts[-1])
        speculative_sample(target, memoryless(q), [0], count, gamma, seed=0)
    return np.mean(verdicts), count / len(target.lengths)


@pytest.mark.parametrize(
    ("q", "gamma", "overlap"), [([0.3, 0.3, 0.4], 4, 0.8), ([0.1, 0.2, 0.7], 2, 0.5), ([0.4, 0.4, 0.2], 7, 0.9)]
)
def test_tokens_per_round_match_the_paper(q, gamma, overlap):
    alpha, per_round = measure_rounds(q, gamma)
    assert alpha == pytest.approx(overlap, abs=0.03)
    assert per_round == pytest.approx((1 - alpha ** (gamma + 1)) / (1 - alpha), rel=0.03)


@pytest.mark.parametrize(("gamma", "lengths"), [(0, [1] * 12), (4, [5, 5, 2]), (50, [12])])
def test_a_perfect_draft_is_always_accepted(gamma, lengths):
    target = random_chain(3, 0)
    assert len(speculative_sample(target, random_chain(3, 0), [0], 12, gamma)) == 13
    assert target.lengths == lengths


def test_seeds():
    def run(seed, target=TARGET):
        return speculative_sample(target, DRAFT, [0], 40, seed=seed)

    assert run(1) == run(1) == run(None, KVCacheModel(TARGET, seed=1)) != run(-1)
    assert run(None) != run(None)


def test_one_wrapper_may_be_both_target_and_draft():
    both = KVCacheModel(TARGET)
    assert speculative_sample(both, both, [0], 20, seed=0) == speculative_sample(TARGET, TARGET, [0], 20, seed=0)


@pytest.mark.parametrize("draft", [Chain(np.roll(np.eye(8), 1, 1)), random_chain(8, 0)], ids=["perfect", "poor"])
def test_stop_tokens(draft):
    counter = KVCacheModel(Chain(np.roll(np.eye(8), 1, 1)))

    def run(prompt, max_tokens=20):
        tokens = speculative_sample(counter, draft, prompt, max_tokens, stop_token_ids={3, 4}, seed=0)
        counter.generate(tokens, 1)
        return tokens

    assert run([4, 1]) == [4, 1, 2, 3]
    assert run([[2], [5], [3]]) == [[2] + [3] * 6, [5, 6, 7, 0, 1, 2, 3], [3] + [4] * 6]
    assert run([[2], [5]], 3) == [[2, 3, 3, 3], [5, 6, 7, 0]]
    assert run([3], 0) == [3]
