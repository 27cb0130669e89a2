"""What `KVCacheModel` needs from a model, and how an `LLM` provides it."""

from __future__ import annotations

import math
from collections import deque
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from kvell.program.step import PAGE_TOKENS, RECENT_ROWS, Carry, Sampling, Work
from kvell.speculative.library.arguments import Tokens, is_tensor
from kvell.speculative.library.distribution import Floats

if TYPE_CHECKING:
    from kvell.backends.base import Backend, Pages

KeyValues: TypeAlias = tuple[tuple[Any, Any], ...]  # per layer, K and V [batch, kv_heads, positions, head_dim]

_GREEDY = Sampling(prompt_tokens=0)  # a step needs one, but only its logits are used
_LAG = RECENT_ROWS // 2  # tokens that a recurrent state stays behind, so that a short rollback costs nothing
_SAVED_EVERY, _SAVED = 256, 2  # tokens between copies of it, and how many are kept. Behind those, it starts again


class Runner(Protocol):
    """Owns the KV of one batch. The caller keeps track of how many positions are valid."""

    vocab_size: int | None  # None while unknown
    context: int | None  # most tokens in a sequence; None for no limit
    tensors: bool  # whether arrays go to the model, and back to the caller, as torch tensors

    def follow(self, input_ids: object) -> None:
        """Works in the caller's kind of array from now on, unless the model has a kind of its own."""

    def run(self, tokens: Tokens, start: int, outputs: int) -> Floats:
        """Replaces the KV from `start` on. Returns the last positions' logits, [batch, outputs, vocabulary]."""

    def key_values(self, tokens: Tokens) -> KeyValues:
        """The KV of `tokens`, which are a prefix of those last run. Later calls leave it as it is."""


@runtime_checkable
class BackendOwner(Protocol):
    """An `LLM`, which this layer may not import."""

    @property
    def max_model_len(self) -> int: ...

    def _lend_backend(self) -> Backend: ...


class PagedRunner:
    """Runs an `LLM`'s weights over a private pool. It borrows the back end call by call, so `close` can free that."""

    def __init__(self, llm: BackendOwner) -> None:
        backend = llm._lend_backend()
        self.vocab_size: int | None = backend.vocab_size
        self.context: int | None = llm.max_model_len
        self.tensors = False
        self._llm, self._layout = llm, backend.layout
        self._pool: Pages = np.empty((0, backend.layout.page_bytes), np.uint8)
        self._tables = np.empty((0, backend.layout.tables, 0), np.int32)  # [batch, tables, depth]
        self._states = np.empty((0, 0), np.int32)  # [batch, the pages of a state and its recent ones]; the pool's first
        self._settled: float = 0  # tokens in those states; infinity while that is in doubt
        self._saved: deque[tuple[int, list[NDArray[np.uint8]]]] = deque(maxlen=_SAVED)

    def follow(self, input_ids: object) -> None:
        self.tensors = is_tensor(input_ids)

    def run(self, tokens: Tokens, start: int, outputs: int) -> Floats:
        backend, (batch, end) = self._llm._lend_backend(), tokens.shape
        if batch != len(self._tables) or _pages_for(end) > self._tables.shape[2]:
            self._grow(backend, batch, start, end)
        if self._states.size and start < self._settled:
            for first in range(self._restore(start), start, _SAVED_EVERY):
                self._step(backend, tokens[:, : min(start, first + _SAVED_EVERY)], first, 0)
        return self._step(backend, tokens, start, outputs)

    def key_values(self, tokens: Tokens) -> KeyValues:
        length = tokens.shape[1]
        used = self._tables[..., : _pages_for(length)] - self._states.size
        pages = np.array([self._pool[self._states.size + page] for page in range(used.size)], np.uint8).view(np.float16)
        pages = pages.reshape(used.size, self._layout.page_bytes // 2)

        def gathered(part: NDArray[np.float16], table: int) -> NDArray[np.float16]:
            rows = part[used[:, table]].reshape(len(used), used.shape[2] * PAGE_TOKENS, *part.shape[2:])
            return rows[:, :length].swapaxes(1, 2)

        layers = ((slot.table, *slot.split(pages)) for slot in self._layout.slots)
        return tuple((gathered(keys, table), gathered(values, table)) for table, keys, values in layers)

    def _step(self, backend: Backend, tokens: Tokens, start: int, outputs: int) -> Floats:
        (batch, end), count, settled = tokens.shape, self._layout.state.pages, int(self._settled)
        firm, work = max(settled, end - _LAG), []
        for row, table, pages in zip(tokens.astype(np.int32, order="C"), self._tables, self._states, strict=True):
            carry = Carry(np.concatenate([pages[:count], pages]), settled, firm) if count else None
            work.append(Work(row, table, start, end - start, outputs, _GREEDY, carry=carry))
        logits = np.empty((batch * outputs, backend.vocab_size), np.float32)
        self._settled = math.inf if count else 0  # in case the step is interrupted
        backend.step(work, self._pool, logits if outputs else None)
        if count and firm // _SAVED_EVERY > settled // _SAVED_EVERY:
            self._saved.append((firm, [self._pool[page].copy() for page in self._states[:, :count].ravel().tolist()]))
        self._settled = firm if count else 0
        return logits.reshape(batch, outputs, backend.vocab_size)

    def _restore(self, limit: int) -> int:
        """Takes the states back to `limit` tokens or fewer, and returns how many."""
        while self._saved and self._saved[-1][0] > limit:
            self._saved.pop()
        settled, copies = self._saved[-1] if self._saved else (0, [])
        for page, data in zip(self._states[:, : self._layout.state.pages].ravel().tolist(), copies, strict=False):
            self._pool[page] = data
        self._settled = settled
        return settled

    def _grow(self, backend: Backend, batch: int, kept: int, wanted: int) -> None:
        """Takes twice what is wanted, not the whole context, since a GPU's memory is taken at once."""
        tables = self._layout.tables  # none frees a page, since a rollback can go any way back
        states = np.arange(batch * sum(self._layout.state), dtype=np.int32).reshape(batch, -1)
        pages = states.size + batch * tables * _pages_for(min(2 * wanted, self._llm.max_model_len))
        pool = backend.reserve_pages(pages)
        for page in range(states.size + batch * tables * _pages_for(kept) if kept else 0):
            pool[page] = self._pool[page]
        # The tables' pages alternate, so those in use come first, and keep their numbers.
        numbers = np.arange(states.size, pages, dtype=np.int32).reshape(-1, batch, tables)
        self._pool, self._tables, self._states = pool, numbers.transpose(1, 2, 0).copy(), states


def _pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
