"""Many clients, a tenth of which hang up. Fails on a wrong answer, a refusal, a leaked page or growing memory."""

import argparse
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice

from server import Server
from workloads import random_tokens

ANSWER_TOKENS = 12
MOST_GROWTH = 16 << 20  # bytes, after the first third of the run, in which the pool and the tiers fill


def answer(server: Server, prompt: list[int], salt: str, events: int | None = None) -> list[float]:
    with closing(server.stream(prompt, ANSWER_TOKENS, logprobs=0, cache_salt=salt)) as stream:
        choices = [choice for event in islice(stream, events) for choice in event["choices"]]
    return [logprob for choice in choices for logprob in choice["logprobs"]["token_logprobs"]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command")
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=300)
    args = parser.parse_args()
    prompts = [random_tokens(40 * (i % 6), i % 6) + random_tokens(5 + i, ("tail", i)) for i in range(60)]

    with Server(args.command) as server:
        wanted = [answer(server, prompt, "alone") for prompt in prompts]
        end = time.monotonic() + args.seconds

        def client(number: int) -> Counter[str]:
            rng, outcomes = random.Random(number), Counter[str]()
            while time.monotonic() < end:
                i, events = rng.randrange(len(prompts)), rng.randrange(1, 6) if rng.random() < 0.1 else None
                try:
                    got = answer(server, prompts[i], str(rng.randrange(5)), events)
                except (OSError, RuntimeError, KeyError) as error:
                    outcomes[f"FAILED: {error}"] += 1
                else:
                    outcomes["WRONG" if got != wanted[i][:events] else "hung up" if events else "right"] += 1
            return outcomes

        with ThreadPoolExecutor(args.clients) as pool:
            clients = pool.map(client, range(args.clients))
            time.sleep(args.seconds / 3)
            settled = server.resident_bytes()
            outcomes = sum(clients, Counter[str]())
        time.sleep(1)
        growth, held = server.resident_bytes() - settled, server.metric("vllm:kv_cache_usage_perc")
        print(dict(outcomes), f"{server.metric('vllm:num_preemptions_total'):.0f} preemptions")
        print(f"share of pages still held {held}; memory {settled / 2**20:.0f} MiB, then {growth / 2**20:+.1f} MiB")
    return int(bool(outcomes.keys() - {"right", "hung up"} or held or growth > MOST_GROWTH))


if __name__ == "__main__":
    sys.exit(main())
