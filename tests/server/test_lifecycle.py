"""Cases that need a server of their own. A tiny random model starts quickly."""

import json
import signal
import subprocess
from contextlib import ExitStack

import pytest

from tests.server.calls import CHAT, TEXT, body, error_of, generate, open_request, post, wait_until
from tests.support.models import write_tiny_model
from tests.support.server import KVELL, Server

ODD_NAME = 'my "model"\\é\n'
ENDLESS = {"max_tokens": 100_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    folder = write_tiny_model(tmp_path_factory.mktemp("tiny"), max_position_embeddings=131_072)
    (folder / "chat_template.jinja").write_text("{{ greeting }}{{ messages[0].content }}")
    return str(folder)


@pytest.fixture(scope="module")
def short(tiny_model):
    with Server("--max-model-len", "256", "--served-model-name", ODD_NAME, model=tiny_model) as server:
        yield server


def prompt_of(route, length):
    text = "1" * length  # a token each
    return {"prompt": text} if route == TEXT else {"messages": [{"role": "user", "content": text}]}


@pytest.mark.parametrize("route", [TEXT, CHAT])
def test_overflow_is_refused_with_both_lengths(short, route):
    message = error_of(short.http.post(route, json={**prompt_of(route, 300), "stream": True}))["message"]
    assert "300" in message
    assert "256" in message


@pytest.mark.parametrize("route", [TEXT, CHAT])
def test_without_max_tokens_an_answer_ends_with_the_context(short, route):
    reply = post(short, route, **prompt_of(route, 250), ignore_eos=True)
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["total_tokens"]) == ("length", 256)


def test_template_arguments_reach_the_template(short):
    tokens = post(short, f"{CHAT}/render", **prompt_of(CHAT, 2), chat_template_kwargs={"greeting": "Hi"})["token_ids"]
    assert post(short, "/detokenize", tokens=tokens)["prompt"] == "Hi11"


def test_an_odd_model_name_stays_text(short):
    assert generate(short, model=ODD_NAME)["model"] == ODD_NAME
    assert r'model_name="my \"model\"\\é\n"' in short.http.get("/metrics").text


def test_without_a_template_only_chat_fails(tmp_path):
    (write_tiny_model(tmp_path) / "tokenizer_config.json").write_text("{}")
    with Server(model=str(tmp_path)) as server:
        assert "no chat template" in error_of(server.http.post(CHAT, json=body(CHAT)))["message"]
        assert generate(server, ignore_eos=True)["usage"]["completion_tokens"] == 4


def test_a_small_pool_lowers_the_context_visibly(tiny_model):
    with Server("--kv-cache", "256KiB", model=tiny_model) as server:
        context = server.http.get("/server_info").json()["max_model_len"]
        assert f"lowers the context from 131072 to {context} tokens" in server.log()
        assert str(context) in error_of(server.http.post(TEXT, json=prompt_of(TEXT, 4000)))["message"]
        assert generate(server, ignore_eos=True)["usage"]["completion_tokens"] == 4


def test_a_broken_folder_stops_start_up_with_one_line(tmp_path):
    folder = write_tiny_model(tmp_path, model_type="gpt2")
    result = subprocess.run([*KVELL, "serve", folder, "--port", "0"], capture_output=True, text=True, timeout=60)
    assert result.returncode != 0
    (line,) = result.stderr.splitlines()
    assert 'model_type "gpt2" is not supported' in line


def test_a_full_queue_gets_429_until_it_drains(tiny_model):
    with Server("--max-num-seqs", "1", model=tiny_model) as server:
        batch = body(TEXT, prompt=["a"] * 600, **ENDLESS)
        with open_request(server, TEXT, batch):
            wait_until(lambda: server.metric("vllm:num_requests_waiting") > 500)
            response = server.http.post(TEXT, json=batch | {"stream": True})
            assert error_of(response, 429)["type"] == "rate_limit_error"
            assert response.headers["retry-after"] == "1"
        wait_until(lambda: server.metric("vllm:num_requests_waiting") == 0)
        generate(server)


def assert_clean_exit(server):
    assert server.process.wait(20) == 0
    assert "Traceback" not in server.log()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_an_idle_server(tiny_model, number):
    with Server(model=tiny_model) as server:
        generate(server, **prompt_of(TEXT, 500))
        server.process.send_signal(number)
        assert_clean_exit(server)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_every_open_request(tiny_model, number):
    with Server(model=tiny_model) as server, ExitStack() as stack:
        stack.enter_context(open_request(server, TEXT, body(TEXT), missing_bytes=10))  # a client that has stalled
        unstreamed = stack.enter_context(open_request(server, TEXT, body(TEXT, **ENDLESS)))
        stream = stack.enter_context(server.http.stream("POST", TEXT, json=body(TEXT, **ENDLESS, stream=True)))
        wait_until(lambda: server.metric("vllm:num_requests_running") == 2)
        server.process.send_signal(number)
        *_, last = filter(None, stream.iter_lines())
        assert json.loads(last.removeprefix("data: "))["error"]["code"] == "engine_stopped"
        assert unstreamed.recv(100).startswith(b"HTTP/1.1 503")
        assert_clean_exit(server)
