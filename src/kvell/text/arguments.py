"""Reading arguments that a model writes in another notation, and passing them on as JSON while they arrive."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from contextlib import suppress

from kvell.text.notation import Pythonic, Quoted, Tagged, as_json, escaped
from kvell.text.scanner import Read, Scanner, Sink
from kvell.text.value_types import Schema, Types, argument_types

_UNTAGGED = re.compile(r"[^<]*")
_KEY = re.compile(r"[^:]*")
_BARE = re.compile(r'[^,{}\[\]<"]*')
_LONGEST_NULL = len("null")
_CLOSERS = {"{": "}", "[": "]", "(": ")"}

_PYTHON_BARE = re.compile(r"""[^,{}\[\]()<"']*""")
_LOOSE_FLOAT = re.compile(r"^\+|_|(?<![0-9])\.|\.(?![0-9])")
_UNESCAPED = re.compile(r"""[^\\"']*""")
_AFTER_VALUE = re.compile(r"""\s{0,99}(?:\)\s{0,99}|,\s{0,99}(?:\)|[^=,"']{0,256}))?""")
_ENDS_VALUE = re.compile(r"\s*(?:\)\s*[],<]|,\s*\).|,[^=]+=)", re.DOTALL)
_ESCAPE_DIGITS = re.compile(r"\\(?:[xuU][0-9a-fA-F]{0,8}|[0-7]{0,3})")
# Python takes \1 for a character too, but a model means a regex's group.
_CODE = re.compile(r"\\(?:x\w{2}|u\w{4}|U00(?:0\w|10)\w{4}|(?P<octal>[0-7]{3}|0[0-7]?))")
_ESCAPES = dict(zip("abfnrtv\\\"'/", "\a\b\f\n\r\t\v\\\"'/", strict=True)) | {"\n": ""}

# The JSON of a key, if one is due, and the value if that is a bare word. None if the text ends first.
_Member = tuple[str, str] | None


def read_tagged(scanner: Scanner, tags: Tagged, schema: Schema, enders: Sequence[str], sink: Sink) -> Read[bool]:
    """Passes on all but the closing brace, and says whether the last value was closed. `enders` follow the last."""
    sink("{")
    separator = ""
    while (yield from scanner.skip(tags.before_key)):
        pieces: list[str] = []
        if not (yield from scanner.until(tags.after_key, pieces.append)):
            return False
        if tags.before_value:
            yield from scanner.skip(tags.before_value)
        yield from scanner.accept(tags.padding)
        key = "".join(pieces).strip()
        sink(f"{separator}{as_json(key)}: ")
        separator, value = ", ", _Value(argument_types(schema, key), tags.padding, sink)
        if not (yield from _tagged_value(scanner, tags, (tags.before_key, *enders), value)):
            return False
        value.close()
    return True


class _Value:
    """A string goes out as it comes. Any other value waits for its end, which shows whether it is JSON."""

    def __init__(self, types: Types, padding: str, sink: Sink) -> None:
        self._types, self._padding, self._sink = types, padding, sink
        self._held: list[str] = []
        self._length = 0
        self.padded = False  # the text so far ends as it would before a closing tag, and that end is withheld

    def add(self, text: str) -> None:
        text = self._padding * self.padded + text
        self.padded = bool(self._padding) and text.endswith(self._padding)
        self._held.append(text := text.removesuffix(self._padding))
        opened, self._length = self._flowing, self._length + len(text)
        if self._flowing:
            self._sink(as_json("".join(self._held))[opened:-1])
            self._held = []

    def close(self) -> None:
        self._sink('"' if self._flowing else self._types.json("".join(self._held)))

    @property
    def _flowing(self) -> bool:
        return self._types.textual and self._length > _LONGEST_NULL * ("null" in self._types.names)


def _tagged_value(scanner: Scanner, tags: Tagged, followers: Sequence[str], value: _Value) -> Read[bool]:
    """Nothing is escaped, so a closing tag counts only before what can follow one."""
    while True:
        yield from scanner.run(_UNTAGGED, value.add)
        scanner.passed()
        if value.padded and (yield from scanner.sees(*tags.unclosed)):
            return True
        if (yield from scanner.accept(tags.after_value)):
            yield from scanner.space()
            if (yield from scanner.sees(*followers)) or (yield from scanner.ends_within(*followers)):
                return True
        elif (yield from scanner.ends_within(tags.after_value)):
            return False
        else:
            yield from scanner.character()
        value.add(scanner.passed())


def read_nested(scanner: Scanner, notation: Quoted | Pythonic, sink: Sink) -> Read[bool]:
    """Passes on the object that comes next, and says whether it was closed."""
    openers = "{[(" if isinstance(notation, Pythonic) else "{["
    closers: list[str] = []
    separator = ""
    while True:
        yield from scanner.space()
        if closers and (yield from scanner.accept(closers[-1])):
            sink("}" if closers.pop() == "}" or not closers else "]")
            if not closers:
                return True
        else:
            found: _Member = "", ""
            outermost, keyed = len(closers) == 1, len(closers) == 1 or closers[-1:] == ["}"]
            if closers and isinstance(notation, Pythonic):
                found = yield from _python_member(scanner, notation, "=" if outermost else ":" * keyed)
            elif closers and isinstance(notation, Quoted):
                found = yield from _member(scanner, notation, keyed=keyed)
            if not found:
                return False
            key, bare = found
            sink(separator + key)
            if bare:
                sink(Types().json(bare))
            elif opener := (yield from scanner.accept(*openers)):
                sink("{" if opener == "{" or not closers else "[")
                closers.append(_CLOSERS[opener])
                separator = ""
                continue
            elif isinstance(notation, Pythonic):
                if not (yield from _python_string(scanner, notation, sink, lenient=outermost)):
                    return False
            elif not (yield from _string(scanner, notation, sink)):
                return False
        separator = ", "
        yield from scanner.skip(",")


def _member(scanner: Scanner, notation: Quoted, *, keyed: bool) -> Read[_Member]:
    pieces: list[str] = []
    bare: list[str] = []
    if keyed:
        yield from scanner.run(_KEY, pieces.append)
        yield from scanner.accept(":")
    yield from scanner.run(_BARE, bare.append)
    if not (yield from scanner.peek()):
        return None
    if not keyed:
        return "", "".join(bare).strip()
    key, _, value = f"{''.join(pieces)}:{''.join(bare)}".rpartition(":")  # a key may have colons of its own
    key = key.strip().removeprefix(notation.quote).removesuffix(notation.quote).strip('"')
    return f"{as_json(key)}: ", value.strip()


def _string(scanner: Scanner, notation: Quoted, sink: Sink) -> Read[bool]:
    if (yield from scanner.peek()) == '"':  # models fall back into JSON
        return (yield from scanner.json(sink))
    if not (yield from scanner.accept(notation.quote)):
        yield from scanner.ends_within(notation.quote)
        return False
    sink('"')
    if closed := (yield from scanner.until(notation.quote, lambda text: sink(as_json(text)[1:-1]))):
        sink('"')
    return closed


def _python_member(scanner: Scanner, notation: Pythonic, sign: str) -> Read[_Member]:
    """`sign` follows the key, if one is due."""
    pieces: list[str] = []
    bare: list[str] = []
    if sign == ":" and (yield from scanner.sees(*notation.quotes)):
        if not ((yield from _python_string(scanner, notation, pieces.append)) and (yield from scanner.skip(sign))):
            return None
    elif sign:
        yield from scanner.until(sign, pieces.append)
        pieces = [as_json("".join(pieces).strip())]
    yield from scanner.run(_PYTHON_BARE, bare.append)
    if not (yield from scanner.peek()):
        return None
    return "".join(pieces) + ": " * bool(sign), _number("".join(bare).strip())


def _number(text: str) -> str:
    """In JSON's spelling, if it is one of Python's others, such as `1_000`, `0x1f` or `.5`."""
    with suppress(ValueError):
        return str(int(text, 0))
    with suppress(ValueError):
        return json.dumps(float(text), allow_nan=False) if _LOOSE_FLOAT.search(text) else text
    return text


def _python_string(scanner: Scanner, notation: Pythonic, sink: Sink, *, lenient: bool = False) -> Read[bool]:
    """LFM2's template escapes nothing. So if `lenient`, a quote ends it only before a key or the call's end."""
    if not (quote := (yield from scanner.accept(*(3 * each for each in notation.quotes), *notation.quotes))):
        return False
    sink('"')
    while True:
        yield from scanner.run(_UNESCAPED, lambda text: sink(escaped(text, '"')))
        if (yield from scanner.accept(quote)):
            between, following = (yield from scanner.ahead(_AFTER_VALUE)) if lenient else ("", "")
            if not following or _ENDS_VALUE.fullmatch(between + following):
                sink('"')
                return True
            sink(escaped(quote, '"'))
        elif (yield from scanner.peek()) == "\\":
            sink((yield from _escape(scanner, quote)))
        elif character := (yield from scanner.character()):
            sink(escaped(character, '"'))
        else:
            return False


def _escape(scanner: Scanner, quote: str) -> Read[str]:
    """Reads one, and gives it as it stands in JSON. As in Python, a backslash that begins none is itself."""
    digits, following = yield from scanner.ahead(_ESCAPE_DIGITS)
    if code := _CODE.match(digits):
        yield from scanner.accept(code[0])
        number = int(code["octal"], 8) if code["octal"] else int(code[0][2:], 16)
        return f"\\u{number:04x}" if 0xD800 <= number < 0xE000 else escaped(chr(number), '"')
    if not following:  # the text ends within it
        yield from scanner.accept(digits)
        return ""
    if digits == "\\" and following in _ESCAPES and (following != "/" or quote == '"'):
        yield from scanner.accept(digits + following)
        return escaped(_ESCAPES[following], '"')
    return escaped((yield from scanner.character()), '"')
