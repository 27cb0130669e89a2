import json
import re
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from tests.server.calls import CHAT, TEXT, body, error_of, events, generate

SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}
OBJECT = r'\{"a": [12]\}'


class City(BaseModel):
    name: str = Field(max_length=12)
    size: Literal["small", "large"]


def shaped(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}}


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        (shaped(SCHEMA), OBJECT),
        (shaped(SCHEMA | {"not": {"required": ["b"]}}), OBJECT),
        ({"structured_outputs": {"json": SCHEMA, "regex": None}}, OBJECT),
        ({"structured_outputs": {"choice": ["yes", "no"]}, "response_format": {"type": "text"}}, "yes|no"),
        ({"structured_outputs": {"grammar": 'start: "x" /[0-9]/'}}, "x[0-9]"),
        ({"guided_json": json.dumps(SCHEMA)}, OBJECT),
        ({"guided_regex": "[0-9]{3}"}, "[0-9]{3}"),
        ({"guided_choice": ["鬱", "🦊"]}, "鬱|🦊"),
        ({"guided_grammar": 'root ::= "x" digit\ndigit ::= [0-9]'}, "x[0-9]"),
    ],
)
def test_each_field_constrains_both_routes(server, fields, pattern):
    choice = generate(server, CHAT, max_tokens=20, **fields)["choices"][0]
    assert re.fullmatch(pattern, choice["message"]["content"])
    assert choice["finish_reason"] == "stop"
    chunks = events(server, TEXT, max_tokens=20, **fields)
    assert re.fullmatch(pattern, "".join(chunk["choices"][0]["text"] for chunk in chunks))


def test_json_object(server):
    reply = generate(server, CHAT, response_format={"type": "json_object"})
    assert reply["choices"][0]["message"]["content"].startswith("{")


def test_the_client_parses_its_own_class(client):
    request = {"model": "small", "temperature": 0}
    messages = [{"role": "user", "content": "Name a city, as JSON."}]
    city = client.chat.completions.parse(**request, messages=messages, response_format=City).choices[0].message.parsed
    assert isinstance(city, City)
    assert client.responses.parse(**request, input=messages, text_format=City).output_parsed == city


def test_a_bad_schema_is_explained_and_leaves_another_stream_unchanged(server, client):
    request = {"model": "small", "prompt": "1, 2, 3,", "temperature": 0, "max_tokens": 30}
    stream = client.completions.create(**request, stream=True)
    text = next(stream).choices[0].text
    for schema, fault in (({"type": "strng"}, "strng"), ({"$ref": "#/$defs/missing"}, "missing")):
        for streamed in (False, True):
            error = error_of(server.http.post(CHAT, json=body(CHAT, stream=streamed, **shaped(schema))))
            assert error["param"] == "response_format"
            assert fault in error["message"]
    text += "".join(chunk.choices[0].text for chunk in stream)
    assert text == generate(server, **request)["choices"][0]["text"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"guided_regex": "("}, "guided_regex"),
        ({"guided_grammar": "root ::= ("}, "guided_grammar"),
        ({"structured_outputs": {"grammar": "start: missing"}}, "structured_outputs.grammar"),
        ({"guided_regex": "a", "min_tokens": 2}, "min_tokens"),
    ],
)
def test_a_bad_constraint_names_the_callers_field(server, fields, param):
    assert error_of(server.http.post(TEXT, json=body(TEXT, **fields)))["param"] == param
