"""Replies that are a series of messages, each with a header that says whom it is for, as in gpt-oss's harmony."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvell.text.scanner import Read, Scanner

NAME_CHARACTERS = r"[\w.:/-]"
_LONGEST_HEADER = 200  # characters beside a tool's name; what runs on for longer is a body that lacks its marker


@dataclass(frozen=True, kw_only=True)
class Channels:
    """A message is `start`, `role`, then `channel` with its name and perhaps a recipient, `body`, text and `end`."""

    start: str
    role: str
    channel: str
    body: str
    end: str
    constrain: str  # before the type of a body
    recipient: str
    namespace: str  # of the recipients that are the client's tools
    thought: str  # this and the next two are the channels' names
    aside: str  # for text before a call
    answer: str
    efforts: tuple[str, ...]  # of reasoning, which cannot be turned off; the least first

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.start, self.channel, self.body, self.end, self.constrain)

    @property
    def restart(self) -> str:
        """What stands between a body and the next header."""
        return self.end + self.start + self.role

    def header(self, channel: str) -> str:
        return self.channel + channel + self.body


class Header(NamedTuple):
    thinks: bool = False
    recipient: str = ""
    rest: str = ""  # the start of a body that no marker opened
    whole: bool = True  # the text went on after it


def read_header(scanner: Scanner, form: Channels, odd_names: Sequence[str], *, begun: bool = False) -> Read[Header]:
    """Models repeat, misspell and leave out parts of a header, so it is searched and not parsed.

    `begun`: its first marker may have been read, as the end of the message before.
    """
    scanner.passed()
    yield from scanner.space()
    if not begun and not (yield from scanner.sees(*form.markers, form.recipient)):
        cut = yield from scanner.ends_within(*form.markers)
        return Header(rest="" if cut else scanner.passed())
    text, marked = scanner.passed(), ""
    limit = len(text) + _LONGEST_HEADER + max(map(len, odd_names), default=0)
    while len(text) < limit and not (marked := (yield from scanner.accept(form.body))):
        following = yield from scanner.peek()
        if not following or (following == "{" and form.recipient in text):
            break
        if text.strip() and (yield from scanner.sees(form.end)):
            break
        text += (yield from scanner.accept(*form.markers)) or (yield from scanner.character())
    name = "|".join([*map(re.escape, odd_names), f"{NAME_CHARACTERS}*"])
    address = f"{re.escape(form.recipient)}((?:{re.escape(form.namespace)})?(?:{name}))"
    rest = ""
    if not marked:
        words = (*form.markers, form.role, form.thought, form.aside, form.answer, "json")
        known = re.match(rf"(?:\s|{address}|{'|'.join(map(re.escape, words))})*", text)
        assert known
        text, rest = known[0], text[known.end() :]
    found = re.search(address, text)
    whole = bool(marked or (yield from scanner.peek()))
    return Header(form.thought in re.sub(address, "", text), found[1] if found else "", rest, whole)
