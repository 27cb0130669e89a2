import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.server.calls import CHAT, STORY, error_of, generate

ASK = {"model": "small", "temperature": 0, "input": STORY[0]["content"]}


def test_a_response_is_the_chats_answer(server, client):
    chat = generate(server, CHAT, messages=[{"role": "system", "content": "Be brief."}, *STORY], max_tokens=6)
    response = client.responses.create(**ASK, instructions="Be brief.", max_output_tokens=6)
    Response.model_validate(response.to_dict())
    assert response.output_text == chat["choices"][0]["message"]["content"]
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert response.usage.total_tokens == chat["usage"]["total_tokens"]


@pytest.mark.parametrize(
    ("fields", "inner"),
    [
        (
            {"text": {"format": {"type": "json_schema", "name": "seven", "schema": {"const": [7]}}}},
            ["content_part.added", "output_text.delta", "output_text.done", "content_part.done"],
        ),
        (
            {"tools": [{"type": "function", "name": "clock"}], "tool_choice": {"type": "function", "name": "clock"}},
            ["function_call_arguments.delta", "function_call_arguments.done"],
        ),
    ],
)
def test_a_stream_has_the_documented_events(client, fields, inner):
    events = list(client.responses.create(**ASK, **fields, stream=True))
    TypeAdapter(list[ResponseStreamEvent]).validate_python([event.to_dict() for event in events])
    assert [event.sequence_number for event in events] == list(range(len(events)))
    kinds = list(dict.fromkeys(event.type.removeprefix("response.") for event in events))
    assert kinds == ["created", "in_progress", "output_item.added", *inner, "output_item.done", "completed"]
    assert events[-1].response.output == [events[-2].item]
    assert "".join(event.delta for event in events if event.type.endswith(".delta")) in ("[7]", "{}")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"input": []}, "input"),
        ({"input": [{"content": "Hi"}]}, "input[0].role"),
        ({"input": "word " * 3000}, "input"),
        ({"tools": [{"type": "function"}]}, "tools[0].name"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "strng"}}}}, "text.format"),
    ],
)
def test_a_bad_field_is_named_before_a_stream_starts(server, fields, param):
    assert error_of(server.http.post("/v1/responses", json={**ASK, "stream": True, **fields}))["param"] == param


def test_asking_for_logprobs_is_refused_rather_than_ignored(server):
    reply = server.http.post("/v1/responses", json={"input": "Hi", "include": ["message.output_text.logprobs"]})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "include")
