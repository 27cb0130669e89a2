"""A causal model that remembers what it has computed, and can take it back."""

from __future__ import annotations

import sys
from typing import Any, cast

import numpy as np

from kvell.speculative.library.arguments import (
    Ids,
    Seed,
    Tokens,
    generator,
    ids_like,
    read_ids,
    real_number,
    whole_number,
)
from kvell.speculative.library.distribution import Filter, Floats, draw
from kvell.speculative.library.foreign import ForeignRunner
from kvell.speculative.library.history import ProbabilityLog
from kvell.speculative.library.runner import BackendOwner, KeyValues, PagedRunner, Runner

_CHUNK = 128  # positions in one call of the model; bounds the logits in memory, and the wait of an engine's requests


class Sequences:
    """The state of a `KVCacheModel`, for callers that have checked their arguments."""

    def __init__(self, runner: Runner, sampling: Filter, keep: int | None, random: np.random.Generator) -> None:
        self.runner, self.history, self.random, self._sampling = runner, ProbabilityLog(keep), random, sampling
        self.cached: Tokens = np.empty((0, 0), np.int64)  # the tokens that have KV

    @property
    def length(self) -> int:
        return int(self.cached.shape[1])

    def check_fit(self, tokens: Tokens, name: str, more: int) -> None:
        vocab_size, context = self.runner.vocab_size, self.runner.context
        if vocab_size is not None and tokens.max() >= vocab_size:
            raise ValueError(f"input_ids holds {tokens.max()}; this model's ids are 0 to {vocab_size - 1}.")
        if context is not None and tokens.shape[1] + more > context:
            raise ValueError(
                f"This model's maximum context length is {context} tokens, "
                f"but input_ids has {tokens.shape[1]} and {name} asks for {more} more."
            )

    def shared(self, tokens: Tokens) -> int:
        """The number of leading positions at which every row of `tokens` is what was cached."""
        if len(tokens) != len(self.cached):
            return 0
        length = min(self.length, tokens.shape[1])
        changed = np.flatnonzero((tokens[:, :length] != self.cached[:, :length]).any(0))
        return int(changed[0]) if len(changed) else length

    def extend(self, tokens: Tokens, rows: int) -> Floats:
        """Runs the uncached positions, and returns the probabilities [batch, rows, vocabulary] of the last ones."""
        end, keep = tokens.shape[1], self.history.keep
        assert 0 < rows <= end - self.length
        first_needed = 0 if keep is None else end - max(keep, rows)
        tokens, results = tokens.copy(), []
        for start in range(self.length, end, _CHUNK):
            stop = min(start + _CHUNK, end)
            first = min(max(start, first_needed), stop)
            logits = self.runner.run(tokens[:, :stop], start, stop - first)
            if first < stop:
                probs = self._sampling.probabilities(logits)
                self.history.append(first, probs)
                if stop > end - rows:
                    results.append(probs[:, max(0, end - rows - first) :])
            self.cached = tokens[:, :stop]
        return np.concatenate(results, 1)

    def truncate(self, length: int) -> None:
        self.cached = self.cached[:, :length]
        self.history.truncate(length)


class KVCacheModel:
    """Wraps a `kvell.LLM` or a transformers causal model for one batch of sequences of equal length.

    Logits are divided by `temperature` (0 is greedy), then filtered by `top_k` and `top_p` (0 turns each off).
    `keep_probs` limits `past_probs` to that many of the latest positions. `seed` is an integer or a NumPy generator.
    Use an instance from one thread at a time; several may share a model.
    """

    def __init__(
        self,
        model: Any,
        top_k: int = 0,
        top_p: float = 0.0,
        temperature: float = 1.0,
        *,
        keep_probs: int | None = None,
        seed: Seed = None,
    ) -> None:
        sampling = Filter(
            whole_number("top_k", top_k), real_number("top_p", top_p, 1), real_number("temperature", temperature)
        )
        keep = None if keep_probs is None else whole_number("keep_probs", keep_probs, 1)
        runner = PagedRunner(model) if isinstance(model, BackendOwner) else ForeignRunner(model)
        self._state = Sequences(runner, sampling, keep, generator(seed))

    @property
    def past_probs(self) -> Any:
        """Float32 [batch, cached positions, vocabulary], or None at first. Row t is the distribution of token t + 1."""
        return self._export(self._state.history.view())

    @property
    def past_key_values(self) -> KeyValues | None:
        """For each layer, K and V [batch, KV heads, cached positions, head size], or None at first."""
        state = self._state
        if not len(state.cached):
            return None
        return tuple((self._export(k), self._export(v)) for k, v in state.runner.key_values(state.cached))

    def generate(self, input_ids: Ids, gamma: int) -> Ids:
        """Returns `input_ids` and `gamma` sampled tokens. Afterwards all of them but the last are cached.

        `input_ids` is the whole sequence: every cached token, unchanged, and at least one more.
        """
        state, tokens, gamma = self._state, read_ids(input_ids), whole_number("gamma", gamma)
        if gamma:
            self._check_continues(tokens)
            state.check_fit(tokens, "gamma", gamma)
            state.runner.follow(input_ids)
        before, known = state.length, tokens.shape[1]
        tokens = np.pad(tokens, ((0, 0), (0, gamma)))
        try:
            for end in range(known, known + gamma):
                tokens[:, end] = draw(state.extend(tokens[:, :end], 1)[:, 0], state.random)
        except BaseException:
            state.truncate(before)  # the caller never saw the new tokens, so could not continue from them
            raise
        return cast(Ids, ids_like(input_ids, tokens))

    def rollback(self, end_pos: int) -> None:
        """Keeps the positions before `end_pos`, of both KV and probabilities. A value past the end does nothing."""
        self._state.truncate(whole_number("end_pos", end_pos))

    def _check_continues(self, tokens: Tokens) -> None:
        state, (batch, length) = self._state, tokens.shape
        if state.length and batch != len(state.cached):
            raise ValueError(f"input_ids has {batch} rows, but the cache has {len(state.cached)}. Call rollback(0).")
        if (shared := state.shared(tokens)) < min(length, state.length):
            raise ValueError(
                f"input_ids differs from the cached prefix at position {shared}. "
                f"Pass the whole sequence, and call rollback({shared}) before changing it there."
            )
        if length <= state.length:
            raise ValueError(
                f"input_ids has no new token: its length is {length}, and {state.length} positions are cached. "
                f"Add a token, or call rollback({length - 1})."
            )

    def _export(self, array: Any) -> Any:
        if isinstance(array, np.ndarray) and self._state.runner.tensors:
            return sys.modules["torch"].from_numpy(array)
        return array
