"""Random models whose templates have the habits of GLM-4's, Granite 3.3's and Mistral's."""

import pytest
from tokenizers import Tokenizer

from tests.server.calls import CHAT, STORY, events, generate, post
from tests.support.models import write_tiny_model
from tests.support.server import Server

TEMPLATE = """{% if thinking %}Think first.{% endif %}
{% for message in messages %}[{{ message.role }}]{{ "\\n" + message.content }}{% endfor %}
{% if add_generation_prompt %}[assistant]{% endif %}"""
FIRST_ADDED = 320


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_tiny_model(tmp_path_factory.mktemp("newline"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with Server(model=folder) as running:
        yield running
        assert "Traceback" not in running.log()


def prompt(server, route=CHAT, **fields):
    return post(server, "/detokenize", tokens=post(server, f"{route}/render", **fields)["token_ids"])["prompt"]


def test_an_answer_comes_back_in_the_next_prompt_as_it_was_written(server):
    (choice,) = generate(server, CHAT, guided_choice=["Hello"], max_tokens=20, return_token_ids=True)["choices"]
    assert choice["message"]["content"] == "Hello"
    written = post(server, "/detokenize", tokens=choice["token_ids"][:-1])["prompt"]
    assert written == "\nHello"
    later = prompt(server, messages=[*STORY, choice["message"], *STORY])
    assert later.startswith(prompt(server, messages=STORY) + written)


def test_each_api_turns_thinking_on_under_the_templates_own_name(server):
    thinking = {"type": "enabled", "budget_tokens": 1024}
    assert prompt(server, "/v1/messages", messages=STORY, thinking=thinking).startswith("Think first.")
    assert prompt(server, messages=STORY, reasoning_effort="low").startswith("Think first.")
    assert prompt(server, messages=STORY, reasoning_effort="none") == prompt(server, messages=STORY)


def serve_with(folder, instruction, *, plain=(), special=()):
    """A model whose template begins with `instruction`, and which has these tokens from `FIRST_ADDED` on."""
    tokenizer = Tokenizer.from_file(str(write_tiny_model(folder, vocab_size=FIRST_ADDED) / "tokenizer.json"))
    tokenizer.add_tokens(list(plain))
    tokenizer.add_special_tokens(list(special))
    write_tiny_model(folder, vocab_size=tokenizer.get_vocab_size())
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(instruction + TEMPLATE.replace('"\\n" + ', ""))
    return Server(model=folder)


def reasoning_and_answer(server, **fields):
    """A stream must give the same."""
    message = generate(server, CHAT, **fields)["choices"][0]["message"]
    deltas = [event["choices"][0]["delta"] for event in events(server, CHAT, **fields)]
    whole, streamed = (
        ["".join(piece.get(name) or "" for piece in pieces) for name in ("reasoning_content", "content")]
        for pieces in ([message], deltas)
    )
    assert streamed == whole
    return whole


def test_granites_wrapper_is_removed_unless_a_constraint_asks_for_it(tmp_path):
    instruction = "{% if thinking %}Use <think></think> and <response></response>.{% endif %}"
    wrapped = "<response>Hi</response>"
    with serve_with(tmp_path, instruction, plain=[f"<think>Hm</think>{wrapped}"]) as server:  # a reply in one token
        forced = {"logit_bias": {FIRST_ADDED: 100}, "max_tokens": 1}
        assert reasoning_and_answer(server, reasoning_effort="low", **forced) == ["Hm", "Hi"]
        assert reasoning_and_answer(server, guided_choice=[wrapped], max_tokens=40) == ["", wrapped]


def test_mistrals_special_tokens_enclose_reasoning_in_both_directions(tmp_path):
    with serve_with(tmp_path, "Use [THINK] and [/THINK].", special=["[THINK]", "[/THINK]"]) as server:
        fields = {"logit_bias": {FIRST_ADDED: 100, FIRST_ADDED + 1: 7}, "temperature": 2, "seed": 1, "max_tokens": 500}
        reasoning, answer = reasoning_and_answer(server, guided_choice=["Hi"], **fields)
        assert reasoning and "THINK" not in reasoning
        assert answer == "Hi"
        earlier = {"role": "assistant", "content": "Hi", "reasoning_content": "Hm"}
        assert "[assistant][THINK]Hm[/THINK]Hi[user]" in prompt(server, messages=[*STORY, earlier, *STORY])
