"""A random model whose template opens a thinking block, which a bias makes it close soon."""

import json

import pytest
from tokenizers import Tokenizer

from tests.server.calls import STORY, anthropic_client, gist, streamed_choice
from tests.support.models import write_tiny_model
from tests.support.server import Server

END_THINK = "320"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_tiny_model(tmp_path_factory.mktemp("thinker"), vocab_size=321)
    words = write_tiny_model(tmp_path_factory.mktemp("words"), vocab_size=320)
    tokenizer = Tokenizer.from_file(str(words / "tokenizer.json"))
    tokenizer.add_special_tokens(["</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    switch = "<think>{% if enable_thinking is false %}</think>{% endif %}"
    (folder / "chat_template.jinja").write_text(template + switch)
    with Server("--served-model-name", "tiny", model=folder) as running:
        yield running
        assert "Traceback" not in running.log()


def test_a_constraint_applies_after_the_reasoning(client):
    request = {"model": "tiny", "messages": STORY, "temperature": 2, "seed": 1, "logit_bias": {END_THINK: 7}}
    request["extra_body"] = {"guided_choice": ["yes"]}
    finish, reasoning, text, _ = whole = gist(client.chat.completions.create(**request).choices[0])
    assert (finish, text) == ("stop", "yes")
    assert reasoning
    assert gist(streamed_choice(client, **request)) == whole
    quick = client.chat.completions.create(**request, reasoning_effort="none").choices[0]
    assert gist(quick) == ("stop", None, "yes", [])


def test_the_other_apis_have_blocks_for_reasoning(server, client):
    request = {"model": "tiny", "extra_body": {"temperature": 0}}
    reasoning = gist(client.chat.completions.create(**request, messages=STORY, max_tokens=5).choices[0])[1]
    *_, last = client.responses.create(**request, input=STORY, max_output_tokens=5, stream=True)
    assert [item.content[0].text for item in last.response.output if item.type == "reasoning"] == [reasoning]
    assert last.response.usage.output_tokens_details.reasoning_tokens
    with anthropic_client(server) as api:
        request |= {"messages": STORY, "max_tokens": 5}
        with api.messages.stream(**request, thinking={"type": "enabled", "budget_tokens": 1024}) as stream:
            assert [block.thinking for block in stream.get_final_message().content] == [reasoning]
        assert [block.type for block in api.messages.create(**request).content] == ["text"]


def test_reasoning_has_both_of_vllms_names_and_can_be_left_out(client):
    request = {"model": "tiny", "messages": STORY, "temperature": 0, "max_tokens": 5}
    message = client.chat.completions.create(**request).choices[0].message
    assert message.reasoning == message.reasoning_content != ""
    without = {"extra_body": {"include_reasoning": False}}
    message = client.chat.completions.create(**request, **without).choices[0].message
    assert message.to_dict() == {"role": "assistant", "content": ""}
    response = client.responses.create(model="tiny", input=STORY, temperature=0, max_output_tokens=5, **without)
    assert [item.type for item in response.output] == ["message"]
    assert response.usage.output_tokens_details.reasoning_tokens


def test_stop_strings_apply_to_the_answer_alone(client):
    request = {"model": "tiny", "messages": STORY, "temperature": 2, "seed": 1, "logit_bias": {END_THINK: 7}}
    _, reasoning, _, _ = gist(client.chat.completions.create(**request, extra_body={"guided_choice": ["y"]}).choices[0])
    stop = next(letter for letter in reasoning if letter.isascii() and letter.isalpha())
    request |= {"stop": [stop], "extra_body": {"guided_choice": [f"12{stop}3"]}}
    assert gist(client.chat.completions.create(**request).choices[0]) == ("stop", reasoning, "12", [])
