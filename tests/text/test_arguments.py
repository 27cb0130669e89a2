"""Calls whose name and arguments stand between markers, as JSON or in a notation of their own."""

import json
import random

import pytest

from kvell.text.calls import DEEPSEEK_V3, GEMMA_4, GLM_4_5, GLM_4_7, KIMI, LFM_2, QWEN_XML
from kvell.text.reply import Expected, ReplyParser
from kvell.text.value_types import type_of
from tests.support.templates import FRAMED
from tests.text.replies import cut_at_random, parse, read

each_format = pytest.mark.parametrize("form", FRAMED, ids=lambda form: form.name)
WORDS = ["a", " ", "\n", '"', "\\", "<", ">", "{", "}", "]", ",", ":", "鬱", "1", "true", "None", "</parameter>a", "<|"]
WORDS += ["'", ")", "=", "\x00", "\u200b"]


def expecting(form, properties=None, **fields):
    return Expected(calls=form, names=frozenset("fg"), schemas={"f": {"properties": properties or {}}}, **fields)


def random_value(rng, depth=0):
    kind = rng.randrange(5 if depth < 3 else 3)
    if kind < 2:
        return "".join(rng.choices(WORDS, k=rng.randrange(6)))
    if kind == 2:
        return rng.choice([0, -17, 2.5, 1e-9, 10**30, True, False, None])
    values = [random_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    return values if kind == 3 else dict(zip(rng.sample(["a", "b c", "x:y", "ids[]", "鬱"], 3), values, strict=False))


@each_format
def test_random_arguments_are_read_back_however_they_are_cut(form):
    rng = random.Random(form.name)
    for _ in range(300):
        arguments = {key: random_value(rng) for key in rng.sample(["a", "a b", "x:y", "ids[]"], rng.randrange(5))}
        expected = expecting(form, {key: {"type": type_of(value)} for key, value in arguments.items()})
        text = "So:" + form.write([{"name": "f", "arguments": arguments}] * 2)
        parts, count, is_open = parse(expected, cut_at_random(rng, text))
        call = [("call", "f"), ("arguments", json.dumps(arguments, ensure_ascii=False))]
        assert (parts, count, is_open) == ([("text", "So:"), *call, *call], 2, False), text


@each_format
@pytest.mark.parametrize("forced", [True, False])
def test_a_call_cut_anywhere_gives_a_start_of_its_arguments(form, forced):
    arguments = {"s": 'a "<b>"\nc', "n": 123, "o": {"x": [True, "y"]}}
    text, whole = form.write([{"name": "f", "arguments": arguments}] * 2), json.dumps(arguments)
    expected = expecting(form, {"s": {"type": "string"}}, forced=forced)
    for end in range(len(form.start), len(text)):
        parts, _, is_open = parse(expected, [text[:end]], cut_short=True)
        for kind, value in parts:
            if kind == "text":  # only as much of the next opener as there was
                assert not forced and form.openers[0].startswith(value)
            else:
                assert value == "f" if kind == "call" else whole.startswith(value)
        assert is_open == (bool(parts) and parts[-1].kind != "text" and parts[-1].text != whole)


@pytest.mark.parametrize("form", [QWEN_XML, GLM_4_7])
@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": "integer"}, " 12 ", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "object"}, '{"a": ', '{"a": '),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": "string", "nullable": True}, "null", None),
        ({"type": ["string", "null"]}, "nullable", "nullable"),
        ({"anyOf": [{"type": "string"}, {"type": "number"}]}, "12", 12),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "1.5", "1.5"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"$ref": "#/properties/text"}, "[1]", "[1]"),
        ({"$ref": "#/properties/a"}, "[1]", [1]),
        ({"type": 5, "anyOf": 7, "$ref": []}, "a", "a"),
        (None, "12", 12),
        (None, '"a"', '"a"'),
    ],
)
def test_a_tagged_value_is_typed_by_its_schema(form, schema, text, value):
    expected = expecting(form, {"a": schema, "text": {"type": "string"}})
    _, (_, arguments) = read(expected, form.write([{"name": "f", "arguments": {"a": text}}]))
    assert repr(arguments) == repr({"a": value})


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (QWEN_XML, "<tool_call><function=f><parameter=a>x</parameter><parameter=b>1</parameter></function>"),
        (QWEN_XML, "<function=f>\n<parameter=a>\nx\n</parameter>\n<parameter=b>\n1\n</parameter>\n</function>"),
        (QWEN_XML, "<tool_call>\n<function=f>\n<parameter=a>\nx\n<parameter=b>\n1\n</function>\n</tool_call>"),
        (QWEN_XML, "<tool_call>\n<function=f>\n<parameter=a>\nx\n</parameter>\n<parameter=b>\n1\n</parameter>\n"),
        (QWEN_XML, '<tool_call>\n{"name": "f", "arguments": {"a": "x", "b": 1}}\n</tool_call>'),
        (GLM_4_5, GLM_4_7.write([{"name": "f", "arguments": {"a": "x", "b": 1}}])),
        (GLM_4_7, GLM_4_5.write([{"name": "f", "arguments": {"a": "x", "b": 1}}])),
        (GEMMA_4, '<|tool_call>call:f{ a: <|"|>x<|"|>, <|"|>b<|"|>: 1, }<tool_call|>'),
        (GEMMA_4, '<|tool_call>call:f{"a": "x", "b": 1}<tool_call|>'),
        (GEMMA_4, "<|tool_call>call:f{a:x,b:1}"),
        (LFM_2, '<|tool_call_start|>[f(a="x",b=1)]<|tool_call_end|>'),
        (LFM_2, "<|tool_call_start|> [\n  f(\n    b=1, a = 'x',\n  ),\n]\n<|tool_call_end|>"),
        (LFM_2, "<|tool_call_start|>f(b=1, a='x')<|tool_call_end|>"),
        (LFM_2, "<|tool_call_start|>[f(b=1, a='x'\n)\n]"),
        (LFM_2, '<|tool_call_start|>[{"name": "f", "arguments": {"a": "x", "b": 1}}]<|tool_call_end|>'),
        (KIMI, '<|tool_call_begin|> f:12 <|tool_call_argument_begin|> {"a": "x", "b": 1} <|tool_call_end|>'),
        (DEEPSEEK_V3, DEEPSEEK_V3.write([{"name": "f", "arguments": {"a": "x", "b": 1}}]).replace("```json", "")),
    ],
)
@pytest.mark.parametrize("before", ["", "So."])
def test_calls_as_models_vary_them(form, text, before):
    wanted = [("text", before)] * bool(before) + [("call", "f"), ("arguments", {"a": "x", "b": 1})]
    assert read(expecting(form), before + text) == wanted


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (r"'a\'\"\n\x41\u00e9\U0001f600\033\0\\'", "a'\"\nAé😀\033\0\\"),
        (r'"\ud83d\ude00\/"', "😀/"),
        (r"'\d\1\/\xz\U99999999'", r"\d\1\/\xz\U99999999"),
        ("'two\nlines'", "two\nlines"),
        ('"""a "b",\nc=\'d\'"""', "a \"b\",\nc='d'"),
        ("'it's'", "it's"),
        ("'print('a', 'b')\nprint('c')'", "print('a', 'b')\nprint('c')"),
        ("'<|tool_call_end|>'", "<|tool_call_end|>"),
        (
            "[True, false, None, null, -1.50, 1_000, 0x1f, .5, 2., +3]",
            [True, False, None, None, -1.5, 1000, 31, 0.5, 2, 3],
        ),
        ("""{'a': (1, ("b",), ()), "c" : {}, 3: [],}""", {"a": [1, ["b"], []], "c": {}, "3": []}),
        ("celsius", "celsius"),
        ("nan", "nan"),
    ],
)
@pytest.mark.parametrize("rest", [{}, {"b": 1}])
def test_pythons_literals_and_jsons(text, value, rest):
    call = f"<|tool_call_start|>[f(a={text}{', b=1' * len(rest)})]<|tool_call_end|>"
    assert read(expecting(LFM_2), call) == [("call", "f"), ("arguments", {"a": value, **rest})]


@pytest.mark.parametrize("spell", [repr, json.dumps, ascii])
def test_random_values_are_read_as_python_or_json_writes_them(spell):
    rng = random.Random(0)
    for _ in range(300):
        first, second = random_value(rng), random_value(rng)
        text = f"<|tool_call_start|>[f(a={spell(first)}, b={spell(second)})]<|tool_call_end|>"
        assert read(expecting(LFM_2), text) == [("call", "f"), ("arguments", {"a": first, "b": second})], text


def test_a_list_of_calls_without_its_marker_must_open_the_reply_and_name_a_tool():
    assert read(expecting(LFM_2), "[f(a=1)]") == [("call", "f"), ("arguments", {"a": 1})]
    for text in ("[h(a=1)]", "f(a=1) is one", "Write [f(a=1)]", "[f](link)"):
        assert read(expecting(LFM_2), text) == [("text", text)]


def test_a_call_without_its_marker_must_name_a_tool():
    text = "Write <function=h>\n</function> there."
    assert read(expecting(QWEN_XML), text) == [("text", text)]


@each_format
def test_later_calls_can_be_dropped_and_text_can_follow(form):
    text = form.write([{"name": name, "arguments": {"a": 1}} for name in "fg"]) + "\nDone."
    assert read(expecting(form, parallel=False), text) == [("call", "f"), ("arguments", {"a": 1}), ("text", "Done.")]


@each_format
@pytest.mark.parametrize("kind", ["string", ["string", "null"]])
def test_a_long_string_is_not_held_back(form, kind):
    text = form.write([{"name": "f", "arguments": {"a": "many words!"}}]).partition("!")[0]
    parts = ReplyParser(expecting(form, {"a": {"type": kind}})).push(text)
    assert parts == [("call", "f"), ("arguments", '{"a": "many words')]


def test_deep_nesting_is_read_without_recursion():
    nested = "[" * 5000 + "]" * 5000
    parts, _, is_open = parse(expecting(GEMMA_4), [f"<|tool_call>call:f{{a:{nested}}}"])
    assert (parts[1].text, is_open) == (f'{{"a": {nested}}}', False)
