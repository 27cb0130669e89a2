"""Plain HTTP calls, for what the OpenAI client would hide or refuse to send."""

import json
import socket
import time
from urllib.parse import urlsplit

from kvell.engine.ahead import QUIET_SECONDS

AHEAD = "kvell:cache_read_ahead_tokens_total"
CONTEXT = 2048
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
STORY = [{"role": "user", "content": "Write a long story."}]
INPUT = {TEXT: {"prompt": "Once upon a time"}, CHAT: {"messages": STORY}}


def body(route, **fields):
    return {**INPUT[route], "temperature": 0, "max_tokens": 4, **fields}


def post(server, route, **fields):
    response = server.http.post(route, json=fields)
    assert response.status_code == 200, response.text
    return response.json()


def generate(server, route=TEXT, **fields):
    return post(server, route, **body(route, **fields))


def events(server, route=TEXT, **fields):
    with server.http.stream("POST", route, json=body(route, stream=True, **fields)) as response:
        assert response.headers["content-type"].startswith("text/event-stream"), response.read()
        *lines, last = filter(None, response.iter_lines())
    assert last == "data: [DONE]"
    return [json.loads(line.removeprefix("data: ")) for line in lines]


def error_of(response, status=400):
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/json"
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def open_request(server, route, fields, *, missing_bytes=0):
    """Send a request on a socket of its own, and read nothing."""
    address, data = urlsplit(server.url), json.dumps(fields).encode()
    connection = socket.create_connection((address.hostname, address.port), timeout=30)
    head = f"POST {route} HTTP/1.1\r\nHost: {address.netloc}\r\nContent-Length: {len(data) + missing_bytes}\r\n\r\n"
    connection.sendall(head.encode() + data)
    return connection


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def computed(answer):
    return answer["usage"]["prompt_tokens"] - answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def settle(server):
    """Returns once the server has stopped reading ahead."""
    seen = None
    while seen != (seen := server.metric(AHEAD)):
        time.sleep(4 * QUIET_SECONDS)


def anthropic_client(server):
    from anthropic import Anthropic

    return Anthropic(base_url=server.url, api_key="unused", max_retries=0)


def streamed_choice(client, **request):
    """What the OpenAI client makes of a chat's stream."""
    from openai.lib.streaming.chat import ChatCompletionStreamState

    state = ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**request, stream=True):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices[0]


def gist(choice):
    """A chat's choice, less its random ids."""
    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]
    reasoning = getattr(choice.message, "reasoning_content", None)
    return choice.finish_reason, reasoning, choice.message.content or "", calls
