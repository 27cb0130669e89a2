import re
from contextlib import ExitStack

import anthropic
import pytest

from tests.server.calls import CHAT, CONTEXT, anthropic_client, generate, post
from tests.support.server import Server

MESSAGES = "/v1/messages"
COUNT = [{"role": "user", "content": "Count from 1 to 20."}]
GREEDY = {"model": "small", "extra_body": {"temperature": 0}}


@pytest.fixture(scope="module")
def api(server):
    with anthropic_client(server) as opened:
        yield opened.messages


def prompt_size(usage):
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def test_a_message_is_the_chats_answer_streamed_or_not(server, api):
    chat = generate(server, CHAT, messages=[{"role": "system", "content": "Be brief."}, *COUNT], max_tokens=5)
    request = {**GREEDY, "system": "Be brief.", "messages": COUNT}
    with api.stream(**request, max_tokens=5) as stream:
        streamed = stream.get_final_message()
    for message in (api.create(**request, max_tokens=5), streamed):
        assert [block.text for block in message.content] == [chat["choices"][0]["message"]["content"]]
        assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 5)
        assert prompt_size(message.usage) == chat["usage"]["prompt_tokens"]
    assert api.count_tokens(**request).input_tokens == chat["usage"]["prompt_tokens"]


def test_a_last_assistant_message_is_continued_to_a_stop_sequence(api):
    messages = [*COUNT, {"role": "assistant", "content": "1, 2, 3,"}]
    message = api.create(**GREEDY, messages=messages, max_tokens=10 * CONTEXT, stop_sequences=["5"], timeout=60)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (" 4, ", "stop_sequence", "5")


def test_a_system_entry_between_user_turns_reaches_the_prompt(server):
    inner = [*COUNT, {"role": "system", "content": "Use words."}, *COUNT]
    chat = post(server, "/tokenize", messages=[{"role": "system", "content": "Be brief."}, *inner])
    usage = post(server, MESSAGES, system="Be brief.", messages=inner, max_tokens=1)["usage"]
    assert usage["input_tokens"] + usage["cache_read_input_tokens"] == chat["count"]


def test_a_billing_header_does_not_defeat_the_cache(api):
    for call in "ab":
        texts = [f"x-anthropic-billing-header: cc_version=2; cch={call};", "Keep to the point. " * 40]
        system = [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in texts]
        with api.stream(**GREEDY, system=system, messages=COUNT, max_tokens=1) as stream:
            usage = stream.get_final_message().usage
    assert usage.input_tokens <= 32 < usage.cache_read_input_tokens


def test_output_follows_a_schema(api):
    shape = {"format": {"type": "json_schema", "schema": {"const": [7]}}}
    message = api.create(**GREEDY, messages=COUNT, max_tokens=9, output_config=shape)
    assert (message.content[0].text, message.stop_reason) == ("[7]", "end_turn")


def test_a_call_cut_short_is_the_same_streamed_or_not(api):
    schema = {"type": "object", "properties": {"a": {"const": 1}, "b": {"const": "x" * 400}}, "required": ["a", "b"]}
    request = {**GREEDY, "messages": COUNT, "tools": [{"name": "f", "input_schema": schema}], "max_tokens": 32}
    with api.stream(**request, tool_choice={"type": "tool", "name": "f"}) as stream:
        streamed = stream.get_final_message()
    for message in (streamed, api.create(**request, tool_choice={"type": "any"})):
        assert (message.stop_reason, [block.input for block in message.content]) == ("max_tokens", [{"a": 1}])


def test_streams_that_a_shutdown_breaks_end_with_their_apis_error():
    request = {"messages": COUNT, "input": COUNT, "ignore_eos": True, "stream": True}
    with Server() as server, ExitStack() as stack:
        routes = (MESSAGES, "/v1/responses")
        streams = [stack.enter_context(server.http.stream("POST", route, json=request)) for route in routes]
        server.process.terminate()
        endings = [re.findall(r"event: (.*)", stream.read().decode())[-1] for stream in streams]
        server.process.wait(30)
    assert endings == ["error", "response.failed"]


def test_a_long_prompt_is_counted_but_refused_before_any_event(api):
    request = {"model": "small", "messages": [{"role": "user", "content": "word " * CONTEXT}]}
    count = api.count_tokens(**request).input_tokens
    with pytest.raises(anthropic.BadRequestError, match=f"{CONTEXT}.*{count}"):
        api.create(**request, max_tokens=1, stream=True)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": [{}]}]}, "messages[0].content[0].type"),
        ({"tools": [{"type": "bash_20250124"}, {"input_schema": {}}]}, "tools[1]"),
        ({"tool_choice": {"type": "any"}}, "tool_choice"),
        ({"stop_sequences": ["x"] * 65}, "stop_sequences"),
        ({"output_format": {"type": "json_schema", "schema": {"type": "strng"}}}, "output_format"),
        ({"model": "other"}, "model"),
    ],
)
def test_errors_have_anthropics_shape(server, fields, param):
    response = server.http.post(MESSAGES, json={"messages": COUNT, "stream": True, **fields})
    reply = response.json()
    wanted = (404, "not_found_error") if param == "model" else (400, "invalid_request_error")
    assert (response.status_code, reply["error"]["type"]) == wanted
    assert (reply["type"], reply["error"]["param"]) == ("error", param)
