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


@dataclass(slots=True)
class _Branches:
    count: int = 0  # different pages that have followed this one
    latest: bytes = b""  # the tokens of the last of them


class History:
    def __init__(self, size: int) -> None:
        self._size = size
        self._seen: OrderedDict[Key, _Branches] = OrderedDict()  # oldest first

    def note(self, label: Label) -> None:
        known = label.key in self._seen
        self._seen.setdefault(label.key, _Branches())
        self._seen.move_to_end(label.key)
        if parent := self._seen.get(label.parent):
            parent.count += not known
            parent.latest = label.tokens
        if len(self._seen) > self._size:
            self._seen.popitem(last=False)

    def recurring(self, chain: Chain, found: int, limit: int) -> int:
        """How many of a chain's pages are likely to be asked for again, when the cache had `found` of `limit`.

        Those that were seen before are. So is all that follows, if the chain carries an earlier one on, as the next
        turn of a conversation does, rather than being one of many branches from a shared opening.
        """
        while found < limit and chain.key(found) in self._seen:
            found += 1
        if found and self._seen.get(chain.key(found - 1), _Branches()).count <= 1:
            return len(chain.page_table)
        return found

    def explain(self, wanted: Label, damaged: bool) -> CacheMiss:
        tokens = np.frombuffer(wanted.tokens, np.int32)
        start = wanted.depth * len(tokens)
        if damaged:
            return CacheMiss("damaged", start)
        parent = self._seen.get(wanted.parent)
        if wanted.key in self._seen or (parent and parent.latest == wanted.tokens):
            return CacheMiss("evicted", start)
        if parent and parent.count:
            return CacheMiss("diverged", start + int(np.argmax(tokens != np.frombuffer(parent.latest, np.int32))))
        return CacheMiss("new", start)

    def forget(self, space: Space) -> None:
        self._seen = OrderedDict((key, seen) for key, seen in self._seen.items() if space_of(key) != space)
