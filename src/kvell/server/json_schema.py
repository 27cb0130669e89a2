"""JSON schemas as generators write them, brought to the keywords and forms that llguidance enforces.

The work is linear in a schema's size, and nothing recurses.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any
from urllib.parse import unquote

from kvell.effort import checkpoint
from kvell.errors import RequestError
from kvell.server.wire import Json
from kvell.text.value_types import PYTHON_TYPES

DEFINITION = "#/$defs/"
NOTHING: Json = {"enum": []}
_DEEPEST = 100
_MOST_KEYS_COPIED = 2**16  # characters; one `propertyNames` can be referred to from many places

_SHAPES = {"type", "properties", "required", "additionalProperties", "items", "anyOf", "oneOf", "enum", "const", "$ref"}
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}  # the side that each closes
_COUNTS = {f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties")}
_PARTS = {"allOf", "prefixItems", "patternProperties"}
_ENFORCED = _SHAPES | _PARTS | _COUNTS | {*_BOUNDS, "multipleOf", "pattern", "format"}
# Any other keyword only describes. Some of these restrict only beside another.
_NOT_ENFORCED = dict.fromkeys(("not", "uniqueItems", "propertyNames", "contains", "$dynamicRef", "$recursiveRef"), "")
_NOT_ENFORCED |= dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), "")
_NOT_ENFORCED |= {"unevaluatedProperties": "", "unevaluatedItems": "", "then": "if", "else": "if"}

_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_FORMATS = ("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_PATTERN_PIECE = re.compile(r"\\.|\(\?<?[=!]", re.DOTALL)
_NOT_REGULAR = re.compile(r"\(.*|\\[1-9bBk]")  # of those pieces: look-arounds, back-references and word boundaries
_LARGEST, _SMALLEST = 2**63 - 1024, 1e-30  # of the bounds that llguidance can write as a pattern
_ANY_DOUBLE, _ANY_COUNT = 1e308, 2**24


class Rigour(Enum):
    STRICT = auto()  # what the result allows, the schema allows
    LENIENT = auto()  # less the keywords that are known not to be enforceable
    SHAPES = auto()  # only types, keys and listed values


def repaired(schema: Json, rigour: Rigour, field: str, *, forgiving: bool = False) -> Json:
    """Every reference in the result is to its `$defs`. If `forgiving`, a malformed part allows any value."""
    return _Repair(schema, rigour, field, forgiving).result()


def objects_in(value: object) -> Iterator[Json]:
    waiting = [value]
    while waiting:
        if isinstance(item := waiting.pop(), dict):
            checkpoint()
            yield item
            waiting += item.values()
        elif isinstance(item, list):
            waiting += item


class _Repair:
    def __init__(self, root: Json, rigour: Rigour, field: str, forgiving: bool) -> None:
        self._root, self._rigour, self._field, self._forgiving = root, rigour, field, forgiving
        self._named: dict[str, Json] = {}
        for node in objects_in(root):
            for keyword, sign in (("$id", ""), ("$anchor", "#")):
                if isinstance(name := node.get(keyword), str):
                    self._named[sign + name] = node
        self._shared = {id(self._target(node["$ref"])) for node in objects_in(root) if "$ref" in node}
        self._names: dict[int, str] = {}
        self._definitions: Json = {}
        self._keys_copied = 0
        self._waiting: deque[tuple[Json, Json, int]] = deque()  # a schema, its copy to fill, and its depth

    def result(self) -> Json:
        result: Json = self._child(self._root, 0)
        while self._waiting:
            checkpoint()
            given, copy, depth = self._waiting.popleft()
            if depth > _DEEPEST:
                raise self._refusal(f"is nested more than {_DEEPEST} deep")
            for keyword, value in self._keywords(given).items():
                copy[keyword] = self._with_children(keyword, value, depth + 1)
        return {**result, "$defs": self._definitions} if self._definitions else result

    def _child(self, given: object, depth: int) -> Any:
        if isinstance(given, bool):
            return given
        if not isinstance(given, dict):
            self._malformed(f"has {given!r:.40} where a schema belongs")
            return {}
        if id(given) not in self._shared:
            copy: Json = {}
            self._waiting.append((given, copy, depth))
            return copy
        if id(given) not in self._names:
            name = self._names[id(given)] = f"d{len(self._names)}"
            self._waiting.append((given, self._definitions.setdefault(name, {}), 0))
        return {"$ref": DEFINITION + self._names[id(given)]}

    def _with_children(self, keyword: str, value: Any, depth: int) -> Any:
        if keyword == "$ref":
            return self._child(value, depth)["$ref"]
        if keyword in ("properties", "patternProperties"):
            return {name: self._child(child, depth) for name, child in value.items()}
        if keyword in ("anyOf", "oneOf", "allOf", "prefixItems"):
            return [self._child(child, depth) for child in value]
        return self._child(value, depth) if keyword in ("items", "additionalProperties") else value

    def _target(self, reference: object) -> object:
        if not isinstance(reference, str):
            return None
        if reference in self._named:
            return self._named[reference]
        base, _, pointer = reference.partition("#")
        node: object = self._named.get(base) if base else self._root
        first, *steps = pointer.split("/")
        for step in (step.replace("~1", "/").replace("~0", "~") for step in steps):
            if isinstance(node, list):
                node = node[int(step)] if re.fullmatch("[0-9]{1,9}", step) and int(step) < len(node) else None
            else:
                node = node.get(step, node.get(unquote(step))) if isinstance(node, dict) else None
        return None if first else node

    def _keywords(self, given: Json) -> Json:
        """One schema's own, with its children as they were given and the target in place of a reference."""
        node = {keyword: value for keyword, value in given.items() if value is not None or keyword == "const"}
        if node.get("not") in ({}, True) or self._target(node.get("$ref")) is False:
            return dict(NOTHING)
        self._check_forms(node)
        _modernise(node)
        self._list_allowed_keys(node)
        self._list_required_keys(node)
        _simplify_alternatives(node, exact=self._rigour is Rigour.STRICT)
        _fit_numbers(node)
        if node.get("format") not in _FORMATS:  # a format that a validator does not know only describes
            node.pop("format", None)
        if any(map(_NOT_REGULAR.fullmatch, _PATTERN_PIECE.findall(node.get("pattern", "")))):
            self._pass_over(f"the pattern {node.pop('pattern')!r:.80}")
        for keyword in _NOT_ENFORCED:
            if _restricts(keyword, node):
                self._pass_over(keyword)
        if self._rigour is Rigour.SHAPES:  # these two speak of what the others leave over
            node.pop("items" if "prefixItems" in node else "", None)
            node.pop("additionalProperties" if "patternProperties" in node else "", None)
        kept = _SHAPES if self._rigour is Rigour.SHAPES else _ENFORCED
        return {keyword: value for keyword, value in node.items() if keyword in kept}

    def _check_forms(self, node: Json) -> None:
        if "$ref" in node:
            reference = node["$ref"]
            node["$ref"] = self._target(reference)
            if not isinstance(node["$ref"], dict) and node.pop("$ref") is not True:
                self._malformed(f"refers to {reference!r:.80}, which it does not define")
        if "type" in node:
            listed = node["type"] if isinstance(node["type"], list) else [node["type"]]
            types = [PYTHON_TYPES.get(name, name) for name in (str(name).lower() for name in listed)]
            types += ["null"] * (node.get("nullable") is True)
            if types and all(name in _TYPES for name in types):
                node["type"] = types[0] if len(types) == 1 else list(dict.fromkeys(types))
            else:
                self._malformed(f"has the unknown type {node.pop('type')!r:.40}")
        required = node.pop("required", None)  # draft 3 has `true` here, on the property itself
        if isinstance(required, list):
            node["required"] = list(dict.fromkeys(name for name in required if isinstance(name, str)))
        forms: dict[type, tuple[str, ...]] = {
            dict: ("properties", "patternProperties"),
            list: ("anyOf", "oneOf", "allOf", "prefixItems", "enum"),
            str: ("pattern",),
        }
        for form, keywords in forms.items():
            for keyword in keywords:
                if keyword in node and not isinstance(node[keyword], form) and (value := node.pop(keyword)):
                    self._malformed(f"has {value!r:.40} for {keyword}")

    def _list_allowed_keys(self, node: Json) -> None:
        """Says by other keywords what `propertyNames` does, if that is a list, a pattern or nothing at all."""
        others, names = node.get("additionalProperties", True), node.get("propertyNames")
        if isinstance(names, dict) and names.keys() == {"$ref"}:
            names = self._target(names["$ref"])
        if not isinstance(names, dict) or self._keys_copied > _MOST_KEYS_COPIED:
            return
        rules = {keyword for keyword in (*_ENFORCED, *_NOT_ENFORCED) if keyword in names} - {"type"}
        if rules and (node.get("properties") or "patternProperties" in node):
            return
        if rules == {"pattern"} and isinstance(names["pattern"], str):
            keyword, keys = "patternProperties", [names["pattern"]]
        elif rules == {"enum"} and isinstance(names["enum"], list):
            keyword, keys = "properties", [str(key) for key in names["enum"]]
        elif rules:
            return
        del node["propertyNames"]
        if rules:
            self._keys_copied += len(keys) + sum(map(len, keys))
            self._shared.add(id(others))
            node |= {keyword: dict.fromkeys(keys, others), "additionalProperties": False}

    def _list_required_keys(self, node: Json) -> None:
        """A required key that nothing describes takes any value."""
        others, listed = node.get("additionalProperties", True), node.get("properties", {})
        allowed = others is True or (others is False and self._rigour is not Rigour.STRICT)
        missing = {name: True for name in node.get("required", ()) if name not in listed}
        if missing and allowed and "patternProperties" not in node:
            node["properties"] = listed | missing

    def _pass_over(self, what: str) -> None:
        if self._rigour is Rigour.STRICT:
            raise self._refusal(f"has {what}, which cannot be enforced. Remove it, or do not ask for strict")

    def _malformed(self, problem: str) -> None:
        if not self._forgiving:
            raise self._refusal(problem)

    def _refusal(self, problem: str) -> RequestError:
        return RequestError(f"The JSON schema of {self._field} {problem}.", self._field)


def _modernise(node: Json) -> None:
    """Earlier drafts write tuples and open bounds otherwise."""
    after_tuple = node.pop("additionalItems", True)
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], after_tuple
    for closed, opened in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(opened), bool) and node.pop(opened) and closed in node:
            node[opened] = node.pop(closed)


def _simplify_alternatives(node: Json, *, exact: bool) -> None:
    if "oneOf" in node and "anyOf" not in node and ("discriminator" in node or not exact):
        node["anyOf"] = node.pop("oneOf")
    options = node.get("anyOf", ())  # zod 3 writes "undefined" as one that is only a `not`
    if kept := [option for option in options if not (isinstance(option, dict) and option.keys() == {"not"})]:
        node["anyOf"] = kept
    if len(node.get("allOf", ())) == 1 and "anyOf" not in node:  # pydantic 1 wraps a reference so
        node["anyOf"] = node.pop("allOf")


def _fit_numbers(node: Json) -> None:
    """The range of a machine's type is dropped or drawn in, to where no model would notice."""
    for keyword, side in _BOUNDS.items():
        if not isinstance(bound := node.get(keyword), int | float):
            continue
        if bound * side >= _ANY_DOUBLE:
            del node[keyword]
        elif bound * side > _LARGEST:
            node[keyword] = _LARGEST * side
        elif 0 < abs(bound) < _SMALLEST:
            node[keyword] = 0 if bound * side > 0 else -side * _SMALLEST
    for keyword in _COUNTS & node.keys():
        if isinstance(count := node[keyword], int | float) and (count >= _ANY_COUNT if "max" in keyword else not count):
            del node[keyword]


def _restricts(keyword: str, node: Json) -> bool:
    if keyword not in node or (_NOT_ENFORCED[keyword] and _NOT_ENFORCED[keyword] not in node):
        return False
    if keyword == "uniqueItems":
        return bool(node[keyword]) and node.get("maxItems") not in (0, 1)
    if keyword == "contains":
        return node.get("minContains") != 0 or "maxContains" in node
    return node[keyword] not in ((False,) if keyword == "not" else ({}, True))
