import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from kvell import LLM, EngineStoppedError, ModelError, RequestError, SamplingParams
from tests.support.models import SMALL_MODEL, write_tiny_model

GREEDY = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True, logprobs=2)


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model) as opened:
        yield opened


def test_a_real_model_answers_and_reuses_the_conversation():
    turns = [{"role": "user", "content": "What is the capital of France?"}]
    with LLM(SMALL_MODEL) as llm:
        (first,) = llm.chat(turns, SamplingParams(temperature=0, max_tokens=100))
        assert "Paris" in first.text and first.finish_reason == "stop"
        turns += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "And of Italy?"}]
        (second,) = llm.chat(turns, SamplingParams(temperature=0, max_tokens=20))
    assert "Rome" in second.text
    assert second.usage.cached_tokens == (first.usage.prompt_tokens + first.usage.completion_tokens - 1) // 32 * 32


def test_every_way_of_calling_gives_the_same_answer(llm):
    (wanted,) = llm.generate("the rain", GREEDY)
    ids = llm.tokenize("the rain")
    for prompts in (["the rain"], ids, [ids], np.array(ids), np.array([ids])):
        assert llm.generate(prompts, GREEDY) == [wanted]
    assert "".join(piece.text for piece in llm.stream("the rain", GREEDY)) == wanted.text

    async def call():
        return await llm.agenerate("the rain", GREEDY), [piece async for piece in llm.astream("the rain", GREEDY)]

    whole, pieces = asyncio.run(call())
    assert whole == [wanted]
    assert [token for piece in pieces for token in piece.token_ids] == wanted.token_ids


def test_a_requests_choices_hold_one_copy_of_its_biases_and_stop_tokens(llm):
    params = SamplingParams(n=3, logit_bias={5: 1.0}, stop_token_ids=[6], max_tokens=1)
    samplings = [choice.sampling for choice in llm._engine.prepare([[7], [8]], params).choices]
    assert len(samplings) == 6
    assert len({id(each.logit_bias) for each in samplings}) == len({id(each.stop_tokens) for each in samplings}) == 1


def test_threads_share_the_engine_without_changing_a_bit(llm):
    prompts = [list(range(3, 4 + 19 * i)) for i in range(12)]
    params = [SamplingParams(seed=i, max_tokens=40, logprobs=1, presence_penalty=0.5) for i in range(12)]
    alone = [llm.generate(*request)[0].logprobs for request in zip(prompts, params, strict=True)]
    llm.reset_prefix_cache()
    with ThreadPoolExecutor(12) as pool:
        assert [answer.logprobs for (answer,) in pool.map(llm.generate, prompts, params)] == alone


def test_choices_differ_and_keep_their_seed(llm):
    def tokens(**settings):
        return [tuple(each.token_ids) for each in llm.generate("a", SamplingParams(max_tokens=12, **settings))]

    three = tokens(n=3, seed=1)
    assert len(set(three)) == 3
    assert tokens(n=2, seed=1) == three[:2]
    assert not set(tokens(n=3, seed=2)) & set(three)
    assert tokens(ignore_eos=True) != tokens(ignore_eos=True)


@pytest.mark.parametrize(
    ("prompt", "params", "param"),
    [
        ("", GREEDY, "prompt"),
        ([[320]], GREEDY, "prompt"),
        ([[1.5]], GREEDY, "prompt"),
        ([None], GREEDY, "prompt"),
        ([5] * 2048, GREEDY, "prompt"),
        ([5] * 2040, GREEDY, "max_tokens"),
        ("a", SamplingParams(logit_bias={320: 1}), "logit_bias"),
        ("a", SamplingParams(stop_token_ids=[320]), "stop_token_ids"),
    ],
)
def test_a_bad_request_names_its_field(llm, prompt, params, param):
    with pytest.raises(RequestError) as caught:
        llm.generate(prompt, params)
    assert caught.value.param == param


def test_closing_a_stream_frees_its_pages(llm):
    aborted = llm._engine.stats.finished["abort"]
    stream = llm.stream("a", SamplingParams(n=60, max_tokens=2000, ignore_eos=True))
    next(stream)
    stream.close()
    llm.reset_prefix_cache()  # waits for the loop
    assert llm._engine.stats.finished["abort"] == aborted + 60
    assert llm._engine._scheduler.cache.pool.held == 0


def test_closing_the_engine_ends_its_streams(tiny_model):
    llm = LLM(tiny_model)
    stream = llm.stream("a", SamplingParams(n=60, max_tokens=2000, ignore_eos=True))
    next(stream)
    llm.close()
    with pytest.raises(EngineStoppedError):
        list(stream)
    with pytest.raises(EngineStoppedError):
        llm.generate("a")


def test_a_dropped_llm_stops_its_threads(tiny_model):
    before = set(threading.enumerate())
    LLM(tiny_model).generate("a", GREEDY)
    gc.collect()
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize("quant", ["int8", "none"])
def test_a_poisoned_weight_fails_only_the_request_that_meets_it(tmp_path, quant):
    path = write_tiny_model(tmp_path, dtype="float32") / "model.safetensors"
    weights = load_file(path)
    weights["model.embed_tokens.weight"][300, 0] = np.nan
    save_file(weights, path)
    params = SamplingParams(temperature=0, max_tokens=8, logit_bias={300: -100}, logprobs=0)
    with LLM(tmp_path, quant=quant) as llm:
        wanted = llm.generate([5, 6], params)
        with pytest.raises(ModelError, match="not finite"):
            llm.generate([5] * 20 + [300], params)
        assert llm.generate([5, 6], params) == wanted


def test_misplaced_arguments_are_named(tiny_model):
    message = {"role": "user", "content": "Hi"}
    with LLM(tiny_model) as llm:
        with pytest.raises(RequestError, match=r"SamplingParams\(max_tokens"):
            llm.chat([message], max_tokens=3)
        with pytest.raises(RequestError, match="list"):
            llm.chat(message)
        with pytest.raises(RequestError, match="one prompt"):
            next(llm.stream(["a", "b"]))
    with pytest.raises(ModelError, match="Hub id"):
        LLM(None)
