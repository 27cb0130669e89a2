"""Schemas enforced on arguments that are not JSON. llguidance's own rules for JSON are the reference."""

import json
import random

import pytest

from kvell.errors import RequestError
from kvell.text.calls import GEMMA_4, GLM_4_5, GLM_4_7, LFM_2, QWEN_XML
from kvell.text.reply import Expected, ReplyParser
from tests.server.grammars import Compiler

pytestmark = pytest.mark.parametrize(
    ("form", "kind"),
    [
        (QWEN_XML, "added"),
        (GLM_4_5, "text"),
        (GLM_4_7, "added"),
        (GEMMA_4, "special"),
        (GEMMA_4, "text"),
        (LFM_2, "special"),
        (LFM_2, "text"),
    ],
    ids=lambda given: getattr(given, "name", given),
)

STRING, SMALL = {"type": "string"}, {"type": "integer", "minimum": 1, "maximum": 20}
POINT = {"type": "object", "properties": {"x": SMALL, "y": {"enum": ["u", None]}}, "required": ["x"]}
TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2}}}
CASES = [  # a schema, values that meet it, and values that do not
    (STRING, ["", "a\n", '\n"<b>" \\ 鬱'], []),
    ({**STRING, "minLength": 2, "maxLength": 3}, ["ab", "鬱\n鬱"], ["a", "abcd"]),
    ({**STRING, "pattern": r"^\d{2}/[\w-]$"}, ["12/a", "12/-"], ["12/ab", "\u0661\u0662/a", "12/é"]),
    ({**STRING, "pattern": "ab|c", "maxLength": 5}, ["xaby", "c"], ["ba"]),
    ({**STRING, "format": "date-time"}, ["2024-02-29T23:59:00.5+01:00"], ["2023-02-29T00:00:00Z"]),
    ({**STRING, "format": "duration"}, ["P1Y2MT3H", "P2W"], ["P"]),
    ({**STRING, "format": "email"}, ["a.b@c.de"], ["a"]),
    ({**STRING, "format": "ipv4"}, ["10.0.0.255"], ["10.0.0.256"]),
    ({**STRING, "format": "ipv6"}, ["::1", "fe80::a:1"], ["1:2"]),
    ({**STRING, "format": "uuid"}, ["123e4567-e89b-12d3-a456-426614174000"], ["123"]),
    ({**STRING, "pattern": "^[a'\"\\\\]+$", "maxLength": 3}, ["'\"\\", "a'"], ["''''", "b"]),
    (SMALL, [1, 20], [0, 21, 1.5, "a"]),
    ({"type": "boolean"}, [True, False], [1, None]),
    ({"enum": ["a", "ab", 1, True, None, [1]]}, ["a", "ab", 1, True, None, [1]], ["b", 2, False]),
    ({"type": "string", "enum": ["a", 1]}, ["a"], [1]),
    ({"anyOf": [{**STRING, "minLength": 9}, {"type": "null"}]}, [None, "nullified"], ["short"]),
    ({"anyOf": [STRING, SMALL, POINT]}, ["a", 5, {"x": 1}], [21, {"x": 0}]),
    ({"type": "array", "items": POINT, "minItems": 1, "maxItems": 2}, [[{"y": "u", "x": 2}]], [[], [{"y": "u"}]]),
    ({"type": "object", "additionalProperties": SMALL}, [{}, {"k": 1, "l": 2}], [{"k": 0}]),
    ({"allOf": [STRING, {"maxLength": 2}, {"minLength": 2}]}, ["ab"], ["a", "abc"]),
    ({"$ref": "#/$defs/tree"}, [{"kids": [{}, {"kids": []}]}], [{"kids": [1]}]),
]


def tools_of(parameters, strict=True):
    return [{"type": "function", "function": {"name": "f", "parameters": parameters, "strict": strict}}]


def parameters_of(schema):
    return {"properties": {"a": schema, "b": SMALL}, "required": ["a"], "$defs": {"tree": TREE}}


def arguments_in(text, form, parameters):
    parser = ReplyParser(Expected(calls=form, forced=True, schemas={"f": parameters}))
    _, arguments = parser.push(text, last=True)
    assert not parser.call_is_open
    return json.loads(arguments.text)


def sample(compiler, form, seed):
    """A random call. Free text seldom closes by chance, so at times it is closed where that is allowed."""
    rng, notation = random.Random(seed), form.notation
    if form is LFM_2:
        return compiler.sample(seed, lambda: rng.choice([*"'\")", *[""] * 6]))
    closer = notation.quote if form is GEMMA_4 else notation.padding + notation.after_value
    return compiler.sample(seed, lambda: closer if rng.random() < 0.3 else "")


@pytest.mark.parametrize(("schema", "good", "bad"), CASES, ids=range(len(CASES)))
def test_a_value_is_allowed_if_it_meets_its_schema(form, kind, schema, good, bad):
    parameters = parameters_of(schema)
    compiler = Compiler(form, kind).reply(tools_of(parameters))
    assert [value for value in good + bad if compiler.takes_call({"b": 1, "a": value})] == good
    texts = [sample(compiler, form, seed) for seed in range(6)]
    reference = Compiler(kind="text").reply(tools_of(parameters))
    for text in texts:
        arguments = arguments_in(text, form, parameters)
        assert reference.takes_call(json.dumps(arguments, ensure_ascii=False).replace("\x7f", "a")), text


def test_keys_come_once_in_any_order(form, kind):
    compiler = Compiler(form, kind).reply(tools_of(parameters_of(SMALL)))
    assert [compiler.takes_call(dict.fromkeys(keys, 1)) for keys in ("a", "ab", "ba", "b", "ac", "")] == [
        *[True] * 3,
        *[False] * 3,
    ]
    assert not compiler.takes(form.write([{"name": "f", "arguments": {"a": 1, "Z": 1}}]).replace("Z", "a"))
    assert Compiler(form, kind).reply(tools_of({})).takes_call({})


def test_keys_and_values_that_no_schema_describes(form, kind):
    compiler = Compiler(form, kind).reply(tools_of({"properties": {"a": SMALL}, "additionalProperties": True}))
    assert compiler.takes_call({"ab": "x", "a": 1, "c": [{"d": None}, 2.5]})
    assert not compiler.takes_call({"a": "x"})


def test_the_arguments_may_be_one_of_several_shapes(form, kind):
    shapes = {"properties": {"a": SMALL, "b": SMALL}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]}
    compiler = Compiler(form, kind).reply(tools_of(shapes))
    assert [compiler.takes_call(dict.fromkeys(keys, 1)) for keys in ("a", "b", "")] == [True, True, False]


def test_pythons_words_are_allowed_too(form, kind):
    compiler = Compiler(form, kind).reply(tools_of(parameters_of({"type": ["boolean", "null"]})))
    for value, word in ((True, "True"), (None, "None")):
        assert compiler.takes(form.write([{"name": "f", "arguments": {"a": value}}]).replace(json.dumps(value), word))


def test_a_string_cannot_hold_its_own_end(form, kind):
    if form is LFM_2:
        compiler = Compiler(form, kind).reply(tools_of(parameters_of(STRING)))
        values = {"'x'y'": False, '"x"y"': False, r"'x\'y'": True, '"x\'y"': True, "'x\ny'": True}
        assert {text: compiler.takes(f"{form.start}f(a={text}){form.end}") for text in values} == values
        return
    closer = form.notation.quote if form is GEMMA_4 else form.notation.after_value
    assert not Compiler(form, kind).reply(tools_of(parameters_of(STRING))).takes_call({"a": f"x{closer}y"})


@pytest.mark.parametrize(
    "parameters", [{"minProperties": 1}, parameters_of({"oneOf": [STRING, SMALL]}) | {"required": []}]
)
def test_what_cannot_be_enforced_is_refused_only_if_strict(form, kind, parameters):
    with pytest.raises(RequestError, match=r"tools\[0\] has \w+, which cannot be enforced in this model's format"):
        Compiler(form, kind).reply(tools_of(parameters))
    assert Compiler(form, kind).reply(tools_of(parameters, strict=False)).takes_call({})


def test_a_schema_that_only_refers_to_itself_is_refused(form, kind):
    endless = {"properties": {"a": {"anyOf": [{"$ref": "#/properties/a"}, STRING]}}}
    with pytest.raises(RequestError, match="too large"):
        Compiler(form, kind).reply(tools_of(endless))


@pytest.mark.parametrize(
    ("syntax", "definition", "good", "bad"),
    [
        ("regex", r'say "\w+"\n.+', 'say "hi"\nthere', 'say \\"hi\\"\\nthere'),
        ("lark", 'start: "(" start ")" | "\\n"', "((\n))", "((\n)"),
    ],
)
def test_a_custom_tools_input_is_written_as_any_string_is(form, kind, syntax, definition, good, bad):
    shape = {"type": "grammar", "syntax": syntax, "definition": definition}
    compiler = Compiler(form, kind).reply([{"type": "custom", "custom": {"name": "f", "format": shape}}])
    assert [compiler.takes_call({"input": text}) for text in (good, bad)] == [True, False]
