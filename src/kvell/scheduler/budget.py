"""How much one step may hold."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from kvell.scheduler.cost import StepCost
from kvell.scheduler.request import Request, Span

_PAUSE_SHARE = 0.8  # of the pause target is planned for; the rest absorbs noise
_LEAST_STRETCH = 1.5  # prompts may always make a step this much longer, so that no target can bring them to a halt


@dataclass(frozen=True)
class StepLimits:
    running: int  # requests
    step_tokens: int
    prompts: float = math.inf  # that are read in one step


def planned_seconds(streams: Iterable[Span]) -> float:
    """How long a step may be planned to take."""
    return _PAUSE_SHARE * min((span.request.terms.pause_seconds for span in streams), default=math.inf)


class Budget:
    """Streams come first. Prompts share the tokens that are left, and the time under the streams' pause targets."""

    def __init__(
        self, limits: StepLimits, cost: StepCost, streams: list[Span], cut: Callable[[Request, int, int], int]
    ) -> None:
        """`cut` says where a span from one position to another should end instead."""
        self._limits, self._cost, self._streams, self._cut = limits, cost, streams, cut
        self._prompts: dict[Request, int] = {}
        self._tokens = limits.step_tokens - len(streams)
        self._work = math.inf
        if (seconds := planned_seconds(streams)) < math.inf:
            taken = cost.work_of(streams)
            seconds = max(seconds, _LEAST_STRETCH * cost.seconds(taken))
            self._work = cost.work_within(seconds) - taken

    @property
    def spent(self) -> bool:
        return (
            self._tokens <= 0 or (self._work <= 0 and bool(self._prompts)) or len(self._prompts) >= self._limits.prompts
        )

    def give(self, request: Request, share: float = 1.0) -> None:
        """Lengthens a request's span, by up to `share` of what is left."""
        given = self._prompts.get(request, 0)
        start, scored = request.computed + given, request.next_output < request.known - 1
        length = min(request.known - start, math.ceil(self._tokens * share))
        length = max(0, self._cut(request, request.computed, start + length) - start)
        if self._work < math.inf:
            affordable = self._cost.length_for(start, max(0.0, self._work * share), scored)
            cut, length = affordable < length, min(length, max(affordable, not self._prompts))
            self._work = 0 if cut and share == 1 else self._work - self._cost.work(start, length, scored * length)
            length = self._cut(request, request.computed, start + length) - start
        if length > 0:
            self._prompts[request] = given + length
            self._tokens -= length

    def spans(self) -> list[Span]:
        return self._streams + [Span(request, request.computed, length) for request, length in self._prompts.items()]
