"""What `KVCacheModel` needs from a model, and how an `LLM` provides it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, runtime_checkable

import numpy as np

from kvell.backends.step import PAGE_TOKENS, Sampling, Work
from kvell.speculative.library.arguments import Tokens, is_tensor
from kvell.speculative.library.distribution import Floats

if TYPE_CHECKING:
    from kvell.backends.base import Backend, Pages

KeyValues: TypeAlias = tuple[tuple[Any, Any], ...]  # per layer, K and V [batch, kv_heads, positions, head_dim]

_GREEDY = Sampling(prompt_tokens=0)  # a step needs one, but only its logits are used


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
class Lender(Protocol):
    """An `LLM`, which this layer may not import."""

    @property
    def max_model_len(self) -> int: ...

    def _lend_backend(self) -> Backend: ...


class PagedRunner:
    """Runs an `LLM`'s weights over a private pool. It borrows the back end call by call, so `close` can free that."""

    def __init__(self, llm: Lender) -> None:
        backend = llm._lend_backend()
        self.vocab_size: int | None = backend.vocab_size
        self.context: int | None = llm.max_model_len
        self.tensors = False
        self._llm, self._layout = llm, backend.layout
        self._pool: Pages = np.empty((0, backend.layout.page_bytes), np.uint8)
        self._tables = np.empty((0, 0), np.int32)  # [batch, pages]

    def follow(self, input_ids: object) -> None:
        self.tensors = is_tensor(input_ids)

    def run(self, tokens: Tokens, start: int, outputs: int) -> Floats:
        backend, (batch, end) = self._llm._lend_backend(), tokens.shape
        if batch != len(self._tables) or _pages_for(end) > self._tables.shape[1]:
            self._grow(backend, batch, start, end)
        rows = zip(tokens.astype(np.int32, order="C"), self._tables, strict=True)
        work = [Work(row, table, start, end - start, outputs, _GREEDY) for row, table in rows]
        logits = np.empty((batch * outputs, backend.vocab_size), np.float32)
        backend.step(work, self._pool, logits if outputs else None)
        return logits.reshape(batch, outputs, backend.vocab_size)

    def key_values(self, tokens: Tokens) -> KeyValues:
        (batch, length), layout = tokens.shape, self._layout
        pages, heads, dim = _pages_for(length), layout.kv_heads, layout.head_dim
        # A head's page is V [tokens][dim], then K [dim][tokens] (csrc/formats.h).
        used = np.array([self._pool[page] for page in range(pages * batch)], np.uint8).view(np.float16)
        halves = used.reshape(pages, batch, layout.layers, heads, 2, PAGE_TOKENS * dim).transpose(4, 2, 1, 3, 0, 5)
        outer = layout.layers, batch, heads
        values = halves[0].copy()
        keys = halves[1].reshape(*outer, pages, dim, PAGE_TOKENS).swapaxes(-1, -2).copy()
        keys, values = (part.reshape(*outer, pages * PAGE_TOKENS, dim)[..., :length, :] for part in (keys, values))
        return tuple(zip(keys, values, strict=True))

    def _grow(self, backend: Backend, batch: int, kept: int, wanted: int) -> None:
        """Takes twice what is wanted, not the whole context, since a GPU's memory is taken at once."""
        pages = batch * _pages_for(min(2 * wanted, self._llm.max_model_len))
        pool = backend.reserve_pages(pages)
        for page in range(batch * _pages_for(kept)):
            pool[page] = self._pool[page]
        # The rows' pages alternate, so those in use come first, and keep their numbers.
        self._pool, self._tables = pool, np.arange(pages, dtype=np.int32).reshape(-1, batch).T.copy()


def _pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
