import random
from dataclasses import replace

import pytest

from kvell.text.calls import GLM, GRANITE, HERMES, LLAMA, MISTRAL, MISTRAL_ARGS, MISTRAL_THINK, RESPONSE
from kvell.text.reply import Expected, ReplyParser
from tests.support.templates import FRAMED
from tests.text.replies import cut_at_random, parse

FORMATS = [HERMES, LLAMA, GRANITE, MISTRAL, MISTRAL_ARGS, GLM]
ARGUMENTS = r'{"a": "} \" </tool_call> \\", "b": [{"c": "鬱"}]}'
CALL = [("call", "f"), ("arguments", ARGUMENTS)]
EMPTY_CALL = [("call", "f"), ("arguments", "{}")]
BARE = '{"name": "f", "arguments": {}}'


def expecting(form, **fields):
    return Expected(calls=form, names=frozenset({"f", "g"}), **fields)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("forced", [False, True])
def test_what_a_format_writes_is_read_back(form, forced):
    text = form.write([{"name": "f", "arguments": ARGUMENTS}, {"name": "g", "arguments": {}}])
    assert parse(expecting(form, forced=forced), list(text)) == ([*CALL, ("call", "g"), ("arguments", "{}")], 2, False)
    assert parse(expecting(form, forced=forced, parallel=False), [text]) == (CALL, 1, False)


@pytest.mark.parametrize("form", FORMATS)
def test_a_forced_call_cut_anywhere_leaks_no_text(form):
    text = form.write([{"name": "f", "arguments": ARGUMENTS}] * 2)
    for end in range(len(text)):
        parts, _, _ = parse(expecting(form, forced=True), [text[:end]], cut_short=True)
        for kind, value in parts:
            assert value == "f" if kind == "call" else kind == "arguments" and ARGUMENTS.startswith(value)


@pytest.mark.parametrize(
    ("form", "text", "parts"),
    [
        (HERMES, 'Wait.\n<tool_call>{"name":"f"}</tool_call>\nOK', [("text", "Wait."), *EMPTY_CALL, ("text", "OK")]),
        (HERMES, f'<tool_call>{{"arguments": {ARGUMENTS}, "name": "f"}}', CALL),
        (HERMES, '<tool_call>{"name": "f", "arguments": "{}"}', EMPTY_CALL),
        (HERMES, '<tool_call>{"name": "f", "arguments": null}', EMPTY_CALL),
        (HERMES, '<tool_call>{"name": "other", "arguments": {}}', [("call", "other"), ("arguments", "{}")]),
        (HERMES, f"```json\n{BARE}\n```", EMPTY_CALL),
        (HERMES, f"```\n{BARE}\n```\n\n```json\n{BARE}\n```\nOK", [*EMPTY_CALL * 2, ("text", "OK")]),
        (HERMES, f"```json\n{BARE}\n```\n```python\npass\n```", [*EMPTY_CALL, ("text", "```python\npass\n```")]),
        (HERMES, f"<tools>\n{BARE}\n{BARE}\n</tools>", EMPTY_CALL * 2),
        (LLAMA, '<|python_tag|>{"type": "function", "name": "f", "parameters": {}}', EMPTY_CALL),
        (GRANITE, '<tool_call>[{"type": "function", "function": {"name": "f", "arguments": {}}}]', EMPTY_CALL),
        (GRANITE, '[{"name": "f", "arguments": {}}]', EMPTY_CALL),
        (MISTRAL, '[TOOL_CALLS] [{"name": "f", "arguments": {}, "id": "123456789"}]', EMPTY_CALL),
        (MISTRAL_ARGS, "[TOOL_CALLS]f[CALL_ID]123456789[ARGS]{}", EMPTY_CALL),
        (GLM, "\nLooking.<|assistant|>f\n{}", [("text", "Looking."), *EMPTY_CALL]),
    ],
)
def test_calls_as_models_vary_them(form, text, parts):
    assert parse(expecting(form), [text])[0] == parts


@pytest.mark.parametrize("form", FORMATS + FRAMED)
@pytest.mark.parametrize(
    "text",
    [
        '{"name": "Ada", "arguments": {}}',
        '{"name": "f", "age": 3}',
        "[1, 2] and a < b \n",
        "f is a tool",
        '```json\n{"name": "Ada", "arguments": {}}\n```',
        '<tools>{"name": "f", "description": "A tool.", "parameters": {}}</tools>',
        f"Like this:\n```json\n{BARE}\n```",
        "Use <tool_call> tags, or [TOOL_CALLS] too <tool",
        '<tool_call>{"name": "\\ud800"}',
    ],
)
def test_what_is_not_a_call_stays_text(form, text):
    assert parse(expecting(form), list(text))[0] == [("text", text)]


@pytest.mark.parametrize(
    ("thinking", "text", "parts"),
    [
        ("maybe", "<think>\nHm, <b>.\n</think>\n\nYes", [("reasoning", "Hm, <b>."), ("text", "Yes")]),
        ("maybe", "<think>\n\n</think>\n\nYes", [("text", "Yes")]),
        ("maybe", " No <think>", [("text", " No <think>")]),
        ("begun", "Hm</think>Yes", [("reasoning", "Hm"), ("text", "Yes")]),
        ("begun", "Hm </thi", [("reasoning", "Hm </thi")]),
        ("never", "<think>a</think>", [("text", "<think>a</think>")]),
    ],
)
def test_reasoning_is_set_apart(thinking, text, parts):
    assert parse(Expected(thinking=thinking), list(text))[0] == parts


@pytest.mark.parametrize("form", [None, GRANITE])
@pytest.mark.parametrize(
    ("fields", "text", "answer"),
    [
        ({"wrapper": RESPONSE}, "<think>hm</think><response>Hi</response>", "Hi"),
        ({"wrapper": RESPONSE}, "<think>hm</think>\n<response>\nHi </resp", "Hi </resp"),
        ({"wrapper": RESPONSE}, "<think>hm</think>Hi <response></response>", "Hi <response></response>"),
        ({"reasoning": MISTRAL_THINK}, "[THINK]hm[/THINK]Hi", "Hi"),
    ],
)
def test_other_families_mark_reasoning_otherwise(form, fields, text, answer):
    parts, _, _ = parse(expecting(form, thinking="maybe", **fields), list(text))
    assert parts == [("reasoning", "hm"), ("text", answer)]


@pytest.mark.parametrize("form", [None, HERMES, GLM])
@pytest.mark.parametrize(("text", "answer"), [("\nHello", "Hello"), ("Hello", "Hello"), ("\n\n Hello", "\n Hello")])
def test_only_the_space_that_the_template_writes_again_is_dropped(form, text, answer):
    assert parse(expecting(form, gap="\n"), list(text))[0] == [("text", answer)]


@pytest.mark.parametrize("form", FORMATS + FRAMED)
def test_odd_names_are_read_back(form):
    names = ["two", "two words", 'two words, "100%" \\']
    text = form.write([{"name": name, "arguments": {}} for name in names])
    parts, _, _ = parse(Expected(calls=form, names=frozenset(names), forced=True), list(text))
    assert [part.text for part in parts[::2]] == names


@pytest.mark.parametrize("pieces", [['<tool_call>{"a": 1}'], ['<tool_call>{"a": 1}', ""]])
def test_it_makes_no_difference_that_the_end_comes_alone(pieces):
    assert parse(expecting(HERMES), pieces, cut_short=True)[0] == []


def test_text_and_arguments_are_not_held_back():
    parser = ReplyParser(expecting(HERMES))
    assert parser.push("Let me") == [("text", "Let me")]
    assert parser.push('<tool_call>{"name": "f", "arguments": {"a": "x') == [("call", "f"), ("arguments", '{"a": "x')]


@pytest.mark.parametrize("form", FORMATS + FRAMED)
def test_cuts_make_no_difference(form):
    rng = random.Random(form.start)
    arguments = {"s": "a <b>\n", "n": None, "o": {"x": [1, "y"]}} if form.notation else ARGUMENTS
    whole = form.write([{"name": "f", "arguments": arguments}])
    schema = {"properties": {"s": {"type": "string"}, "n": {"type": ["string", "null"]}}}
    words = [whole, form.start, form.head % "g", form.end, *form.markers, "<think>", "</think>", '"name"', "null"]
    words += ["```json", "```", "<tools>", "</tools>", *RESPONSE, BARE, "g h"]
    words += ['"arguments": ', '"function": ', *"{}[]\",:;\\ \nf<()='", "\\u00e9"]
    if form.framed:
        words += [
            form.start + form.head % "f",
            form.tail,
            *form.weak_openers,
            *(whole[:end] for end in range(40, 99, 9)),
        ]
        words += [whole[start:] for start in range(20, 99, 9)]
    for _ in range(600):
        text = "".join(word[: rng.choice([999, 999, rng.randrange(40)])] for word in rng.choices(words, k=12))
        expected = replace(
            expecting(form, forced=rng.random() < 0.2, parallel=rng.random() < 0.8),
            thinking=rng.choice(["never", "never", "maybe", "begun"]),
            wrapper=rng.choice([None, RESPONSE]),
            gap=rng.choice(["", "\n"]),
            names=frozenset({"f", "g", "g h"}),
            schemas={"f": schema},
        )
        pieces, cut_short = cut_at_random(rng, text), rng.random() < 0.5
        result = parse(expected, [text], cut_short)
        assert parse(expected, pieces, cut_short) == parse(expected, [text, ""], cut_short) == result, text
        kinds = [None, *(kind for kind, _ in result[0])]
        assert all(kinds[at - 1] == "call" for at, kind in enumerate(kinds) if kind == "arguments"), text


@pytest.mark.parametrize(
    "text", [" " * 20_000, "<tool_call>" * 2_000, '{"function": ' * 2_000, '{"id": "' + "x" * 20_000]
)
def test_long_undecided_text_is_not_read_again(text):
    parser = ReplyParser(expecting(HERMES))
    for character in text:
        parser.push(character)
        assert len(parser._scanner._text) <= len("<tool_call>")
