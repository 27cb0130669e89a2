"""Speculative sampling (Leviathan et al., arXiv 2211.17192). p is the target's distribution and q the draft's."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from kvell.speculative.library.arguments import Ids, Seed, Tokens, generator, ids_like, read_ids, whole_number
from kvell.speculative.library.distribution import Floats, draw
from kvell.speculative.library.model import KVCacheModel, Sequences


def speculative_sample(
    target: Any,
    draft: Any,
    input_ids: Ids,
    max_tokens: int,
    gamma: int = 4,
    seed: Seed = None,
    *,
    stop_token_ids: Iterable[int] = (),
) -> Ids:
    """Returns `input_ids` and `max_tokens` more, distributed exactly as if `target` had sampled them alone.

    `target` and `draft` are `KVCacheModel`s, or models to wrap with the default settings. Each keeps what it has
    cached of `input_ids` and forgets the rest. In a round the draft proposes `gamma` tokens, and the target checks
    them in one pass. Without a `seed`, the target's generator makes the draws.

    A row ends with its first new token in `stop_token_ids`, and repeats that until every row has ended.
    """
    prompt, max_tokens, gamma = (
        read_ids(input_ids),
        whole_number("max_tokens", max_tokens),
        whole_number("gamma", gamma),
    )
    if not isinstance(stop_token_ids, Iterable):
        raise TypeError(f"stop_token_ids must be a list of token ids, not {stop_token_ids!r:.40}.")
    stops = [whole_number("stop_token_ids", token) for token in stop_token_ids]
    judge, guesser = models = _state_of(target), _state_of(draft)
    random = judge.random if seed is None else generator(seed)
    judge.check_fit(prompt, "max_tokens", max_tokens)
    for model in models:
        model.runner.follow(input_ids)
        _rewind(model, prompt)

    tokens, known, limit = prompt, prompt.shape[1], prompt.shape[1] + max_tokens
    running = np.ones(len(prompt), np.bool_)
    while known < limit and running.any():
        # A round adds one token more than it accepts. A draft with a shorter context falls silent at its end.
        count = max(0, min(gamma, limit - known - 1, (guesser.runner.context or limit) - known))
        tokens = _round(judge, guesser, tokens, count, running, random)
        if stops:
            running &= ~np.isin(tokens[:, known:], stops).any(1)
        known = tokens.shape[1]

    tokens = _end_at_stops(tokens, prompt.shape[1], stops)
    for model in models:
        _rewind(model, tokens)
    return cast(Ids, ids_like(input_ids, tokens))


def _round(
    target: Sequences,
    draft: Sequences,
    tokens: Tokens,
    count: int,
    running: NDArray[np.bool_],
    random: np.random.Generator,
) -> Tokens:
    """Drafts `count` tokens, and returns `tokens` with 1 to `count + 1` more.

    The rows of a batch keep one length, so the round ends at the first position where any running row rejects. That
    depends on no later draw, so it leaves each row's distribution as it is.
    """
    known, drafted = tokens.shape[1], []
    tokens = np.pad(tokens, ((0, 0), (0, count + 1)))
    for end in range(known, known + count):
        drafted.append(draft.extend(_readable(draft, tokens[:, :end]), 1)[:, 0])
        tokens[:, end] = draw(drafted[-1], random)
    target.truncate(known - 1)  # in case it is also the draft
    checked = target.extend(_readable(target, tokens[:, :-1]), count + 1)

    rows = np.arange(len(tokens))
    for accepted in range(count):
        p, q = _same_width(checked[:, accepted], drafted[accepted])
        guess = tokens[:, known + accepted]
        rejected = running & ~_accepts(p[rows, guess], q[rows, guess], random)
        if rejected.any():
            tokens[rejected, known + accepted] = draw(_residual(p[rejected], q[rejected]), random)
            break
    else:
        accepted = count
        tokens[:, -1] = draw(checked[:, count], random)
    target.truncate(known + accepted)
    draft.truncate(known + accepted)
    return tokens[:, : known + accepted + 1]


def _accepts(p: Floats, q: Floats, random: np.random.Generator) -> NDArray[np.bool_]:
    """Whether each row keeps its guess, given the probabilities of that guess."""
    return random.random(len(p)) * q < p


def _residual(p: Floats, q: Floats) -> Floats:
    """The weights of a rejected guess's replacement. Rounding may leave no mass where p and q are nearly equal."""
    excess = np.maximum(p - q, 0)
    return np.where(excess.any(-1, keepdims=True), excess, p)


def _same_width(p: Floats, q: Floats) -> tuple[Floats, Floats]:
    """Models that share a tokenizer may pad it differently. Each gives probability 0 to the ids that it lacks."""
    extra = q.shape[1] - p.shape[1]
    if extra > 0:
        return np.pad(p, ((0, 0), (0, extra))), q
    return p, np.pad(q, ((0, 0), (0, -extra))) if extra else q


def _readable(model: Sequences, tokens: Tokens) -> Tokens:
    """With a stand-in for ids that the model lacks. The target rejects those, and the draft may read anything."""
    vocab_size = model.runner.vocab_size
    return tokens if vocab_size is None else np.minimum(tokens, vocab_size - 1)


def _rewind(model: Sequences, tokens: Tokens) -> None:
    """Rolls back as little as lets the model continue from `tokens`."""
    model.truncate(model.shared(_readable(model, tokens[:, :-1])))


def _end_at_stops(tokens: Tokens, start: int, stops: list[int]) -> Tokens:
    longest = start
    for row in tokens:
        found = np.flatnonzero(np.isin(row[start:], stops))
        end = start + int(found[0]) + 1 if len(found) else len(row)
        row[end:], longest = row[end - 1], max(longest, end)
    return tokens[:, :longest]


def _state_of(model: Any) -> Sequences:
    return (model if isinstance(model, KVCacheModel) else KVCacheModel(model, keep_probs=1))._state
