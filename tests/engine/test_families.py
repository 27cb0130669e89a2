"""Windows, shared KV, latent attention and states keep the engine's promises. Each case has another kind of page."""

import numpy as np
import pytest

from kvell import LLM, SamplingParams
from kvell.checks.verify import verify
from kvell.engine.options import EngineOptions
from kvell.speculative import KVCacheModel
from kvell.speculative.speculator import Speculator
from tests.models.test_against_transformers import RANDOM_PROMPT
from tests.models.test_families import write
from tests.support.server import Server

PARAMS = SamplingParams(temperature=0, max_tokens=40, logprobs=0, ignore_eos=True)


@pytest.fixture(scope="module", params=["gemma4, shared KV", "gpt_oss", "deepseek_v3", "qwen3_5", "nemotron_h", "lfm2"])
def model(request, tmp_path_factory, tiny_model):
    return write(request.param, tmp_path_factory.mktemp("family"), tiny_model)


def test_every_path_gives_the_same_bits(model):
    verdicts = list(verify(str(model), EngineOptions(device="cpu", quant="int8", threads=1)))
    assert [verdict.path for verdict in verdicts if verdict.different] == []
    # Random weights need not repeat themselves, which n-gram drafts live on.
    assert {verdict.path for verdict in verdicts if not verdict.exercised} <= {"speculation: n-grams"}


def test_the_model_drafts_for_itself(model, monkeypatch):
    monkeypatch.setattr(Speculator, "eager", True)
    with LLM(model, draft="off", disk_cache=0) as plain, LLM(model, draft=model, disk_cache=0) as drafted:
        wanted, got = (llm.generate(RANDOM_PROMPT[:600], PARAMS)[0] for llm in (plain, drafted))
    assert got == wanted and got.accepted_draft_tokens == got.draft_tokens > 20


def test_a_peer_lends_a_prompt_and_a_restart_finds_it(model):
    with LLM(model, disk_cache=0) as alone:
        wanted = alone.generate(RANDOM_PROMPT, PARAMS)[0].logprobs
    with Server("--disk-cache", "0", model=model) as lender:
        lender.http.post("/v1/completions", json={"prompt": RANDOM_PROMPT, "max_tokens": 1})
        for tier, options in (("peer", {"peer": lender.url, "role": "decode"}), ("disk", {})):
            with LLM(model, **options) as llm:
                (answer,) = llm.generate(RANDOM_PROMPT, PARAMS)
            assert answer.usage.cached_by_tier[tier] >= 960 and answer.logprobs == wanted


@pytest.mark.parametrize("kept", [140, 290, 395], ids=["beyond the window and every copy", "to a copy", "a few"])
def test_a_rollback_gives_the_same_tokens(model, kept):
    tokens = np.array([RANDOM_PROMPT[:400], RANDOM_PROMPT[400:800]])
    with LLM(model, disk_cache=0) as llm:
        cached = KVCacheModel(llm, temperature=0)
        other = np.concatenate([tokens[:, :kept], tokens[::-1, :10]], axis=1)
        wanted, probabilities = cached.generate(other, 3), cached.past_probs[:, kept:].copy()
        cached.rollback(0)
        cached.generate(tokens, 1)
        cached.rollback(kept)
        np.testing.assert_array_equal(cached.generate(other, 3), wanted)
        np.testing.assert_array_equal(cached.past_probs[:, kept:], probabilities)


def test_a_pool_far_smaller_than_all_layers_kv_holds_the_context(tmp_path, tiny_model):
    model, prompt = write("gemma3", tmp_path, tiny_model), RANDOM_PROMPT * 2
    with LLM(model, disk_cache=0, max_num_batched_tokens=64) as roomy:
        wanted, layout = roomy.generate(prompt, PARAMS)[0], roomy._engine.backend.layout
    pages = layout.pages_for(2048, 64)
    assert pages <= 1.2 * (64 + 2 * 3) < 64 * layout.tables / 2
    with LLM(model, disk_cache=0, max_num_batched_tokens=64, kv_cache=pages * layout.page_bytes) as tight:
        assert (tight.max_model_len, tight.generate(prompt, PARAMS)[0]) == (2048, wanted)
        assert tight.generate([*prompt, *wanted.token_ids], {"max_tokens": 1})[0].usage.cached_tokens == 2016
