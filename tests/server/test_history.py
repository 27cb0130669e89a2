"""What agents offer and replay, on all three APIs: it is rendered, noted or left out, and never refused."""

import json
import threading

import anthropic
import openai
import pytest
from anthropic.types.beta import message_create_params as anthropic_params
from openai.types.beta import response_create_params as beta_params
from openai.types.chat import ChatCompletion
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import Response, ResponseStreamEvent
from openai.types.responses import response_create_params as response_params
from pydantic import TypeAdapter

from kvell.effort import AbandonedError, Pacer, effort
from kvell.server.body import parse_body
from kvell.server.responses import ResponsesBody
from kvell.text.messages import normalise
from tests.server.calls import CHAT, CONTEXT, TEXT, anthropic_client, error_of, post, streamed_choice
from tests.server.sdk_types import example, field, objects
from tests.support.server import Server

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
HI = {"role": "user", "content": "Say hi."}
PNG = "iVBORw0KGgo" * 2000  # more than the context, if it reached the prompt
URL = f"data:image/png;base64,{PNG}"
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
NO_IMAGE = "[image omitted: this model reads only text]"
PATH = {"type": "object", "properties": {"path": {"const": "a"}}, "required": ["path"], "additionalProperties": False}
OPEN = {"type": "function", "name": "open", "description": "Opens.", "parameters": PATH}
FILES = {"type": "namespace", "name": "files", "description": "File tools.", "tools": [OPEN]}
PATCH = {"type": "custom", "name": "patch"}
RESPONSE = {"model": "small", "temperature": 0, "input": [HI]}


def prompt(server, route, **fields):
    return post(server, "/detokenize", tokens=post(server, f"{route}/render", **fields)["token_ids"])["prompt"]


def chat_prompt(server, *messages, **fields):
    return prompt(server, CHAT, messages=[HI, *messages], **fields)


def chat_round(name, arguments, result):
    call = {"id": "c1", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "c1", "content": result}]


def anthropic_round(**result):
    call = {"type": "tool_use", "id": "c1", "name": "open", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "c1", **result}
    return [HI, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]


def both_ways(client, **request):
    """The one item of a response, which is the same whole and streamed, and the stream's events."""
    whole = Response.model_validate(client.responses.create(**RESPONSE | request).to_dict())
    events = [event.to_dict() for event in client.responses.create(**RESPONSE | request, stream=True)]
    events = TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    (item,), (streamed,) = whole.output, events[-1].response.output
    assert streamed == events[-2].item == item.model_copy(update={"id": streamed.id, "call_id": streamed.call_id})
    return item, events


@pytest.mark.parametrize("params", [response_params, beta_params])
def test_every_item_and_tool_of_the_responses_api_is_taken(server, params):
    request = params.ResponseCreateParamsStreaming
    items, tools = ([example(kind) for kind in objects(field(request, name))] for name in ("input", "tools"))
    assert len(items) > 25 and len(tools) > 10
    for item in items:
        post(server, f"{RESPONSES}/render", input=[HI, item, HI])
    Response.model_validate(post(server, RESPONSES, input=[HI], tools=tools, max_output_tokens=1))


def test_every_block_and_tool_of_the_messages_api_is_taken(server):
    request = anthropic_params.MessageCreateParamsStreaming
    messages = objects(field(request, "messages"))
    blocks = [example(kind) for message in messages for kind in objects(field(message, "content"))]
    assert len({block["type"] for block in blocks}) > 15
    for block in blocks:
        for role in ("user", "assistant"):
            post(server, f"{MESSAGES}/render", messages=[HI, {"role": role, "content": [block]}, HI])
        post(server, f"{MESSAGES}/render", messages=anthropic_round(content=[block]))
    tools = [example(kind) | {"input_schema": PATH} for kind in objects(field(request, "tools"))]
    post(server, MESSAGES, messages=[HI, *map(example, messages), HI], tools=tools, max_tokens=1)


def test_every_message_and_part_of_a_chat_is_taken(server):
    for kind in objects(field(chat_params.CompletionCreateParamsStreaming, "messages")):
        for content in ("x", *([example(part)] for part in objects(field(kind, "content")))):
            post(server, f"{CHAT}/render", messages=[HI, example(kind) | {"content": content}, HI])


def test_an_image_is_the_same_note_in_all_three_and_is_logged_once(server):
    wanted = chat_prompt(server, *chat_round("open", {}, NO_IMAGE))
    assert chat_prompt(server, *chat_round("open", {}, [{"type": "image_url", "image_url": {"url": URL}}])) == wanted
    assert prompt(server, MESSAGES, messages=anthropic_round(content=[IMAGE])) == wanted
    call = {"type": "function_call", "call_id": "c1", "name": "open", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "c1", "output": [{"type": "input_image", "image_url": URL}]}
    assert prompt(server, RESPONSES, input=[HI, call, output]) == wanted
    assert server.log().count("has image content") == 1


@pytest.mark.parametrize(
    ("result", "text"),
    [
        *((data, json.dumps(data)) for data in (3, False, {}, {"ok": 1}, [1, 2], [{"id": 1, "name": None}])),
        ({"text": "Hi", "lang": "en"}, '{"text": "Hi", "lang": "en"}'),
        ({"type": "text", "size": 3}, '{"type": "text", "size": 3}'),
        ({"type": "text", "text": "Hi"}, "Hi"),
        (["a", {"type": "text", "text": None}, {"text": "b"}], "a\n\nb"),
        ([{"type": "file", "name": "a.py"}], "[document a.py omitted: this model reads only text]"),
    ],
)
def test_what_a_tool_returned_is_the_same_text_in_all_three(server, result, text):
    wanted = chat_prompt(server, *chat_round("open", {}, text))
    assert chat_prompt(server, *chat_round("open", {}, result)) == wanted
    assert prompt(server, MESSAGES, messages=anthropic_round(content=result)) == wanted
    call = {"type": "function_call", "call_id": "c1", "name": "open", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "c1", "output": result}
    assert prompt(server, RESPONSES, input=[HI, call, output]) == wanted


def test_a_call_without_a_name_is_replayed_with_an_empty_one(server):
    assert chat_prompt(server, *chat_round(None, {}, "ok")) == chat_prompt(server, *chat_round("", {}, "ok"))


@pytest.mark.parametrize(
    ("block", "text"),
    [
        (IMAGE, NO_IMAGE),
        ({"type": "mcp_tool_use", "id": "m1", "input": {"id": 7}}, '[mcp_tool_use: {"input": {"id": 7}}]'),
        ({"type": "document", "title": "T", "source": {"type": "base64", "data": PNG}}, "[document T omitted"),
        ({"type": "document", "title": "T", "source": {"type": "text", "data": "Words."}}, "T\nWords."),
        (
            {"type": "document", "source": {"type": "content", "content": [IMAGE, {"type": "text", "text": "A"}]}},
            "]\nA",
        ),
        ({"type": "search_result", "title": "T", "source": "S", "content": [{"type": "text", "text": "A"}]}, "T\nS\nA"),
        ({"type": "tool_reference", "tool_name": "later"}, "[The tool later is available]"),
        ({"type": "compaction", "content": "So far.", "encrypted_content": PNG}, "\nSo far.<"),
        ({"type": "server_tool_use", "id": "s1", "name": "web_search"}, '[server_tool_use: {"name": "web_search"}]'),
        ({"type": "new", "words": "Read me", "blob": PNG}, '[new: {"words": "Read me", "blob": "(omitted)"}]'),
    ],
)
def test_a_block_reaches_the_prompt_as_text(server, block, text):
    assert text in prompt(server, MESSAGES, messages=[{"role": "user", "content": [block]}])


@pytest.mark.parametrize(
    ("fields", "text"),
    [({"status": "failed"}, "Error: no"), ({"is_error": True}, "Error: no"), ({"status": "completed"}, "no")],
)
def test_a_failed_result_says_so(server, fields, text):
    wanted = chat_prompt(server, *chat_round("open", {}, text))
    assert prompt(server, MESSAGES, messages=anthropic_round(content="no", **fields)) == wanted


def test_a_history_of_messages_adds_and_removes_tools(server):
    def offered(*blocks):
        tools = [{"name": "first", "defer_loading": True}, {"type": "web_search_20250305", "name": "web_search"}]
        text = prompt(server, MESSAGES, tools=tools, messages=[HI, {"role": "system", "content": blocks}])
        return [name for name in ("first", "web_search", "later") if f'"name": "{name}"' in text], text

    addition = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "later"}}}
    names, text = offered(addition)
    assert names == ["first", "later"] and "[The tool later is available]" in text
    first = {"type": "tool_reference", "name": "first"}
    assert offered(addition, {"type": "tool_removal", "tool": first})[0] == ["later"]
    assert offered({"type": "tool_removal", "tool": first}, {"type": "tool_addition", "tool": first})[0] == ["first"]


def test_a_system_message_can_be_for_one_turn(server):
    messages = [HI, {"role": "system", "content": "Whisper.", "clear_at": "next_user_message"}]
    assert "Whisper." in prompt(server, MESSAGES, messages=messages)
    assert "Whisper." not in prompt(server, MESSAGES, messages=[*messages, {"role": "assistant", "content": "hi"}, HI])


def test_a_history_of_items_adds_and_removes_tools(server):
    def offered(*items):
        text = prompt(server, RESPONSES, tools=[FILES, {"type": "web_search"}], input=[HI, *items])
        return [name for name in ("files.open", "web_search", "patch") if f'"name": "{name}"' in text]

    def update(**tools):
        return {"type": "configuration_update", "tools": tools}

    files = {"type": "namespace", "name": "files"}
    assert offered() == ["files.open"]
    assert offered({"type": "tool_search_output", "tools": [PATCH]}) == ["files.open", "patch"]
    assert offered({"type": "additional_tools", "tools": [PATCH]}, update(remove=[files])) == ["patch"]
    assert offered(update(replace=[{"definition": PATCH}])) == ["patch"]
    assert offered(update(replace=[]), update(add=[{"reference": files}])) == ["files.open"]


def test_other_items_are_noted_or_left_out(server):
    search = {"type": "web_search_call", "id": "ws_1", "action": {"type": "search", "query": "Oslo"}}
    drawing = {"type": "image_generation_call", "result": PNG}
    hidden = [{"type": "item_reference", "id": "1"}, {"id": "2"}, {"type": "reasoning", "encrypted_content": PNG}]
    notes = [
        '[web_search_call: {"action": {"type": "search", "query": "Oslo"}}]',
        '[image_generation_call: {"result": "(omitted)"}]',
    ]
    wanted = chat_prompt(server, {"role": "assistant", "content": notes}, {"role": "user", "content": "[new]"})
    assert prompt(server, RESPONSES, input=[HI, search, *hidden, drawing, {"type": "new"}]) == wanted


@pytest.mark.parametrize("choice", ["required", {"type": "function", "name": "open"}])
def test_a_call_carries_its_namespace_and_is_replayed_as_written(server, client, choice):
    item, events = both_ways(client, tools=[FILES], tool_choice=choice, parallel_tool_calls=False)
    assert (item.type, item.namespace, item.name, item.arguments) == ("function_call", "files", "open", '{"path": "a"}')
    assert (events[2].item.namespace, events[-3].name) == ("files", "open")
    output = {"type": "function_call_output", "call_id": item.call_id, "output": "ok"}
    replayed = prompt(server, RESPONSES, input=[HI, item.to_dict(), output])
    assert replayed == chat_prompt(server, *chat_round("files.open", {"path": "a"}, "ok"))


def test_a_custom_call_has_its_text_as_input_and_is_replayed_as_written(server, client):
    shape = {"type": "grammar", "syntax": "lark", "definition": 'start: "ok"'}
    item, events = both_ways(client, tools=[PATCH | {"format": shape}], tool_choice=PATCH)
    assert (item.type, item.name) == ("custom_tool_call", "patch")
    assert (
        "".join(event.delta for event in events if event.type == "response.custom_tool_call_input.delta") == item.input
    )
    assert (events[-3].type, events[-3].input) == ("response.custom_tool_call_input.done", item.input)
    output = {"type": "custom_tool_call_output", "call_id": item.call_id, "output": "done"}
    replayed = prompt(server, RESPONSES, input=[HI, item.to_dict(), output])
    assert replayed == chat_prompt(server, *chat_round("patch", {"input": item.input}, "done"))


def test_a_chat_has_custom_calls_too(server, client):
    shape = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "ok"}}
    patch = {"type": "custom", "custom": {"name": "patch", "format": shape}}
    request = {"model": "small", "messages": [HI], "temperature": 0, "tools": [patch], "tool_choice": patch}
    choice = ChatCompletion.model_validate(client.chat.completions.create(**request).to_dict()).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.custom.name) == ("tool_calls", "patch")
    chunks = client.chat.completions.create(**request, stream=True)
    pieces = [piece.to_dict() for chunk in chunks for piece in chunk.choices[0].delta.tool_calls or ()]
    assert "".join(piece["custom"]["input"] for piece in pieces) == call.custom.input
    result = {"role": "tool", "tool_call_id": call.id, "content": "done"}
    wanted = chat_prompt(server, *chat_round("patch", {"input": call.custom.input}, "done"))
    assert chat_prompt(server, choice.message.to_dict(), result) == wanted


def test_the_earlier_form_of_functions_works_both_ways(server, client):
    request = {"model": "small", "messages": [HI], "temperature": 0, "function_call": {"name": "open"}}
    request["functions"] = [{"name": "open", "parameters": PATH}]
    for choice in (client.chat.completions.create(**request).choices[0], streamed_choice(client, **request)):
        assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
        assert choice.message.function_call.to_dict() == {"name": "open", "arguments": '{"path": "a"}'}
    call = {"role": "assistant", "content": None, "function_call": choice.message.function_call.to_dict()}
    wanted = chat_prompt(server, *chat_round("open", {"path": "a"}, "ok"))
    assert chat_prompt(server, call, {"role": "function", "name": "open", "content": "ok"}) == wanted


def test_forcing_a_hosted_tool_is_refused(server):
    search = {"type": "web_search_20250305", "name": "web_search"}
    for route, fields in (
        (RESPONSES, {"input": [HI], "tools": [OPEN, {"type": "web_search"}], "tool_choice": {"type": "web_search"}}),
        (MESSAGES, {"messages": [HI], "tools": [search], "tool_choice": {"type": "tool", "name": "web_search"}}),
    ):
        assert error_of(server.http.post(route, json=fields))["param"] == "tool_choice"


def test_a_fault_in_a_nested_tool_is_told_by_its_place(server):
    broken = OPEN | {"name": "b", "strict": True, "parameters": {"properties": {"a": {"type": "strng"}}}}
    tools = [{"type": "web_search"}, FILES | {"tools": [OPEN, broken]}]
    assert error_of(server.http.post(RESPONSES, json={"input": [HI], "tools": tools}))["param"] == "tools[1].tools[1]"


def test_half_an_emoji_in_a_history_is_replaced(server):
    messages = [HI, *chat_round("open", {"a": "\ud83e"}, "cut \ud83e, whole 🦊, spelt \\ud83e")]
    tokens = server.http.post(f"{CHAT}/render", content=json.dumps({"messages": messages})).json()["token_ids"]
    assert "cut \ufffd, whole 🦊, spelt \\ud83e" in post(server, "/detokenize", tokens=tokens)["prompt"]


@pytest.mark.parametrize("words", [CONTEXT, 100 * CONTEXT])
@pytest.mark.parametrize("stream", [False, True])
def test_an_overflow_gives_the_signs_on_which_agents_compact(server, client, words, stream):
    text = "word " * words
    messages, request = [{"role": "user", "content": text}], {"model": "small", "stream": stream}
    for create, fields in (
        (client.chat.completions.create, {"messages": messages}),
        (client.completions.create, {"prompt": text}),
        (client.responses.create, {"input": text}),
    ):
        with pytest.raises(openai.BadRequestError, match="maximum context length") as caught:
            create(**request, **fields)
        assert caught.value.code == "context_length_exceeded"
    sign = rf"prompt is too long: \d+ tokens > {CONTEXT} maximum" if words == CONTEXT else "prompt is too long"
    with anthropic_client(server) as api, pytest.raises(anthropic.BadRequestError, match=sign):
        api.messages.create(**request, messages=messages, max_tokens=1)


def test_a_limit_of_completion_beyond_the_context_has_the_code_too(server):
    error = error_of(server.http.post(TEXT, json={"prompt": "Hi", "max_tokens": CONTEXT}))
    assert error["code"] == "context_length_exceeded"


def test_a_client_that_accepts_only_events_is_told_of_an_overflow_in_one(server):
    request = {"input": "word " * CONTEXT, "stream": True}
    response = server.http.post(RESPONSES, json=request, headers={"accept": "text/event-stream"})
    name, data = response.text.strip().splitlines()
    assert (response.status_code, name) == (200, "event: response.failed")
    assert json.loads(data.removeprefix("data: "))["response"]["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize(("limit", "reason"), [(2, "max_tokens"), (1000, "model_context_window_exceeded")])
def test_a_message_says_whether_the_context_cut_it_short(server, limit, reason):
    request = {"model": "small", "messages": [{"role": "user", "content": "a " * (CONTEXT - 40)}], "max_tokens": limit}
    with anthropic_client(server) as api, api.messages.stream(**request, extra_body={"ignore_eos": True}) as stream:
        assert stream.get_final_message().stop_reason == reason


def test_input_tokens_are_counted_even_beyond_the_context(client):
    request = {"model": "small", "input": [HI], "tools": [FILES], "instructions": "Be brief."}
    count = client.responses.input_tokens.count(**request)
    usage = client.responses.create(**request, max_output_tokens=1).usage
    assert (count.object, count.input_tokens) == ("response.input_tokens", usage.input_tokens)
    assert client.responses.input_tokens.count(input="word " * CONTEXT).input_tokens > CONTEXT


def test_a_name_may_be_in_any_case_and_the_404_says_how_to_accept_all(server):
    assert post(server, TEXT, model="SMALL", prompt="Hi", max_tokens=1)["model"] == "small"
    assert (
        "--served-model-name '*'"
        in error_of(server.http.post(TEXT, json={"model": "b", "prompt": "Hi"}), 404)["message"]
    )


def test_models_are_listed_for_both_sdks(server):
    assert server.http.get("/v1/models/").json() == server.http.get("/v1/models").json()
    with anthropic_client(server) as api:
        (model,) = api.models.list()
    model = anthropic.types.ModelInfo.model_validate(model.to_dict())
    assert (model.id, model.display_name, model.max_input_tokens) == ("small", "small", CONTEXT)


def test_with_a_star_any_name_is_served_and_the_star_is_never_shown(tiny_model):
    flags = [word for name in ("first", "*", "last") for word in ("--served-model-name", name)]
    with Server(*flags, model=tiny_model) as any_name:
        assert post(any_name, MESSAGES, model="claude-opus-5", messages=[HI], max_tokens=1)["model"] == "last"
        assert [model["id"] for model in any_name.http.get("/v1/models").json()["data"]] == ["last", "first"]
        assert '"*"' not in any_name.http.get("/openapi.json").text


def test_reading_a_history_stops_when_its_client_leaves():
    left = threading.Event()
    with effort(left, Pacer()):
        left.set()
        with pytest.raises(AbandonedError):
            parse_body(b'{"input": "Hi"}', ResponsesBody)
        with pytest.raises(AbandonedError):
            normalise([HI], keep_developer_role=False)
