"""llama.cpp's grammar notation, GBNF, rewritten in llguidance's Lark, in time that is linear in its length."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from itertools import filterfalse
from typing import Literal, NoReturn

from kvell.effort import checkpoint
from kvell.sampling.lexemes import TOKEN_BITS, Node, character_bits, divide
from kvell.sampling.params import MAX_CONSTRAINT_LENGTH

_RULE = re.compile(r"^[ \t\ufeff]*+[\w-]++[ \t]*+::=", re.MULTILINE)
_TOKEN = re.compile(
    r"""(?:[\s\ufeff]|\#[^\r\n]*)*+ (?: (?P<rule>[\w-]++)[ \t]*+::= | (?P<name>[\w-]+)
    | "(?P<text>(?:[^"\\]|\\.)*+)" | \[(?P<set>(?:[^\]\\]|\\.)*+)\] | (?P<token><[^<>\s]+>)
    | (?P<times>[*+?]|\{\s*+[0-9]{1,9}\s*+(?:,\s*+[0-9]{0,9}\s*+)?\}) | (?P<sign>.) | \Z )""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = r"(?:\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)|.)"
_CHARACTERS = re.compile(_CHARACTER, re.DOTALL)
_RANGES = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_OPTIONAL = re.compile(r"[*?]|\{0+[,}]")
_MOST_HEIGHT = 128  # of a rule's tree, which is written by recursion. llguidance takes fewer brackets still


def as_lark(grammar: str) -> str:
    """A grammar in either notation, as Lark. Raises `ValueError`."""
    if not _RULE.search(grammar):
        return grammar
    if len(grammar) > MAX_CONSTRAINT_LENGTH:
        raise ValueError(f"it is longer than {MAX_CONSTRAINT_LENGTH} characters")
    rules = _parse(grammar)
    if "root" not in rules:
        raise ValueError("it has no rule named root")
    if missing := next((name for rule in rules.values() for name in rule.uses if name not in rules), None):
        raise ValueError(f"the rule {missing:.60} is used but not defined")
    regular, nodes = _regular(rules), [node for rule in rules.values() for node in rule.nodes]
    references = [node for node in nodes if node.kind == "reference"]
    for node in references:
        node.parts = [rules[node.text].body]
    forced = {node for node in references if node.text not in regular} | {n for n in nodes if n.kind == "token"}
    divide(rules["root"].body, nodes, forced)
    return _Writer(rules).lark()


@dataclass
class _Rule:
    nodes: list[Node] = field(default_factory=list)
    uses: dict[str, None] = field(default_factory=dict)
    has_tokens: bool = False
    groups: list[list[list[Node]]] = field(default_factory=lambda: [[[]]])  # the items of open groups' alternatives

    @property
    def body(self) -> Node:
        return self.groups[0][0][0]

    def add(self, node: Node) -> None:
        self.groups[-1][-1].append(self._kept(node))

    def repeat(self, times: str) -> None:
        if not (items := self.groups[-1][-1]):
            raise ValueError(f"{times} follows nothing")
        if not _is_empty(items[-1]):
            self.add(Node("repetition", times, optional=bool(_OPTIONAL.match(times))).adopt([items.pop()]))

    def mark(self, sign: str) -> None:
        """Takes one of ( | ), or "" at the rule's end."""
        if sign == "(":
            self.groups.append([[]])
        elif sign == "|":
            self.groups[-1].append([])
        elif (len(self.groups) > 1) != bool(sign):
            raise ValueError("a bracket has no partner")
        else:
            options = [self._joined("sequence", list(filterfalse(_is_empty, items))) for items in self.groups.pop()]
            self.groups = self.groups or [[[]]]
            self.groups[-1][-1].append(self._joined("choice", options))

    def _joined(self, kind: Literal["sequence", "choice"], parts: list[Node]) -> Node:
        if len(parts) == 1:
            return parts[0]
        return self._kept(Node(kind).adopt(parts) if parts else Node("text", optional=True))

    def _kept(self, node: Node) -> Node:
        if node.height > _MOST_HEIGHT:
            raise ValueError("brackets or repetitions are nested too deeply")
        self.nodes.append(node)
        return node


def _is_empty(node: Node) -> bool:
    """These are left out where they can be, since llguidance may panic at `a "" | a`."""
    return node.kind == "text" and not node.text


class _Writer:
    """Lark takes a name in capitals for a terminal, and any other for a rule."""

    def __init__(self, rules: dict[str, _Rule]) -> None:
        self._rules = rules
        self._names = {
            name: f"{'r' if rule.body.divided else 'T'}_{at}" for at, (name, rule) in enumerate(rules.items())
        }
        self._terminals: dict[str, str] = {}  # for parts of rules, by their expression

    def lark(self) -> str:
        lines = [f"{self._names[name]}: {self._expression(rule.body)}" for name, rule in self._rules.items()]
        lines += [f"{name}: {expression}" for expression, name in self._terminals.items()]
        return "\n".join([f"start: {self._names['root']}", *lines])

    def _expression(self, node: Node) -> str:
        checkpoint()
        if node.kind == "reference":
            return self._names[node.text]
        if node.kind == "text" and not node.divided:
            return json.dumps(node.text)
        if not node.parts:
            return node.text
        sign = " | " if node.kind == "choice" else " "
        items = [self._joined(run, sign) for run in _runs(node)] if node.divided else map(self._item, node.parts)
        return sign.join(items) + node.text * (node.kind == "repetition")

    def _item(self, node: Node) -> str:
        text, around = self._expression(node), node.parent.kind if node.parent else ""
        several = node.kind in ("choice", "sequence", "repetition") or (node.kind == "text" and node.divided)
        return f"({text})" if several and (around == "repetition" or node.kind == "choice") else text

    def _joined(self, run: list[Node], sign: str) -> str:
        text = sign.join(map(self._item, run))
        if len(run) == 1 and (run[0].divided or run[0].kind in ("character", "text", "reference")):
            return text
        return self._terminals.setdefault(text, f"P_{len(self._terminals)}")


def _runs(node: Node) -> list[list[Node]]:
    """Its parts, with those that can make one terminal together."""
    runs: list[list[Node]] = []
    for part in node.parts:
        if runs and not (part.divided or runs[-1][-1].bounded):
            runs[-1].append(part)
        else:
            runs.append([part])
    return runs


def _parse(grammar: str) -> dict[str, _Rule]:
    rules: dict[str, _Rule] = {}
    rule = None
    for count, found in enumerate(_TOKEN.finditer(grammar)):
        if not count % 256:
            checkpoint()
        kind = found.lastgroup
        try:
            if rule and kind in ("rule", None):
                rule.mark("")
            if kind is None:
                break
            if kind == "rule":
                rule = rules[found[kind]] = _Rule()  # as in llama.cpp, the last definition holds
            elif rule:
                _take(rule, kind, found[kind])
            else:
                _unexpected(found[kind])
        except ValueError as error:
            line = grammar.count("\n", 0, found.start(kind) if kind and kind != "rule" else found.start()) + 1
            raise ValueError(f"in line {line}, {error}") from None
    return rules


def _take(rule: _Rule, kind: str, text: str) -> None:
    if kind == "name":
        rule.uses[text] = None
        rule.add(Node("reference", text))
    elif kind == "text":
        rule.add(Node("text", "".join(map(_unescaped, _CHARACTERS.findall(text))), optional=not text))
    elif kind == "set":
        rule.add(_character_set(text))
    elif kind == "token":
        rule.has_tokens = True
        rule.add(Node("token", text, characters=TOKEN_BITS))
    elif kind == "times":
        rule.repeat("".join(text.split()))
    elif text == ".":
        rule.add(Node("character", "/(?s:.)/", characters=character_bits([], negated=True)))
    elif text in "(|)":
        rule.mark(text)
    else:
        _unexpected(text)


def _unexpected(text: str) -> NoReturn:
    raise ValueError(f"{text} is never closed" if text in ('"', "[") else f"{text!r:.40} was not expected")


def _character_set(text: str) -> Node:
    """Every character is written as its number, since Rust's sets give a meaning to more signs than GBNF's."""
    negated = text.startswith("^")
    ranges = [[ord(_unescaped(end)) for end in ends if end] for ends in _RANGES.findall(text[negated:])]
    if not ranges:
        raise ValueError("a set of characters is empty")
    written = "".join("-".join(rf"\x{{{end:x}}}" for end in ends) for ends in ranges)
    bits = character_bits(((ends[0], ends[-1]) for ends in ranges), negated=negated)
    return Node("character", f"/[{'^' * negated}{written}]/", characters=bits)


def _unescaped(character: str) -> str:
    if len(character) == 1:
        return character
    if len(character) == 2 and (character[1] in _ESCAPES or not character[1].isalnum()):
        return _ESCAPES.get(character[1], character[1])
    if len(character) == 2 or 0xD800 <= (number := int(character[2:], 16)) < 0xE000 or number > 0x10FFFF:
        raise ValueError(f"{character} is not a valid escape")
    return chr(number)


def _regular(rules: dict[str, _Rule]) -> set[str]:
    """The rules that lead neither into a cycle nor to a special token."""
    order = TopologicalSorter({name: [name] if rule.has_tokens else rule.uses for name, rule in rules.items()})
    with suppress(CycleError):
        order.prepare()  # the rest can still be walked
    regular: set[str] = set()
    while ready := order.get_ready():
        regular.update(ready)
        order.done(*ready)
    return regular
