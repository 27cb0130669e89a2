"""What users of other servers have met with recurrent states, on a real engine."""

from dataclasses import replace

import pytest

from kvell import LLM, SamplingParams
from kvell.checks.verify import verify
from kvell.engine.options import EngineOptions
from kvell.speculative.draft_model import ModelDrafter
from kvell.speculative.speculator import Speculator
from tests.models.test_against_transformers import RANDOM_PROMPT
from tests.models.test_families import FAMILIES, write
from tests.router.proxy.support import Router, ask, until
from tests.support.server import Server

PARAMS = SamplingParams(temperature=0, max_tokens=40, logprobs=0, ignore_eos=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory, tiny_model):
    return write("qwen3_5", tmp_path_factory.mktemp("hybrid"), tiny_model)


@pytest.fixture
def llm(model):
    with LLM(model, device="cpu", threads=1, disk_cache=0) as loaded:
        yield loaded


def hit(llm, prompt):
    """The cached tokens, which must change no bit."""
    warm, cold = (
        llm.generate(prompt, each)[0] for each in (PARAMS, replace(PARAMS, cache_salt=str(hash(tuple(prompt)))))
    )
    assert warm.logprobs == cold.logprobs and not cold.usage.cached_tokens
    return warm.usage.cached_tokens


def test_verify_takes_every_path_also_where_a_state_outweighs_the_context(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setitem(FAMILIES, "nemotron_h", ("nemotron_h", FAMILIES["nemotron_h"][1] | {"ssm_state_size": 128}))
    verdicts = verify(
        str(write("nemotron_h", tmp_path, tiny_model)), EngineOptions(device="cpu", quant="int8", threads=1)
    )
    assert [verdict.path for verdict in verdicts if not verdict.passed] == []


def test_a_prompt_of_fifty_tokens_hits(llm):
    llm.generate(RANDOM_PROMPT[:50], PARAMS)
    assert hit(llm, RANDOM_PROMPT[:50]) == 32


def test_a_batch_takes_each_snapshot_at_its_own_token(llm):
    prompts = [
        [*RANDOM_PROMPT[:300], *RANDOM_PROMPT[first : first + 60 + first // 7]] for first in range(400, 900, 100)
    ]
    answers = llm.generate(prompts, PARAMS)
    assert [each.usage.cached_tokens for each in answers] == [0, 288, 288, 288, 288]
    for prompt, answer in zip(prompts, answers, strict=True):
        assert hit(llm, [*prompt[:-8], 7]) >= (len(prompt) - 16) // 32 * 32
        assert hit(llm, [*prompt, *answer.token_ids, 7]) >= len(prompt) + 39 - 47


def test_new_turns_leave_earlier_ones_to_go_back_to(llm):
    turns = [RANDOM_PROMPT[:100]]
    for turn in range(4):
        turns.append([*turns[-1], *llm.generate(turns[-1], PARAMS)[0].token_ids, *[turn] * 60])
    assert [hit(llm, [*said[:-30], 9]) >= len(said) - 60 - 48 for said in turns[1:]] == [True] * 4


def test_choices_share_the_prompt_and_have_states_of_their_own(llm):
    params = SamplingParams(n=4, seed=5, max_tokens=50, logprobs=0, ignore_eos=True)
    answers = llm.generate(RANDOM_PROMPT[:150], params)
    assert [each.usage.cached_tokens for each in answers[1:]] == [128] * 3
    for answer in answers:
        (scored,) = llm.generate(
            [*RANDOM_PROMPT[:150], *answer.token_ids], SamplingParams(max_tokens=0, prompt_logprobs=0)
        )
        assert scored.prompt_logprobs[-50:] == answer.logprobs


def test_steps_with_and_without_drafts_in_turn_leave_the_right_state(model, llm, monkeypatch):
    extend, steps = Speculator.extend, iter(range(10**6))
    monkeypatch.setattr(Speculator, "eager", True)
    params = replace(PARAMS, max_tokens=200, temperature=4, seed=0, logit_bias={10: 100, 11: 92})
    with LLM(model, device="cpu", threads=1, disk_cache=0, draft="off") as plain:
        (wanted,) = plain.generate([10] * 70, params)
    monkeypatch.setattr(Speculator, "extend", lambda self, spans: extend(self, spans) if next(steps) % 3 else spans)
    (answer,) = llm.generate([10] * 70, params)
    assert answer.logprobs == wanted.logprobs and 20 < answer.accepted_draft_tokens < answer.draft_tokens
    assert hit(llm, [*[10] * 70, *answer.token_ids, 7]) >= 224


def test_a_hybrid_draft_model_guesses_after_a_rejection_as_it_would_afresh(model, llm, tiny_model, monkeypatch):
    guess, made = ModelDrafter.guess, []

    def noting(self, requests, depth, seconds):
        guesses = guess(self, requests, depth, seconds)
        made.extend(
            (each.tokens[: each.known + depth].tolist(), it.token)
            for each, it in zip(requests, guesses, strict=True)
            if it
        )
        return guesses

    monkeypatch.setattr(ModelDrafter, "guess", noting)
    monkeypatch.setattr(Speculator, "eager", True)
    params = replace(PARAMS, logit_bias={10: 100, 11: 100, 12: 100})
    with LLM(tiny_model, device="cpu", threads=1, disk_cache=0, draft=model) as drafted:
        (answer,) = drafted.generate(RANDOM_PROMPT[:120], replace(params, max_tokens=80))
    assert 0 < answer.accepted_draft_tokens < answer.draft_tokens
    afresh = llm.generate([tokens for tokens, _ in made], replace(params, max_tokens=1))
    assert [each.token_ids[0] for each in afresh] == [token for _, token in made]


def test_a_split_pair_hands_over_a_snapshot_and_its_router_expects_no_more_than_there_is(model):
    prompt, flags = RANDOM_PROMPT[:400], ("--threads", "1", "--kv-events", "on")
    with (
        Server(*flags, "--role", "prefill", model=model) as first,
        Server(*flags, "--role", "decode", "--peer", first.url, model=model) as second,
    ):
        with Router("--prefill", first.url, "--decode", second.url) as router:
            assert ask(router, prompt).by_tier["peer"] == 384
        with Router("--replica", first.url) as router:
            until(lambda: router.count("index_blocks") == 12)
            assert [ask(router, each).cached for each in ([*prompt[:300], 7], prompt)] == [0, 384]
            assert (router.count("predicted_hit_tokens_total"), router.count("mispredicted_tokens_total")) == (384, 0)
