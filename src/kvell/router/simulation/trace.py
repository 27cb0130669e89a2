"""Reads a trace in Mooncake's format: one JSON object a line, for each request."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import webencodings

from kvell.errors import OptionError

BLOCK_TOKENS = 512
_FIELDS = "timestamp, input_length, output_length and hash_ids"


class Arrival(NamedTuple):
    seconds: float  # after the first
    prompt_tokens: int
    output_tokens: int
    blocks: list[int]  # equal numbers mean equal prefixes; the last block may be partial


@dataclass(frozen=True)
class Trace:
    arrivals: list[Arrival]  # in order of time
    block_tokens: int = BLOCK_TOKENS

    @property
    def seconds(self) -> float:
        return self.arrivals[-1].seconds


class _Line(msgspec.Struct):
    timestamp: float  # milliseconds
    input_length: Annotated[int, msgspec.Meta(ge=1, le=2**30)]
    output_length: Annotated[int, msgspec.Meta(ge=0, le=2**30)]
    hash_ids: list[int | str]


_LINE = msgspec.json.Decoder(_Line, strict=False)


def read_trace(path: Path, block_tokens: int = BLOCK_TOKENS) -> Trace:
    lines = []
    for number, text in enumerate(_text(path).replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        try:
            if text := text.lstrip("\ufeff").strip():
                lines.append(_parse(text, block_tokens))
        except ValueError as error:
            raise OptionError(f"{path}, line {number}: {error}") from None
    if not lines:
        raise OptionError(f"{path} has no requests. Each line must be a JSON object with {_FIELDS}.")
    lines.sort(key=lambda line: line.timestamp)

    # Numbered by parent as well, so that ids which name only a block's own tokens work too.
    numbers: dict[tuple[int, int | str], int] = {}
    arrivals = []
    for line in lines:
        block = -1
        blocks = [block := numbers.setdefault((block, name), len(numbers)) for name in line.hash_ids]
        seconds = (line.timestamp - lines[0].timestamp) / 1000
        arrivals.append(Arrival(seconds, line.input_length, max(1, line.output_length), blocks))
    return Trace(arrivals, block_tokens)


def _text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise OptionError(f"Cannot read {path}: {error.strerror}.") from None
    if data.startswith(b"\x1f\x8b"):
        raise OptionError(f"{path} is compressed. Unpack it with gunzip.")
    return str(webencodings.decode(data, "utf-8", errors="replace")[0])


def _parse(text: str, block_tokens: int) -> _Line:
    try:
        line = _LINE.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"{error}. Each line must be a JSON object with {_FIELDS}.") from None
    if not abs(line.timestamp) < 2**53:
        raise ValueError(f"timestamp must be a number of milliseconds, not {line.timestamp}.")
    blocks = line.input_length / block_tokens
    if not math.floor(blocks) <= len(line.hash_ids) <= math.ceil(blocks):
        raise ValueError(
            f"{line.input_length} tokens make {math.ceil(blocks)} blocks of {block_tokens}, but there are "
            f"{len(line.hash_ids)} hash_ids. If the trace has another block size, give --block-tokens."
        )
    return line
