"""What is timed. Each workload takes a running server and a seed for its prompts, and returns one figure."""

import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import NamedTuple

from server import Server

COUNTING = "1, 2, 3, 4, 5, 6, 7, 8,"
ESSAY = "A short history of the bicycle.\n\nThe first machines that a rider could steer"
CODE = """def summarise(orders, rates):
    totals = {}
    for order in orders:
        if order.cancelled or order.currency not in rates:
            continue
        value = order.quantity * order.unit_price * rates[order.currency]
        totals[order.customer] = totals.get(order.customer, 0.0) + value
    ranked = sorted(totals.items(), key=lambda pair: pair[1], reverse=True)
    return [{"customer": name, "spent": round(value, 2)} for name, value in ranked]
"""


def random_tokens(count: int, seed: object) -> list[int]:
    """Ordinary token ids, valid in any vocabulary of 30,000 or more. A longer list extends a shorter one."""
    rng = random.Random(str(seed))
    return [rng.randrange(1000, 30000) for _ in range(count)]


def in_parallel(work: Callable[[int], object], count: int) -> None:
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(work, range(count)))


def run(server: Server, prompt: list[int] | str, tokens: int) -> float:
    """Seconds from sending a request to its last event. Checks that the server did all of the work."""
    start = time.perf_counter()
    events = list(server.stream(prompt, tokens))
    seconds = time.perf_counter() - start
    usage = [event["usage"] for event in events if event.get("usage")][-1]
    if usage["completion_tokens"] != tokens or (isinstance(prompt, list) and usage["prompt_tokens"] != len(prompt)):
        raise RuntimeError(f"asked for {len(prompt)} + {tokens} tokens, the server did {usage}")
    return seconds


def decode_after(server: Server, context: int, seed: str) -> float:
    # One token past whole KV blocks, so that no server has a part of a block to read again.
    prompt = random_tokens(context + 1, seed)
    run(server, prompt, 1)
    return 64 / run(server, prompt, 64)


def prefill(server: Server, seed: str) -> float:
    """512 new prompt tokens."""
    return statistics.median(512 / run(server, random_tokens(512, (seed, i)), 1) for i in range(3))


def prefill_long(server: Server, seed: str) -> float:
    """2,048 new prompt tokens."""
    return 2048 / run(server, random_tokens(2048, seed), 1)


def prefill_8k(server: Server, seed: str) -> float:
    """8,000 new prompt tokens."""
    return 8000 / run(server, random_tokens(8000, seed), 1)


def decode(server: Server, seed: str) -> float:
    """One stream, 128 tokens after a prompt of four."""
    return 128 / run(server, random_tokens(4, seed), 128)


def decode_deep(server: Server, seed: str) -> float:
    """One stream, 64 tokens after 2,048 cached ones."""
    return decode_after(server, 2048, seed)


def decode_8k(server: Server, seed: str) -> float:
    """One stream, 64 tokens after 8,000 cached ones."""
    return decode_after(server, 8000, seed)


def prose(server: Server, seed: str) -> float:
    """One stream of new text, where guessing ahead rarely pays."""
    return 96 / run(server, ESSAY, 96)


def edit(server: Server, seed: str) -> float:
    """One stream that rewrites cached code with a small change, where guessing ahead pays."""
    opening = CODE[: CODE.index(" or order.currency")].replace("summarise", "rank_customers")
    prompt = f"{CODE}\n# The same function under a new name:\n\n{opening}"
    run(server, prompt, 1)
    return 96 / run(server, prompt, 96)


def batch8(server: Server, seed: str) -> float:
    """Eight streams at once, 96 tokens each."""
    start = time.perf_counter()
    in_parallel(lambda i: run(server, random_tokens(16, (seed, i)), 96), 8)
    return 8 * 96 / (time.perf_counter() - start)


def agents(server: Server, seed: str) -> float:
    """Six agents share 1,024 tokens of instructions; each takes four turns of 64 tokens in, 24 out.

    Replies are not fed back, so that every server reads the same tokens.
    """

    def agent(number: int) -> None:
        history = random_tokens(1024, seed)
        for turn in range(4):
            history += random_tokens(64, (seed, number, turn))
            run(server, history, 24)

    start = time.perf_counter()
    in_parallel(agent, 6)
    return time.perf_counter() - start


def stall(server: Server, seed: str) -> float:
    """The longest pause in one stream while a prompt of 1,024 tokens arrives beside it."""
    arrivals: list[float] = []
    with ThreadPoolExecutor(1) as pool:
        for event in server.stream(COUNTING, 160):
            if event["choices"] and event["choices"][0].get("text"):
                arrivals.append(time.perf_counter())
                if len(arrivals) == 1:
                    intruder = pool.submit(run, server, random_tokens(1024, seed), 1)
    intruder.result()
    return max(later - earlier for earlier, later in pairwise(arrivals)) * 1000


def restart(server: Server, seed: str) -> float:
    """Time to first token for 2,048 tokens seen before a restart, plus 16 new ones."""
    document = random_tokens(2048, seed)
    run(server, document, 1)
    server.restart()
    return run(server, document + random_tokens(16, (seed, "question")), 1) * 1000


def startup(server: Server, seed: str) -> float:
    """From launch to a healthy server, on a second start."""
    server.restart()
    return server.startup_seconds


class Workload(NamedTuple):
    measure: Callable[[Server, str], float]
    unit: str = "tok/s"
    prompt_of: str | None = None  # an earlier workload whose seed, and so whose cached prompt, this one shares


# In running order: a workload that shares a prompt comes straight after the one that reads it.
WORKLOADS = {
    "prefill": Workload(prefill),
    "decode": Workload(decode),
    "prefill_long": Workload(prefill_long),
    "decode_deep": Workload(decode_deep, prompt_of="prefill_long"),
    "batch8": Workload(batch8),
    "prose": Workload(prose),
    "edit": Workload(edit),
    "agents": Workload(agents, "s"),
    "stall": Workload(stall, "ms"),
    "prefill_8k": Workload(prefill_8k),
    "decode_8k": Workload(decode_8k, prompt_of="prefill_8k"),
    "restart": Workload(restart, "ms"),
    "startup": Workload(startup, "s"),
}
