"""Ownership of the working pool's pages. It deals in page numbers; the bytes belong to the back end."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence

from kvell.cache.keys import Key


class PagePool:
    """Each page is held (by one or more requests), idle (unheld, but found by its key) or free.

    Whoever calls `allocate` or `hold` must `release`. A page with a key is full and is never written again.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._freed: list[int] = []
        self._untouched = 0  # pages from here on have never been used, and take no memory
        self._page_of: dict[Key, int] = {}
        self._key_of: dict[int, Key] = {}

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def available(self) -> int:
        return self.size - len(self._holders)

    def match(self, keys: Iterable[Key]) -> list[int]:
        """The pages of the leading keys. They stay valid until the next `allocate`, or while held."""
        pages = []
        for key in keys:
            if (page := self._page_of.get(key)) is None:
                break
            pages.append(page)
        return pages

    def count_idle(self, pages: Iterable[int]) -> int:
        return sum(page in self._idle for page in pages)

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._holders[page] = self._holders.get(page, 0) + 1

    def allocate(self) -> int:
        """A page to write to; needs `available` > 0. Evicts only when no page is free."""
        if self._freed:
            page = self._freed.pop()
        elif self._untouched < self.size:
            page = self._untouched
            self._untouched += 1
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
        self._holders[page] = 1
        return page

    def release(self, pages: Sequence[int]) -> None:
        """Takes pages in position order. The last become the oldest, since a page is useless without its prefix."""
        for page in reversed(pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page in self._key_of:
                    self._idle[page] = None
                else:
                    self._freed.append(page)

    def publish(self, page: int, key: Key) -> int:
        """Makes a full page findable. Returns the page to hold from now on: an equal one, if there already is one."""
        twin = self._page_of.setdefault(key, page)
        if twin == page:
            self._key_of[page] = key
        else:
            self.hold([twin])
            self.release([page])
        return twin

    def forget(self) -> None:
        """Drops every key. Held pages stay with their holders."""
        self._freed.extend(self._idle)
        self._idle.clear()
        self._page_of.clear()
        self._key_of.clear()

    def audit(self, held_pages: Iterable[int]) -> None:
        """Checks the books against a list with one entry for each hold that should exist."""
        assert Counter(held_pages) == self._holders, "holds were leaked or lost"
        assert sorted([*self._holders, *self._idle, *self._freed]) == list(range(self._untouched))
        assert self._page_of == {key: page for page, key in self._key_of.items()}
        assert self._idle.keys() == self._key_of.keys() - self._holders.keys()
