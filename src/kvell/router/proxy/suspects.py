"""Finds the request that kills replicas, among those that were on one as it died.

One death proves nothing, so all of them are suspects and are sent again. They take turns, the latest arrival first:
each has a replica to itself among suspects for longer than the last one survived it. A second death then has a culprit.
"""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from kvell.router.proxy.replica import Replica
from kvell.router.proxy.wire import ProxyError

logger = logging.getLogger("kvell")

MOST_CASES = 4096
_MOST_DEATHS = 3  # so many are enough without a trial
_BAR_SECONDS = 300  # doubled by each further death
_WAIT_SECONDS = 5.0  # for a turn; a crash under load must not put hundreds of long answers in single file
_POLL_SECONDS = 0.05


@dataclass(eq=False)
class _Case:
    deaths: int = 0
    last_life: object = None  # equal bodies that were on one replica have seen one death
    trial_seconds: float = 0.0
    barred_until: float = 0.0


@dataclass
class _Trial:
    case: _Case
    until: float


@dataclass
class Attempt:
    """One request on one replica."""

    digest: bytes
    replica: Replica
    epoch: str | None
    falls: int
    began: float = field(default_factory=time.monotonic)


class Suspects:
    """A request is known by a digest of its route and body, so a client's own retries are the same request."""

    def __init__(self) -> None:
        self._cases: OrderedDict[bytes, _Case] = OrderedDict()  # least recently used first
        self._trials: WeakKeyDictionary[Replica, _Trial] = WeakKeyDictionary()
        self._waiting: list[_Case] = []

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._cases

    def check(self, digest: bytes) -> None:
        """Raises if the request is barred. The status is one that clients do not retry."""
        if (case := self._cases.get(digest)) and (left := case.barred_until - time.monotonic()) > 0:
            self._cases.move_to_end(digest)
            message = f"{case.deaths} replicas died with this request. Change it, or wait {math.ceil(left)} seconds."
            raise ProxyError(400, message, "request_barred")

    async def admit(self, digest: bytes, candidates: Callable[[], list[Replica]]) -> list[Replica]:
        """Those of the candidates that the request may go to, once it is its turn. Begin the attempt at once."""
        if (case := self._cases.get(digest)) is None:
            return candidates()
        deadline = time.monotonic() + _WAIT_SECONDS
        self._waiting.append(case)
        try:
            while True:
                await asyncio.sleep(_POLL_SECONDS)  # at first, for the others of that death to join the line
                self.check(digest)
                replicas, now = candidates(), time.monotonic()
                trials = {replica: trial for replica in replicas if (trial := self._trials.get(replica))}
                if own := [replica for replica, trial in trials.items() if trial.case is case]:
                    return own
                free = [replica for replica in replicas if replica not in trials or trials[replica].until <= now]
                if free and all(case.trial_seconds <= other.trial_seconds for other in self._waiting):
                    return free
                if not replicas or now > deadline:
                    return [replica for replica in replicas if replica not in trials] or replicas
        finally:
            self._waiting.remove(case)

    @contextmanager
    def attempt(self, digest: bytes, replica: Replica) -> Iterator[Attempt]:
        attempt, own = Attempt(digest, replica, replica.epoch, replica.falls), None
        if case := self._cases.get(digest):
            trial = self._trials.get(replica)
            if not trial or trial.until <= attempt.began or case.trial_seconds < trial.case.trial_seconds:
                own = self._trials[replica] = _Trial(case, attempt.began + case.trial_seconds)
        try:
            yield attempt
        finally:
            if own and self._trials.get(replica) is own:
                del self._trials[replica]

    def accuse(self, attempt: Attempt) -> None:
        """Its replica has died. Call this before the attempt ends."""
        if not attempt.digest:
            return
        case = self._cases.setdefault(attempt.digest, _Case())
        self._cases.move_to_end(attempt.digest)
        if len(self._cases) > MOST_CASES:
            self._cases.popitem(last=False)
        now, life = time.monotonic(), (attempt.replica.url, attempt.epoch, attempt.falls)
        if life != case.last_life:
            case.deaths, case.last_life = case.deaths + 1, life
            case.trial_seconds = 1 + 2 * (now - attempt.began)
        trial = self._trials.get(attempt.replica)
        on_trial = case.deaths > 1 and trial is not None and trial.case is case
        if (on_trial or case.deaths >= _MOST_DEATHS) and case.barred_until <= now:
            seconds = _BAR_SECONDS * 2 ** (case.deaths - 2)
            case.barred_until = now + seconds
            logger.warning("%d replicas died with one request, which is barred for %d seconds.", case.deaths, seconds)

    def acquit(self, attempt: Attempt) -> None:
        self._cases.pop(attempt.digest, None)
