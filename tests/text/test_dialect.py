"""The templates here are small stand-ins, each with the markers and the limits of one family's."""

import copy
import random

import pytest

from kvell.errors import RequestError
from kvell.text import ChatTemplate
from kvell.text.calls import MISTRAL_THINK, RESPONSE
from kvell.text.dialect import Dialect
from tests.text.histories import random_history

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


def when(condition, text, otherwise=""):
    return "{% if " + condition + " %}" + text + "{% else %}" + otherwise + "{% endif %}"


def each(text, among="messages"):
    return "{% for m in " + among + " %}" + text + "{% endfor %}"


def calls(before, between, after, arguments="arguments"):
    one = '{"name": "{{ call.function.name }}", "' + arguments + '": {{ call.function.arguments | tojson }}}'
    listed = "{% for call in m.tool_calls %}" + one + when("not loop.last", between) + "{% endfor %}"
    return before + listed + after


TURN = "|{{ m.role }}:{{ m.content }}"
PAST_SYSTEM = "{% set system = messages[0].role == 'system' %}{% set rest = messages[system | int:] %}"
KNOWN_ROLES = refuse("m.role not in ('user', 'assistant', 'tool')")
BY_TURNS = refuse("m.role != ('user' if loop.index is odd else 'assistant')")
MISTRAL_ORDER = (
    PAST_SYSTEM + each(BY_TURNS, "rest if m.role != 'tool' and not m.tool_calls") + each(KNOWN_ROLES, "rest")
)
# Tools stand before the last user turn, and so does the system text if that turn ends the chat.
NEMO = MISTRAL_ORDER + each(
    when("m is sameas(rest | selectattr('role', 'eq', 'user') | list | last)", LISTING)
    + when("system and loop.last and m.role == 'user'", "{{ messages[0].content }}")
    + when("m.tool_calls", calls("[TOOL_CALLS][", ", ", "]"), TURN),
    "rest",
)
MINISTRAL = (
    "{# [THINK] #}"
    + MISTRAL_ORDER
    + LISTING
    + turns(
        refuse("m.role == 'assistant' and not m.content and not m.tool_calls")
        + "{% for call in m.tool_calls %}[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments }}"
        + "{% endfor %}"
    )
)
MIXTRAL = PAST_SYSTEM + each(
    BY_TURNS
    + when("system and loop.first", "{{ messages[0].content }}")
    + when("m.role == 'user'", "[INST] {{ m.content }} [/INST]", " {{ m.content }}</s>"),
    "rest",
)
HERMES_3 = (
    "{% for tool in tools or [] %}({{ tool.function.name + ':' + tool.function.description }}"
    + "{% for name, schema in tool.function.parameters.properties.items() %} {{ name + ':' + schema.type }}{% endfor %}"
    + "){% endfor %}"
    + each(when("m.tool_calls", calls("|assistant:<tool_call>\n", "<tool_call>\n", ""), TURN))
)
# With tools, it takes the first message after the system's for a user's.
LLAMA_3 = (
    "{# <|start_header_id|> ipython #}"
    + PAST_SYSTEM
    + when("system", "{{ messages[0].content }}")
    + when("tools", refuse("not rest") + LISTING + "|user:{{ rest[0].content }}")
    + each(
        when("m.tool_calls", refuse("m.tool_calls | length > 1") + calls("|assistant:", "", "", "parameters"), TURN),
        "rest[1 if tools else 0:]",
    )
)
# It wants a real question, passes over roles that it does not know, and walks through arguments.
QWEN_3_5 = (
    "{# <tool_call> #}"
    + LISTING
    + "{% set found = namespace(question=false) %}"
    + each(
        when("'<tool_response>' not in m.content", "{% set found.question = true %}"), "messages if m.role == 'user'"
    )
    + refuse("not found.question")
    + each(
        refuse("m.role == 'system' and not loop.first")
        + TURN
        + "{% for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments | dictsort }}{% endfor %}",
        "messages if m.role in ('system', 'user', 'assistant', 'tool')",
    )
)
GLM_4 = (
    "{# [gMASK] #}"
    + LISTING
    + each(
        "<|{{ m.role }}|>{{ m.metadata }}\n{{ m.content }}",
        "messages if m.role in ('system', 'user', 'assistant', 'observation')",
    )
    + when("add_generation_prompt", "<|assistant|>")
)
FAMILIES = {
    "nemo": NEMO,
    "ministral": MINISTRAL,
    "mixtral": MIXTRAL,
    "hermes": HERMES_3,
    "llama": LLAMA_3,
    "qwen": QWEN_3_5,
    "glm": GLM_4,
}
SYSTEM, ANSWER, USER = ({"role": role, "content": role[0].upper()} for role in ("system", "assistant", "user"))
ONE_ROUND = [ROUND[0], {**ROUND[1], "tool_calls": CALLS[:1]}, ROUND[2]]
CALL_A = '{"name": "weather", "arguments": {"city": "A"}}'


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


@pytest.mark.parametrize("family", FAMILIES)
def test_any_history_reaches_the_prompt(dialect, family):
    rng, template = random.Random(family), dialect(FAMILIES[family])
    for _ in range(250):
        messages, options, words = random_history(rng)
        given = copy.deepcopy((messages, options))
        prompt = template.render(messages, **options)
        assert [word for word in words if word not in prompt] == [], (messages, prompt)
        assert "kvell" not in prompt
        assert (messages, options) == given


@pytest.mark.parametrize("family", FAMILIES)
def test_a_conversation_is_rendered_a_bounded_number_of_times(dialect, family, monkeypatch):
    template, rendered, render = dialect(FAMILIES[family]), [], ChatTemplate.render
    monkeypatch.setattr(ChatTemplate, "render", lambda *given, **named: rendered.append(1) or render(*given, **named))
    template.render([ROUND[2], SYSTEM, *ROUND, USER, USER, ANSWER, ROUND[1]] * 10, tools=TOOLS)
    assert len(rendered) <= 8


@pytest.mark.parametrize("after", [USER, SYSTEM])
def test_mistral_takes_text_after_a_result(dialect, after):
    nemo = dialect(NEMO)
    prompt = nemo.render([*ONE_ROUND, after], tools=TOOLS)
    assert prompt == f"(weather)|user:Q[TOOL_CALLS][{CALL_A}]|tool:hot\n\n{after['content']}"
    assert nemo.render([USER, USER, ANSWER, ANSWER, USER]) == "|user:U\n\nU|assistant:A\n\nA|user:U"


def test_a_repaired_turn_stays_as_it_was_in_later_prompts(dialect):
    ministral, first = dialect(MINISTRAL), [SYSTEM, *ROUND, USER]
    later = ministral.render([*first, *ROUND[1:], USER, ANSWER, USER], tools=TOOLS)
    assert later.startswith(ministral.render(first, tools=TOOLS))


def test_mistral_keeps_the_system_text_whatever_turn_is_last(dialect):
    opened = [SYSTEM, USER, {"role": "assistant", "content": "{"}]
    assert dialect(NEMO).render(opened, continue_final_message=True) == "|user:S\n\nU|assistant:{"
    assert dialect(NEMO).render([SYSTEM]) == "|user:S"
    assert dialect(MIXTRAL).render([SYSTEM]) == "[INST] S [/INST]"


@pytest.mark.parametrize(
    ("source", "turn"),
    [
        (NEMO, f"|user:QLet me \\1 look.[TOOL_CALLS][{CALL_A}]"),
        (HERMES_3, f"|user:Q|assistant:Let me \\1 look.\n<tool_call>\n{CALL_A}"),
        (LLAMA_3, "|user:Q|assistant:Let me \\1 look.\n" + CALL_A.replace("arguments", "parameters")),
    ],
    ids=["nemo", "hermes", "llama"],
)
def test_text_beside_a_call_stands_before_it(dialect, source, turn):
    question, call, result = ONE_ROUND
    messages = [question, {**call, "content": "Let me \\1 look."}, result, ANSWER, USER]
    assert dialect(source).render(messages) == f"{turn}|tool:hot|assistant:A|user:U"


def test_a_tool_that_the_template_fails_on_is_made_simpler(dialect):
    def rendered(**function):
        return dialect(HERMES_3).render([USER], tools=[{"type": "function", "function": {"name": "f", **function}}])

    assert rendered(parameters={"properties": {"a": {"type": "string"}}}) == "(f: a:string)|user:U"
    assert rendered(parameters={}, description="Does.") == "(f:Does.)|user:U"
    as_text = 'Its arguments follow this JSON schema: {"properties": {"a": true}}'
    assert rendered(parameters={"properties": {"a": True}}) == f"(f:{as_text})|user:U"


def test_a_template_that_takes_nothing_gives_its_own_reason(dialect):
    with pytest.raises(RequestError, match="failed: no"):
        dialect(refuse("effort == 'odd'") + turns()).render([USER], tools=TOOLS, effort="odd")


@pytest.mark.parametrize("failure", [OSError("Too many open files"), MemoryError()], ids=["files", "memory"])
def test_a_passing_failure_is_not_taken_for_the_templates_answer(dialect, monkeypatch, failure):
    source, failures = "{{ strftime_now('') }}" + NEMO, []

    def flaky(_format):
        if failures:
            raise failures.pop()
        return ""

    monkeypatch.setattr("kvell.text.jinja._format_now", flaky)
    template = dialect(source)
    for use in (lambda: dialect(source), lambda: template.render([SYSTEM, USER])):
        failures.append(failure)
        with pytest.raises(type(failure)):
            use()
    assert template.render([SYSTEM, USER]) == "S|user:U"


def test_the_space_that_a_template_puts_before_an_answer_is_learnt(dialect):
    assert [dialect(source).gap for source in (GLM_4, MIXTRAL, NEMO)] == ["\n", " ", ""]


def test_granite_has_its_own_switch_and_a_wrapper(dialect):
    granite = dialect(when("thinking", "Use <think></think> and <response></response>.") + turns())
    assert granite.render([USER], enable_thinking=True).startswith("Use")
    assert granite.render([USER], enable_thinking=True, thinking=False) == granite.render([USER]) == "|user:U"
    assert (granite.wrapper, dialect(turns()).wrapper) == (RESPONSE, None)


def test_mistral_has_its_own_block_for_reasoning(dialect):
    ministral = dialect(MINISTRAL)
    assert (ministral.reasoning, ministral.thinking("[/INST]")) == (MISTRAL_THINK, "maybe")
    prompt = ministral.render([USER, {**ANSWER, "reasoning_content": "Hm"}, USER])
    assert prompt == "|user:U|assistant:[THINK]Hm[/THINK]A|user:U"
