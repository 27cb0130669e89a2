"""`KVCacheModel` and `speculative_sample` over real models of both kinds, against transformers without a cache."""

import gc
import re
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import transformers

from kvell import LLM, EngineStoppedError, SamplingParams
from kvell.speculative import KVCacheModel, speculative_sample
from tests.support.models import write_tiny_model

PROMPTS = np.random.default_rng(0).integers(320, size=(3, 150))  # more than one chunk, and several pages
CONTEXT = 256


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def serve(folder):
    return LLM(folder, quant="none", threads=1, disk_cache=0, kv_cache="4M")


@pytest.fixture(scope="module", autouse=True)
def _one_torch_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("target"), max_position_embeddings=CONTEXT)


@pytest.fixture(scope="module")
def reference(folder):
    return load(folder)


@pytest.fixture(scope="module")
def llm(folder):
    with serve(folder) as llm:
        yield llm


@pytest.fixture(params=["llm", "reference"])
def model(request):
    return request.getfixturevalue(request.param)


def assert_state_is_that_of(wrapped, tokens, reference, rows=None):
    """An `LLM` stores keys and values in 16 bits, which sets the tolerances."""
    with torch.no_grad():
        expected = reference(torch.tensor(tokens), use_cache=True)
    logprobs = expected.logits.log_softmax(-1)[:, -(rows or 0) :]
    np.testing.assert_allclose(np.log(np.asarray(wrapped.past_probs)), logprobs, atol=0.02)
    for (keys, values), layer in zip(wrapped.past_key_values, expected.past_key_values.layers, strict=True):
        np.testing.assert_allclose(keys, layer.keys, atol=0.02)
        np.testing.assert_allclose(values, layer.values, atol=0.02)


@pytest.mark.parametrize("batch", [1, 3])
def test_state_through_generation_and_rollback(model, reference, batch):
    wrapped = KVCacheModel(model, seed=0)
    wrapped.rollback(5)
    assert wrapped.past_probs is None and wrapped.past_key_values is None

    tokens = wrapped.generate(PROMPTS[:batch], 15)
    assert tokens.shape == (batch, 165) and (tokens[:, :150] == PROMPTS[:batch]).all()
    wrapped.rollback(1000)
    assert_state_is_that_of(wrapped, tokens[:, :-1], reference)

    wrapped.rollback(70)
    assert_state_is_that_of(wrapped, tokens[:, :70], reference)
    tokens = wrapped.generate(np.hstack([tokens[:, :70], PROMPTS[:batch, :9]]), 3)
    assert_state_is_that_of(wrapped, tokens[:, :-1], reference)

    wrapped.rollback(0)
    assert wrapped.past_probs.shape == (batch, 0, 320)
    assert [keys.shape for keys, _ in wrapped.past_key_values] == [(batch, 2, 0, 16)] * 2
    tokens = wrapped.generate(PROMPTS[1:, 20:30], 2)
    assert_state_is_that_of(wrapped, tokens[:, :-1], reference)


@pytest.mark.parametrize("keep", [1, 5, 40])
def test_keeping_only_the_last_rows(model, reference, keep):
    wrapped = KVCacheModel(model, keep_probs=keep, seed=0)
    tokens = wrapped.generate(PROMPTS, 3)
    assert (tokens == KVCacheModel(model, seed=0).generate(PROMPTS, 3)).all()
    assert_state_is_that_of(wrapped, tokens[:, :-1], reference, rows=keep)
    wrapped.rollback(149)
    assert wrapped.past_probs.shape[1] == max(0, keep - 3)


def test_arrays_handed_out_never_change(model):
    wrapped = KVCacheModel(model)
    wrapped.generate(PROMPTS[0, :20], 1)
    held = [wrapped.past_probs[0, 10:], *wrapped.past_key_values[0]]
    copies = [np.asarray(array).copy() for array in held]
    wrapped.rollback(5)
    wrapped.generate(np.hstack([PROMPTS[0, :5], PROMPTS[1, :15]]), 1)
    assert all(np.array_equal(*pair) for pair in zip(held, copies, strict=True))


@pytest.mark.parametrize(
    "ids",
    [
        [5, 6],
        [[5, 6], [7, 8]],
        ((5, 6),),
        np.int32([5, 6]),
        np.uint16([[5, 7], [6, 8]]).T,
        torch.tensor([[5, 6]]),
        torch.tensor([5, 6], dtype=torch.int32),
    ],
)
def test_ids_come_back_as_they_were_given(model, ids):
    wrapped = KVCacheModel(model)
    for result in wrapped.generate(ids, 3), speculative_sample(model, model, ids, 3):
        assert type(result) is type(ids) and getattr(result, "dtype", None) == getattr(ids, "dtype", None)
        assert np.shape(result) == (*np.shape(ids)[:-1], 5)
        assert np.array_equal(np.asarray(result)[..., :2], ids)
    kind = torch.Tensor if torch.is_tensor(ids) or not isinstance(model, LLM) else np.ndarray
    assert isinstance(wrapped.past_probs, kind) and isinstance(wrapped.past_key_values[0][0], kind)


@pytest.mark.parametrize(
    ("ids", "gamma", "error", "message"),
    [
        ([5, 6, 7], 1, ValueError, r"no new token.*rollback\(2\)"),
        ([5], 1, ValueError, r"no new token.*rollback\(0\)"),
        ([5, 9, 7, 8], 1, ValueError, r"cached prefix at position 1.*rollback\(1\)"),
        ([[5, 6, 7, 8]] * 2, 1, ValueError, "has 2 rows"),
        ([5, 6, 7, 320], 1, ValueError, "ids are 0 to 319"),
        ([5, 6, 7, -1], 1, ValueError, "negative"),
        ([5, 6, 7, 8], CONTEXT - 3, ValueError, "maximum context length is 256"),
        ([5, 6, 7, 8], -1, ValueError, "gamma must be an integer of at least 0"),
        ([5, 6, 7, 8], 1.0, TypeError, "gamma must be an integer"),
        ([], 1, ValueError, "empty"),
        ([[5, 6], [7]], 1, ValueError, "one length"),
        ([[[5]]], 1, ValueError, "shape"),
        (torch.ones(4), 1, TypeError, "integers"),
        ("text", 1, TypeError, "token ids"),
    ],
)
def test_misuse_is_named_and_changes_nothing(model, ids, gamma, error, message):
    wrapped = KVCacheModel(model)
    tokens = wrapped.generate([5, 6, 7], 1)
    with pytest.raises(error, match=message):
        wrapped.generate(ids, gamma)
    with pytest.raises(ValueError, match="end_pos must be an integer of at least 0, not -1"):
        wrapped.rollback(-1)
    assert wrapped.generate(tokens, 0) == tokens
    assert wrapped.past_probs.shape[1] == 3
    assert len(wrapped.generate(tokens, 1)) == 5


def test_models_that_are_not_causal_are_refused(reference):
    with pytest.raises(TypeError, match="causal model, not str"):
        KVCacheModel("org/model")
    with pytest.raises(TypeError, match="must return logits"):
        KVCacheModel(reference.model).generate([1], 1)


def test_a_call_that_fails_between_layers_can_be_repeated(reference):
    wrapped = KVCacheModel(reference)
    tokens = wrapped.generate(PROMPTS[:1, :9], 1)
    third_call_fails = Mock(side_effect=[None, None, MemoryError])
    with reference.model.layers[1].register_forward_pre_hook(third_call_fails), pytest.raises(MemoryError):
        wrapped.generate(tokens, 5)
    assert_state_is_that_of(wrapped, tokens[:, :-1], reference)
    assert_state_is_that_of(wrapped, wrapped.generate(tokens, 5)[:, :-1], reference)


SHAPE = {"vocab_size": 320, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
FAMILIES = {  # each with the number of positions that it runs after a rollback
    "gpt2": ({}, 3),
    "mistral": ({"sliding_window": 4, "num_key_value_heads": 1, "intermediate_size": 32}, 3),
    "lfm2": ({"layer_types": ["conv", "full_attention"], "num_key_value_heads": 1, "intermediate_size": 32}, 13),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_rollback_with_other_kinds_of_cache(family):
    settings, positions = FAMILIES[family]
    config = transformers.AutoConfig.for_model(family, initializer_range=0.3, **SHAPE, **settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    wrapped, lengths = KVCacheModel(model), []
    wrapped.generate(PROMPTS[:2, :20], 2)
    wrapped.rollback(10)
    tokens = np.hstack([PROMPTS[:2, :10], PROMPTS[:2, 50:53]])
    with model.register_forward_pre_hook(lambda _, arguments: lengths.append(arguments[0].shape[1])):
        wrapped.generate(tokens, 1)
    assert lengths == [positions]
    torch.testing.assert_close(wrapped.past_probs, model(torch.tensor(tokens)).logits.softmax(-1))
    wrapped.rollback(7)
    assert wrapped.past_key_values[1][0].shape[2] == 7


@pytest.mark.parametrize(("vocab_size", "context"), [(320, CONTEXT), (260, CONTEXT), (640, 20)])
def test_greedy_output_is_that_of_the_target_alone(model, llm, tmp_path, vocab_size, context):
    prompts = PROMPTS[:2, :10]
    alone = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=24, ignore_eos=True))
    expected = np.hstack([prompts, [completion.token_ids for completion in alone]])
    assert (KVCacheModel(model, temperature=0).generate(prompts, 24) == expected).all()
    with serve(write_tiny_model(tmp_path, seed=1, vocab_size=vocab_size, max_position_embeddings=context)) as poor:
        for draft in poor, load(tmp_path), llm:
            pair = KVCacheModel(model, temperature=0), KVCacheModel(draft, temperature=0)
            assert (speculative_sample(*pair, prompts, 24) == expected).all()


def test_sampling_leaves_both_models_ready_to_continue(model, reference):
    target, draft = KVCacheModel(model), KVCacheModel(model, temperature=1.5)
    tokens = speculative_sample(target, draft, PROMPTS[:2, :120], 20, seed=0)
    assert_state_is_that_of(target, tokens[:, :-1], reference)
    assert draft.generate(tokens, 1).shape == (2, 141)
    assert (speculative_sample(target, draft, PROMPTS[:2, :120], 20, seed=0) == tokens).all()


def test_the_context_can_be_filled_but_not_passed(model):
    prompt = [7] * (CONTEXT - 6)
    assert len(speculative_sample(model, model, prompt, 6)) == CONTEXT
    with pytest.raises(ValueError, match=r"maximum context length is 256 tokens.*max_tokens asks for 7"):
        speculative_sample(model, model, prompt, 7)


def test_wrappers_and_requests_share_an_engine(llm):
    params = SamplingParams(temperature=0, max_tokens=60, ignore_eos=True)
    with ThreadPoolExecutor() as threads:
        wrapped = [threads.submit(KVCacheModel(llm, temperature=0).generate, row, 60) for row in PROMPTS]
        served = llm.generate(PROMPTS, params)
    assert [job.result()[150:].tolist() for job in wrapped] == [list(each.token_ids) for each in served]


def test_closing_the_llm_frees_its_weights(folder):
    with serve(folder) as llm:
        wrapped, backend = KVCacheModel(llm), weakref.ref(llm._lend_backend())
        tokens = wrapped.generate([1, 2], 2)
    gc.collect()
    assert backend() is None
    with pytest.raises(EngineStoppedError):
        wrapped.generate(tokens, 1)


def test_an_llm_needs_no_torch(folder):
    script = (
        "import sys, kvell.speculative as s; assert 'kvell.engine' not in sys.modules; import kvell;"
        "llm = kvell.LLM(sys.argv[1], threads=1); s.speculative_sample(llm, llm, [1], 4);"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, folder], check=True)


def test_the_documented_examples_pass_their_own_assertions(folder):
    page = (Path(__file__).parents[2] / "docs" / "library" / "speculative-sampling.md").read_text()
    examples = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    assert examples
    exec(re.sub(r'"HuggingFaceTB/[^"]*"', repr(str(folder)), examples), {})
