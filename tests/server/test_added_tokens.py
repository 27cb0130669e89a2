"""Every feature, on models whose tokenizer gained tokens with or without a resize of the embedding."""

import json

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvell import LLM
from tests.support.models import write_tiny_model
from tests.support.server import Server

WORDS = ["café", "héllo wörld", "<new>"]  # ids 320 to 322
GREEDY = {"temperature": 0, "max_tokens": 60}
HELLO = [{"role": "user", "content": "Hi"}]
SCHEMA = {
    "type": "object",
    "properties": {"on": {"type": "boolean"}},
    "required": ["on"],
    "additionalProperties": False,
}


def fine_tune(base, folder, rows, words=WORDS, **special):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(words)
    tokenizer.add_special_tokens(special)
    model.resize_token_embeddings(rows, mean_resizing=False)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module", params=[323, 325, 384], ids=["too few rows", "exact", "padded"])
def served(request, tiny_model, tmp_path_factory):
    """The base model drafts. The pad token is 323 or 324, and the end token the other."""
    folder = fine_tune(
        tiny_model, tmp_path_factory.mktemp("tuned"), request.param, eos_token="<|end|>", pad_token="[PAD]"
    )
    with Server("--draft", tiny_model, model=folder) as server:
        yield server, request.param


def post(server, path, **body):
    reply = server.http.post(path, json=body)
    assert reply.is_success, reply.text
    return reply.json()


def test_added_words_are_read_and_written(served):
    server, _ = served
    for token, word in enumerate(WORDS, 320):
        assert post(server, "/tokenize", prompt=word)["tokens"] == [token]
        assert post(server, "/detokenize", tokens=[token])["prompt"] == word
        request = {"prompt": word, "max_tokens": 2, "logit_bias": {token: 100}, "logprobs": 1, "echo": True}
        (choice,) = post(server, "/v1/completions", **request)["choices"]
        assert (choice["text"], choice["logprobs"]["tokens"]) == (word * 3, [word] * 3)


def test_constraints_and_tools_work(served):
    server, rows = served
    eager = {"logit_bias": {rows - 1: 100, 320: 100}, **GREEDY}
    for word in WORDS:
        for constraint in ({"choice": [word]}, {"choice": [word, word + "!"]}):
            reply = post(server, "/v1/chat/completions", messages=HELLO, structured_outputs=constraint, **eager)
            assert reply["choices"][0]["message"]["content"] in constraint["choice"]
    tool = {"type": "function", "function": {"name": "café", "parameters": SCHEMA}}
    forced = {"tools": [tool], "tool_choice": {"type": "function", "function": {"name": "café"}}}
    (call,) = post(server, "/v1/chat/completions", messages=HELLO, **forced, **eager)["choices"][0]["message"][
        "tool_calls"
    ]
    assert call["function"]["name"] == "café" and json.loads(call["function"]["arguments"]).keys() == {"on"}


def test_the_new_end_token_ends_an_answer_or_is_named_as_missing(served):
    server, rows = served
    (end,) = post(server, "/tokenize", prompt="<|end|>")["tokens"]
    if rows > end:
        (choice,) = post(server, "/v1/completions", prompt="a[PAD]", logit_bias={end: 100}, **GREEDY)["choices"]
        assert (choice["text"], choice["finish_reason"]) == ("", "stop")
    else:
        reply = server.http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": "a[PAD]"}]})
        assert reply.status_code == 400 and "'[PAD]' is token" in reply.text and "resize_token_embeddings" in reply.text
    assert ("resize_token_embeddings" in server.log()) == (rows <= end)


def test_a_draft_model_may_have_other_added_tokens(tmp_path):
    base = write_tiny_model(tmp_path / "base")
    target, draft = fine_tune(base, tmp_path / "target", 323), fine_tune(base, tmp_path / "draft", 384, ["<other>"])
    with LLM(target, draft="off") as plain, LLM(target, draft=draft) as drafting:
        drafting._engine.draft_eagerly()
        (wanted,), (got,) = (llm.generate("café", GREEDY | {"ignore_eos": True}) for llm in (plain, drafting))
        assert got.token_ids == wanted.token_ids and got.draft_tokens
        assert plain.detokenize([1, *plain.tokenize("a café ☕")]) == "a café ☕"
