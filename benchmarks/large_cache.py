"""What a well-filled disk tier costs at start-up and in each step. A tiny model shows it best."""

import argparse
import random
import shlex
import statistics
import sys
import tempfile
import time
from pathlib import Path

from server import Server

from kvell import LLM, SamplingParams

PROMPT_PAGES, STEPS, ROUNDS = 50, 1000, 5


def random_prompt(tokens: int) -> list[int]:
    return random.choices(range(3, 250), k=tokens)


def fill(model: str, folder: str, pages: int) -> None:
    for _ in range(pages // PROMPT_PAGES // 100):
        with LLM(model, cache_dir=folder) as llm:
            llm.generate([random_prompt(32 * PROMPT_PAGES) for _ in range(100)], SamplingParams(max_tokens=1))


def measure(model: str, folder: str) -> tuple[float, float, float]:
    """Seconds to start, and per step: first at once, while the tier counts its files, and then later."""
    command = shlex.join([sys.executable, "-m", "kvell", "serve", model, "--cache-dir", folder, "--draft", "off"])
    with Server(f"{command} --port {{port}}") as server:
        steps = []
        for _ in range(2):
            started = time.perf_counter()
            server.complete(random_prompt(100), max_tokens=STEPS, ignore_eos=True)
            steps.append((time.perf_counter() - started) / STEPS)
            time.sleep(2)
        return server.startup_seconds, steps[0], steps[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--pages", type=int, default=100_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as empty, tempfile.TemporaryDirectory() as full:
        fill(args.model, full, args.pages)
        for folder in (empty, full):
            pages = sum(1 for _ in Path(folder).rglob("*.kv"))
            start, early, late = map(
                statistics.median, zip(*(measure(args.model, folder) for _ in range(ROUNDS)), strict=True)
            )
            print(
                f"{pages} pages: start-up {start:.2f} s; a step {early * 1e6:.0f} µs at first, then {late * 1e6:.0f} µs"
            )


if __name__ == "__main__":
    main()
