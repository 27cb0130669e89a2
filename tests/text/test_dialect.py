"""The templates here are small stand-ins, each with the markers and the limits of one family's."""

import pytest

from kvell.text import ChatTemplate
from kvell.text.dialect import Dialect

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {}}}]
CALLS = [{"id": f"call_{city}", "function": {"name": "weather", "arguments": f'{{"city": "{city}"}}'}} for city in "AB"]
ROUND = [
    {"role": "user", "content": "Q"},
    {"role": "assistant", "content": None, "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "call_A", "content": "hot"},
    {"role": "tool", "tool_call_id": "call_B", "content": "cold"},
]
LISTING = "{% for tool in tools or [] %}({{ tool.function.name }}){% endfor %}"
EACH_CALL = "{% for call in m.tool_calls %}{{ call.function.name }}={{ call.function.arguments.city }};{% endfor %}"


def turns(extra=""):
    return "{% for m in messages %}|{{ m.role }}:{{ m.content }}" + extra + "{% endfor %}"


def refuse(condition):
    return "{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}"


@pytest.fixture
def dialect(tmp_path):
    def of(source):
        (tmp_path / "chat_template.jinja").write_text(source)
        return Dialect(ChatTemplate(tmp_path))

    return of


def test_a_template_that_knows_tools_gets_the_conversation_as_it_is(dialect):
    qwen = dialect("{# <tool_call> #}" + LISTING + turns(EACH_CALL))
    assert qwen.calls.name == "hermes"
    assert qwen.render(ROUND, tools=TOOLS) == "(weather)|user:Q|assistant:weather=A;weather=B;|tool:hot|tool:cold"


def test_llama_gets_one_call_a_turn(dialect):
    limit = refuse("m.tool_calls and m.tool_calls | length > 1")
    llama = dialect("{# <|start_header_id|> ipython #}" + LISTING + turns(limit + EACH_CALL))
    assert llama.calls.name == "llama"
    assert llama.render(ROUND) == "|user:Q|assistant:weather=A;|tool:hot|assistant:weather=B;|tool:cold"


def test_mistral_gets_short_ids_that_still_match(dialect):
    limit = refuse("m.role == 'tool' and m.tool_call_id | length != 9")
    ids = "{% for call in m.tool_calls %} {{ call.id }} {% endfor %} {{ m.tool_call_id }} "
    mistral = dialect("{# [TOOL_CALLS] [ #}" + LISTING + turns(limit + EACH_CALL + ids))
    first, second, *results = (word for word in mistral.render(ROUND).split() if word.isalnum())
    assert (mistral.calls.start, len(first), results) == ("[TOOL_CALLS] [", 9, [first, second])


def test_granite_gets_calls_as_it_writes_them(dialect):
    text = dialect("{# <|tool_call|> #}" + LISTING + turns()).render(ROUND, tools=TOOLS)
    calls = ", ".join(f'{{"name": "weather", "arguments": {{"city": "{city}"}}}}' for city in "AB")
    assert text == f"(weather)|user:Q|assistant:<|tool_call|>[{calls}]|tool:hot|tool:cold"


def test_glm_gets_metadata_and_observations(dialect):
    tail = '|user:Q|assistant:{"city": "A"}weather|assistant:{"city": "B"}weather|observation:hot|observation:cold'
    newer = dialect("{# [gMASK] #}" + LISTING + turns("{{ m.metadata }}"))
    assert newer.render(ROUND, tools=TOOLS) == "(weather)" + tail
    older = dialect("{# [gMASK] #}" + turns("{{ m.metadata }}" + LISTING.replace("in tools", "in m.tools")))
    assert older.render(ROUND, tools=TOOLS) == "|system:(weather)" + tail


@pytest.mark.parametrize("source", [turns(), "{# <tool_call><function= #}" + LISTING + turns(EACH_CALL)])
def test_other_templates_are_told_of_tools_in_the_system_prompt(dialect, source):
    _, system, user, calls, results = dialect(source).render(ROUND, tools=TOOLS).split("|")
    assert system.startswith("system:")
    assert '"name": "weather"' in system
    assert (user, calls.count("<tool_call>")) == ("user:Q", 2)
    assert results == "user:<tool_response>\nhot\n</tool_response>\n<tool_response>\ncold\n</tool_response>"


def test_system_text_that_a_template_refuses_joins_a_user_turn(dialect):
    roles = ["system", "user", "assistant", "system", "user", "system"]
    messages = [{"role": role, "content": str(number)} for number, role in enumerate(roles)]
    only_first = dialect(turns(refuse("m.role == 'system' and not loop.first")))
    assert only_first.render(messages) == "|system:0|user:1|assistant:2|user:3\n\n4\n\n5"
    assert dialect(turns(refuse("m.role == 'system'"))).render(messages[:2]) == "|user:0\n\n1"


def test_system_text_that_a_template_would_lose_is_kept(dialect):
    system = {"role": "system", "content": "S"}
    others = turns(EACH_CALL).replace("in messages", "in messages if m.role != 'system'")
    last_system = "{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | list | last }}"
    later = [system, ROUND[0], {"role": "assistant", "content": "A"}, {**system, "content": "T"}, ROUND[0]]
    assert dialect(last_system + others).render(later) == "S|user:Q|assistant:A|user:T\n\nQ"
    only_before_a_user = "{% if messages[-1].role == 'user' %}" + last_system + "{% endif %}"
    mistral = dialect("{# [TOOL_CALLS] #}" + LISTING + only_before_a_user + others)
    assert mistral.render([system, ROUND[0]]) == "S|user:Q"
    assert mistral.render([system, *ROUND]).startswith("|user:S\n\nQ|")


def test_the_prompt_tells_whether_reasoning_can_follow(dialect):
    thinker = dialect("{# </think> #}" + turns())
    prompts = ["assistant\n", "<think>\n", "<think>\n\n</think>\n\n"]
    assert [thinker.thinking(prompt) for prompt in prompts] == ["maybe", "begun", "never"]
    assert dialect(turns()).thinking("<think>") == "never"
