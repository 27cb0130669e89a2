"""The layout that chat completions and completions share: a head and a list of choices."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from kvell.engine.outputs import Completion
from kvell.errors import KvellError
from kvell.server.schemas import GenerationBody
from kvell.server.wire import Json, describe_error, dump, event


class ChoicesWriter(ABC):
    def __init__(self, body: GenerationBody) -> None:
        self._include_usage = bool(body.stream_options and body.stream_options.include_usage)

    @abstractmethod
    def head(self) -> Json:
        """The fields that stand beside the choices."""

    @abstractmethod
    def choice(self, piece: Completion) -> Json:
        """A whole choice or, in a stream, its next piece."""

    def whole(self, choices: Sequence[Completion], usage: Json, extras: Json) -> Iterator[bytes]:
        opening = dump({**self.head(), **extras, "usage": usage})[:-1] + b',"choices":['
        for number, choice in enumerate(choices):
            yield (b"," if number else opening) + dump(self.choice(choice))
        yield b"]}"

    def opening(self) -> bytes:
        return b""

    def events(self, piece: Completion, extras: Json) -> bytes:
        chunk = {**self.head(), "choices": [self.choice(piece)], **extras}
        return event({**chunk, "usage": None} if self._include_usage else chunk)

    def ending(self, usage: Json) -> bytes:
        last = event({**self.head(), "choices": [], "usage": usage}) if self._include_usage else b""
        return last + b"data: [DONE]\n\n"

    def failure(self, error: KvellError) -> bytes:
        return event(describe_error(error)[1])  # without [DONE], which would pass for a complete answer
