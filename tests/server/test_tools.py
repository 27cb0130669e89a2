"""Tool calls on a model whose template ignores tools."""

import json

import pytest

from tests.server.calls import CHAT, body, error_of, generate, gist, post, streamed_choice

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


def test_tools_are_in_the_prompt_unless_the_choice_is_none(server):
    def prompt(**fields):
        tokens = post(server, f"{CHAT}/render", **ASK, **fields)["token_ids"]
        assert tokens == post(server, "/tokenize", **ASK, **fields)["tokens"]
        return post(server, "/detokenize", tokens=tokens)["prompt"]

    assert "clock" in prompt()
    assert "clock" not in prompt(tool_choice="none")


def test_only_a_schema_that_must_be_enforced_is_refused(server):
    def request(parameters, choice, **function):
        tools = [TOOLS[0], {"type": "function", "function": {"name": "f", "parameters": parameters, **function}}]
        return {"tools": tools, "tool_choice": choice, "max_tokens": 1}

    misspelt = {"properties": {"a": {"type": "strng"}}}
    unenforceable = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    for fields in (request(misspelt, "required"), request(unenforceable, "auto", strict=True)):
        assert error_of(server.http.post(CHAT, json=body(CHAT, **fields)))["param"] == "tools[1]"
    generate(server, CHAT, **request(misspelt, "auto"))
    generate(server, CHAT, **request(unenforceable, "required"))
