"""Lark rules for a repaired JSON schema, in which an object's keys may come in any order.

llguidance's own `%json` wants the schema's order, so a model that writes a later key first can no longer give an
earlier one. Here a rule's parameter has a bit for each key that has been written, which keeps the grammar linear.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from kvell.effort import checkpoint
from kvell.errors import RequestError
from kvell.sampling.grammar import JSON_LAYOUT
from kvell.server.json_schema import DEFINITION, NOTHING, objects_in
from kvell.server.wire import Json

_BITS = 64  # in a rule's parameter
_MOST_COPIED = 2**20  # characters of `$defs`, which each `%json` with a reference needs for itself
_STRUCTURE = {"type", "properties", "required", "additionalProperties", "items", "minItems", "maxItems"}
_NESTING = {"$ref", "anyOf", "properties", "additionalProperties", "items"}


def with_layout(schema: Json, *, lenient: bool) -> Json:
    return {**schema, "x-guidance": {**JSON_LAYOUT, "lenient": lenient, **schema.get("x-guidance", {})}}


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Punctuation(NamedTuple):
    """How an object is written, in Lark. The defaults are JSON's."""

    opener: str = '"{"'
    closer: str = '"}"'
    comma: str = '", "'
    before_key: str = ""
    key: Callable[[str], str] = lambda key: quoted(f"{quoted(key)}: ")  # a terminal, as is the next
    any_key: str = r'/"([^"\\\x00-\x1f]|\\["\\nt])*": /'
    after_key: str = ""


class JsonRules:
    """Several schemas can share one, and with it the rules for their plain values."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._leaves: dict[str, str] = {}
        self._count = self._copied = 0
        # Of the schema in hand:
        self._definitions: Json = {}
        self._names: dict[int, str] = {}
        self._waiting: list[tuple[str, Json]] = []
        self._field, self._lenient = "", False

    def add(self, schema: Json, field: str, *, lenient: bool, any_order: bool = True) -> str:
        """The name of the rule for `schema`. Raises `RequestError`."""
        self._definitions, self._names, self._field, self._lenient = schema.get("$defs", {}), {}, field, lenient
        root = {keyword: value for keyword, value in schema.items() if keyword not in ("$defs", "x-guidance")}
        start = self._root(root, any_order)
        while self._waiting:
            name, node = self._waiting.pop()
            self.lines.append(f"{name}: {' | '.join(self._options(name, node))}")
        return start

    def _root(self, node: Json, any_order: bool) -> str:
        return self._value(node) if any_order else self._leaf(node)

    def _resolved(self, node: Any) -> Any:
        checkpoint()
        if isinstance(node, dict) and "$ref" in node and node.keys() <= {"$ref", "type"}:
            target = self._definitions[node["$ref"].removeprefix(DEFINITION)]
            return target if node.get("type") in (None, target.get("type")) else node
        return node

    def _value(self, node: Any) -> str:
        if id(node := self._resolved(node)) not in self._names:
            if _has_rules(node):
                self._count += 1
                self._names[id(node)] = f"value_{self._count}"
                self._waiting.append((self._names[id(node)], node))
            else:
                self._names[id(node)] = self._leaf(node)
        return self._names[id(node)]

    def _leaf(self, node: Any) -> str:
        schema = node if isinstance(node, dict) else {} if node else NOTHING
        if refers := any("$ref" in part for part in objects_in(schema)):
            schema = {**schema, "$defs": self._definitions}
        text = json.dumps(with_layout(schema, lenient=self._lenient))
        self._copied += len(text) * refers
        if self._copied > _MOST_COPIED:
            raise RequestError(f"The JSON schema of {self._field} is too large.", self._field)
        if text not in self._leaves:
            self._leaves[text] = f"json_{len(self._leaves)}"
            self.lines.append(f"{self._leaves[text]}: %json {text}")
        return self._leaves[text]

    def _options(self, name: str, node: Json) -> list[str]:
        if "$ref" in node:
            return [self._value({"$ref": node["$ref"]})]
        if "anyOf" in node:
            return [self._value(option) for option in node["anyOf"] if _possible(option)] or [self._leaf(False)]
        types = node.get("type", "object" if "properties" in node else "array")
        options = []
        for kind in types if isinstance(types, list) else [types]:
            if kind == "object":
                options += self._object(name, node, self._value, Punctuation())
            else:
                options += (
                    self._array(node, self._value, Punctuation().comma)
                    if kind == "array"
                    else [self._leaf({"type": kind})]
                )
        return options

    def _array(self, node: Json, rule_of: Callable[[Any], str], comma: str) -> list[str]:
        least, most, items = node.get("minItems", 0), node.get("maxItems"), node.get("items", True)
        options = [] if least else ['"[" "]"']
        if most == 0 or not _possible(items):
            return options or [self._leaf(False)]
        item, count = rule_of(items), f"{max(least - 1, 0)},{'' if most is None else most - 1}"
        return [*options, f'"[" {item} "]"' if most == 1 else f'"[" {item} ({comma} {item}){{{count}}} "]"']

    def _object(self, name: str, node: Json, rule_of: Callable[[Any], str], marks: Punctuation) -> list[str]:
        """An object that lists keys takes no others, unless it says so."""
        listed, required = node.get("properties", {}), dict.fromkeys(node.get("required", ()))
        others = node.get("additionalProperties", not listed)
        keys = [*required, *(key for key, value in listed.items() if key not in required and _possible(value))]
        values = {key: rule_of(listed.get(key, others)) for key in keys}
        unchecked = defaultdict(list)  # keys that have no bit, and so may come twice
        for key in keys[_BITS:]:
            unchecked[values[key]].append(marks.key(key))
        if _possible(others):
            known = f" & ~({' | '.join(map(marks.key, {**listed, **required}))})" if listed or required else ""
            unchecked[rule_of(others)].append(f"({marks.any_key}{known})")

        def member(key: str, value: str) -> str:
            return " ".join(filter(None, (marks.before_key, key, marks.after_key, value)))

        opener, closer, comma = marks.opener, marks.closer, marks.comma
        keys, more, rest = keys[:_BITS], "", f"{name}_rest"
        openings = [] if required else [f"{opener} {closer}"]
        if unchecked:
            terminals = {value: f"{name.upper()}_KEY_{number}" for number, value in enumerate(unchecked)}
            self.lines += [f"{terminals[value]}: {' | '.join(texts)}" for value, texts in unchecked.items()]
            self.lines.append(f"{name}_other: {' | '.join(member(key, value) for value, key in terminals.items())}")
            self.lines.append(f"{name}_more: ({comma} {name}_other)*")
            more = f"{name}_more "
            openings.append(f"{opener} {name}_other {rest}::0" if keys else f"{opener} {name}_other {more}{closer}")
        if keys:
            members = (
                f"{member(marks.key(key), values[key])} {rest}::set_bit({bit}) %if bit_clear({bit})"
                for bit, key in enumerate(keys)
            )
            complete = f" %if is_ones([0:{len(required)}])" if required else ""
            go_on = f"{more}{comma} {name}_member::_ %if not(is_ones([0:{len(keys)}]))"
            self.lines += [f"{name}_member::_: {' | '.join(members)}", f"{rest}::_: {more}{closer}{complete} | {go_on}"]
            openings.append(f"{opener} {name}_member::0")
        return openings


def _has_rules(node: Any) -> bool:
    """Whether it leads to an object with listed keys, by keywords that are understood here."""
    if not isinstance(node, dict):
        return False
    if node.keys() == {"$ref"}:
        return True
    if node.keys() == {"anyOf"}:
        return any(map(_nests, node["anyOf"]))
    counts = (node.get("minItems", 0), node.get("maxItems", 0))
    if not node.keys() <= _STRUCTURE or len(node.get("required", ())) > _BITS or {*map(type, counts)} != {int}:
        return False
    others = "type" in node and _nests(node.get("additionalProperties"))
    return bool(node.get("properties")) or others or _nests(node.get("items"))


def _nests(node: Any) -> bool:
    return isinstance(node, dict) and not _NESTING.isdisjoint(node)


def _possible(node: Any) -> bool:
    return node not in (False, NOTHING)
