"""Splitting a model's reply into reasoning, text and tool calls, as it is written."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Literal, NamedTuple

from kvell.text.arguments import read_nested, read_tagged
from kvell.text.calls import FENCES, NAME_CHARACTERS, THINK, Block, CallFormat
from kvell.text.channels import Channels, Header, read_header
from kvell.text.notation import Pythonic, Tagged
from kvell.text.scanner import Read, Scanner, discard
from kvell.text.value_types import Schema

Kind = Literal["reasoning", "text", "call", "arguments"]
Thinking = Literal["never", "maybe", "begun"]  # "begun": the prompt has opened the block

_ANYTHING = re.compile(r".*", re.DOTALL)
_NAME = re.compile(f"{NAME_CHARACTERS}*")
_NUMBER = re.compile(r":[0-9]+\Z")
_ARGUMENT_KEYS = ("arguments", "parameters")
_CALL_KEYS = ("name", "function", "type", "id", *_ARGUMENT_KEYS)


class Part(NamedTuple):
    kind: Kind
    text: str  # of a "call", the tool's name; its "arguments" follow


@dataclass(frozen=True, kw_only=True)
class Expected:
    """What a reply may hold beside text."""

    thinking: Thinking = "never"
    reasoning: Block = THINK
    wrapper: Block | None = None  # may stand around the answer that follows reasoning, and is dropped
    gap: str = ""  # opens an answer and is dropped, because the template writes it again
    channels: Channels | None = None  # the reply is messages; if thinking is "never", the prompt has opened the answer
    calls: CallFormat | None = None
    schemas: Mapping[str, Schema] = field(default_factory=dict)  # of each tool's arguments
    names: frozenset[str] = frozenset()  # a call that no marker announces counts only if it names one of these
    forced: bool = False  # a grammar allows nothing but calls
    parallel: bool = True  # if not, calls after the first are dropped

    @property
    def markers(self) -> tuple[str, ...]:
        """What the parser must see, even if it is a special token."""
        thinking = () if self.thinking == "never" else (*self.reasoning.markers, *(self.wrapper or ()))
        return (*(marker for form in (self.calls, self.channels) if form for marker in form.markers), *thinking)


@dataclass
class _Call:
    announced: bool  # by a marker
    name: str | None = None
    early_arguments: str | None = None  # those that came before the name
    begun: bool = False
    has_arguments: bool = False


class ReplyParser:
    """One reply. What looks like a call at first, and turns out not to be, comes out as text."""

    def __init__(self, expected: Expected) -> None:
        self.calls = 0
        self.call_is_open = False  # the last call's arguments have not been closed
        self._expected, self._scanner = expected, Scanner()
        self._parts: list[Part] = []
        self._cut_short = self._dropping = False
        names = {*expected.names, *expected.schemas}
        self._odd_names = sorted((name for name in names if not _NAME.fullmatch(name)), reverse=True)
        self._steps = self._messages(expected.channels) if expected.channels else self._reply()

    def push(self, text: str, *, last: bool = False, cut_short: bool = False) -> list[Part]:
        """The parts that are now certain. In a reply that is `cut_short`, a call with half a name is dropped."""
        self._cut_short = cut_short
        self._scanner.feed(text, last)
        next(self._steps, None)
        parts, self._parts = self._parts, []
        return merge(parts)

    def _emit(self, kind: Kind, text: str) -> None:
        # Beside forced calls there is no text, only as much of a marker as max_tokens allowed.
        if text and not (self._expected.forced if kind == "text" else self._dropping):
            self._parts.append(Part(kind, text))

    def _reply(self) -> Read[None]:
        scanner, expected = self._scanner, self._expected
        gap = yield from scanner.accept(expected.gap)
        scanner.passed()
        closers = yield from self._reasoning()
        if not (form := expected.calls):
            self._emit("text", scanner.passed())
            if closers and (yield from self._prose("text", closers)):
                yield from scanner.space()
            yield from scanner.run(_ANYTHING, partial(self._emit, "text"))
            return
        yield from scanner.space()
        if form.name_first and not gap:  # a newline stands where a call would have its name
            scanner.passed()
        announced = bool((yield from scanner.accept(*form.openers))) or expected.forced
        yield from self._calls(form, announced) if announced else self._unannounced_calls(form)
        while True:
            if announced and not (yield from scanner.peek()) and self._cut_short:  # known only once the end is
                return
            self._emit("text", scanner.passed())
            openers = (*form.openers, *form.weak_openers)
            while (marker := (yield from self._prose("text", (*openers, *closers)))) in closers:
                closers = ()
                yield from scanner.space()
            if not marker:
                return
            yield from self._calls(form, announced := marker in form.openers)

    def _messages(self, form: Channels) -> Read[None]:
        scanner, enders = self._scanner, (form.end, form.start, form.channel)  # a model may leave out the first
        written: set[Kind] = set()
        header = Header()
        if self._expected.thinking != "never":
            header = yield from read_header(scanner, form, self._odd_names)
        while header.whole or not self._cut_short:
            if not (yield from self._addressed_call(form, header, enders)):
                kind: Kind = "reasoning" if header.thinks else "text"
                if header.rest or not ((yield from scanner.sees(*enders)) or (yield from scanner.ends_within(*enders))):
                    self._emit(kind, "\n\n" * (kind in written) + header.rest)
                    written.add(kind)
                yield from self._prose(kind, enders)
            if not (yield from scanner.peek()):
                return
            header = yield from read_header(scanner, form, self._odd_names, begun=True)

    def _addressed_call(self, form: Channels, header: Header, enders: Sequence[str]) -> Read[bool]:
        """Reads the message as a call, if it is one."""
        scanner, name = self._scanner, header.recipient.removeprefix(form.namespace)
        if not self._expected.calls or name in ("", form.role):
            return False
        # The tools that the model was trained with are in no namespace, and only some of them take JSON.
        if name == header.recipient and name not in self._expected.names and (yield from scanner.peek()) != "{":
            return False
        self._begin(call := _Call(announced=True, name=name))
        yield from scanner.space()
        if (yield from scanner.peek()) == "{":
            yield from self._arguments(call)
            while (yield from scanner.peek()) and not (yield from scanner.accept(*enders)):
                yield from scanner.character()
            return True
        empty = (yield from scanner.sees(*enders)) or not (yield from scanner.peek())
        if (yield from self._prose("arguments", enders)) or not self._cut_short:  # a custom tool's free text
            self._close("{}" if empty else "")
        return True

    def _reasoning(self) -> Read[tuple[str, ...]]:
        """Reads it if there is any, and gives the closer of a wrapper that has opened after it."""
        scanner, expected = self._scanner, self._expected
        if expected.thinking == "never":
            return ()
        yield from scanner.space()
        if not (yield from scanner.accept(expected.reasoning.opener)) and expected.thinking != "begun":
            return ()
        yield from scanner.space()
        scanner.passed()
        yield from self._prose("reasoning", (expected.reasoning.closer,))
        yield from scanner.space()
        wrapped = expected.wrapper and (yield from scanner.accept(expected.wrapper.opener))
        yield from scanner.space()
        scanner.passed()
        return (expected.wrapper.closer,) if expected.wrapper and wrapped else ()

    def _prose(self, kind: Kind, markers: Sequence[str]) -> Read[str]:
        """Emits up to one of `markers`, less the space before it, and gives that marker, or "" at the end."""
        scanner, emit = self._scanner, partial(self._emit, kind)
        plain = re.compile(rf"[^\s{re.escape(''.join(marker[0] for marker in markers))}]*")
        while True:
            yield from scanner.run(plain, emit)
            scanner.passed()
            yield from scanner.space()
            if marker := (yield from scanner.accept(*markers)):
                return marker
            more = yield from scanner.character()
            emit(scanner.passed())
            if not more:
                return ""

    def _unannounced_calls(self, form: CallFormat) -> Read[None]:
        """Those that open the reply: bare, or in fences, one after another."""
        scanner, closers = self._scanner, dict(() if form.name_first else FENCES)
        if not (opener := (yield from scanner.accept(*closers))):
            yield from self._calls(form, announced=False)
        while opener and (yield from self._calls(form, announced=False)):
            yield from scanner.accept(closers[opener])
            yield from scanner.space()
            scanner.passed()
            opener = yield from scanner.accept(*closers)

    def _calls(self, form: CallFormat, announced: bool) -> Read[bool]:
        """Reads a call or a list of them, and says whether it ended well. If not, the rest is in `Scanner.passed`."""
        scanner = self._scanner
        yield from scanner.space()
        if listed := (yield from scanner.accept("[")):
            yield from scanner.space()
        own = form.framed and ((listed or announced) if form.listed else not listed)  # `f(x)` alone is prose
        if own and (yield from scanner.peek()) != "{":  # any model may fall back into JSON
            return (yield from self._framed_calls(form, announced))
        while True:
            yield from scanner.space()
            call = _Call(announced)
            if form.name_first:
                yield from self._named_call(call)
            else:
                yield from self._object(call)
            if not call.begun:
                return False
            scanner.passed()
            yield from scanner.space()
            if not (yield from scanner.accept(",", ";")) and (yield from scanner.peek()) != "{":
                break
        for closer in ("]", "</tool_call>", *form.pieces(form.end)[1:]):
            yield from scanner.accept(closer)
            yield from scanner.space()
        scanner.passed()
        return True

    def _framed_calls(self, form: CallFormat, announced: bool) -> Read[bool]:
        """Models drop markers and space, so each is optional. A call is one once its arguments or its end begin."""
        scanner = self._scanner
        before, after, tail, end = map(form.pieces, (*form.head.split("%s"), form.tail, form.end))
        opener = "(" if isinstance(form.notation, Pythonic) else "{"
        opener = form.notation.before_key if isinstance(form.notation, Tagged) else opener
        while True:
            yield from scanner.skip(*before)
            yield from scanner.space()
            name = yield from self._name()
            name = _NUMBER.sub("", name) if form.numbered else name
            if not name or not (announced or name in self._expected.names):
                return False
            yield from scanner.skip(*after)
            yield from scanner.space()
            if not (following := (yield from scanner.sees(opener, *tail))):
                yield from scanner.ends_within(opener, *tail)
                return False
            self._begin(call := _Call(announced, name))
            if following == opener:
                yield from self._framed_arguments(form, call, (*tail, *end))
            else:
                self._close("{}")
            yield from scanner.skip(*tail)
            comma = form.listed and (yield from scanner.skip(","))
            yield from scanner.space()
            scanner.passed()
            if (yield from scanner.sees(*end[:1])) or not (comma or (yield from scanner.sees(*before[:1]))):
                break
        if not (yield from scanner.ends_within(*before[:1])):
            yield from scanner.skip(*end)
        yield from scanner.space()
        scanner.passed()
        return True

    def _framed_arguments(self, form: CallFormat, call: _Call, enders: Sequence[str]) -> Read[None]:
        scanner, emit = self._scanner, partial(self._emit, "arguments")
        if isinstance(form.notation, Tagged):
            schema = self._expected.schemas.get(call.name or "", {})
            closed = yield from read_tagged(scanner, form.notation, schema, enders, emit)
            if closed and ((yield from scanner.peek()) or not self._cut_short):  # or more were to come
                self._close("}")
        elif not form.notation:
            yield from self._arguments(call)
        elif (yield from read_nested(scanner, form.notation, emit)):
            self._close("")

    def _name(self) -> Read[str]:
        pieces = [(yield from self._scanner.accept(*self._odd_names))]
        yield from self._scanner.run(_NAME, pieces.append)
        return "".join(pieces)

    def _named_call(self, call: _Call) -> Read[None]:
        scanner = self._scanner
        call.name = yield from self._name()
        if not call.name or not (call.announced or call.name in self._expected.names):
            return
        if (yield from scanner.accept("[CALL_ID]")):
            yield from scanner.run(_NAME, discard)
        yield from scanner.accept("[ARGS]")
        yield from scanner.space()
        if (yield from scanner.peek()) == "{":
            self._begin(call)
            yield from self._arguments(call)

    def _object(self, call: _Call, nested: bool = False) -> Read[bool]:
        """Reads a call's keys, in any order, and says whether the object was closed."""
        scanner = self._scanner
        if not (yield from scanner.accept("{")):
            return False
        while True:
            yield from scanner.space()
            if (yield from scanner.accept("}")):
                if call.begun and not call.has_arguments:
                    call.has_arguments = True
                    self._close("{}")
                return True
            key = yield from self._string()
            yield from scanner.space()
            if key is None or not (call.announced or call.begun or key in _CALL_KEYS):
                return False
            if not (yield from scanner.accept(":")):
                return False
            yield from scanner.space()
            if key == "function" and not nested and (yield from scanner.peek()) == "{":
                closed = yield from self._object(call, nested=True)
            else:
                closed = yield from self._field(call, key)
            if not closed:
                return False
            yield from scanner.space()
            yield from scanner.accept(",")

    def _field(self, call: _Call, key: str) -> Read[bool]:
        if key in ("name", "function") and call.name is None:
            call.name = yield from self._string()
            if not call.name or not (call.announced or call.name in self._expected.names):
                return False
            if call.announced or call.early_arguments is not None:
                self._begin(call)
            if call.early_arguments is not None:
                self._close(call.early_arguments)
            return True
        if key not in _ARGUMENT_KEYS or call.has_arguments:
            return (yield from self._scanner.json(discard))
        if call.name is not None and not call.begun:
            self._begin(call)
        return (yield from self._arguments(call))

    def _arguments(self, call: _Call) -> Read[bool]:
        call.has_arguments = True
        first = yield from self._scanner.peek()
        if call.begun and first == "{":
            if closed := (yield from self._scanner.json(partial(self._emit, "arguments"))):
                self._close("")
            return closed
        pieces: list[str] = []
        if not (yield from self._scanner.json(pieces.append)):
            return False
        text = "".join(pieces)
        if first == '"' or text == "null":  # some models quote the arguments, as the API does
            text = _unquote(text) or "{}"
        if call.begun:
            self._close(text)
        else:
            call.early_arguments = text
        return True

    def _string(self) -> Read[str | None]:
        pieces: list[str] = []
        if (yield from self._scanner.peek()) == '"' and (yield from self._scanner.json(pieces.append)):
            return _unquote("".join(pieces))
        return None

    def _begin(self, call: _Call) -> None:
        call.begun = True
        self._dropping = self.calls > 0 and not self._expected.parallel
        if not self._dropping:
            self.calls += 1
            self.call_is_open = True
        self._emit("call", call.name or "")

    def _close(self, rest_of_arguments: str) -> None:
        self._emit("arguments", rest_of_arguments)
        if not self._dropping:
            self.call_is_open = False


def merge(parts: Sequence[Part]) -> list[Part]:
    """Joins neighbours of one kind, other than calls."""
    merged: list[Part] = []
    for kind, group in groupby(parts, key=lambda part: part.kind):
        run = list(group)
        merged += run if kind == "call" else [Part(kind, "".join(part.text for part in run))]
    return merged


def _unquote(text: str) -> str | None:
    try:
        value: str = json.loads(text, strict=False)
        value.encode()  # an escape can spell half of a surrogate pair, which no answer can carry
    except (ValueError, AttributeError):
        return None
    return value
