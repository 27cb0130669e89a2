"""What the engine needs from something that guesses a stream's next tokens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from kvell.cache.keys import Space
from kvell.program.step import Sampling
from kvell.scheduler.request import Request


class Draftable(Request):
    """While a step is planned and run, its drafts stand in `tokens` after the known ones."""

    sampling: Sampling


class Guess(NamedTuple):
    token: int
    odds: float  # how often a guess of this kind is right, before the request shows otherwise. One of a few values


class Drafter(Protocol):
    runs_a_model: bool  # so a guess takes about as long as a step

    def seconds(self, requests: Sequence[Draftable]) -> float:
        """What one call of `guess` for these requests would cost."""

    def guess(self, requests: Sequence[Draftable], depth: int, seconds: float) -> list[Guess | None]:
        """The token after each request's first `depth` drafts, within about `seconds`. Depths come in order, from 0."""

    def release(self, request: Draftable) -> None:
        """The request has stopped running."""

    def forget(self, space: Space) -> None:
        """Drops what is cached for a space."""
