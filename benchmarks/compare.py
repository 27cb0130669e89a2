#!/usr/bin/env python3
"""Run the same workloads on several OpenAI-compatible servers, one at a time, and print a Markdown table.

    compare.py 'Kvell=kvell serve --port {port}' 'llama.cpp=peers/serve native 360M q8_0 {port} -c 65536'

In a command, {port} is a free port and {dir} an empty folder that outlives restarts. Each round starts every
server afresh, and figures are medians over the rounds. The ratio is how many times better the first server is
than the best of the others.
"""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path

from server import Server
from workloads import WORKLOADS, random_tokens, run

Samples = dict[str, dict[str, list[float]]]  # workload, then server, then a figure for each round


def measure(servers: dict[str, str], samples: Samples) -> None:
    """Add one round."""
    seed = str(time.time_ns())
    for name, command in servers.items():
        with Server(command) as server:
            run(server, random_tokens(32, "warm-up"), 4)
            for title, figures in samples.items():
                workload = WORKLOADS[title]
                try:
                    figure = workload.measure(server, seed + (workload.prompt_of or title))
                except RuntimeError as error:  # llama.cpp answers 500 when a random prompt leads to half a character
                    print(f"{name}: {title} is tried once more, after: {error}", file=sys.stderr)
                    figure = workload.measure(server, f"{seed} again {title}")
                figures.setdefault(name, []).append(figure)
                print(f"{name}: {title} {figure:.1f} {workload.unit}", file=sys.stderr, flush=True)


def table(names: list[str], samples: Samples) -> str:
    lines = [f"| Workload | {' | '.join(names)} | Ratio to best peer |", "|---|" + "--:|" * (len(names) + 1)]
    for title, rounds in samples.items():
        unit = WORKLOADS[title].unit
        ours, *theirs = figures = [statistics.median(rounds[name]) for name in names]
        ratio = f"{ours / max(theirs) if unit == 'tok/s' else min(theirs) / ours:.2f}" if theirs else ""
        lines.append(f"| {title} ({unit}) | {' | '.join(f'{figure:.1f}' for figure in figures)} | {ratio} |")
    return "\n".join(lines)


def save(path: Path, servers: dict[str, str], samples: Samples) -> None:
    workloads = {
        title: {
            "unit": WORKLOADS[title].unit,
            "median": {name: statistics.median(figures) for name, figures in rounds.items()},
            "rounds": rounds,
        }
        for title, rounds in samples.items()
    }
    path.write_text(json.dumps({"servers": servers, "workloads": workloads}, indent=2) + "\n")


def main() -> None:
    listing = [f"  {title:14}{(item.measure.__doc__ or '').splitlines()[0]}" for title, item in WORKLOADS.items()]
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(["workloads:", *listing]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("servers", nargs="+", metavar="NAME=COMMAND")
    parser.add_argument("--only", metavar="A,B", help="the workloads to run; default: all")
    parser.add_argument("--rounds", type=int, default=3, help="default: 3")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the figures here, after every round")
    args = parser.parse_args()
    servers = {name: command for name, _, command in (text.partition("=") for text in args.servers)}
    if len(servers) < len(args.servers) or not all("{port}" in command for command in servers.values()):
        parser.error("give each server as NAME=COMMAND, with a name of its own and {port} in the command")
    chosen = set(args.only.split(",") if args.only else WORKLOADS)
    if unknown := chosen - set(WORKLOADS):
        parser.error(f"no workload {', '.join(sorted(unknown))}; choose from {', '.join(WORKLOADS)}")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: there is no folder {args.json.parent}")

    samples: Samples = {title: {} for title in WORKLOADS if title in chosen}
    for _ in range(args.rounds):
        measure(servers, samples)
        if args.json:
            save(args.json, servers, samples)
    print(table(list(servers), samples))


if __name__ == "__main__":
    main()
