"""Picks the node on which a request gets its first token soonest, counting what it costs the requests after it."""

from __future__ import annotations

import heapq
import itertools
import random
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from kvell.router.guesses import Guesses, guess
from kvell.router.hashing import Prompt, TokenIds
from kvell.router.index import Hit, NodeId, PrefixIndex
from kvell.router.load import Load, Pace, prefill_work
from kvell.router.table import BlockTable

Node = TypeVar("Node", bound=NodeId)

BLOCK_SIZE = 32  # assumed of a node whose events have not told its own
HISTORY_TOKENS = 2**20  # for each node
EVENT_LAG_SECONDS = 1.0  # provisional blocks outlive a finished request by this long, as its events may still be coming
_LONGEST_ANSWER = 1024  # tokens; a higher `max_tokens` says little about the answer
_NO_HIT = Hit()


@dataclass(frozen=True)
class Weights:
    """In units of the work of one prompt token. benchmarks/routing.py tunes the first three."""

    prefill: float = 3.0  # above 1, because computing a prompt delays later requests too, and waiting does not
    stream: float = 64.0  # for each request that the node is serving
    held: float = 0.01  # for each token of those requests
    cpu: float = 0.1  # for each token loaded from that layer
    ssd: float = 0.5


class _Node:
    def __init__(self, guesses: Guesses) -> None:
        self.load, self.guesses = Load(), guesses
        self.dropped = False


class Policy(Generic[Node]):
    """Does no I/O, and is not thread-safe. A node is any hashable value, the same as in the index."""

    def __init__(
        self,
        index: PrefixIndex,
        clock: Callable[[], float] = time.monotonic,
        *,
        weights: Weights | None = None,
        history_tokens: int = HISTORY_TOKENS,
        seed: int | None = None,
    ) -> None:
        self.index, self._clock, self._weights = index, clock, weights or Weights()
        self._history_tokens, self._random = history_tokens, random.Random(seed)
        self._nodes: dict[Node, _Node] = {}
        self._guessed, self._pace = BlockTable(), Pace()
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = itertools.count()

    def route(
        self,
        prompt_ids: TokenIds,
        nodes: Iterable[Node],
        *,
        salt: str | None = None,
        adapter: str | None = None,
        max_tokens: int | None = None,
        exact: bool = True,
        streamed: bool = True,
    ) -> Booking[Node]:
        """Picks one of `nodes`, of which there must be some, and books the request there. The booking must be ended.

        Give `exact=False` for ids from `ids_from_text`; they are matched against history and not against events. Give
        `streamed=False` if the first token will not be seen; it is then taken to come when it is expected.
        """
        now = self._catch_up()
        prompt = Prompt(prompt_ids, salt, adapter, exact)
        candidates = {name: self._node(name) for name in nodes}
        hits, weights, length = self._hits(prompt, candidates), self._weights, prompt.length
        usual_rate, usual_work = self._pace.rate, self._pace.usual_work
        offers = []
        for name, node in candidates.items():
            load, (gpu, cpu, ssd) = node.load, hits.get(name, _NO_HIT)
            rate = load.pace.rate_near(usual_rate, usual_work, now)
            work = prefill_work(gpu + cpu + ssd, length)
            wait = load.queued(rate, now) + load.others_waiting * usual_work + weights.cpu * cpu + weights.ssd * ssd
            decode = weights.stream * (load.requests + load.others_running) + weights.held * load.tokens
            offers.append((rate * (wait + weights.prefill * work + decode), rate * (wait + work), name))
        least = min(offer[0] for offer in offers) * (1 + 1e-9)
        _, seconds, name = self._random.choice([offer for offer in offers if offer[0] <= least])

        booking = Booking(self, name, prompt, hits.get(name, _NO_HIT), seconds, max_tokens)
        if not streamed and max_tokens != 1:
            self._at(now + seconds, partial(booking._end_prefill, now + seconds, observed=False))
        return booking

    def best_hit(self, prompt: Prompt, nodes: Iterable[Node]) -> int:
        """The most tokens that one of `nodes` is expected to reuse."""
        self._catch_up()
        return max(map(sum, self._hits(prompt, {name: self._node(name) for name in nodes}).values()), default=0)

    def report(self, node: Node, running: int, waiting: int) -> None:
        """Takes a node's polled counts. Whatever exceeds our bookings is others' traffic, until the next report."""
        self._catch_up()
        self._node(node).load.report(running, waiting)

    def drop(self, node: Node) -> None:
        """Forgets all about a node that left or restarted, in the index too. Its open bookings may still be ended."""
        self.index.drop(node)
        if state := self._nodes.pop(node, None):
            state.dropped = True
            state.guesses.close()

    def in_flight(self, node: Node) -> int:
        return self._nodes[node].load.requests if node in self._nodes else 0

    def prefill_speed(self, node: Node) -> float:
        """Tokens per second at the start of a prompt, as learned so far."""
        return 1 / self._rate(self._node(node), self._clock())

    def _hits(self, prompt: Prompt, candidates: dict[Node, _Node]) -> dict[NodeId, Hit]:
        hits = self.index.match(prompt, candidates) if prompt.exact else {}
        masks, owners = Counter[int](), {}
        for name, node in candidates.items():
            size, guesses = self.index.block_size(name), node.guesses
            for slot in (guesses.provisional,) if size and prompt.exact else (guesses.provisional, guesses.history):
                masks[size or BLOCK_SIZE] |= 1 << slot
                owners[slot] = name
        for slot, tokens in guess(self._guessed, prompt, masks).items():
            gpu, cpu, ssd = hits.get(owners[slot], _NO_HIT)
            if tokens > gpu:  # they will be in the best layer, wherever else they are now
                ssd = min(ssd, max(0, gpu + cpu + ssd - tokens))
                hits[owners[slot]] = Hit(tokens, max(0, gpu + cpu - tokens), ssd)
        return hits

    def _node(self, name: Node) -> _Node:
        if (node := self._nodes.get(name)) is None:
            node = self._nodes[name] = _Node(Guesses(self._guessed, self._history_tokens))
        return node

    def _rate(self, node: _Node, now: float) -> float:
        return node.load.pace.rate_near(self._pace.rate, self._pace.usual_work, now)

    def _at(self, when: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (when, next(self._numbers), action))

    def _catch_up(self) -> float:
        now = self._clock()
        while self._timers and self._timers[0][0] <= now:
            heapq.heappop(self._timers)[2]()
        return now


class Booking(Generic[Node]):
    """One request's claim on a node. End it with `finish` or `abort`; calls after that, and repeats, do nothing.

    `hit` and `cached_tokens` are what the node is expected to reuse, and `seconds` the expected time to first token.
    """

    def __init__(
        self, policy: Policy[Node], node: Node, prompt: Prompt, hit: Hit, seconds: float, max_tokens: int | None
    ) -> None:
        self.node, self.hit, self.cached_tokens, self.seconds = node, hit, sum(hit), seconds
        self._policy, self._state, self._length = policy, policy._node(node), prompt.length
        self._work, self._single = prefill_work(self.cached_tokens, prompt.length), max_tokens == 1
        answer = _LONGEST_ANSWER if max_tokens is None else min(max(max_tokens, 0), _LONGEST_ANSWER)
        self._tokens = prompt.length + answer
        self._prefilling = self._open = True
        self._observed_at: float | None = None

        size = policy.index.block_size(node)
        self._block_size, self._unreported = size or BLOCK_SIZE, not (size and prompt.exact)
        self._hashes = prompt.hashes(self._block_size)
        self._state.guesses.book(self, self._hashes)
        load = self._state.load
        load.add_prompt(self._work, policy._clock())
        load.requests += 1
        load.tokens += self._tokens

    def first_token(self) -> None:
        self._end_prefill(self._policy._catch_up(), observed=True)

    def finish(self, cached_tokens: int | None = None) -> None:
        """The node answered in full. `cached_tokens` is what it says that it reused."""
        if not self._open:
            return
        policy, now = self._policy, self._policy._catch_up()
        self._end_prefill(now, observed=self._single)
        if cached_tokens is not None and self._observed_at is not None:
            surprise = prefill_work(min(max(cached_tokens, 0), self._length), self._length) - self._work
            for pace in (self._state.load.pace, policy._pace):
                pace.correct(surprise, self._observed_at)
        self._close(computed=True)
        policy._at(now + EVENT_LAG_SECONDS, partial(self._state.guesses.release, self))

    def abort(self) -> None:
        """The request failed or was cancelled."""
        if not self._open:
            return
        if self._prefilling:
            self._prefilling = False
            self._state.load.withdraw_prompt(self._work)
        self._close(computed=self._observed_at is not None)
        self._state.guesses.release(self)

    def _end_prefill(self, now: float, observed: bool) -> None:
        if not self._prefilling:
            return
        self._prefilling, policy, load = False, self._policy, self._state.load
        seconds = load.end_prompt(self._work, policy._rate(self._state, now), now)
        if observed:
            self._observed_at = now
            for pace in (load.pace, policy._pace):
                pace.observe(self._work, seconds, now)

    def _close(self, computed: bool) -> None:
        self._open, load = False, self._state.load
        load.requests -= 1
        load.tokens -= self._tokens
        if computed and self._unreported and not self._state.dropped:
            self._state.guesses.remember(self._hashes, self._block_size)
