"""The free text of a call to a custom tool, which a model writes as the arguments `{"input": text}`."""

from __future__ import annotations

import re

from pydantic_core import from_json

_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_ESCAPE = re.compile(r"\\(?:u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|.)", re.DOTALL)
_UNFINISHED = re.compile(r"\\(u[dD][89abAB][0-9a-fA-F]{2}(\\(u[0-9a-fA-F]{0,3})?)?|u[0-9a-fA-F]{0,3})?\Z")
_PLAIN = re.compile(r'[^"\\]+')


class CustomInput:
    """Gives the text as the arguments arrive, the same however they are cut."""

    def __init__(self) -> None:
        self._held = ""
        self._open = self._closed = False

    def push(self, arguments: str) -> str:
        if self._closed:
            return ""
        held, at, pieces = self._held + arguments, 0, []
        if not self._open and (opening := _OPENING.match(held)):
            self._open, at = True, opening.end()
        while self._open and at < len(held) and not _UNFINISHED.match(held, at):
            if not (found := _PLAIN.match(held, at) or _ESCAPE.match(held, at)):
                self._closed = True
                break
            pieces.append(_unescaped(found[0]) if held[at] == "\\" else found[0])
            at = found.end()
        self._held = held[at:]
        return "".join(pieces)

    def finish(self) -> str:
        """The rest. A model that no grammar guides may name the argument otherwise, or write no object at all."""
        if self._open:
            return ""
        try:
            value = from_json(self._held, allow_partial="trailing-strings")
        except ValueError:
            return self._held
        if isinstance(value, dict) and ("input" in value or len(value) <= 1):
            value = value.get("input", next(iter(value.values()), ""))
        return value if isinstance(value, str) else self._held


def _unescaped(escape: str) -> str:
    try:
        return str(from_json(f'"{escape}"'))
    except ValueError:
        return escape
