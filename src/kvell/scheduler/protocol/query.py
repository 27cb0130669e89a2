"""One query: the core's request, which holds the planned position, and what the runner has confirmed of it."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import replace
from typing import Literal

from kvell.cache.keys import Key
from kvell.errors import RequestError
from kvell.scheduler.protocol import checks
from kvell.scheduler.protocol.messages import NO_TARGET_MS, QueryAdd, QueryUpdate
from kvell.scheduler.protocol.settings import Settings, check_sample_options
from kvell.scheduler.request import Request, Terms

Status = Literal["Received", "Preparing", "Ready", "Prefill", "Decode", "Done", "Cancelled", "Failed"]


class Query:
    def __init__(self, add: QueryAdd, settings: Settings, root: Key, now: float) -> None:
        """Copies what it needs of `add`. Raises `RequestError`."""
        checks.instance("query", add, QueryAdd)
        prompt = checks.tokens("query_token", add.query_token)
        _check_lengths(add, len(prompt), settings)
        checks.whole("user_id", add.user_id, -(2**63))
        options = settings.sample_options if add.sample_options is None else add.sample_options
        check_sample_options(options)
        self.sample_options = replace(options)
        stops = checks.listed("stop_criteria", add.stop_criteria)
        self.stop_criteria = [checks.tokens(f"stop_criteria[{index}]", stop) for index, stop in enumerate(stops)]
        terms = Terms(
            tenant=int(add.user_id),
            first_token_seconds=_target("SLO_TTFT_ms", add.SLO_TTFT_ms),
            pause_seconds=_target("SLO_TBT_ms", add.SLO_TBT_ms),
        )
        self.request = Request(prompt, int(add.estimated_length), root, settings.page_size, terms, pinned=True)

        self.id = 0
        self.status: Status = "Received"
        # The runner gets copies, so that nothing it writes to them can change a key or a page's owner.
        self.tokens, self.page_table = self.request.tokens.copy(), self.request.page_table.copy()
        self.real = len(prompt)  # leading tokens that are not placeholders
        self.confirmed = 0  # positions whose KV the runner has reported
        self.steps_out: deque[int] = deque()  # where each step that has not been reported ends
        self.last_call = 0  # the call that handed out the latest of them
        self.token_time = self.status_time = now  # of its latest token, and of its latest change of status

    @property
    def active(self) -> bool:
        return self.status in ("Prefill", "Decode")

    @property
    def ended(self) -> bool:
        return self.status in ("Done", "Cancelled", "Failed")

    @property
    def last_position(self) -> int:
        return len(self.tokens) - 1

    def check(self, update: QueryUpdate) -> None:
        if self.ended or not update.ok:
            return
        planned = self.request.computed if self.active else 0
        checks.whole(f"active_position of query {self.id}", update.active_position, 0, planned)
        if update.active_position >= self.request.prompt_tokens:
            checks.whole(f"generated_token of query {self.id}", update.generated_token, 0, checks.LARGEST_TOKEN)

    def note_return(self, update: QueryUpdate) -> None:
        if self.steps_out and not update.ok:  # a failure need not name its position
            self.steps_out.popleft()
        while self.steps_out and update.ok and self.steps_out[0] <= update.active_position:
            self.steps_out.popleft()

    def confirm(self, position: int, token: int) -> bool:
        """Records a step's result. Returns whether it holds a new token."""
        if position <= self.confirmed:
            return False
        self.confirmed = position
        if position < self.request.prompt_tokens:
            return False
        self.tokens[position] = self.request.tokens[position] = token
        self.real += position == self.real  # after a token that was never reported, no page can be named
        return True


def _check_lengths(add: QueryAdd, prompt_tokens: int, settings: Settings) -> None:
    if not prompt_tokens:
        raise RequestError("query_token is empty; give at least one token", "query_token")
    checks.whole("query_length", add.query_length, 0)
    if add.query_length != prompt_tokens:
        raise checks.invalid("query_length", add.query_length, f"{prompt_tokens}, the length of query_token")
    checks.whole("estimated_length", add.estimated_length, 0)
    if add.estimated_length <= prompt_tokens:
        wanted = f"more than query_length ({prompt_tokens}), as it counts the output too"
        raise checks.invalid("estimated_length", add.estimated_length, wanted)
    if add.estimated_length > (room := (settings.total_kvcache_pages or 0) * settings.page_size):
        raise checks.invalid(
            "estimated_length", add.estimated_length, f"at most {room}, the tokens that the pool holds"
        )


def _target(name: str, milliseconds: float) -> float:
    if milliseconds != math.inf:
        checks.number(name, milliseconds, 0)
    return math.inf if milliseconds >= NO_TARGET_MS else milliseconds / 1000
