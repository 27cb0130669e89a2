import math

import pytest

from tests.server.calls import CONTEXT, TEXT, events, generate, post

COUNTING = "1, 2, 3, 4,"


def streamed(server, **fields):
    choices = [event["choices"][0] for event in events(server, **fields)]
    assert not any(choice["finish_reason"] for choice in choices[:-1])
    return "".join(choice["text"] for choice in choices), choices[-1]["finish_reason"]


def whole(server, **fields):
    choice = generate(server, **fields)["choices"][0]
    return choice["text"], choice["finish_reason"]


def test_the_openai_client_gets_sixteen_tokens_by_default(client):
    reply = client.completions.create(model="small", prompt=COUNTING, temperature=0)
    assert reply.choices[0].text.startswith(" 5, 6, 7")
    assert (reply.model, reply.object, reply.usage.completion_tokens) == ("small", "text_completion", 16)
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + 16


def test_choices_are_ordered_by_prompt_and_a_prompt_counts_once(server):
    prompts = [COUNTING, [1000, 2000, 3000]]
    reply = generate(server, prompt=prompts, n=2, return_token_ids=True)
    alone = [generate(server, prompt=prompt, return_token_ids=True) for prompt in prompts]
    assert reply["choices"] == [alone[index // 2]["choices"][0] | {"index": index} for index in range(4)]
    assert reply["choices"][3]["prompt_token_ids"] == prompts[1]
    assert reply["usage"]["prompt_tokens"] == sum(one["usage"]["prompt_tokens"] for one in alone)
    assert reply["usage"]["completion_tokens"] == sum(len(choice["token_ids"]) for choice in reply["choices"])


@pytest.mark.parametrize("max_tokens", [1, 0])
def test_prompts_are_scored_as_lm_eval_asks(client, max_tokens):
    prompts = [list(range(1000, 1007)), list(range(2000, 2012))]
    reply = client.completions.create(
        model="small", prompt=prompts, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0
    )
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        scores = choice.logprobs
        assert len(scores.tokens) == len(prompt) + max_tokens
        assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
        _, *scored = zip(scores.tokens, scores.token_logprobs, scores.top_logprobs, strict=True)
        for token, logprob, top in scored:
            assert math.isfinite(logprob)
            assert top[token] == logprob
        assert "".join(scores.tokens) == choice.text


@pytest.mark.parametrize("echo", [False, True])
@pytest.mark.parametrize("prompt", ["Café<|im_end|> au lait", [1, 1000, 2000]])
def test_offsets_point_at_the_tokens_streamed_or_not(server, prompt, echo):
    fields = {"prompt": prompt, "echo": echo, "logprobs": 2, "skip_special_tokens": False, "ignore_eos": True}
    choice = generate(server, **fields)["choices"][0]
    tokens = choice["logprobs"]["tokens"]
    assert "".join(tokens) == choice["text"]
    assert choice["logprobs"]["text_offset"] == [len("".join(tokens[:count])) for count in range(len(tokens))]
    parts = [event["choices"][0]["logprobs"] for event in events(server, **fields)]
    assert {name: [item for part in parts for item in part[name]] for name in parts[0]} == choice["logprobs"]


def test_a_cached_prompt_is_scored_like_a_cold_one(server):
    prompt = list(range(3000, 3200))
    scoring = {"prompt": prompt, "echo": True, "logprobs": 20, "max_tokens": 1}  # large enough to be sent in parts
    cold = generate(server, **scoring, cache_salt="cold")["choices"][0]
    assert len(cold["logprobs"]["token_logprobs"]) == 201
    generate(server, prompt=prompt)
    assert generate(server, **scoring, n=2)["choices"] == [cold, cold | {"index": 1}]
    assert [event["choices"][0] for event in events(server, **scoring)] == [cold]


@pytest.mark.parametrize("max_tokens", [1, 2, 3, 4, 5, 6, 30])
def test_streams_hold_whole_characters(server, max_tokens):
    fields = {"prompt": "🦊鬱" * 4, "max_tokens": max_tokens}
    text, reason = streamed(server, **fields)
    assert (text, reason) == whole(server, **fields)
    assert text
    assert "\ufffd" not in text[:-1]


def test_a_stop_string_across_tokens_is_never_sent(server):
    fields = {"prompt": COUNTING, "stop": ["6, 7, 8"], "max_tokens": 20}
    assert streamed(server, **fields) == whole(server, **fields) == (" 5, ", "stop")
    assert whole(server, **fields, include_stop_str_in_output=True) == (" 5, 6, 7, 8", "stop")


def test_text_held_for_a_stop_string_is_delivered_at_the_limit(server):
    fields = {"prompt": COUNTING, "stop": "6, 7, X", "max_tokens": 8}
    assert streamed(server, **fields) == whole(server, **fields) == (" 5, 6, 7", "length")


def test_a_unicode_line_separator_does_not_split_an_event(server):
    assert streamed(server, prompt="a\u2028b\x85c", echo=True, max_tokens=0)[0] == "a\u2028b\x85c"


def test_stop_tokens_and_the_minimum_reach_the_engine(server):
    (comma,) = post(server, "/tokenize", prompt=",")["tokens"]
    early, late = (
        generate(server, prompt=COUNTING, stop_token_ids=[comma], max_tokens=12, min_tokens=count) for count in (0, 6)
    )
    assert (early["choices"][0]["stop_reason"], early["usage"]["completion_tokens"]) == (comma, 3)
    assert late["usage"]["completion_tokens"] >= 6


def test_a_seed_repeats_a_sample(server):
    first, again, other = (whole(server, temperature=1.5, seed=seed, max_tokens=8) for seed in (1, 1, 2))
    assert first == again != other


def test_the_last_token_of_the_vocabulary_can_be_forced(server):
    reply = generate(server, logit_bias={"49151": 100}, return_token_ids=True)
    assert reply["choices"][0]["token_ids"] == [49151] * 4


def test_render_gives_each_prompts_tokens(server):
    rendered = post(server, f"{TEXT}/render", prompt=[COUNTING, [5, 6]])
    assert [item["token_ids"] for item in rendered] == [post(server, "/tokenize", prompt=COUNTING)["tokens"], [5, 6]]
    assert server.http.post(f"{TEXT}/render", json={"prompt": [5] * (CONTEXT + 1)}).status_code == 400
