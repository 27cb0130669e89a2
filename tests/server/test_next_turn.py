"""A random model's answers tokenise otherwise when they come back as text, nearly always."""

import json

import pytest
from tokenizers import Tokenizer

from tests.server.calls import AHEAD, computed, post, settle
from tests.support.models import write_tiny_model
from tests.support.processes import eventually
from tests.support.server import Server

MOST_COMPUTED = 64  # the last page of the answer, and the new message
ASKED = [{"role": "user", "content": "Tell me all that you know about the sea."}]
LETTERS = {"guided_regex": "[a-z]{300}", "seed": 1}
TOOL = {"name": "note", "parameters": {"properties": {"text": {"type": "string", "pattern": "^[a-z]{300}$"}}}}
TOOL["parameters"]["required"] = ["text"]
THINKING_TEMPLATE = """{% for m in messages %}<|im_start|>{{ m.role + "\\n" }}
{%- if m.reasoning_content and not drops %}<think>{{ m.reasoning_content }}</think>{% endif %}
{{- m.content }}<|im_end|>{% endfor %}
{%- if add_generation_prompt %}<|im_start|>{{ "assistant\\n" }}<think>{% endif %}"""
THOUGHTFUL = LETTERS | {"logit_bias": {935: 7}, "temperature": 2}  # the bias ends the reasoning soon


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(model=write_tiny_model(tmp_path_factory.mktemp("model"), vocab_size=935)) as running:
        yield running
        assert "Traceback" not in running.log()


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    folder = write_tiny_model(tmp_path_factory.mktemp("thinker"), vocab_size=936)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(THINKING_TEMPLATE)
    with Server(model=folder) as running:
        yield running
        assert "Traceback" not in running.log()


def chat(server, messages, **fields):
    return server.http.post("/v1/chat/completions", json={"messages": messages, **fields}).raise_for_status().json()


def post_and_read_ahead(server, route, **fields):
    settle(server)
    before, answer = server.metric(AHEAD), post(server, route, **fields)
    eventually(lambda: server.metric(AHEAD) > before)
    settle(server)
    return answer


@pytest.mark.parametrize("calls", [False, True], ids=["text", "call"])
def test_the_next_turn_is_cached_with_the_same_bits(server, calls):
    fields = {"tools": [{"type": "function", "function": TOOL}], "parallel_tool_calls": False} if calls else {}
    before, prompts = server.metric(AHEAD), server.metric("vllm:prompt_tokens_total")
    first = chat(server, ASKED, **fields, **({"tool_choice": "required", "seed": 1} if calls else LETTERS))
    message = first["choices"][0]["message"]
    follow_up = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"]} if calls else {"role": "user"}
    messages, fields = [*ASKED, message, follow_up | {"content": "Ok"}], fields | {"max_tokens": 8, "logprobs": True}
    eventually(lambda: server.metric(AHEAD) > before)
    settle(server)
    assert server.metric("vllm:prompt_tokens_total") - prompts == first["usage"]["prompt_tokens"]
    warm, cold = (chat(server, messages, seed=2, **fields, **salt) for salt in ({}, {"cache_salt": f"cold {calls}"}))
    assert computed(warm) <= MOST_COMPUTED + 32 * calls < 150 < computed(cold)
    assert warm["choices"][0]["logprobs"] == cold["choices"][0]["logprobs"]


def test_a_streamed_message_is_read_ahead_too_under_its_own_salt(server):
    settle(server)
    before, body = server.metric(AHEAD), {"messages": ASKED, "cache_salt": "streamed", "stream": True} | LETTERS
    lines = server.http.post("/v1/chat/completions", json=body).text.splitlines()
    deltas = [json.loads(line[5:])["choices"][0]["delta"] for line in lines if line.startswith("data: {")]
    messages = [
        *ASKED,
        {"role": "assistant", "content": "".join(delta.get("content") or "" for delta in deltas)},
        *ASKED,
    ]
    eventually(lambda: server.metric(AHEAD) > before)
    settle(server)
    assert computed(chat(server, messages, max_tokens=1, cache_salt="streamed")) <= MOST_COMPUTED + 32


@pytest.mark.parametrize(
    ("drops", "earlier", "returned_as"),
    [
        (True, None, "reasoning_content"),
        (False, None, "reasoning_content"),
        (False, {"reasoning_content": "Hm"}, "reasoning_content"),
        (False, {"reasoning": "Hm"}, "reasoning"),
        (False, {}, None),
    ],
    ids=["template drops it", "first turn", "client returns it", "under its other name", "client drops it"],
)
def test_reasoning_is_read_ahead_only_if_it_will_be_in_the_next_prompt(thinker, request, drops, earlier, returned_as):
    messages = ASKED if earlier is None else [*ASKED, {"role": "assistant", "content": "Wet.", **earlier}, *ASKED]
    fields = {"chat_template_kwargs": {"drops": drops}, "cache_salt": request.node.name}
    first = post_and_read_ahead(thinker, "/v1/chat/completions", messages=messages, **fields, **THOUGHTFUL)
    message = first["choices"][0]["message"]
    assert message["reasoning_content"] and len(message["content"]) == 300
    returned = {"role": "assistant", "content": message["content"]}
    if returned_as:
        returned[returned_as] = message["reasoning_content"]
    second = chat(thinker, [*messages, returned, {"role": "user", "content": "Ok"}], max_tokens=1, **fields)
    assert computed(second) <= MOST_COMPUTED


@pytest.mark.parametrize("thinks", [False, True], ids=["text", "reasoning"])
def test_anthropics_messages_are_read_ahead(server, thinker, thinks):
    server, fields = thinker if thinks else server, {"cache_salt": "messages", "max_tokens": 1500}
    if thinks:
        fields["thinking"] = {"type": "enabled", "budget_tokens": 1024}
    first = post_and_read_ahead(server, "/v1/messages", messages=ASKED, **fields, **THOUGHTFUL if thinks else LETTERS)
    assert [block["type"] for block in first["content"]] == ["thinking"] * thinks + ["text"]
    messages = [*ASKED, {"role": "assistant", "content": first["content"]}, {"role": "user", "content": "Ok"}]
    usage = post(server, "/v1/messages", messages=messages, **fields | {"max_tokens": 1})["usage"]
    assert usage["input_tokens"] + (usage["cache_creation_input_tokens"] or 0) <= MOST_COMPUTED
    assert usage["cache_read_input_tokens"] > 150


@pytest.mark.parametrize("thinks", [False, True], ids=["text", "reasoning"])
def test_responses_are_read_ahead(server, thinker, thinks):
    server, fields = thinker if thinks else server, {"cache_salt": "responses"}
    first = post_and_read_ahead(server, "/v1/responses", input=ASKED, **fields, **THOUGHTFUL if thinks else LETTERS)
    assert [item["type"] for item in first["output"]] == ["reasoning"] * thinks + ["message"]
    items = [*ASKED, *first["output"], {"role": "user", "content": "Ok"}]
    usage = post(server, "/v1/responses", input=items, max_output_tokens=1, **fields)["usage"]
    cached = usage["input_tokens_details"]["cached_tokens"]
    assert usage["input_tokens"] - cached <= MOST_COMPUTED < 150 < cached
