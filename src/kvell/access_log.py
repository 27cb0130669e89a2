"""The line that the server and the router log for an answer."""

from __future__ import annotations

import logging
from contextlib import suppress

import msgspec

logger = logging.getLogger("kvell")

_MOST_BODY_BYTES = 2**16


class _Error(msgspec.Struct):
    param: str | int | None = None
    code: str | int | None = None


class _Body(msgspec.Struct):
    error: _Error


def log_answer(method: str, path: str, status: int, body: bytes = b"") -> None:
    """A 4xx is a warning. An error's message may quote the prompt, and a query may hold a key, so neither is logged."""
    level = logging.WARNING if 400 <= status < 500 else logging.DEBUG
    if not logger.isEnabledFor(level):
        return
    line = f"{method:.20} {ascii(path[:200])[1:-1]}: {status}"
    if status >= 400 and len(body) <= _MOST_BODY_BYTES:
        with suppress(msgspec.MsgspecError, ValueError, RecursionError):
            fields = msgspec.structs.asdict(msgspec.json.decode(body, type=_Body).error)
            line += "".join(f", {name} {str(value)[:100]!a}" for name, value in fields.items() if value)
    logger.log(level, "%s", line)
