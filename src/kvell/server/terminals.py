"""Lark for a format's markers, and for the unescaped text between them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from kvell.server.input_rules import matching, searching
from kvell.server.json_rules import quoted
from kvell.server.wire import Json

_HEX, _BYTE = "[0-9a-fA-F]", "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DATE = f"([0-9]{{4}}-{_DAY}|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_MINUTE})"
_SPAN = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_MAILBOX, _GROUP = "[a-zA-Z0-9_%+'-]+", f"{_HEX}{{1,4}}"
_IN_URI = rf"([a-zA-Z0-9._~!$&'()*+,;=:@\/?-]|%{_HEX}{{2}})*"


def _groups(most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most else ""


_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)({_SPAN})?|{_SPAN}|[0-9]+W)",
    "email": rf"{_MAILBOX}(\.{_MAILBOX})*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": "|".join([f"{_GROUP}(:{_GROUP}){{7}}", *(f"{_groups(left)}::{_groups(7 - left)}" for left in range(8))]),
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": f"[a-zA-Z][a-zA-Z0-9+.-]*:{_IN_URI}(#{_IN_URI})?",
}


class Spelling(NamedTuple):
    tokens: Mapping[str, int]  # of the markers that are single tokens, which a grammar has to name by id
    markers: tuple[str, ...]

    def literal(self, text: str) -> str:
        pieces = filter(None, re.split(f"({'|'.join(map(re.escape, self.markers))})", text))
        return " ".join(f"<[{self.tokens[piece]}]>" if piece in self.tokens else quoted(piece) for piece in pieces)

    def closed(self, text: str, closer: str, define: Callable[[str], str]) -> str:
        """The terminal `text`, then `closer`. The lexer never goes back, so a spelled closer joins the terminal."""
        return f"{text} {self.literal(closer)}" if closer in self.tokens else define(f"{text} {quoted(closer)}")


def without(markers: Iterable[str]) -> str:
    """Any text that has none of `markers`."""
    return f"/(?s:.*)/ & ~(/(?s:.*)/ ({' | '.join(map(quoted, markers))}) /(?s:.*)/)"


def string_conditions(schema: Json, quote: str) -> list[str]:
    """Terminals that a string of a repaired schema matches within `quote`, all of them. Raises `ValueError`."""
    conditions = [searching(schema["pattern"], quote)] if "pattern" in schema else []
    if "format" in schema:
        conditions.append(matching(_FORMATS[schema["format"]], quote))
    if "minLength" in schema or "maxLength" in schema:
        least, most = (schema.get(keyword, "") for keyword in ("minLength", "maxLength"))
        if not all(count == "" or (isinstance(count, int | float) and 0 <= count < 2**32) for count in (least, most)):
            raise ValueError("a length is not a count")
        conditions.append(matching(f"(?s:.{{{int(least or 0)},{most if most == '' else int(most)}}})", quote))
    return conditions
