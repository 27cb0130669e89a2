"""Blocks that a node is thought to hold although no event says so."""

from __future__ import annotations

from collections import OrderedDict

from kvell.router.hashing import Prompt
from kvell.router.table import BlockTable, Slot


class Guesses:
    """One node's share of a table: provisional blocks of requests under way, and the history of those before."""

    def __init__(self, table: BlockTable, history_tokens: int) -> None:
        self.provisional, self.history = table.take_slot(), table.take_slot()
        self._table, self._history_tokens = table, history_tokens
        self._booked: dict[object, list[int]] = {}
        self._remembered: OrderedDict[int, None] = OrderedDict()  # least recently used first

    def book(self, owner: object, router_hashes: list[int]) -> None:
        self._booked[owner] = router_hashes
        self._table.add(router_hashes, self.provisional)

    def release(self, owner: object) -> None:
        self._table.remove(self._booked.pop(owner, ()), self.provisional)

    def remember(self, router_hashes: list[int], block_size: int) -> None:
        remembered = self._remembered
        self._table.add([block for block in router_hashes if block not in remembered], self.history)
        for block in reversed(router_hashes):  # so that a prompt's tail goes before its head
            remembered[block] = None
            remembered.move_to_end(block)
        excess = len(remembered) - self._history_tokens // block_size
        self._table.remove([remembered.popitem(last=False)[0] for _ in range(excess)], self.history)

    def close(self) -> None:
        for owner in list(self._booked):
            self.release(owner)
        self._table.remove(self._remembered, self.history)
        self._table.free_slot(self.provisional)
        self._table.free_slot(self.history)


def guess(table: BlockTable, prompt: Prompt, slots: dict[int, int]) -> dict[Slot, int]:
    """The tokens that each slot has of a prompt, given a mask of slots for each block size."""
    return {
        slot: blocks[0] * size
        for size, mask in slots.items()
        for slot, blocks in table.walk(prompt.reusable(size), mask).items()
    }
