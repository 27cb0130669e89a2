"""Lark rules for arguments that a model does not write as JSON.

llguidance enforces a schema only on JSON, so here a schema is taken apart by type. Numbers, and the JSON that stands
within tags, still go to llguidance.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from kvell.effort import checkpoint
from kvell.errors import RequestError
from kvell.server.input_rules import matching
from kvell.server.json_rules import JsonRules, Punctuation, quoted
from kvell.server.json_schema import DEFINITION
from kvell.server.terminals import Spelling, string_conditions, without
from kvell.server.wire import Json
from kvell.text.notation import SPELLINGS, Notation, Pythonic, Quoted, Tagged, as_json, escaped
from kvell.text.value_types import type_of

_ALL_TYPES = ("string", "number", "boolean", "null", "array", "object")
_NUMBERS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_BEYOND = {"array": ("prefixItems",), "object": ("patternProperties", "minProperties", "maxProperties")}
_WORDS: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
_INITIALS = {"object": "{", "array": r"\[", "number": r"0-9\-", "integer": r"0-9\-"}
_MOST_WORK = 2**17  # branches, and the keys and values in them, for one request


class NotationRules(JsonRules):
    def __init__(self, notation: Notation, spelling: Spelling) -> None:
        super().__init__()
        self._notation, self._spelling = notation, spelling
        self._work = 0
        self._terminals: dict[str, str] = {}
        self._written: dict[int, tuple[str, Any]] = {}  # by the id of a schema, which is kept so that the id is
        self._unwritten: list[tuple[str, Any]] = []
        self.quotes = notation.quotes if isinstance(notation, Pythonic) else ("",)  # within which text is escaped
        literal = spelling.literal
        if isinstance(notation, Pythonic):
            self._opener = self._closer = self._after = ""
            self._marks = Punctuation('"("', '")"', key=lambda key: quoted(f"{key}="), any_key=r"""/[^\s=,()"']+=/""")
            self._any_text = {quote: self._terminal(matching("(?s:.*)", quote)) for quote in self.quotes}
            self._inner_marks = Punctuation(
                key=lambda key: f"({self._spelled(key, ': ')})", any_key=f'({self._text({})} ": ")'
            )
            return
        if isinstance(notation, Tagged):
            self._opener, self._closer, self._after = "", notation.padding + notation.after_value, notation.newline
            forbidden = [notation.after_value, *(notation.padding + tag for tag in notation.unclosed)]
            before, after = literal(notation.before_key), literal(notation.middle)
            self._marks = Punctuation("", '""', "", before, quoted, r"/[^<>\s]+/", after)
        else:
            self._opener, self._closer, self._after, forbidden = notation.quote, notation.quote, "", [notation.quote]
            self._marks = Punctuation(comma='","', key=lambda key: quoted(f"{key}:"), any_key=r'/[^\s:,{}\[\]<"]+:/')
        self._any_text, self._inner_marks = {"": self._terminal(without(forbidden))}, self._marks

    def only(self, key: str, text: str) -> str:
        """Arguments of one string, which the rule or terminal `text` gives."""
        if quote := self.quotes[0]:
            value = f"{quoted(quote)} {text} {quoted(quote)}"
        elif text.isupper():
            value = self._string(f"({text} & {self._any_text[quote]})")
        else:
            value = f"{self._spelling.literal(self._opener)} {text} {self._spelling.literal(self._closer)}"
        marks, after = self._marks, self._spelling.literal(self._after)
        return f"{marks.opener} {marks.before_key} {marks.key(key)} {marks.after_key} {value} {after} {marks.closer}"

    def _root(self, node: Json, any_order: bool) -> str:
        self._written = {}
        objects = [branch for branch in self._alternatives(node) if "object" in _types(branch)]
        if not all(map(_open_types, objects)):
            self._pass_over("a list of whole objects")
        start = self._define(
            [option for branch in objects for option in self._structure("object", branch, self._marks)]
        )
        while self._unwritten:
            name, schema = self._unwritten.pop()
            options = self._tagged(schema) if isinstance(self._notation, Tagged) else self._quoted(schema)
            self.lines.append(
                f"{name}: ({' | '.join(options) or self._leaf(False)}) {self._spelling.literal(self._after)}"
            )
        return start

    def _rule(self, node: Any) -> str:
        if id(node := self._resolved(node)) not in self._written:
            self._written[id(node)] = self._new_name(), node
            self._unwritten.append(self._written[id(node)])
        return self._written[id(node)][0]

    def _tagged(self, node: Any) -> list[str]:
        """Texts and words share one terminal, since the lexer could not go back from a string to `null`."""
        closer = self._spelling.literal(self._closer)
        branches = list(self._alternatives(node, exact=False))
        if not any("string" in _types(branch) for branch in branches):
            words = [word for each in branches if each.keys() <= {"type"} for word in _listed(each)]
            python = [quoted(SPELLINGS[as_json(word)]) for word in words]
            return [f"({' | '.join([self._value(node), *python])}) {closer}"]
        branches = list(self._alternatives(node))
        typed = [(kind, each) for each in branches if "type" in each for kind in _open_types(each) if kind != "string"]
        options = [f"{self._value(self._kept({**branch, 'type': kind}))} {closer}" for kind, branch in typed]
        # The parser takes a text for JSON where it can, so a string must not be a way around another type's rules.
        initials = "".join(_INITIALS[kind] for kind, branch in typed if branch.keys() != {"type"})
        unlike = rf" & ~/\s*[{initials}](?s:.*)/" if initials else ""
        texts = [f"({self._text(branch)}{unlike})" for branch in branches if "string" in _open_types(branch)]
        for value in (value for branch in branches for value in _listed(branch)):
            texts += map(quoted, [value] if isinstance(value, str) else _spellings(value, as_json(value)))
        return [self._string(f"({' | '.join(texts)})"), *options] if texts else options

    def _quoted(self, node: Any) -> list[str]:
        texts: list[str] = []
        options: list[str] = []
        for branch in self._alternatives(node):
            for value in _listed(branch):
                if isinstance(value, str):
                    texts.append(self._spelled(value))
                elif isinstance(self._notation, Quoted):
                    options += map(self._spelling.literal, _spellings(value, self._notation.write(value)))
                else:
                    options += map(quoted, dict.fromkeys([repr(value), as_json(value)]))
            for kind in _open_types(branch):
                if kind == "string":
                    texts.append(self._text(branch))
                elif kind in _BEYOND:
                    options += self._structure(kind, branch, self._inner_marks)
                else:
                    options.append(self._leaf({"type": kind, **{k: branch[k] for k in _NUMBERS if k in branch}}))
        return [self._string(f"({' | '.join(texts)})"), *options] if texts else options

    def _structure(self, kind: str, node: Json, marks: Punctuation) -> list[str]:
        for keyword in _BEYOND[kind]:
            if keyword in node:
                self._pass_over(keyword)
        if kind == "object":
            node = node | {"additionalProperties": True} if "patternProperties" in node else node
            return self._object(self._new_name(), node, self._rule, marks)
        if not all(type(node.get(count, 0)) is int for count in ("minItems", "maxItems")):
            raise RequestError(f"The JSON schema of {self._field} has a count that is not an integer.", self._field)
        return self._array(node | {"items": True} if "prefixItems" in node else node, self._rule, marks.comma)

    def _alternatives(self, node: Any, *, exact: bool = True) -> Iterator[Json]:
        """Schemas that neither refer nor combine, of which a value must meet one. Only if `exact` is that enough."""
        waiting: list[tuple[Json, list[Any]]] = [({}, [node])]  # what is merged, and what is still to be
        while waiting:
            checkpoint()
            merged, parts = waiting.pop()
            self._work += 1 + len(parts) + sum(len(merged.get(each, ())) for each in ("properties", "required", "enum"))
            if self._work > _MOST_WORK:
                raise RequestError(f"The JSON schema of {self._field} is too large.", self._field)
            if not parts:
                yield merged
            elif (part := parts[0]) is not False:
                own, rest = {} if part is True else dict(part), parts[1:]
                rest += own.pop("allOf", [])
                if "$ref" in own:
                    rest.append(self._definitions[own.pop("$ref").removeprefix(DEFINITION)])
                if "oneOf" in own:
                    if exact:
                        self._pass_over("oneOf")
                    rest.append({"anyOf": own.pop("oneOf")})
                options = own.pop("anyOf", [True])
                merged = self._merged(merged, own, exact)
                waiting += [(merged, rest if option is True else [option, *rest]) for option in reversed(options)]

    def _merged(self, first: Json, second: Json, exact: bool) -> Json:
        merged = first | second
        if exact and any(
            _limits_keys(one) and "properties" in other for one, other in ((first, second), (second, first))
        ):
            self._pass_over("additionalProperties beside keys that another part lists")
        for keyword in first.keys() & second.keys():
            one, other = first[keyword], second[keyword]
            if keyword == "type":
                ones, others = _with_integers(_types(first)), _with_integers(_types(second))
                merged[keyword] = [kind for kind in ones if kind in others]
            elif keyword == "required":
                merged[keyword] = list(dict.fromkeys([*one, *other]))
            elif keyword == "properties":
                merged[keyword] = one | other | {key: {"allOf": [one[key], other[key]]} for key in one if key in other}
            elif one != other and exact:
                self._pass_over(f"two values of {keyword} for one place")
        return merged

    def _text(self, node: Json) -> str:
        try:
            texts = {
                quote: " & ".join([self._any_text[quote], *string_conditions(node, quote)]) for quote in self.quotes
            }
        except ValueError as error:
            raise RequestError(f"The JSON schema of {self._field} cannot be enforced: {error}.", self._field) from None
        options = (f"{quoted(quote)} ({text}) {quoted(quote)}" if quote else text for quote, text in texts.items())
        return f"({' | '.join(options)})"

    def _spelled(self, text: str, after: str = "") -> str:
        return " | ".join(quoted(quote + escaped(text, quote) + quote + after) for quote in self.quotes)

    def _string(self, text: str) -> str:
        if not self._closer:
            return self._terminal(text)
        closed = self._spelling.closed(self._terminal(text), self._closer, self._terminal)
        return f"{self._spelling.literal(self._opener)} {closed}"

    def _terminal(self, expression: str) -> str:
        if expression not in self._terminals:
            self._terminals[expression] = f"RAW_{len(self._terminals)}"
            self.lines.append(f"{self._terminals[expression]}: {expression}")
        return self._terminals[expression]

    def _define(self, options: list[str]) -> str:
        self.lines.append(f"{(name := self._new_name())}: {' | '.join(options) or self._leaf(False)}")
        return name

    def _kept(self, node: Json) -> Json:
        """Rules are found by a schema's id, which must not pass to another."""
        self._written[id(node)] = "", node
        return node

    def _new_name(self) -> str:
        self._count += 1
        return f"value_{self._count}"

    def _pass_over(self, what: str) -> None:
        if not self._lenient:
            problem = (
                f"has {what}, which cannot be enforced in this model's format. Remove it, or do not ask for strict"
            )
            raise RequestError(f"The JSON schema of {self._field} {problem}.", self._field)


def _types(node: Json) -> list[str]:
    given = node.get("type", list(_ALL_TYPES))
    return given if isinstance(given, list) else [given]


def _with_integers(types: list[str]) -> list[str]:
    return list(dict.fromkeys([*types, "integer"])) if "number" in types else types


def _listed(node: Json) -> list[Any]:
    """The values that can be named one by one."""
    allowed = _with_integers(_types(node))
    words = [value for kind in allowed for value in _WORDS.get(kind, ())]
    values = [node["const"]] if "const" in node else node.get("enum", words)
    return [value for value in values if type_of(value) in allowed]


def _open_types(node: Json) -> list[str]:
    return [] if "const" in node or "enum" in node else [kind for kind in _types(node) if kind not in _WORDS]


def _spellings(value: object, written: str) -> list[str]:
    return [written, SPELLINGS[written]] if type_of(value) in _WORDS else [written]


def _limits_keys(node: Json) -> bool:
    return node.get("additionalProperties", True) is not True
