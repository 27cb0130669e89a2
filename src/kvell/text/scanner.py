"""Reading a text that arrives in pieces as if it were all there.

Each read is a generator that yields for as long as the text so far cannot decide its result. A parser built from
these reads therefore gives the same result however the text is cut. None goes back, so the work is linear.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Generator
from typing import TypeVar

Result = TypeVar("Result")
Read = Generator[None, None, Result]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")
_SCALAR = re.compile(r"[\w.+-]*")
_IN_STRING = re.compile(r'[^"\\]*')
_BETWEEN_STRINGS = re.compile(r'[^"{}\[\]]*')


def discard(text: str) -> None:
    pass


class Scanner:
    def __init__(self) -> None:
        self._text, self._at, self._ended = "", 0, False
        self._passed: list[str] = []

    def feed(self, text: str, last: bool) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, last

    def passed(self) -> str:
        """All that has been read since this was last called."""
        text, self._passed = "".join(self._passed), []
        return text

    def peek(self) -> Read[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def character(self) -> Read[str]:
        return self._advance(len((yield from self.peek())))

    def sees(self, *literals: str) -> Read[str]:
        """The first of `literals` that comes next, or "". It is not read."""
        for literal in literals:
            while len(self._text) - self._at < len(literal) and not self._ended:
                if not literal.startswith(self._text[self._at :]):
                    break
                yield
            if self._text.startswith(literal, self._at):
                return literal
        return ""

    def accept(self, *literals: str) -> Read[str]:
        """Reads the first of `literals` that comes next, or nothing."""
        return self._advance(len(found)) if (found := (yield from self.sees(*literals))) else ""

    def ends_within(self, *literals: str) -> Read[bool]:
        """Whether the text ends here or partway through one of `literals`. If so, it is read to its end."""
        for literal in literals:
            if not (yield from self.sees(literal)):
                left = len(self._text) - self._at
                if left < len(literal) and literal.startswith(self._text[self._at :]):
                    self._advance(left)
                    return True
        return False

    def ahead(self, run: re.Pattern[str]) -> Read[tuple[str, str]]:
        """What `run` matches, and the character after that or "". Neither is read.

        Every start of a match must be a match too, and a match must be short, since it is tried again for each piece.
        """
        while True:
            end = found.end() if (found := run.match(self._text, self._at)) else self._at
            if end < len(self._text) or self._ended:
                return self._text[self._at : end], self._text[end : end + 1]
            yield

    def skip(self, *literals: str) -> Read[bool]:
        """Reads each of `literals` in turn if it is there, and the space before it. Says whether the last was."""
        found = ""
        for literal in literals:
            yield from self.space()
            if not (found := (yield from self.accept(literal))) and len(literal) > 1:
                yield from self.ends_within(literal)
        return bool(found)

    def until(self, marker: str, sink: Sink) -> Read[bool]:
        """Passes on all before `marker`, and says whether that came."""
        plain = re.compile(f"[^{re.escape(marker[0])}]*")
        while True:
            yield from self.run(plain, sink)
            if (yield from self.accept(marker)):
                return True
            if (yield from self.ends_within(marker)):
                return False
            sink((yield from self.character()))

    def run(self, characters: re.Pattern[str], sink: Sink) -> Read[None]:
        """Reads a run of one class of characters, such as `[a-z]*`, and passes it on as it comes."""
        while True:
            if (match := characters.match(self._text, self._at)) and match.end() > self._at:
                sink(self._advance(match.end() - self._at))
            if self._at < len(self._text) or self._ended:
                return
            yield

    def space(self) -> Read[None]:
        return self.run(_SPACE, discard)

    def json(self, sink: Sink) -> Read[bool]:
        """Passes on one JSON value as it comes, and says whether it was closed. Only its nesting is checked."""
        if (first := (yield from self.peek())) not in ('"', "{", "["):
            yield from self.run(_SCALAR, sink)
            return first.isalnum() or first == "-"
        depth = 0
        while character := (yield from self.character()):
            sink(character)
            if character != '"':
                depth += 1 if character in "{[" else -1
            elif not (yield from self._rest_of_string(sink)):
                break
            if not depth:
                return True
            yield from self.run(_BETWEEN_STRINGS, sink)
        return False

    def _rest_of_string(self, sink: Sink) -> Read[bool]:
        while True:
            yield from self.run(_IN_STRING, sink)
            sink(character := (yield from self.character()))
            if character != "\\":
                return bool(character)
            sink((yield from self.character()))

    def _advance(self, count: int) -> str:
        text = self._text[self._at : self._at + count]
        self._at += count
        self._passed.append(text)
        return text
