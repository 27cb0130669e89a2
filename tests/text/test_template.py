import copy
import json
import shutil

import pytest
from transformers import AutoTokenizer

from kvell.errors import RequestError
from kvell.text import ChatTemplate
from tests.support.models import small_model_folder

CHAT = [{"role": "user", "content": "Hi <b>é</b>"}, {"role": "assistant", "content": "Hello "}]
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "<é> & 'x'"}}]
DIALECT = """\
{{ bos_token }}{{ strftime_now('%Y') | length }} {{ mood | default('calm') }} {{ documents is none }}
{% if tools is not none %}
  {{ tools | tojson }}{{ tools[0] | tojson(indent=2) }}
{% endif %}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% generation %}{{ message.role }}: {{ message.content | trim }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}assistant:{% endif %}
"""


def template_in(folder, source):
    (folder / "chat_template.jinja").write_text(source)
    return ChatTemplate(folder)


@pytest.fixture
def as_seen(folder):
    """Messages as a template receives them."""
    template = template_in(folder, "{{ messages | tojson }}")
    return lambda *messages: json.loads(template.render(messages))


@pytest.mark.parametrize(
    "options",
    [
        {"add_generation_prompt": True},
        {"add_generation_prompt": False, "tools": TOOLS, "mood": "bold"},
        {"add_generation_prompt": False, "continue_final_message": True},
    ],
)
def test_rendering_equals_transformers(folder, options):
    template_in(folder, DIALECT)
    for model in (folder, small_model_folder()):
        wanted = AutoTokenizer.from_pretrained(model).apply_chat_template(CHAT, tokenize=False, **options)
        assert ChatTemplate(model).render(CHAT, **options) == wanted


@pytest.mark.parametrize("tools", [None, TOOLS])
def test_a_template_moved_to_its_own_file_on_windows_gives_the_same_prompt(tmp_path, tools):
    path = tmp_path / "tokenizer_config.json"
    shutil.copyfile(small_model_folder() / path.name, path)
    settings = json.loads(path.read_text())
    (tmp_path / "chat_template.jinja").write_text(settings.pop("chat_template"), encoding="utf-8-sig", newline="\r\n")
    path.write_text(json.dumps(settings))
    wanted = ChatTemplate(small_model_folder()).render(CHAT, tools=tools)
    assert ChatTemplate(tmp_path).render(CHAT, tools=tools) == wanted


def test_tools_choose_among_named_templates(folder):
    named = [{"name": "tool_use", "template": "with {{ bos_token }}"}, {"name": "default", "template": "without"}]
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": named, "bos_token": {"content": "<s>"}}))
    template = ChatTemplate(folder)
    assert [template.render(CHAT, tools=tools) for tools in (None, [], TOOLS)] == ["without", "without", "with <s>"]


def test_no_template_fails_on_render(folder):
    template = ChatTemplate(folder)
    with pytest.raises(RequestError, match="no chat template"):
        template.render(CHAT)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{# nothing #}", "empty prompt"),
        ("{% if %}", "Expected an expression"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages[0].content + 1 }}", "concatenate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_failing_template_gives_its_reason(folder, source, reason):
    template = template_in(folder, source)
    with pytest.raises(RequestError, match=reason):
        template.render(CHAT)


def test_text_parts_become_one_string(as_seen):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "{{ two }}"}]
    assert as_seen({"role": "user", "content": parts}) == [{"role": "user", "content": "one\n{{ two }}"}]


def test_developer_is_system_unless_the_template_knows_it(as_seen, folder):
    message = {"role": "developer", "content": "x"}
    assert as_seen(message)[0]["role"] == "system"
    assert template_in(folder, "{{ messages[0].role == 'developer' }}").render([message]) == "True"


@pytest.mark.parametrize(("given", "seen"), [('{"city": "Oslo"}', {"city": "Oslo"}), ("", {}), ('{"ci', '{"ci')])
def test_a_tool_round_has_no_nulls_and_parsed_arguments(as_seen, given, seen):
    def call(arguments):
        return {"id": "1", "type": "function", "function": {"name": "weather", "arguments": arguments}}

    message = {"role": "assistant", "content": None, "refusal": None, "tool_calls": [call(given)]}
    original = copy.deepcopy(message)
    assert as_seen(message) == [{"role": "assistant", "content": "", "tool_calls": [call(seen)]}]
    assert message == original


@pytest.mark.parametrize(
    ("messages", "param"),
    [
        ([], "messages"),
        (["Hi"], "messages[0]"),
        ([{"content": "Hi"}], "messages[0].role"),
        ([{"role": "user", "text": "Hi"}], "messages[0].content"),
        ([{"role": "user", "content": 5}], "messages[0].content"),
        ([{"role": "user", "content": [{"type": "text"}]}], "messages[0].content[0].text"),
        ([{"role": "user", "content": ["Hi", 7]}], "messages[0].content[1]"),
        ([{"role": "assistant", "tool_calls": [{}]}], "messages[0].tool_calls[0]"),
    ],
)
def test_a_malformed_message_is_named(as_seen, messages, param):
    with pytest.raises(RequestError) as caught:
        as_seen(*messages)
    assert caught.value.param == param


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (
            "{% for a in range(9999) %}{% for b in range(9999) %}{{ messages[0].none }}{% endfor %}{% endfor %}",
            "0.05 s",
        ),
        ("{% for a in range(9999) %}{{ 'x' * 99999 }}{% endfor %}", "more than 67108864 characters"),
    ],
)
def test_rendering_has_limits(tmp_path, monkeypatch, source, words):
    monkeypatch.setattr("kvell.text.jinja.MAX_SECONDS", 0.05 if "0.05" in words else 60)
    (tmp_path / "chat_template.jinja").write_text(source)
    with pytest.raises(RequestError, match=words):
        ChatTemplate(tmp_path).render([{"role": "user", "content": "Hi"}])
