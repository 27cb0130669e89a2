#!/usr/bin/env python3
"""Draw the speeds that compare.py saved as an SVG bar chart. Workloads that measure a time are left out."""

import argparse
import json
from html import escape
from pathlib import Path

WIDTH, LEFT, LONGEST_BAR, ROW, GAP = 640, 250, 330, 16, 12  # pixels
# Mid tones, which read on white and on near-black alike.
INK, OURS, THEIRS = "#767c85", "#e8710a", "#7d93b2"


def draw(speeds: dict[str, dict[str, float]]) -> str:
    """One group of bars for each workload, scaled to its fastest server. The first server stands out."""
    title = "Tokens per second; each workload has its own scale"
    lines, y = [f'<text x="8" y="16">{title}</text>'], 30
    for workload, figures in speeds.items():
        lines.append(f'<text x="8" y="{y + 11}" font-weight="bold">{escape(workload)}</text>')
        for place, (name, speed) in enumerate(figures.items()):
            length = round(LONGEST_BAR * speed / max(figures.values()))
            lines += [
                f'  <text x="{LEFT - 6}" y="{y + 11}" text-anchor="end">{escape(name)}</text>',
                f'  <rect x="{LEFT}" y="{y}" width="{length}" height="{ROW - 3}" fill="{THEIRS if place else OURS}"/>',
                f'  <text x="{LEFT + length + 6}" y="{y + 11}">{speed:,.1f}</text>',
            ]
            y += ROW
        y += GAP
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y}" viewBox="0 0 {WIDTH} {y}"'
        f' role="img" font-family="sans-serif" font-size="12" fill="{INK}">'
    )
    return "\n  ".join([opening, f"<title>{title}</title>", *lines]) + "\n</svg>\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", nargs="+", type=Path, metavar="FILE.json", help="later files add or replace rows")
    parser.add_argument("out", type=Path, metavar="OUT.svg")
    args = parser.parse_args()
    if args.out.suffix != ".svg":
        parser.error("the last argument is the chart, and must end in .svg")
    speeds = {
        title: workload["median"]
        for path in args.figures
        for title, workload in json.loads(path.read_text())["workloads"].items()
        if workload["unit"] == "tok/s"
    }
    if not speeds:
        parser.error("no workload there is measured in tok/s")
    args.out.write_text(draw(speeds))


if __name__ == "__main__":
    main()
