import pytest

from tests.server.calls import CHAT, STORY, TEXT, events, generate, post

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]


def prompt_text(server, **fields):
    tokens = post(server, f"{CHAT}/render", **fields)["token_ids"]
    return post(server, "/detokenize", tokens=tokens)["prompt"]


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def test_the_openai_client_gets_an_answer(client):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    (choice,) = client.chat.completions.create(model="small", messages=question, temperature=0, max_tokens=60).choices
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    assert "Paris" in choice.message.content
    assert "<|im_end|>" not in choice.message.content


def test_max_completion_tokens_limits_each_choice_streamed_or_not(client):
    request = {"model": "small", "messages": STORY, "max_completion_tokens": 5, "n": 2, "seed": 3, "temperature": 1}
    whole = client.chat.completions.create(**request)
    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for reply in (whole, streamed):
        assert reply.usage.completion_tokens == 10
        assert [(choice.message.role, choice.finish_reason) for choice in reply.choices] == [
            ("assistant", "length")
        ] * 2
    assert [choice.message.content for choice in streamed.choices] == [
        choice.message.content for choice in whole.choices
    ]


def test_usage_comes_in_one_extra_chunk_only_when_asked_for(server):
    assert all(event["choices"] and "usage" not in event for event in events(server, CHAT))
    *chunks, last = events(server, CHAT, stream_options={"include_usage": True})
    assert all(chunk["choices"] and chunk["usage"] is None for chunk in chunks)
    assert chunks[-1]["choices"][0]["finish_reason"] == "length"
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 4)
    assert {(event["id"], event["object"]) for event in chunks} == {(last["id"], "chat.completion.chunk")}


def test_logprobs_have_bytes_and_equal_those_of_a_completion(server):
    reply = generate(server, CHAT, logprobs=True, top_logprobs=3, return_token_ids=True)
    choice = reply["choices"][0]
    entries = choice["logprobs"]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == choice["message"]["content"]
    for entry in entries:
        assert len(entry["top_logprobs"]) == 3
        assert entry["top_logprobs"][0] == {name: entry[name] for name in ("token", "logprob", "bytes")}
    plain = generate(server, prompt=reply["prompt_token_ids"], logprobs=0)["choices"][0]
    assert plain["logprobs"]["token_logprobs"] == [entry["logprob"] for entry in entries]


@pytest.mark.parametrize("route", [TEXT, CHAT])
def test_nulls_unknown_fields_and_idle_values_change_nothing(server, route):
    wanted = generate(server, route, stop_token_ids=[], max_tokens=16)["choices"][0]
    nulls = dict.fromkeys(["model", "stop", "seed", "n", "top_p", "logit_bias", "stream_options", "stream", "tools"])
    idle = {
        "user": "x",
        "best_of": 1,
        "suffix": "",
        "response_format": {"type": "text"},
        "priority": 1,
        "slo_tbt_ms": 9,
    }
    assert generate(server, route, **nulls, **idle, max_tokens=16)["choices"] == [wanted]
    assert generate(server, route, max_tokens=None, stop=" ")["choices"][0]["finish_reason"] == "stop"


def test_text_parts_give_the_prompt_of_plain_strings(server):
    def chat(system, user):
        return prompt_text(server, messages=[{"role": "system", "content": system}, {"role": "user", "content": user}])

    assert chat(parts("Be brief."), parts("Hi")) == chat("Be brief.", "Hi")
    assert chat("Be brief.", parts("one", "two")) == chat("Be brief.", "one\ntwo")


def test_a_tool_round_can_be_replayed(server):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "17 degrees"},
    ]
    text = prompt_text(server, messages=messages, tools=TOOLS)
    assert "17 degrees" in text
    assert "None" not in text
    reply = generate(server, CHAT, messages=messages, tools=TOOLS, tool_choice="none")
    assert reply["choices"][0]["message"]["content"]


def test_the_last_message_can_be_continued(server):
    messages = [*STORY, {"role": "assistant", "content": "Once upon"}]
    assert prompt_text(server, messages=messages, continue_final_message=True).endswith("assistant\nOnce upon")


def test_a_new_chat_reuses_no_more_than_the_shared_system_prompt(server):
    def ask(messages, salt):
        return generate(server, CHAT, messages=messages, logprobs=True, cache_salt=salt, return_token_ids=True)

    for words in (314, 315, 316):  # the system message ends before, at and after the end of a page
        system = {"role": "system", "content": "word" + " word" * (words - 1)}
        messages = [system]
        for question in ("Hello", "Go on", "Thanks"):
            messages.append({"role": "user", "content": question})
            last = ask(messages, f"warm {words}")
            messages.append(last["choices"][0]["message"])
        fresh = [system, {"role": "user", "content": "Good morning"}]
        warm, cold = ask(fresh, f"warm {words}"), ask(fresh, f"cold {words}")
        pairs = zip(warm["prompt_token_ids"], last["prompt_token_ids"], strict=False)
        shared = next(index for index, (ours, theirs) in enumerate(pairs) if ours != theirs)
        assert warm["choices"] == cold["choices"]
        assert 0 < warm["usage"]["prompt_tokens_details"]["cached_tokens"] <= shared
