"""A random model with each family's template and markers, through all three APIs."""

import json

import pytest
from openai import OpenAI
from tokenizers import Tokenizer

from kvell.program.step import PAGE_TOKENS
from kvell.text.calls import GEMMA_THINK, HARMONY, HERMES, MISTRAL_THINK, THINK, format_of
from tests.server.calls import CHAT, STORY, anthropic_client, computed, generate, gist, post, settle, streamed_choice
from tests.support.models import write_tiny_model
from tests.support.server import Server
from tests.support.templates import TEMPLATES, source_of

FIRST_ADDED = 320
PROPERTIES = {"city": {"enum": ["Oslo", "12"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["city", "days"], "additionalProperties": False}
FUNCTION = {"name": "weather", "description": "Tells it.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
THOUGHT_ENDS = ("</think>", "[/THINK]", "<channel|>", "<|end|>")


def serve(folder, source, replies=()):
    """Its markers are special tokens, and each of `replies` is one plain token."""
    form = format_of(source) or HERMES
    blocks = [marker for block in (THINK, MISTRAL_THINK, GEMMA_THINK) for marker in block.markers if marker in source]
    tokenizer = Tokenizer.from_file(str(write_tiny_model(folder, vocab_size=FIRST_ADDED) / "tokenizer.json"))
    tokenizer.add_tokens(list(replies))
    tokenizer.add_special_tokens([*form.markers, *form.turn_ends, *blocks])
    write_tiny_model(folder, vocab_size=tokenizer.get_vocab_size(), max_position_embeddings=8192)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(source)
    server = Server("--served-model-name", "tiny", "--kv-cache", "64MiB", model=folder)
    server.token = tokenizer.token_to_id
    return server


@pytest.fixture(scope="module", params=TEMPLATES)
def server(request, tmp_path_factory):
    with serve(tmp_path_factory.mktemp("family"), source_of(request.param)) as running:
        running.form = format_of(source_of(request.param)) or HERMES
        # The bias ends any reasoning soon.
        bias = {token: 7 for token in map(running.token, THOUGHT_ENDS) if token}
        running.sampling = {"seed": 1, "temperature": 2, "logit_bias": bias}
        yield running
        assert "Traceback" not in running.log()


def check(arguments):
    assert arguments.keys() == PROPERTIES.keys()
    assert arguments["city"] in ("Oslo", "12") and arguments["days"] in range(1, 10)
    return arguments


def check_replay(server, route, arguments, **fields):
    """The call is in the next prompt as the model wrote it, before its result."""
    tokens = post(server, f"{route}/render", **fields)["token_ids"]
    prompt = post(server, "/detokenize", tokens=tokens)["prompt"]
    orders = (arguments, dict(sorted(arguments.items())))  # Gemma 4's template sorts them
    written = [server.form.write([{"name": "weather", "arguments": each}]) for each in orders]
    assert any("Sunny" in prompt.partition(call)[2] for call in written), prompt


def test_a_chats_forced_call_is_streamed_and_replayed_from_the_cache(server):
    request = {"model": "tiny", "messages": STORY, "tools": TOOLS, "extra_body": server.sampling}
    request |= {"tool_choice": "required", "parallel_tool_calls": False}
    with OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        choice = client.chat.completions.create(**request).choices[0]
        assert gist(streamed_choice(client, **request)) == gist(choice)
    finish, _, text, [(name, arguments)] = gist(choice)
    assert (finish, text, name) == ("tool_calls", "", "weather")
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "Sunny"}
    messages = [*STORY, choice.message.to_dict(), result]
    check_replay(server, CHAT, check(json.loads(arguments)), messages=messages, tools=TOOLS)
    tokens = post(server, f"{CHAT}/render", messages=messages, tools=TOOLS)["token_ids"]
    prompt = post(server, "/detokenize", tokens=tokens)["prompt"]
    unknown = len(post(server, "/tokenize", prompt=prompt[prompt.index("Sunny") :])["tokens"])
    settle(server)
    assert computed(generate(server, CHAT, messages=messages, tools=TOOLS)) <= unknown + PAGE_TOKENS


def test_a_messages_forced_call_is_streamed_and_replayed(server):
    request = {"model": "tiny", "max_tokens": 900, "tools": [{"name": "weather", "input_schema": SCHEMA}]}
    request["thinking"] = {"type": "enabled", "budget_tokens": 1024}
    forced = {"messages": STORY, "tool_choice": {"type": "tool", "name": "weather"}, "extra_body": server.sampling}
    with anthropic_client(server) as api, api.messages.stream(**request, **forced) as stream:
        streamed, whole = stream.get_final_message(), api.messages.create(**request, **forced)
    assert (whole.stop_reason, streamed.stop_reason) == ("tool_use", "tool_use")
    assert [block.type for block in streamed.content] == [block.type for block in whole.content]
    call = whole.content[-1]
    assert streamed.content[-1].input == check(call.input)
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "Sunny"}]}
    messages = [*STORY, {"role": "assistant", "content": whole.to_dict()["content"]}, result]
    check_replay(server, "/v1/messages", call.input, messages=messages, **request)


def test_a_responses_forced_call_is_streamed_and_replayed(server):
    request = {"model": "tiny", "tools": [{"type": "function", **FUNCTION}]}
    forced = {"input": STORY, "tool_choice": {"type": "function", "name": "weather"}, "extra_body": server.sampling}
    with OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        whole = client.responses.create(**request, **forced)
        events = list(client.responses.create(**request, **forced, stream=True))
    call = whole.output[-1]
    assert "".join(e.delta for e in events if e.type == "response.function_call_arguments.delta") == call.arguments
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}
    items = [*STORY, *whole.to_dict()["output"], result]
    check_replay(server, "/v1/responses", check(json.loads(call.arguments)), input=items, **request)


def test_a_schema_binds_the_answer_after_any_reasoning(server):
    shape = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA, "strict": True}}
    answer = post(server, CHAT, messages=STORY, response_format=shape, reasoning_effort="high", **server.sampling)
    check(json.loads(answer["choices"][0]["message"]["content"]))


def test_harmonys_tokens_end_the_turn_or_only_a_message_whatever_the_checkpoint_lists(tmp_path):
    reply = "<|channel|>analysis<|message|>a stop<|end|><|start|>assistant<|channel|>final<|message|>one stop two"
    server = serve(tmp_path, source_of("harmony"), [reply])
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, server.token("<|end|>")]}))

    def choice(text, **fields):
        return generate(server, CHAT, logit_bias={server.token(text): 100}, **fields)["choices"][0]

    with server:
        finishes = [choice(token)["finish_reason"] for token in (*HARMONY.turn_ends, "<|end|>")]
        assert finishes == ["stop", "stop", "length"]
        message = choice(reply, stop=["final", " stop"])["message"]
        assert (message["reasoning_content"], message["content"]) == ("a stop", "one")
