"""JSON schemas as generators write them, in tools and as the answer's."""

import enum
import itertools
import json
import pathlib
import random
import sys
from contextlib import suppress
from typing import Annotated, Generic, Literal, TypeVar

import pytest
from pydantic import BaseModel, Field, JsonValue, create_model

from kvell.errors import RequestError
from kvell.server.constraints import Constraint
from kvell.server.json_schema import Rigour, repaired
from tests.server.grammars import Compiler

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
Element = TypeVar("Element")


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(9, ge=0, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]


class Page(BaseModel, Generic[Element]):
    items: list[Element] = Field(min_length=1, max_length=3)
    next: "Page[Element] | None" = None


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


def holding(schema, **more):
    return {"type": "object", "properties": {"v": schema}, "required": ["v"], **more}


def tool(parameters, name="f", **more):
    return {"function": {"name": name, "parameters": parameters, **more}}


def both_ways(schema, strict):
    """Whether a value is taken as a tool's arguments, and as an answer. Each is compiled once."""
    call = Compiler().reply([tool(schema, strict=strict)])
    answer = Compiler().answer(Constraint("shape", "json", schema, strict))
    assert len(call.tries) == len(answer.tries) == 1
    return lambda value: {call.takes_call(value), answer.takes(json.dumps(value))}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "kind",
    [
        Page[Cat],
        Annotated[Cat | Dog, Field(discriminator="kind")],
        Annotated[int, Field(ge=-(2**63), le=2**63 - 1)],
        Annotated[float, Field(ge=5e-324, le=sys.float_info.max)],
        dict[Colour, Cat],
        tuple[Cat, Colour | None],
        pathlib.Path,
        JsonValue,
    ],
)
def test_pydantic_accepts_what_its_schema_lets_through(kind, strict):
    model = create_model("Model", v=(kind, ...), __config__={"extra": "forbid"})
    schema = model.model_json_schema()
    answer = Compiler().answer(Constraint("shape", "json", schema, strict))
    call = Compiler().reply([tool(schema, strict=strict)])
    assert len(answer.tries) == len(call.tries) == 1
    for seed in range(3):
        model.model_validate_json(answer.sample(seed))
        model.model_validate(json.loads(call.sample(seed).split("\n")[1])["arguments"])


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (holding({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}), -(10**18), 2**63),
        (holding({"type": "number", "minimum": -sys.float_info.max, "maximum": sys.float_info.max}), 6e23, "1"),
        (holding({"type": "number", "minimum": -3.4028234663852886e38, "maximum": 3.4028234663852886e38}), 0.5, 10**39),
        (holding({"type": "number", "minimum": 0, "exclusiveMinimum": True}), 1, 0),
        (holding({"type": "object", "properties": {"a": STRING}, "required": None}), {}, {"a": 1}),
        (holding({"type": "object", "properties": {"a": STRING}, "required": ["b"]}), {"b": 1}, {"a": ""}),
        (holding({"$ref": "#/$defs/Page[Item]"}, **{"$defs": {"Page[Item]": STRING}}), "a", 1),
        (holding({"$ref": "#/definitions/a%20b~1c"}, definitions={"a b/c": STRING}), "a", 1),
        (holding({"type": "array", "items": [STRING, {"$ref": "#/properties/v/items/0"}]}), ["a", "b"], ["a", 1]),
        (holding({"type": "array", "items": {"$ref": "#"}}), [{"v": []}], [{}]),
        (holding({"$id": "List", "type": "array", "items": {"$ref": "List"}}), [[], [[]]], [1]),
        (holding({"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER}), {"a": 1}, {"a": ""}),
        (holding({"type": "object", "propertyNames": {"pattern": "^a"}}), {"ab": 1}, {"b": 1}),
        (holding({"anyOf": [{"not": {}}, STRING]}), "a", 1),
        (holding({"type": "object", "properties": {"never": {"not": {}}, "a": STRING}}), {"a": ""}, {"never": 1}),
        (holding({"type": "string", "format": "cuid2", "pattern": "^[0-9a-z]+$"}), "a1", "A"),
        (holding({"type": "string", "nullable": True}), None, 1),
        (holding({"type": "array", "uniqueItems": False, "maxItems": 2**53, "items": INTEGER}), [1, 1], [""]),
        (holding({"type": "object", "properties": {"pattern": {"const": {"not": "(?=a)"}}}}), {}, {"pattern": {}}),
    ],
)
def test_what_zod_and_mcp_servers_write_is_enforced(schema, good, bad, strict):
    takes = both_ways(schema, strict)
    assert (takes({"v": good}), takes({"v": bad})) == ({True}, {False})


@pytest.mark.parametrize(
    ("schema", "good", "bad", "fault"),
    [
        ({"type": "array", "items": INTEGER, "uniqueItems": True}, [1], [""], "uniqueItems"),
        ({"type": "string", "pattern": "^(?!-)[a-z]+$", "maxLength": 2}, "a", "abc", "pattern"),
        ({"type": "integer", "not": {"const": 1}}, 2, "", "not"),
        ({"type": "integer", "if": {"minimum": 1}, "then": {"maximum": 5}}, 2, "", "then"),
    ],
)
def test_a_keyword_that_cannot_be_enforced_fails_only_a_strict_schema(schema, good, bad, fault):
    takes = both_ways(holding(schema), strict=False)
    assert (takes({"v": good}), takes({"v": bad})) == ({True}, {False})
    with pytest.raises(RequestError, match=f"{fault}.*cannot be enforced"):
        Compiler().answer(Constraint("shape", "json", holding(schema), True))
    with pytest.raises(RequestError, match=rf"tools\[0\].*{fault}"):
        Compiler().reply([tool(holding(schema), strict=True)])


def test_what_does_not_compile_is_loosened_in_a_few_tries():
    broken, strict = holding({"type": "string", "pattern": "("}), holding({"type": "string", "pattern": "^a$"})
    call = Compiler().reply([tool(strict, "g", strict=True), *(tool(broken, f"f{number}") for number in range(20))])
    answer = Compiler().answer(Constraint("shape", "json", broken, False))
    assert (len(call.tries), len(answer.tries)) == (2, 2)
    assert [call.takes_call({"v": value}, "f7") for value in ("b", 1)] == [True, False]
    assert [call.takes_call({"v": value}, "g") for value in ("a", "b")] == [True, False]
    assert [answer.takes(json.dumps({"v": value})) for value in ("b", 1)] == [True, False]


@pytest.mark.parametrize("schema", [{"type": "strng"}, {"$ref": "#/missing"}, {"enum": []}, "string", {"anyOf": 1}])
def test_a_malformed_argument_takes_any_value(schema):
    call = Compiler().reply([tool(holding(schema))])
    assert (call.takes_call({"v": [1]}), call.takes_call({})) == (True, False)


def test_the_strict_tool_at_fault_is_found_by_halving():
    tools = [
        tool(holding({"pattern": "(" if number == 41 else "a"}), f"f{number}", strict=True) for number in range(64)
    ]
    compiler = Compiler()
    with pytest.raises(RequestError) as refusal:
        compiler.reply(tools, "auto")
    assert (refusal.value.param, len(compiler.tries)) == ("tools[41]", 3 + 6 + 1)


def test_an_answer_beside_tools_is_compiled_once_and_blamed_for_its_own_fault():
    tools = [tool(holding(STRING))]
    assert len(Compiler().reply(tools, "auto", Constraint("shape", "json", holding(INTEGER))).tries) == 1
    with pytest.raises(RequestError) as refusal:
        Compiler().reply(tools, "auto", Constraint("shape", "regex", "("))
    assert refusal.value.param == "shape"


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_arguments_come_in_any_order_once_each(strict, nested):
    schema = {"type": "object", "properties": dict.fromkeys("abc", INTEGER), "required": ["c"]}
    if nested:
        items = {"anyOf": [{"$ref": "#/$defs/edit"}, {"type": "null"}]}
        schema = holding({"type": "array", "items": items}, **{"$defs": {"edit": schema}})
    call = Compiler().reply([tool(schema, strict=strict)])
    for keys in (keys for count in range(4) for keys in itertools.product("abcd", repeat=count)):
        text = "{" + ", ".join(f'"{key}": 1' for key in keys) + "}"
        valid = "c" in keys and "d" not in keys and len(set(keys)) == len(keys)
        assert call.takes_call(f'{{"v": [null, {text}]}}' if nested else text) == valid, text


def test_other_arguments_are_taken_only_if_the_tool_says_so():
    assert not Compiler().reply([tool({})]).takes_call({"a": 1})
    call = Compiler().reply([tool(holding(INTEGER, additionalProperties=STRING))])
    assert call.takes_call({"a": "", "v": 1, "vv": ""})
    assert not any(map(call.takes_call, [{"a": ""}, {"v": ""}, {"v": 1, "a": 1}, '{"v": 1, "v": ""}']))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("count", [510, 1500])
def test_many_optional_keys_work(count, strict):
    listed = {f"p{number}": {"type": "integer", "maximum": number % 500} for number in range(count)}
    takes = both_ways({"type": "object", "properties": listed, "required": ["p300"]}, strict)
    assert takes({"p0": 0, "p1": 1, "p300": 300, "p509": 9}) == {True}
    assert takes({"p509": 9}) == takes({"p300": 0, "p509": 10}) == {False}


def test_a_grammar_grows_as_its_schema_does():
    def size(count):
        listed = {f"p{number}": {"$ref": "#/$defs/shared"} for number in range(count)}
        schema = {"properties": listed, "$defs": {"shared": {"properties": dict.fromkeys(listed, STRING)}}}
        return len(Compiler().reply([tool(schema)]).tries[0]["grammar"])

    assert size(60) < 2.1 * size(30)


def test_no_depth_is_too_much_to_repair_or_refuse():
    nested, chain = STRING, {f"d{number}": {"$ref": f"#/$defs/d{number + 1}"} for number in range(20_000)}
    for _ in range(20_000):
        nested = {"items": nested}
    with pytest.raises(RequestError, match="nested more than 100 deep"):
        repaired(nested, Rigour.LENIENT, "shape")
    chained = repaired({"$ref": "#/$defs/d0", "$defs": chain | {"d20000": STRING}}, Rigour.STRICT, "shape")
    assert len(chained["$defs"]) == 20_001
    assert Compiler().reply([tool(holding(nested))]).takes_call({"v": 1})


def test_no_schema_fails_a_tool_that_is_not_strict():
    rng = random.Random(0)
    keywords = "type properties required additionalProperties items prefixItems anyOf oneOf allOf $ref $defs enum const"
    keywords += (
        " not pattern patternProperties propertyNames format minItems maxItems minimum exclusiveMaximum nullable"
    )
    plain = [None, True, False, 0, 2, -1, 1e300, "", "a", "(", "object", "array", "#", "#/properties/v", [], {}, ["a"]]

    def value(depth):
        if not depth or rng.random() < 0.4:
            return rng.choice(plain)
        if rng.random() < 0.2:
            return [value(depth - 1) for _ in range(2)]
        return {key: value(depth - 1) for key in rng.sample([*keywords.split(), "a"], 3)}

    for _ in range(400):
        schema = rng.choice([holding(value(3)), {"properties": value(2), rng.choice(keywords.split()): value(2)}])
        schema = json.loads(json.dumps(schema))
        assert len(Compiler().reply([tool(schema)]).tries) <= 3
        with suppress(RequestError):
            Compiler().reply([tool(schema, strict=True)])
        with suppress(RequestError):
            Compiler().answer(Constraint("shape", "json", schema, rng.random() < 0.5))


def test_only_the_allowed_tools_can_be_called_though_all_are_shown():
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [{"function": {"name": "g"}}]}}
    reply = Compiler().reply([tool({}, "f"), tool({}, "g")], choice)
    assert [reply.takes("No call."), reply.takes_call({}, "g"), reply.takes_call({}, "f")] == [True, True, False]
