"""Time to first token for 2,048 tokens that a peer holds, plus one new token, against computing them."""

import argparse
import statistics
import time

from server import Server
from workloads import random_tokens, run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", help="starts a server; the second also gets --peer")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    with Server(args.command) as lender, Server(f"{args.command} --peer http://127.0.0.1:{lender.port}") as borrower:
        computed, borrowed = [], []
        for number in range(args.rounds):
            prompt = random_tokens(2049, number)
            time.sleep(1)  # for each server to finish what it does after a request
            computed.append(run(lender, prompt, 1))
            time.sleep(1)
            borrowed.append(run(borrower, prompt, 1))
            print(f"computed {1000 * computed[-1]:.0f} ms, borrowed {1000 * borrowed[-1]:.0f} ms", flush=True)
        if borrower.metric("kvell:cache_hit_tokens_total") != 2048 * args.rounds:
            raise SystemExit("not every page was borrowed")
    slow, fast = statistics.median(computed), statistics.median(borrowed)
    print(f"medians: computed {1000 * slow:.0f} ms, borrowed {1000 * fast:.0f} ms, {slow / fast:.1f} times sooner")


if __name__ == "__main__":
    main()
