"""Reading arguments that a model writes in another notation, and passing them on as JSON while they arrive."""

from __future__ import annotations

import re
from collections.abc import Sequence

from kvell.text.notation import Quoted, Tagged, as_json
from kvell.text.scanner import Read, Scanner, Sink
from kvell.text.value_types import Schema, Types, argument_types

_UNTAGGED = re.compile(r"[^<]*")
_KEY = re.compile(r"[^:]*")
_BARE = re.compile(r'[^,{}\[\]<"]*')
_LONGEST_NULL = len("null")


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


def read_quoted(scanner: Scanner, notation: Quoted, sink: Sink) -> Read[bool]:
    """Passes on the object that comes next, and says whether it was closed."""
    closers: list[str] = []
    separator = ""
    while True:
        yield from scanner.space()
        if closers and (yield from scanner.accept(closers[-1])):
            sink(closers.pop())
            if not closers:
                return True
        else:
            key, bare = "", ""
            if closers and (found := (yield from _member(scanner, notation, keyed=closers[-1] == "}"))):
                key, bare = found
            elif closers:
                return False
            sink(separator + key)
            if bare:
                sink(Types().json(bare))
            elif opener := (yield from scanner.accept("{", "[")):
                sink(opener)
                closers.append("}" if opener == "{" else "]")
                separator = ""
                continue
            elif not (yield from _string(scanner, notation, sink)):
                return False
        separator = ", "
        yield from scanner.skip(",")


def _member(scanner: Scanner, notation: Quoted, *, keyed: bool) -> Read[tuple[str, str] | None]:
    """The JSON of a key, if one is due, and the value if that is a bare word. None if the text ends first."""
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
