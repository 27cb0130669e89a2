"""How busy a node is, and how fast it reads prompts, judged from the requests that were sent to it.

The unit of work is one prompt token that attends to nothing.
"""

from __future__ import annotations

import math

ATTENTION_DEPTH = 16384  # a token this deep takes twice as long as the first; from 4,000 to 30,000 in common models
REQUEST_WORK = 32  # what a request costs even when all of it is cached

_FIRST_GUESS = 1e-3  # seconds for a unit of work
_MEMORY_SECONDS = 120  # evidence fades, so that a node that was slow once is tried again
_DOUBT = 4  # a node counts as average until it has done about this many requests' work
_NOISE = 1.4  # speeds within this factor of the fleet's count as the same
_OVERDUE_SHARE = 0.25


def prefill_work(cached: int, length: int) -> float:
    return REQUEST_WORK + (length - cached) * (1 + (length + cached) / (2 * ATTENTION_DEPTH))


class Pace:
    """Fading sums of the time spent on prompts, and of their work."""

    def __init__(self) -> None:
        self._seconds = self._work = self._requests = 0.0
        self._at = -math.inf

    @property
    def rate(self) -> float:
        """Seconds for a unit of work."""
        return self._seconds / self._work if self._seconds > 0 and self._work > 0 else _FIRST_GUESS

    @property
    def usual_work(self) -> float:
        return max(self._work / self._requests, REQUEST_WORK) if self._requests else prefill_work(0, 512)

    def rate_near(self, usual_rate: float, usual_work: float, now: float) -> float:
        """`rate`, or the fleet's unless there is good evidence that they differ."""
        weight, doubt = math.exp((self._at - now) / _MEMORY_SECONDS), _DOUBT * usual_work
        ratio = (weight * self._seconds / usual_rate + doubt) / (weight * self._work + doubt)
        # Equal nodes must tie, or noise alone sends every new prompt to one of them and churns its cache.
        return usual_rate if 1 / _NOISE < ratio < _NOISE else usual_rate * ratio

    def observe(self, work: float, seconds: float, now: float) -> None:
        weight, self._at = math.exp((self._at - now) / _MEMORY_SECONDS), now
        self._seconds = weight * self._seconds + seconds
        self._work = weight * self._work + work
        self._requests = weight * self._requests + 1

    def correct(self, more_work: float, observed_at: float) -> None:
        self._work = max(0.0, self._work + more_work * math.exp((observed_at - self._at) / _MEMORY_SECONDS))


class Load:
    def __init__(self) -> None:
        self.pace = Pace()
        self.requests = 0  # booked, and not ended
        self.tokens = 0  # that they hold, or will
        self.others_running = self.others_waiting = 0  # requests that came by another way
        self._prompts = 0  # booked, and without a first token
        self._work = 0.0  # of those prompts
        self._done = 0.0  # how much of it had been done at `_since`
        self._since = 0.0

    def queued(self, rate: float, now: float) -> float:
        """The prefill work that is left. It falls as time passes, and rises again once first tokens are overdue."""
        if not self._prompts:
            return 0.0
        done = self._done + (now - self._since) / rate
        return max(self._work - done, _OVERDUE_SHARE * done)

    def add_prompt(self, work: float, now: float) -> None:
        if not self._prompts:
            self._work, self._done, self._since = 0.0, 0.0, now
        self._prompts += 1
        self._work += work

    def end_prompt(self, work: float, rate: float, now: float) -> float:
        """Returns the time since the last prompt ended, or since the node was last without one."""
        seconds, self._since = now - self._since, now
        self._prompts -= 1
        self._work -= work
        self._done = min(max(0.0, self._done + seconds / rate - work), self._work)
        return seconds

    def withdraw_prompt(self, work: float) -> None:
        self._prompts -= 1
        self._work -= work

    def report(self, running: int, waiting: int) -> None:
        others = max(0, running + waiting - self.requests)
        self.others_waiting = min(others, max(0, waiting - self._prompts))
        self.others_running = others - self.others_waiting
