"""Keywords and parameters as users of vLLM, transformers and NumPy pass them."""

import asyncio

import numpy as np
import pytest

from kvell import LLM, RequestError, SamplingParams
from tests.support.models import write_tiny_model

SETTINGS = {"temperature": 0, "max_tokens": 5, "ignore_eos": True}
TURNS = [{"role": "user", "content": "Hi"}]


async def _collect(pieces):
    return [piece async for piece in pieces]


CALLS = {
    "generate": lambda llm, *args, **keywords: llm.generate(TURNS, *args, **keywords),
    "chat": lambda llm, *args, **keywords: llm.chat(TURNS, *args, **keywords),
    "stream": lambda llm, *args, **keywords: list(llm.stream(TURNS, *args, **keywords)),
    "agenerate": lambda llm, *args, **keywords: asyncio.run(llm.agenerate(TURNS, *args, **keywords)),
    "astream": lambda llm, *args, **keywords: asyncio.run(_collect(llm.astream(TURNS, *args, **keywords))),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, max_model_len=np.int64(256), slo_tbt_ms=np.float32(100)) as opened:
        yield opened


def tokens(pieces):
    return [token for piece in pieces for token in piece.token_ids]


@each_call
def test_every_spelling_of_the_parameters_is_obeyed(llm, call):
    wanted = tokens(llm.chat(TURNS, SamplingParams(**SETTINGS)))
    assert len(wanted) == 5
    unset = {"lora_request": None, "chat_template": None, "tools": [], "chat_template_content_format": "auto"}
    assert tokens(call(llm, sampling_params=SamplingParams(**SETTINGS), use_tqdm=True, **unset)) == wanted
    assert tokens(call(llm, SETTINGS)) == wanted
    arrays = {"max_tokens": np.uint8(200), "stop_token_ids": np.array([wanted[1], 319])}
    assert tokens(call(llm, SETTINGS | arrays)) == wanted[:2]


@each_call
@pytest.mark.parametrize(
    ("keywords", "param"),
    [
        ({"lora_request": object()}, "lora_request"),
        ({"lora_request": [None, object()]}, "lora_request"),
        ({"guided_options_request": {"guided_regex": "a"}}, "guided_options_request"),
        ({"tokenization_kwargs": {"truncation": True}}, "tokenization_kwargs"),
        ({"chat_template": "{{ messages }}"}, "chat_template"),
        ({"chat_template_content_format": "openai"}, "chat_template_content_format"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"priority": [1]}, "priority"),
        ({"max_new_tokens": 3}, "max_new_tokens"),
        ({"do_sample": False}, "do_sample"),
        ({"sampling_param": SamplingParams()}, "sampling_param"),
        ({"params": SETTINGS, "sampling_params": SETTINGS}, "sampling_params"),
        ({"params": {"temprature": 0}}, "params"),
        ({"params": {"top_p": 2}}, "top_p"),
        ({"params": 0.5}, "params"),
        ({"params": [SETTINGS, SETTINGS]}, "params"),
    ],
)
def test_what_cannot_be_obeyed_is_refused_by_name(llm, call, keywords, param):
    with pytest.raises(RequestError, match=param) as caught:
        call(llm, **keywords)
    assert caught.value.param == param


def test_each_prompt_may_have_a_dict_of_its_own(llm):
    each = [SETTINGS | {"max_tokens": 2}, SamplingParams(**SETTINGS)]
    for params in (each, np.array(each)):
        assert [len(answer.token_ids) for answer in llm.generate(["a", "b"], params)] == [2, 5]


def test_template_variables_reach_the_template(tmp_path):
    source = "{{ enable_thinking }} {{ response_format }} {{ tools | length }} {{ add_generation_prompt }}"
    (write_tiny_model(tmp_path) / "chat_template.jinja").write_text(source)
    options = {"response_format": "json", "tools": [{}, {}], "add_generation_prompt": False, "unused": 1}
    with LLM(tmp_path) as llm:
        wanted = llm.generate("False json 2 False", SETTINGS)
        for thinking in ({"enable_thinking": False}, {"chat_template_kwargs": {"enable_thinking": False}}):
            assert llm.detokenize(llm.tokenize(TURNS, **thinking, **options)) == "False json 2 False"
            assert llm.chat(TURNS, SETTINGS, **thinking, **options) == wanted
            with pytest.raises(RequestError, match="enable_thinking is not a keyword"):
                llm.generate(TURNS, **thinking)
