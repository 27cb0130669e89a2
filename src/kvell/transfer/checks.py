"""The limits, and the checks that turn a caller's arguments into plain values or PARAM_INVALID."""

import ipaddress
import operator
from collections.abc import Iterable
from enum import IntEnum
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from kvell.ranges import Range
from kvell.transfer.status import invalid
from kvell.transfer.types import IpInfo

MAX_TENSORS = 240  # of a cache
MAX_BLOCKS = 65536  # of a list
MAX_CLUSTERS = 16  # of a call
MAX_TIMEOUT_MS = 2**31 - 1
MAX_INT64 = 2**63 - 1

Indexes = NDArray[np.int64]
T = TypeVar("T")
Member = TypeVar("Member", bound=IntEnum)


def integer(name: str, given: Any, least: int = 0, most: int = MAX_INT64) -> int:
    try:
        value = operator.index(given)
    except TypeError:
        raise invalid(f"{name} must be an integer, not {type(given).__name__}") from None
    if not (allowed := Range("integer", least, most)).admits(int(value)):
        raise invalid(f"{name} must be {allowed}, not {value}")
    return value


def cluster_id(name: str, given: Any) -> int:
    return integer(name, given, 0, 2**64 - 1)


def timeout(name: str, given: Any) -> float:
    """Milliseconds in, seconds out."""
    return integer(f"{name} (in ms)", given, 1, MAX_TIMEOUT_MS) / 1000


def member(name: str, given: Any, kind: type[Member]) -> Member:
    try:
        return kind(given)
    except ValueError:
        raise invalid(f"{name} must be a {kind.__name__}, not {given!r}") from None


def instance(name: str, given: object, kind: type[T]) -> T:
    if not isinstance(given, kind):
        raise invalid(f"{name} must be a {kind.__name__}, not {type(given).__name__}")
    return given


def items(name: str, given: Iterable[T]) -> list[T]:
    try:
        return list(given)
    except TypeError:
        raise invalid(f"{name} must be a list, not {type(given).__name__}") from None


def blocks(name: str, given: Any) -> Indexes:
    """Row numbers, possibly none. They are a copy, so no other thread can change them after the check."""
    try:
        rows = np.asarray(given.tolist() if hasattr(given, "is_cuda") else given)
    except (TypeError, ValueError):
        rows = np.asarray(None)
    if rows.ndim != 1 or (len(rows) and rows.dtype.kind not in "iu"):
        raise invalid(f"{name} must be a flat list of integers")
    if len(rows) > MAX_BLOCKS:
        raise invalid(f"{name} has {len(rows)} entries; split the call into parts of at most {MAX_BLOCKS}")
    signed = rows.astype(np.int64)
    if (signed < 0).any():
        raise invalid(f"{name} holds {rows[signed.argmin()]}, which is not a row")
    return signed


def paired(src_blocks: Indexes, dst_blocks: Indexes) -> None:
    if len(src_blocks) != len(dst_blocks) or not len(src_blocks):
        raise invalid(f"block lists must be equally long and not empty, not {len(src_blocks)} and {len(dst_blocks)}")


def address(name: str, given: object, least_port: int) -> IpInfo:
    """Host names are refused, because looking one up obeys no timeout."""
    info = instance(name, given, IpInfo)
    try:
        ip = ipaddress.ip_address(instance(f"the ip of {name}", info.ip, str))
    except ValueError:
        raise invalid(f"{name} needs an IPv4 or IPv6 address, not {info.ip!r}") from None
    return IpInfo(str(ip), integer(f"the port of {name}", info.port, least_port, 65535))
