"""Gets a step the token masks of its constrained choices. A choice whose mask is late sits the step out."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq
from typing import cast

import numpy as np
from numpy.typing import NDArray

from kvell.engine.choice import Choice, Job
from kvell.errors import KvellError
from kvell.sampling.grammar import Follower, Grammars
from kvell.sampling.worker import wait_for_any
from kvell.scheduler.budget import planned_seconds
from kvell.scheduler.core import Scheduler
from kvell.scheduler.request import Span

Rows = NDArray[np.uint32]  # [positions, words]: the mask of the next token, then one after each draft that is allowed

# A step waits for masks for this share of its own length, which is all that a slow constraint can cost the others.
_SHARE_OF_STEP, _LEAST_SECONDS = 0.25, 0.002
_SHARE_OF_PAUSE = 0.1


@dataclass(eq=False)
class _Following:
    follower: Follower
    told: dict[Choice, int] = field(default_factory=dict)  # how many of its tokens the follower has, for live choices
    drafts: dict[Choice, list[int]] = field(default_factory=dict)  # that each choice's last masks were asked for
    asked: list[Choice] = field(default_factory=list)  # in the open call
    ready: dict[Choice, Rows] = field(default_factory=dict)
    held: list[Choice] = field(default_factory=list)  # paused until the open call ends
    ended: list[int] = field(default_factory=list)


class Masks:
    """Belongs to the step thread."""

    def __init__(self, grammars: Grammars, scheduler: Scheduler, fail: Callable[[Job, KvellError], None]) -> None:
        self._grammars, self._scheduler, self._fail = grammars, scheduler, fail
        self._jobs: dict[Job, _Following] = {}

    @property
    def awaited(self) -> bool:
        return any(following.follower.busy for following in self._jobs.values())

    def collect(self) -> None:
        """Takes the answers that came too late for their step."""
        for job, following in list(self._jobs.items()):
            self._receive(job, following)

    def wait(self, seconds: float) -> None:
        wait_for_any((each.follower.worker for each in self._jobs.values() if each.follower.busy), seconds)

    def attach(self, spans: list[Span]) -> list[tuple[Span, Rows | None]]:
        """The spans that can run, cut before the first draft that a constraint forbids. May fail jobs."""
        bound = [span for span in spans if _samples_under_constraint(span)]
        if not bound:
            return [(span, None) for span in spans]
        self._fetch(bound, self._patience(spans))
        planned: list[tuple[Span, Rows | None]] = []
        for span in spans:
            choice = cast(Choice, span.request)
            if choice not in self._scheduler.running:
                continue
            if not _samples_under_constraint(span):
                planned.append((span, None))
            elif (rows := self._rows(span)) is not None:
                planned.append((span._replace(length=choice.known - span.start + len(rows) - 1), rows))
            else:
                choice.paused = True
                self._jobs[choice.job].held.append(choice)
        return planned

    def forget(self, choice: Choice) -> None:
        """The choice has ended. A job keeps a process only while one of its choices is under way."""
        if following := self._jobs.get(choice.job):
            following.ready.pop(choice, None)
            following.drafts.pop(choice, None)
            if following.told.pop(choice, None) is not None:
                following.ended.append(choice.index)
            if not following.told:
                self._jobs.pop(choice.job).follower.worker.close()

    def close(self) -> None:
        while self._jobs:
            self._jobs.popitem()[1].follower.worker.close()

    def _patience(self, spans: list[Span]) -> float:
        cost = self._scheduler.cost
        seconds = max(_LEAST_SECONDS, _SHARE_OF_STEP * cost.seconds(cost.work_of(spans)))
        return min(seconds, _SHARE_OF_PAUSE * planned_seconds(spans))

    def _fetch(self, spans: list[Span], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        by_job: dict[Job, list[Span]] = {}
        for span in spans:
            if (choice := cast(Choice, span.request)).generated:  # the first token's mask came with the constraint
                by_job.setdefault(choice.job, []).append(span)
        pending = {job: following for job, wanted in by_job.items() if (following := self._ask(job, wanted))}
        while pending and (left := deadline - time.monotonic()) > 0:
            wait_for_any((following.follower.worker for following in pending.values()), left)
            for job, following in pending.items():
                self._receive(job, following)
            pending = {job: following for job, following in pending.items() if following.follower.busy}

    def _ask(self, job: Job, spans: list[Span]) -> _Following | None:
        """Returns the job's state if a call has been made."""
        if job not in self._jobs:
            assert job.constraint
            try:
                self._jobs[job] = _Following(self._grammars.follower(job.constraint))
            except KvellError as error:
                self._fail(job, error)
                return None
        following, wanted = self._jobs[job], []
        for span in spans:
            choice = cast(Choice, span.request)
            told = following.told.setdefault(choice, choice.prompt_tokens)
            if choice not in following.ready and not following.follower.busy:
                drafts = following.drafts[choice] = _drafts(span)
                wanted.append((choice.index, choice.tokens[told : choice.known].tolist(), drafts))
                following.told[choice] = choice.known
                following.asked.append(choice)
        if not wanted:
            return None
        following.follower.ask(wanted, following.ended)
        following.ended = []
        return following

    def _receive(self, job: Job, following: _Following) -> None:
        try:
            if (masks := following.follower.answer()) is None:
                return
        except KvellError as error:
            self._fail(job, error)
            return
        for choice in following.held:
            choice.paused = choice in self._scheduler.loading  # it may have been preempted and started again
        following.ready.update(zip(following.asked, (_as_rows(job, data) for data in masks), strict=True))
        following.asked, following.held = [], []

    def _rows(self, span: Span) -> Rows | None:
        if (choice := cast(Choice, span.request)).generated:
            following = self._jobs[choice.job]
            if (rows := following.ready.pop(choice, None)) is None:
                return None
            # Masks that came late were made for an earlier step's drafts.
            same = takewhile(bool, map(eq, following.drafts[choice], _drafts(span)))
            return rows[: 1 + sum(same)]
        assert choice.job.constraint
        return _as_rows(choice.job, choice.job.constraint.first_mask)


def _samples_under_constraint(span: Span) -> bool:
    choice = cast(Choice, span.request)
    return choice.job.constraint is not None and span.start + span.length >= choice.known


def _drafts(span: Span) -> list[int]:
    drafts: list[int] = span.request.tokens[span.request.known : span.start + span.length].tolist()
    return drafts


def _as_rows(job: Job, data: bytes) -> Rows:
    assert job.constraint
    return np.frombuffer(data, np.uint32).reshape(-1, len(job.constraint.first_mask) // 4)
