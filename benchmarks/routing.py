"""Simulates every routing policy with 8 and 64 replicas, or tunes ours, at 90% of what round robin sustains."""

import argparse
import itertools
import statistics
from pathlib import Path

from kvell.engine.options import parse_size
from kvell.router.policy import Weights
from kvell.router.simulation.fleet import Fleet, hit_rate_bound, speed_for
from kvell.router.simulation.policies import POLICIES, kvell
from kvell.router.simulation.setup import Setup
from kvell.router.simulation.trace import Trace, read_trace

LOAD = 0.9
GRID = {"prefill": (2, 3, 4), "stream": (8, 64), "held": (0.01, 0.03, 0.1)}


def compare(trace: Trace, speeds: dict[Setup, float]) -> None:
    """Prints a Markdown table. A cell has the mean and 99th percentile of seconds to first token, and the hit rate."""
    print("| Policy |", " | ".join(f"{setup.replicas}: mean | p99 | hits" for setup in speeds), "|")
    print("|---" * (1 + 3 * len(speeds)) + "|")
    for name, policy in POLICIES.items():
        cells = []
        for setup, speed in speeds.items():
            fleet = Fleet(trace, setup)
            result = fleet.run(policy(fleet), speed)
            cells += [f"{result.mean_ttft:.3f}", f"{result.p99_ttft:.2f}", f"{result.hit_rate:.3f}"]
        print(f"| `{name}` |", " | ".join(cells), "|", flush=True)


def tune(trace: Trace, speeds: dict[Setup, float]) -> None:
    """The best weights have the lowest geometric mean, over the fleets, of the mean time to first token."""
    scores = {}
    for values in itertools.product(*GRID.values()):
        weights, means = Weights(**dict(zip(GRID, values, strict=True))), []
        for setup, speed in speeds.items():
            fleet = Fleet(trace, setup)
            means.append(fleet.run(kvell(fleet, weights), speed).mean_ttft)
        scores[weights] = statistics.geometric_mean(means)
        print(weights, *(f"{mean:.3f} s" for mean in means), flush=True)
    print("Best:", min(scores, key=scores.__getitem__))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["compare", "tune"])
    parser.add_argument("trace", type=Path)
    parser.add_argument("--replicas", type=int, nargs="+", default=[8, 64])
    parser.add_argument("--host-cache", default="0")
    args = parser.parse_args()
    trace, host_cache = read_trace(args.trace), parse_size(args.host_cache, "--host-cache")
    setups = [Setup(replicas=replicas, host_cache=host_cache) for replicas in args.replicas]
    speeds = {setup: speed_for(LOAD, trace, setup) for setup in setups}
    print(f"Simulated. One endless cache would have {hit_rate_bound(trace):.3f} of the prompt tokens.")
    for setup, speed in speeds.items():
        rate = len(trace.arrivals) / trace.seconds * speed
        print(f"{setup.replicas} replicas: {rate:.1f} requests/s, {speed:.2f} times as fast as recorded.", flush=True)
    {"compare": compare, "tune": tune}[args.action](trace, speeds)


if __name__ == "__main__":
    main()
