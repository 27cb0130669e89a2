"""The ways other than JSON in which models write a call's arguments."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# Templates that print a value without `tojson` have taught their models Python's words.
SPELLINGS = {"true": "True", "false": "False", "null": "None"}


@dataclass(frozen=True, kw_only=True)
class Tagged:
    """Each argument stands in tags. A string is written as it is and any other value as JSON, so a schema types it."""

    before_key: str
    after_key: str
    before_value: str = ""
    after_value: str
    newline: str = ""  # after each of the tags that another tag follows
    padding: str = ""  # on each side of a value, and no part of it
    unclosed: tuple[str, ...] = ()  # after padding, these end a value whose closing tag the model forgot

    @property
    def middle(self) -> str:
        """All that stands between a key and its value."""
        return self.after_key + (self.before_value and self.newline + self.before_value) + self.padding

    def write(self, arguments: Mapping[str, Any]) -> str:
        texts = {key: value if isinstance(value, str) else as_json(value) for key, value in arguments.items()}
        closer = self.padding + self.after_value + self.newline
        return "".join(f"{self.before_key}{key}{self.middle}{text}{closer}" for key, text in texts.items())


@dataclass(frozen=True)
class Quoted:
    """As JSON without spaces, but keys are bare, and a string stands unescaped between two of `quote`."""

    quote: str

    def write(self, value: object) -> str:
        if isinstance(value, Mapping):
            return "{" + ",".join(f"{key}:{self.write(inner)}" for key, inner in value.items()) + "}"
        if isinstance(value, list):
            return f"[{','.join(map(self.write, value))}]"
        return self.quote + value + self.quote if isinstance(value, str) else as_json(value)


@dataclass(frozen=True)
class Pythonic:
    """Python's keyword arguments, in their parentheses. A value is a literal of Python's or of JSON's."""

    quotes: tuple[str, ...] = ("'", '"')  # the first is the one written

    def write(self, arguments: Mapping[str, Any]) -> str:
        return f"({', '.join(f'{key}={self._value(value)}' for key, value in arguments.items())})"

    def _value(self, value: object) -> str:
        if isinstance(value, str):
            return self.quotes[0] + escaped(value, self.quotes[0]) + self.quotes[0]
        return as_json(value) if isinstance(value, Mapping) else repr(value)


Notation = Tagged | Quoted | Pythonic


def escaped(text: str, quote: str) -> str:
    """As it stands between two of `quote`, with the escapes that JSON and Python share. Without a quote, as it is."""
    if not quote:
        return text
    inside = as_json(text)[1:-1]
    return inside if quote == '"' else inside.replace('\\"', '"').replace(quote, "\\" + quote)


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
