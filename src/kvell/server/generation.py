"""The one internal request, to which every generating route translates its body."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from kvell.engine.outputs import Completion
from kvell.sampling.params import SamplingParams
from kvell.server.wire import Json


class Writer(Protocol):
    """Puts one request's output into the shape of its route."""

    def head(self) -> Json:
        """The fields that stand beside the choices."""

    def choice(self, piece: Completion) -> Json:
        """A whole choice or, in a stream, its next piece."""


@dataclass(frozen=True, kw_only=True)
class Generation:
    prompts: list[list[int]]
    params: SamplingParams
    stream: bool
    include_usage: bool  # in a stream; a whole answer always has it
    writer: Writer
