"""Draws a simulation's rows as an SVG chart: a panel of bars for each column."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape
from typing import NamedTuple

_ROW, _GAP, _BAR, _PANEL, _LETTER = 16, 12, 200, 270, 7  # pixels
_INK, _FIRST, _OTHER = "#767c85", "#e8710a", "#7d93b2"  # mid tones, which read on white and on near-black alike


class Bars(NamedTuple):
    group: str
    name: str
    values: Sequence[float]  # one for each panel


def draw(title: str, panels: Sequence[str], rows: Sequence[Bars]) -> str:
    """Each panel has one scale, from 0. The first row of each group stands out."""
    left = 24 + _LETTER * max(len(row.name) for row in rows)
    tops = [max(values) or 1 for values in zip(*(row.values for row in rows), strict=True)]
    parts, y, group = [_text(8, 16, title, bold=True)], 44, None
    parts += [_text(left + place * _PANEL, 38, panel) for place, panel in enumerate(panels)]
    for row in rows:
        colour = _OTHER
        if row.group != group:
            parts.append(_text(8, y + _GAP + 8, row.group, bold=True))
            y, group, colour = y + _GAP + _ROW, row.group, _FIRST
        parts.append(_text(16, y + 11, row.name))
        for place, (value, top) in enumerate(zip(row.values, tops, strict=True)):
            x, length = left + place * _PANEL, round(_BAR * value / top)
            parts.append(f'<rect x="{x}" y="{y}" width="{length}" height="{_ROW - 3}" fill="{colour}"/>')
            parts.append(_text(x + length + 6, y + 11, f"{value:.3f}"))
        y += _ROW
    width, height = max(left + len(panels) * _PANEL, 16 + _LETTER * len(title)), y + _GAP
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
        f' role="img" font-family="sans-serif" font-size="12" fill="{_INK}">'
    )
    return "\n  ".join([opening, f"<title>{escape(title)}</title>", *parts]) + "\n</svg>\n"


def _text(x: int, y: int, text: str, bold: bool = False) -> str:
    weight = ' font-weight="bold"' if bold else ""
    return f'<text x="{x}" y="{y}"{weight}>{escape(text)}</text>'
