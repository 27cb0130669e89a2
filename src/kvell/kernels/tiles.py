"""How attention over sequences of any lengths is cut into equal pieces of work."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

Counts = NDArray[np.int64]

SHORT_SPAN = 16  # queries; decode steps and draft checks have no more in any sequence
TILE_FIELDS = 5


class Sequences(NamedTuple):
    """The lengths in one attention call. A *row* is one query's use of one of the `group` heads of a KV head."""

    query_counts: Counts
    key_counts: Counts
    page_size: int
    group: int
    head_dim: int
    key_itemsize: int

    @property
    def tile_rows(self) -> int:
        """Tensor cores take 16 at least. Short spans fill no more, and wide heads and float32 leave no registers."""
        roomy = self.head_dim <= 128 and self.key_itemsize == 2
        return 64 if roomy and self.query_counts.max(initial=0) > SHORT_SPAN else 16

    @property
    def page_counts(self) -> Counts:
        return -(-self.key_counts // self.page_size)

    def tiles(self) -> NDArray[np.int32]:
        """[tiles, TILE_FIELDS]: its sequence's first query, queries, keys and first page, and its own first row."""
        rows = self.tile_rows
        tile_counts = -(-self.query_counts * self.group // rows)
        sequences = [_starts(self.query_counts), self.query_counts, self.key_counts, _starts(self.page_counts)]
        first_rows = (np.arange(tile_counts.sum()) - _starts(tile_counts).repeat(tile_counts)) * rows
        return np.stack([*(field.repeat(tile_counts) for field in sequences), first_rows], axis=1).astype(np.int32)


class AttentionPlan(NamedTuple):
    """What the layers of one shape share in a step. The tensors are on the device."""

    sequences: Sequences
    tiles: Tensor
    page_ids: Tensor  # the pages that each sequence's keys fill, sequence after sequence; more may follow
    tables: int = 1  # that take turns in `page_ids`, so that where one starts does not depend on the lengths
    table: int = 0  # the one to read


def _starts(counts: Counts) -> Counts:
    return np.asarray(counts.cumsum() - counts)
