"""Who holds each block: one look-up by router hash answers for every holder and layer."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

LAYERS = 3
Slot = int  # a holder's first bit; its layers take that one and the next two, fastest first


class BlockTable:
    """Counts references: a block that was added twice to a bit must be removed twice."""

    def __init__(self) -> None:
        self._holders: dict[int, int] = {}
        self._repeats: dict[tuple[int, int], int] = {}  # references past the first, by router hash and bit
        self._slots: set[Slot] = set()

    def __len__(self) -> int:
        return len(self._holders)

    def take_slot(self) -> Slot:
        slot = next(slot for slot in itertools.count(0, LAYERS) if slot not in self._slots)
        self._slots.add(slot)
        return slot

    def free_slot(self, slot: Slot) -> None:
        """Its blocks must have been removed."""
        self._slots.remove(slot)

    def add(self, router_hashes: Iterable[int], bit: int) -> None:
        table, repeats, flag = self._holders, self._repeats, 1 << bit
        for router_hash in router_hashes:
            if (holders := table.get(router_hash)) is None:
                table[router_hash] = flag
            elif holders & flag:
                repeats[router_hash, bit] = repeats.get((router_hash, bit), 0) + 1
            else:
                table[router_hash] = holders | flag

    def remove(self, router_hashes: Iterable[int], bit: int) -> None:
        table, repeats, flag = self._holders, self._repeats, 1 << bit
        for router_hash in router_hashes:
            if repeats and (count := repeats.pop((router_hash, bit), 0)):
                if count > 1:
                    repeats[router_hash, bit] = count - 1
            elif holders := table[router_hash] ^ flag:
                table[router_hash] = holders
            else:
                del table[router_hash]

    def run(self, router_hashes: list[int], bit: int) -> int:
        """How many leading blocks have one bit."""
        for depth, router_hash in enumerate(router_hashes):
            if not self._holders.get(router_hash, 0) >> bit & 1:
                return depth
        return len(router_hashes)

    def walk(self, router_hashes: Iterable[int], slots: int) -> dict[Slot, list[int]]:
        """For each slot in the mask that has the first block: its leading run, counted by each block's best layer.

        A holder costs time only where its best layer changes, so a long prefix that all of them share stays cheap.
        """
        counts: dict[Slot, list[int]] = {}
        before = depth = 0
        # A stretch in one layer adds the depth of its end, less that of its start. The closing 0 ends every stretch.
        for holders, blocks in itertools.groupby(itertools.chain(map(self._holders.get, router_hashes), [0])):
            holders = holders or 0
            first = holders & slots
            second = holders >> 1 & slots & ~first
            third = holders >> 2 & slots & ~first & ~second
            slots, best = first | second | third, first | second << 1 | third << 2
            changed = best ^ before
            while changed:
                bit = changed.bit_length() - 1
                changed ^= 1 << bit
                layer = bit % LAYERS
                counts.setdefault(bit - layer, [0, 0, 0])[layer] += -depth if best >> bit & 1 else depth
            if not slots:
                break
            before = best
            depth += len(list(blocks))
        return counts
