"""A random model whose template, as GLM-4's, writes a newline before an answer, and has Granite's `thinking`."""

import pytest

from tests.server.calls import CHAT, STORY, generate, post
from tests.support.models import write_tiny_model
from tests.support.server import Server

TEMPLATE = """{% if thinking %}Think first.{% endif %}
{% for message in messages %}[{{ message.role }}]{{ "\\n" + message.content }}{% endfor %}
{% if add_generation_prompt %}[assistant]{% endif %}"""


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
