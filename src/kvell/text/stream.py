"""Tokens in, text that is safe to send out."""

from __future__ import annotations

from bisect import bisect_left
from codecs import utf_8_decode
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kvell.text.tokenizer import Tokenizer

_CONTINUATION_BYTES = range(0x80, 0xC0)
_MOST_SPACE = 8  # characters before a reasoning block


class Reasoning(NamedTuple):
    """A block with which the text may open, and in which stop strings do not count."""

    opener: str
    closer: str
    begun: bool  # by the prompt
    header_end: str = ""  # a header stands before the answer, with or without the block, and this ends it


class TextStream:
    """The text of one choice. The work per token does not grow with the output. A shallow copy goes on by itself."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        *,
        stop: Iterable[str] = (),
        include_stop: bool = False,
        skip_special_tokens: bool = True,
        reasoning: Reasoning | None = None,
    ) -> None:
        self.stopped_by: str | None = None
        self._token_bytes = tokenizer.token_bytes
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._stops = sorted(filter(None, stop))
        self._initials = frozenset(string[0] for string in self._stops)
        self._include_stop = include_stop
        self._reasoning = reasoning if self._stops else None  # None once the answer has begun
        self._closed = False  # whether the reasoning has
        self._unsure = ""  # what may be the start of the marker that is due
        self._held = ""  # the longest end of the text that begins a stop string
        self._partial = b""  # an unfinished character
        self._started = False
        self._prompt_end = self._last_bytes(prompt_ids)
        self._drops_space = tokenizer.drops_first_space and not self._prompt_end

    def push(self, token: int, may_stop: bool = True) -> str:
        """Add a token, and return the new text up to any unfinished character or possible stop string.

        A stop string that ends within this token counts only if `may_stop`. After one, no more text comes.
        """
        if token in self._skipped or self.stopped_by is not None:
            return ""
        data = self._token_bytes(token)
        if not self._started and data:
            data = self._start(data)
        data = self._partial + data
        text, used = utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        thought, text = self._split(self._reasoning, text) if self._reasoning else ("", text)
        if not self._held and self._initials.isdisjoint(text):
            return thought + text
        return thought + self._release(text, may_stop)

    def finish(self) -> str:
        """What was held back. A character that was cut short comes out as U+FFFD."""
        rest = self._unsure + self._held + self._partial.decode(errors="replace")
        self._unsure, self._held, self._partial = "", "", b""
        return rest

    def _split(self, reasoning: Reasoning, new: str) -> tuple[str, str]:
        """Into what belongs to the reasoning, with the space after it, and what belongs to the answer."""
        text, self._unsure, thought = self._unsure + new, "", ""
        if not reasoning.begun:
            if len(text) <= _MOST_SPACE + len(reasoning.opener) and reasoning.opener[:-1].startswith(text.lstrip()):
                self._unsure = text
                return "", ""
            if not text.lstrip().startswith(reasoning.opener):
                return self._past_block(reasoning, "", text)
            self._reasoning = reasoning._replace(begun=True)
        if not self._closed:
            before, closer, after = text.partition(reasoning.closer)
            if not closer:
                safe = next(at for at in range(len(text) + 1) if reasoning.closer.startswith(text[at:]))
                self._unsure = text[safe:]
                return text[:safe], ""
            self._closed, thought, text = True, before + closer, after
        if answer := text.lstrip():
            return self._past_block(reasoning, thought + text[: len(text) - len(answer)], answer)
        return thought + text, ""

    def _past_block(self, reasoning: Reasoning, thought: str, rest: str) -> tuple[str, str]:
        if not reasoning.header_end:
            self._reasoning = None
            return thought, rest
        self._reasoning, self._closed = Reasoning("", reasoning.header_end, begun=True), False
        header, answer = self._split(self._reasoning, rest)
        return thought + header, answer

    def _last_bytes(self, prompt_ids: Sequence[int]) -> bytes:
        """Enough of the prompt's end to hold an unfinished character."""
        end = b""
        for token in reversed(prompt_ids):
            if token not in self._skipped and len(end := self._token_bytes(token) + end) >= 3:
                break
        return end

    def _start(self, data: bytes) -> bytes:
        self._started = True
        if self._drops_space:
            return data.removeprefix(b" ")
        if data[0] in _CONTINUATION_BYTES:  # a prompt of token ids may end inside a character
            _, used = utf_8_decode(self._prompt_end, "replace", False)
            return self._prompt_end[used:] + data
        return data

    def _release(self, new: str, may_stop: bool) -> str:
        text = self._held + new
        if may_stop and (match := self._first_match(text)):
            end, start = match
            self.stopped_by = text[start:end]
            self._held, self._partial = "", b""
            return text[: end if self._include_stop else start]
        # A character is passed over once and then released, so this loop is short on average.
        safe = 0
        while safe < len(text) and not (text[safe] in self._initials and self._begins_a_stop(text[safe:])):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def _first_match(self, text: str) -> tuple[int, int] | None:
        """(end, start) of the stop string that is complete first, so that token boundaries make no difference."""
        first_end = len(self._held) + 1
        matches = [
            (start + len(string), start)
            for string in self._stops
            if string in text and (start := text.find(string, max(0, first_end - len(string)))) >= 0
        ]
        return min(matches) if matches else None

    def _begins_a_stop(self, text: str) -> bool:
        at = bisect_left(self._stops, text)
        return at < len(self._stops) and self._stops[at].startswith(text)
