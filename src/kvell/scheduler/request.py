"""One sequence, as the scheduler sees it: tokens known, and tokens computed. There are no phases."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvell.cache.keys import Key, page_key


class Request:
    def __init__(self, prompt: Sequence[int], capacity: int, root: Key, page_tokens: int, score_prompt: bool = False):
        """`capacity` is the most tokens, prompt included, that the sequence can reach."""
        self.tokens = np.zeros(capacity, np.int32)
        self.tokens[: len(prompt)] = prompt
        self.prompt_tokens = self.known = len(prompt)
        self.computed = 0  # positions below this have KV
        self.next_output = 0 if score_prompt else len(prompt) - 1  # the first position whose prediction is wanted
        self.cached_tokens: int | None = None  # prompt tokens found in the cache at the first admission

        self.page_table = np.zeros(-(-capacity // page_tokens), np.int32)
        self.held = 0  # entries of page_table that are held
        self.published = 0  # entries that have been offered to the cache
        self._page_tokens = page_tokens
        self._chain = [root]

    @property
    def pages(self) -> list[int]:
        pages: list[int] = self.page_table[: self.held].tolist()
        return pages

    def append(self, token: int) -> None:
        self.tokens[self.known] = token
        self.known += 1

    def key(self, page: int) -> Key:
        """The key of a page whose tokens are all known."""
        size = self._page_tokens
        for index in range(len(self._chain) - 1, page + 1):
            self._chain.append(page_key(self._chain[-1], self.tokens[index * size : (index + 1) * size]))
        return self._chain[page + 1]


class Span(NamedTuple):
    """Positions [start, start + length) of a request, to be computed in one step."""

    request: Request
    start: int
    length: int

    @property
    def outputs(self) -> int:
        """How many of the last positions must predict their next token."""
        return max(0, self.start + self.length - self.request.next_output)
