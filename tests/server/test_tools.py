"""Tool calls on a model whose template ignores tools."""

import json
import re

import pytest

from tests.server.calls import CHAT, CONTEXT, body, error_of, generate, gist, post, streamed_choice

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "clock"}},
]
ASK = {
    "model": "small",
    "messages": [{"role": "user", "content": "Weather in Oslo?"}],
    "temperature": 0,
    "tools": TOOLS,
}


def named(name):
    return {"type": "function", "function": {"name": name}}


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"tool_choice": named("weather")}, "weather"),
        ({"tool_choice": named("clock")}, "clock"),
        ({"tool_choice": "required", "parallel_tool_calls": False}, None),
        (
            {
                "tool_choice": {
                    "type": "allowed_tools",
                    "allowed_tools": {"mode": "required", "tools": [named("clock")]},
                },
                "parallel_tool_calls": False,
            },
            "clock",
        ),
    ],
)
def test_a_forced_call_is_whole_streamed_or_not(client, fields, name):
    choice = client.chat.completions.create(**ASK, **fields).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert call.function.name == (name or call.function.name)
    wanted = [{}] if call.function.name == "clock" else [{"city": "Oslo"}, {"city": "Lima"}]
    assert json.loads(call.function.arguments) in wanted
    assert gist(streamed_choice(client, **ASK, **fields)) == gist(choice)


def test_each_choice_has_calls_of_its_own(client):
    choices = client.chat.completions.create(**ASK, tool_choice=named("clock"), n=2).choices
    assert len({call.id for choice in choices for call in choice.message.tool_calls}) == 2


def prompt(server, **fields):
    tokens = post(server, f"{CHAT}/render", **ASK | fields)["token_ids"]
    assert tokens == post(server, "/tokenize", **ASK | fields)["tokens"]
    return post(server, "/detokenize", tokens=tokens)["prompt"]


def allowing(mode, *tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(tools)}}


@pytest.mark.parametrize("choice", ["none", "required", named("weather"), allowing("auto", named("weather"))])
def test_the_choice_leaves_the_prompt_as_it_is(server, choice):
    assert "clock" in prompt(server)
    assert prompt(server, tool_choice=choice) == prompt(server)


def test_with_the_choice_none_no_call_is_made(server):
    call = '<tool_call>{"name": "clock", "arguments": {}}</tool_call>'
    (choice,) = generate(server, CHAT, tools=TOOLS, tool_choice="none", guided_choice=[call], max_tokens=60)["choices"]
    assert (choice["finish_reason"], choice["message"]) == ("stop", {"role": "assistant", "content": call})


def test_hosted_tools_are_left_out_unless_they_are_forced(server):
    hosted = {"type": "web_search"}
    assert prompt(server, tools=[hosted, *TOOLS], tool_choice=allowing("auto", hosted)) == prompt(server)
    for choice in (hosted, "required", allowing("required", hosted)):
        response = server.http.post(CHAT, json=body(CHAT, tools=[hosted], tool_choice=choice))
        assert error_of(response)["param"] == "tool_choice"


@pytest.mark.parametrize(
    "function",
    [
        {"name": 'say "100%" \\ é'},
        {"name": "clock", "description": ["a", "list"]},
        {"name": "f", "parameters": True},
        {"name": "f", "parameters": {"type": "string"}},
    ],
)
def test_an_odd_tool_can_be_offered_and_called(client, function):
    request = ASK | {"tools": [*TOOLS, {"function": function}]}
    client.chat.completions.create(**request, max_tokens=1)
    (call,) = (
        client.chat.completions.create(**request, tool_choice=named(function["name"])).choices[0].message.tool_calls
    )
    assert (call.function.name, call.function.arguments) == (function["name"], "{}")


def test_a_custom_tool_is_shown_as_a_function_of_its_input(server):
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "[0-9]+"}}
    custom = {"type": "custom", "custom": {"name": "count", "description": "Counts.", "format": grammar}}
    parameters = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
    description = "Counts.\n\nThe input must match this regular expression:\n[0-9]+"
    function = {"function": {"name": "count", "description": description, "parameters": parameters}}
    choice = {"type": "custom", "custom": {"name": "count"}}
    assert prompt(server, tools=[custom], tool_choice=choice) == prompt(server, tools=[function])


def test_a_limit_beyond_the_context_is_lowered(server):
    messages = [{"role": "user", "content": "a " * (CONTEXT - 50)}]
    reply = generate(server, CHAT, messages=messages, max_tokens=32_000, ignore_eos=True)
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["total_tokens"]) == ("length", CONTEXT)


def test_only_a_strict_schema_is_refused(server):
    def request(parameters, choice, **function):
        tools = [TOOLS[0], {"type": "function", "function": {"name": "f", "parameters": parameters, **function}}]
        return {"tools": tools, "tool_choice": choice, "max_tokens": 1}

    for schema in ({"type": "strng"}, {"type": "array", "uniqueItems": True}, {"type": "string", "pattern": "("}):
        parameters = {"properties": {"a": schema}}
        response = server.http.post(CHAT, json=body(CHAT, **request(parameters, "auto", strict=True)))
        assert error_of(response)["param"] == "tools[1]"
        generate(server, CHAT, **request(parameters, "required"))


@pytest.mark.parametrize("tools", [TOOLS[:1], TOOLS[1:], TOOLS])
def test_a_required_call_is_not_repeated(client, tools):
    request = ASK | {"tools": tools, "tool_choice": "required", "max_tokens": 200}
    (choice,) = client.chat.completions.create(**request).choices
    assert (choice.finish_reason, len(choice.message.tool_calls)) == ("tool_calls", 1)


def test_510_optional_keys_can_be_streamed(client):
    listed = {f"p{number}": {"const": 1} for number in range(511)}
    schema = {"type": "object", "properties": listed, "required": ["p510"], "additionalProperties": False}
    shape = {"type": "json_schema", "json_schema": {"name": "wide", "schema": schema}}
    request = {"model": "small", "messages": ASK["messages"], "temperature": 0, "max_tokens": 24}
    _, _, text, _ = gist(streamed_choice(client, **request, response_format=shape))
    assert re.match(r'{"p\d+": 1', text)


def test_the_input_of_a_forced_custom_tool_obeys_its_grammar(server):
    definition = 'start: "*** Begin" LF line "*** End"\nline: "+" /say "[a-z]{2}" \\\\/ LF\n%import common.LF'
    shape = {"type": "grammar", "grammar": {"syntax": "lark", "definition": definition}}
    tools = [{"type": "custom", "custom": {"name": "patch", "format": shape}}]
    choice = {"type": "custom", "custom": {"name": "patch"}}
    (call,) = generate(server, CHAT, tools=tools, tool_choice=choice, max_tokens=80)["choices"][0]["message"][
        "tool_calls"
    ]
    text = call["custom"]["input"] if "custom" in call else json.loads(call["function"]["arguments"])["input"]
    assert re.fullmatch(r'\*\*\* Begin\n\+say "[a-z]{2}" \\\n\*\*\* End', text)
