"""The rows behind `past_probs`."""

from __future__ import annotations

from weakref import WeakValueDictionary

import numpy as np
from numpy.lib.stride_tricks import as_strided

from kvell.speculative.library.distribution import Floats


class ProbabilityLog:
    """The latest positions' probabilities, in a buffer that doubles, so that a row is moved twice on average."""

    def __init__(self, keep: int | None) -> None:
        self.keep = keep
        self._buffer: Floats | None = None  # [batch, capacity, vocabulary]
        self._origin = 0  # the position of the buffer's first row
        self._start = self._end = 0  # the positions held
        self._lent: WeakValueDictionary[int, Floats] = WeakValueDictionary()
        self._lent_end = 0  # no lent view reaches past this position

    def view(self) -> Floats | None:
        """The rows held, without a copy. Later writes leave them as they are."""
        if self._buffer is None:
            return None
        # Slices of a plain view refer to the buffer, but slices of this one keep it alive, and so stay in `_lent`.
        view = as_strided(self._buffer[:, self._start - self._origin : self._end - self._origin])
        self._lent_end = max(self._lent_end, self._end) if self._lent else self._end
        self._lent[id(view)] = view
        return view

    def append(self, position: int, rows: Floats) -> None:
        """Adds `rows` [batch, count, vocabulary] from `position` on. After a gap, the earlier rows are forgotten."""
        end = position + rows.shape[1]
        start = self._start if position == self._end else position
        if self.keep is not None:
            start = max(start, end - self.keep)
        if start > position:
            position, rows = start, rows[:, start - position :]

        buffer, origin = self._buffer, self._origin
        lent = self._lent and position < self._lent_end
        if buffer is None or lent or len(buffer) != len(rows) or not origin <= start < end <= origin + buffer.shape[1]:
            fresh = np.empty((len(rows), 2 * (end - start), rows.shape[2]), np.float32)
            if buffer is not None and start < position:
                fresh[:, : position - start] = buffer[:, start - origin : position - origin]
            buffer, origin = fresh, start
            self._lent.clear()
        buffer[:, position - origin : end - origin] = rows
        self._buffer, self._origin, self._start, self._end = buffer, origin, start, end

    def truncate(self, end: int) -> None:
        self._start, self._end = min(self._start, end), min(self._end, end)
