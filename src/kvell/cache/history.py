"""The pages seen lately, whether or not a tier still has them. It explains misses and recognises conversations."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass
from typing import Literal

import numpy as np

from kvell.cache.chain import Chain
from kvell.cache.keys import Key, Label, Space, space_of

MissReason = Literal["new", "diverged", "evicted", "damaged"]


@dataclass(frozen=True, slots=True)
class CacheMiss:
    """Why a prompt had to be computed from some point on."""

    reason: MissReason
    at_token: int  # the first token that differs if `diverged`, else the first that was not cached


_KEPT_BRANCHES = 4


@dataclass(slots=True)
class _Seen:
    group: int  # of the chain that brought it
    branches: tuple[bytes, ...] = ()  # the tokens of the last few pages that have followed it


class History:
    def __init__(self, size: int) -> None:
        self._size = size
        self._seen: OrderedDict[Key, _Seen] = OrderedDict()  # oldest first

    def note(self, label: Label, group: int) -> None:
        self._seen.setdefault(label.key, _Seen(group))
        self._seen.move_to_end(label.key)
        if (parent := self._seen.get(label.parent)) and label.tokens not in parent.branches:
            parent.branches = (label.tokens, *parent.branches)[:_KEPT_BRANCHES]
        if len(self._seen) > self._size:
            self._seen.popitem(last=False)

    def recurring(self, chain: Chain, found: int, limit: int) -> int:
        """How many of a chain's pages are likely to be asked for again, when the cache had `found` of `limit`.

        Those that another group brought are. So is all that follows, if the chain carries an earlier one on, as the
        next turn of a conversation does, rather than being one of many branches from a shared opening.
        """
        while found < limit and chain.key(found) in self._seen:
            found += 1
        last = None
        while found and (last := self._seen.get(chain.key(found - 1))) and last.group == chain.group:
            found -= 1
        return len(chain.page_table) if found and (not last or len(last.branches) <= 1) else found

    def explain(self, wanted: Label, damaged: bool) -> CacheMiss:
        tokens = np.frombuffer(wanted.tokens, np.int32)
        start = wanted.depth * len(tokens)
        if damaged:
            return CacheMiss("damaged", start)
        branches = parent.branches if (parent := self._seen.get(wanted.parent)) else ()
        if wanted.key in self._seen or wanted.tokens in branches:
            return CacheMiss("evicted", start)
        if branches:
            shared = max(int(np.argmax(tokens != np.frombuffer(branch, np.int32))) for branch in branches)
            return CacheMiss("diverged", start + shared)
        return CacheMiss("new", start)

    def forget(self, space: Space) -> None:
        self._seen = OrderedDict((key, seen) for key, seen in self._seen.items() if space_of(key) != space)
