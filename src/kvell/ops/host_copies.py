"""Lets the NumPy twins take tensors that are on a GPU."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from kvell.ops.arrays import on_gpu, writable

Op = TypeVar("Op", bound=Callable[..., Any])


def on_host_copies(op: Op) -> Op:
    """An op that returns an argument has changed it in place, so that one is copied back. Other results follow it."""

    @wraps(op)
    def run(*positional: Any, **named: Any) -> Any:
        copies = {id(given): (given, given.cpu()) for given in (*positional, *named.values()) if on_gpu(given)}
        if not copies:
            return op(*positional, **named)

        def here(given: Any) -> Any:
            return copies[id(given)][1] if on_gpu(given) else given

        result = op(*map(here, positional), **{name: here(given) for name, given in named.items()})
        for given, copy in copies.values():
            if result is copy:
                writable("the target", given, *given.shape).copy_(copy)
                return given
        devices = [given.device for given, _ in copies.values() if given.is_floating_point()]
        if not devices:
            return result
        return tuple(part.to(devices[0]) for part in result) if isinstance(result, tuple) else result.to(devices[0])

    return cast(Op, run)
