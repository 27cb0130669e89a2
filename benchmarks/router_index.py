"""What routing 8,000 tokens costs with a thousand and with a million blocks on 64 nodes, and the index's memory."""

import argparse
import random
import resource
import statistics
import sys
import time
from collections.abc import Iterator

import numpy as np
from msgspec.msgpack import encode

from kvell.router import PrefixIndex
from kvell.router.policy import Policy

NODES, BLOCK, PROMPT_TOKENS, SHARED_BLOCKS, ROUNDS = 64, 32, 8000, 4, 1000
PROMPT_BLOCKS = PROMPT_TOKENS // BLOCK


def batch(tokens: list[int]) -> bytes:
    hashes = [random.getrandbits(64) for _ in range(len(tokens) // BLOCK)]
    event = {"block_hashes": hashes, "parent_block_hash": None, "token_ids": tokens, "block_size": BLOCK}
    return encode([time.time(), [{"type": "BlockStored", **event, "medium": "GPU"}]])


def prompts(opening: list[int], count: int) -> Iterator[list[int]]:
    rng = np.random.default_rng(0)
    for _ in range(count):
        yield opening + rng.integers(100_000, size=PROMPT_TOKENS - len(opening)).tolist()


def fill(index: PrefixIndex, blocks: int) -> tuple[list[np.ndarray], float]:
    """Every node has a shared opening, and one has each prompt. Returns some prompts, and blocks applied per second."""
    opening, kept, seconds = list(range(SHARED_BLOCKS * BLOCK)), [], 0.0
    count = -(-blocks // (PROMPT_BLOCKS - SHARED_BLOCKS))
    for node in range(NODES):
        index.apply(node, batch(opening))
    for number, prompt in enumerate(prompts(opening, count)):
        payload, started = batch(prompt), time.perf_counter()
        index.apply(number % NODES, payload)
        seconds += time.perf_counter() - started
        if number % (count // ROUNDS or 1) == 0:
            kept.append(np.array(prompt, np.int32))
    return kept, count * PROMPT_BLOCKS / seconds


def route_seconds(index: PrefixIndex, known: list[np.ndarray]) -> float:
    """The median, from a list of ids to a booking, for prompts that one node has in full."""
    policy, seconds = Policy(index), []
    for number in range(ROUNDS):
        prompt = known[number % len(known)].tolist()
        started = time.perf_counter()
        booking = policy.route(prompt, range(NODES))
        seconds.append(time.perf_counter() - started)
        assert booking.cached_tokens == PROMPT_TOKENS - BLOCK
        booking.abort()
    return statistics.median(seconds)


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=1_000_000)
    for blocks in (1000, parser.parse_args().blocks):
        before, index = peak_mib(), PrefixIndex()
        known, speed = fill(index, blocks)
        memory = peak_mib() - before - sum(prompt.nbytes for prompt in known) / 2**20
        print(
            f"{len(index):>9,} blocks: routing takes {route_seconds(index, known) * 1000:.2f} ms; "
            f"peak memory grew by {memory:.0f} MiB; events apply at {speed:,.0f} blocks/s"
        )


if __name__ == "__main__":
    main()
