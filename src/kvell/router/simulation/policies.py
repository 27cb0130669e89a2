"""Kvell's policy, and other routers' rules with their default settings to compare it with.

The rules see each replica's exact state at the moment of routing, which is more than polling would give them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from kvell.router.hashing import Prompt, block_hash
from kvell.router.index import Hit
from kvell.router.policy import Policy, Weights
from kvell.router.simulation.fleet import Fleet, Route
from kvell.router.simulation.replica import Watcher
from kvell.router.simulation.trace import Arrival
from kvell.router.table import LAYERS, BlockTable


def kvell(fleet: Fleet, weights: Weights | None = None, events: bool = True) -> Route:
    policy = Policy[int](fleet.index, fleet.clock, weights=weights, seed=fleet.random.getrandbits(32))
    nodes = range(len(fleet.replicas))

    def route(arrival: Arrival) -> tuple[int, Watcher]:
        # It is not told the answer's length, which a real router cannot know.
        booking = policy.route(fleet.prompt_ids(arrival), nodes, exact=events)
        return booking.node, booking

    return route


def round_robin(fleet: Fleet) -> Route:
    return lambda arrival: (len(fleet.jobs) % len(fleet.replicas), None)


def at_random(fleet: Fleet) -> Route:
    return lambda arrival: (fleet.random.randrange(len(fleet.replicas)), None)


def least_load(fleet: Fleet) -> Route:
    return lambda arrival: (_least_busy(fleet), None)


def affinity(fleet: Fleet) -> Route:
    """uni-agent's first rule: a conversation returns to its replica, unless that one's pool is over 90% in use."""
    conversations, homes = _Conversations(), dict[int, int]()

    def route(arrival: Arrival) -> tuple[int, None]:
        home = homes.get(conversation := conversations.of(arrival))
        if home is None or fleet.replicas[home].kv_usage > 0.9:
            home = homes[conversation] = _least_busy(fleet)
        return home, None

    return route


def hashed(fleet: Fleet) -> Route:
    """vllm-router's consistent hashing, with the conversation as the caller's key."""
    conversations = _Conversations()
    return lambda arrival: (block_hash(conversations.of(arrival), b"key") % len(fleet.replicas), None)


def blended(fleet: Fleet) -> Route:
    """uni-agent's weighted sum of each layer's own hit rate, and of load."""

    def route(arrival: Arrival) -> tuple[int, None]:
        prompt, scores = Prompt(fleet.prompt_ids(arrival)), []
        for number, replica in enumerate(fleet.replicas):
            gpu, cpu, ssd = fleet.index.layer_rates(number, prompt)
            load = 0.5 * replica.kv_usage + 0.5 * min(1, replica.in_flight / fleet.setup.max_num_seqs)
            scores.append(0.7 * (0.7 * gpu + 0.2 * cpu + 0.1 * ssd) + 0.3 * (1 - load))
        return _highest(fleet, scores), None

    return route


def capacity(fleet: Fleet) -> Route:
    """uni-agent's later rule: the most room left once the uncached tokens are in."""

    def route(arrival: Arrival) -> tuple[int, None]:
        hits, replicas = _hits(fleet, arrival), dict(enumerate(fleet.replicas))
        roomy = {number: replica for number, replica in replicas.items() if replica.kv_usage <= 0.5} or replicas
        room = {n: r.cache.pool.available * r.cache.page_tokens + hits[n].gpu for n, r in roomy.items()}
        most, least = max(room.values()), min(room.values())
        return fleet.random.choice([number for number in room if room[number] >= most - 0.05 * (most - least)]), None

    return route


def llm_d(fleet: Fleet, weights: tuple[int, int, int]) -> Route:
    """A weighted sum of prefix, free-pool and queue scores, each from 0 to 1."""

    def route(arrival: Arrival) -> tuple[int, None]:
        queues = [replica.waiting for replica in fleet.replicas]
        longest, spread, scores = max(queues), max(queues) - min(queues), []
        for replica, hit in zip(fleet.replicas, _hits(fleet, arrival), strict=True):
            prefix = (hit.gpu + 0.8 * hit.cpu) / arrival.prompt_tokens
            queue = (longest - replica.waiting) / spread if spread else 1
            scores.append(weights[0] * prefix + weights[1] * (1 - replica.kv_usage) + weights[2] * queue)
        return _highest(fleet, scores), None

    return route


def history_tree(fleet: Fleet) -> Route:
    """`cache_aware` of sglang-router and vllm-router: a tree of past requests, which here forgets none."""
    tree, sizes = BlockTable(), [0] * len(fleet.replicas)
    everyone = sum(1 << tree.take_slot() for _ in sizes)

    def route(arrival: Arrival) -> tuple[int, None]:
        loads, runs = [replica.in_flight for replica in fleet.replicas], tree.walk(arrival.blocks, everyone)
        matches = [sum(runs.get(number * LAYERS, ())) for number in range(len(sizes))]
        if max(loads) - min(loads) > 64 and max(loads) > 1.5 * min(loads):
            number = _least_busy(fleet)
        elif max(matches) > 0.3 * len(arrival.blocks):
            number = _highest(fleet, matches)
        else:
            number = _highest(fleet, [-size for size in sizes])
        tree.add(arrival.blocks[matches[number] :], number * LAYERS)
        sizes[number] += len(arrival.blocks) - matches[number]
        return number, None

    return route


class _Dynamo:
    """The lowest sum of prefill to be done and of blocks in use, where a shared block counts once."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.prefill = [0.0] * len(fleet.replicas)  # blocks, until their first token
        self.active = [dict[int, int]() for _ in fleet.replicas]  # the requests that use each block, until they end

    def __call__(self, arrival: Arrival) -> tuple[int, Watcher]:
        size, blocks = self._fleet.trace.block_tokens, set(arrival.blocks)
        credits = [gpu + 0.75 * cpu + 0.25 * ssd for gpu, cpu, ssd in _hits(self._fleet, arrival)]
        own = [(arrival.prompt_tokens - credit) / size for credit in credits]
        decode = [len(active) + len(blocks.difference(active)) for active in self.active]
        number = _highest(self._fleet, [-sum(terms) for terms in zip(self.prefill, own, decode, strict=True)])
        return number, _DynamoCharge(self, number, own[number], blocks)


class _DynamoCharge:
    def __init__(self, books: _Dynamo, number: int, prefill: float, blocks: set[int]) -> None:
        self._books, self._number, self._prefill, self._blocks = books, number, prefill, blocks
        books.prefill[number] += prefill
        for block in blocks:
            books.active[number][block] = books.active[number].get(block, 0) + 1

    def first_token(self) -> None:
        self._books.prefill[self._number] -= self._prefill

    def finish(self, cached_tokens: int | None = None) -> None:
        active = self._books.active[self._number]
        for block in self._blocks:
            if users := active.pop(block) - 1:
                active[block] = users


class _Conversations:
    """A trace names no conversations. A request joins the latest of which it repeats half, and two blocks at least."""

    def __init__(self) -> None:
        self._marks: dict[int, int] = {}  # from the block that a request must have, to the conversation
        self._count = 0

    def of(self, arrival: Arrival) -> int:
        blocks, self._count = arrival.blocks, self._count + 1
        conversation = next((self._marks[block] for block in reversed(blocks) if block in self._marks), self._count)
        if len(blocks) > 1:
            self._marks[blocks[max(1, (len(blocks) - 1) // 2)]] = conversation
        return conversation


def _hits(fleet: Fleet, arrival: Arrival) -> list[Hit]:
    numbers, none = range(len(fleet.replicas)), Hit()
    hits = fleet.index.match(Prompt(fleet.prompt_ids(arrival)), numbers)
    return [hits.get(number, none) for number in numbers]


def _least_busy(fleet: Fleet) -> int:
    return _highest(fleet, [-replica.in_flight for replica in fleet.replicas])


def _highest(fleet: Fleet, scores: Sequence[float]) -> int:
    best = max(scores)
    return fleet.random.choice([number for number, score in enumerate(scores) if score == best])


POLICIES: dict[str, Callable[[Fleet], Route]] = {
    "kvell": kvell,
    "kvell-history": partial(kvell, events=False),
    "round-robin": round_robin,
    "random": at_random,
    "least-load": least_load,
    "affinity": affinity,
    "hash": hashed,
    "history-tree": history_tree,
    "blended": blended,
    "capacity": capacity,
    "dynamo": _Dynamo,
    "llm-d": partial(llm_d, weights=(3, 2, 2)),
    "llm-d-sample": partial(llm_d, weights=(2, 1, 1)),
}
