"""llama.cpp's grammar notation, GBNF, rewritten in llguidance's Lark, in time that is linear in its length."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import NoReturn

from kvell.effort import checkpoint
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
    regular = _regular(rules)
    # Lark takes a name in capitals for a terminal, which is matched as one regex and so far faster than a rule.
    names = {name: f"{'T' if name in regular else 'r'}_{number}" for number, name in enumerate(rules)}
    lines = (f"{names[name]}: {rule.write(names)}" for name, rule in rules.items())
    return "\n".join([f"start: {names['root']}", *lines])


@dataclass
class _Rule:
    """One body, as pieces of Lark."""

    pieces: list[str] = field(default_factory=list)
    uses: dict[str, list[int]] = field(default_factory=dict)  # where each other rule stands in `pieces`
    has_tokens: bool = False
    groups: list[int] = field(default_factory=list)  # where the open ones begin
    last_item: int | None = None  # where it begins. None at the start of an alternative
    repeated: bool = False  # whether the last item is
    brackets: dict[int, int] = field(default_factory=dict)  # how many more to open, by place

    def add(self, item: str) -> None:
        self.last_item, self.repeated = len(self.pieces), False
        self.pieces.append(item)

    def repeat(self, times: str) -> None:
        if self.last_item is None:
            raise ValueError(f"{times} follows nothing")
        if self.repeated:  # Lark takes one repetition for an item
            self.brackets[self.last_item] = self.brackets.get(self.last_item, 0) + 1
            self.pieces.append(")")
        self.pieces.append(times)
        self.repeated = True

    def mark(self, sign: str) -> None:
        """Takes one of ( | ), or "" at the rule's end."""
        if sign == "(":
            self.groups.append(len(self.pieces))
        elif self.last_item is None:
            self.pieces.append('""')
        if (sign == ")" and not self.groups) or (not sign and self.groups):
            raise ValueError("a bracket has no partner")
        self.pieces.append(sign)
        self.last_item, self.repeated = self.groups.pop() if sign == ")" else None, False

    def write(self, names: dict[str, str]) -> str:
        for name, places in self.uses.items():
            for place in places:
                self.pieces[place] = names[name]
        return " ".join("(" * self.brackets.get(place, 0) + piece for place, piece in enumerate(self.pieces))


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
        rule.uses.setdefault(text, []).append(len(rule.pieces))
        rule.add(text)
    elif kind == "text":
        rule.add(json.dumps("".join(map(_unescaped, _CHARACTERS.findall(text)))))
    elif kind == "set":
        rule.add(_character_set(text))
    elif kind == "token":
        rule.has_tokens = True
        rule.add(text)
    elif kind == "times":
        rule.repeat("".join(text.split()))
    elif text == ".":
        rule.add("/(?s:.)/")
    elif text in "(|)":
        rule.mark(text)
    else:
        _unexpected(text)


def _unexpected(text: str) -> NoReturn:
    raise ValueError(f"{text} is never closed" if text in ('"', "[") else f"{text!r:.40} was not expected")


def _character_set(text: str) -> str:
    """Every character is written as its number, since Rust's sets give a meaning to more signs than GBNF's."""
    ranges = _RANGES.findall(text.removeprefix("^"))
    if not ranges:
        raise ValueError("a set of characters is empty")
    written = ("-".join(rf"\x{{{ord(_unescaped(end)):x}}}" for end in ends if end) for ends in ranges)
    return f"/[{'^' * text.startswith('^')}{''.join(written)}]/"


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
