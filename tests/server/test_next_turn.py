"""A random model's answers tokenise otherwise when they come back as text, nearly always."""

import json
import time

import pytest

from kvell.engine.ahead import QUIET_SECONDS
from tests.support.models import write_tiny_model
from tests.support.processes import eventually
from tests.support.server import Server

AHEAD = "kvell:cache_read_ahead_tokens_total"
MOST_COMPUTED = 64  # the last page of the answer, and the new message
ASKED = [{"role": "user", "content": "Tell me all that you know about the sea."}]
LETTERS = {"guided_regex": "[a-z]{300}", "seed": 1}
TOOL = {"name": "note", "parameters": {"properties": {"text": {"type": "string", "pattern": "^[a-z]{300}$"}}}}
TOOL["parameters"]["required"] = ["text"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(model=write_tiny_model(tmp_path_factory.mktemp("model"), vocab_size=935)) as running:
        yield running
        assert "Traceback" not in running.log()


def chat(server, messages, **fields):
    return server.http.post("/v1/chat/completions", json={"messages": messages, **fields}).raise_for_status().json()


def computed(answer):
    return answer["usage"]["prompt_tokens"] - answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def settle(server):
    """Returns once the server has stopped reading ahead."""
    seen = None
    while seen != (seen := server.metric(AHEAD)):
        time.sleep(4 * QUIET_SECONDS)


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
