"""Presence and frequency penalties, for token counts in compressed sparse rows."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from kvell import _native
from kvell.ops.arrays import Array, Indexes, SameArray, floats, indexes, lengths_between, on_gpu, writable
from kvell.ops.host_copies import on_host_copies
from kvell.ops.native import dense


class _Charges(NamedTuple):
    presence: Array  # dense float32 [batch]
    frequency: Array
    rows: Indexes  # [entries]
    token_ids: Indexes
    counts: Indexes


def apply_penalty(
    logits: SameArray,
    presence_penalty: Array,
    frequency_penalty: Array,
    p_token_ids: Array,
    p_token_counts: Array,
    p_cumsum_seq_len: Array,
    p_max_len_in_batch: int | None = None,
) -> SameArray:
    """logits[b, ids[k]] -= counts[k] * frequency[b] + presence[b], in place, for k in [cumsum[b], cumsum[b + 1]).

    `p_max_len_in_batch` is accepted for ixformer's sake and has no effect.
    """
    target = writable("logits", logits, "batch", "vocab")
    charges = _check(target, presence_penalty, frequency_penalty, p_token_ids, p_token_counts, p_cumsum_seq_len)
    if on_gpu(target):
        from kvell.ops import gpu

        gpu.penalize(target, *charges)
        return logits
    charged = np.require(target, np.float32, ["ALIGNED"])
    _native.penalize(charged, *charges)
    if charged is not target:
        target[charges.rows, charges.token_ids] = charged[charges.rows, charges.token_ids]
    return logits


@on_host_copies
def ref_apply_penalty(
    logits: SameArray,
    presence_penalty: Array,
    frequency_penalty: Array,
    p_token_ids: Array,
    p_token_counts: Array,
    p_cumsum_seq_len: Array,
    p_max_len_in_batch: int | None = None,
) -> SameArray:
    """The plain form of `apply_penalty`."""
    target = writable("logits", logits, "batch", "vocab")
    charges = _check(target, presence_penalty, frequency_penalty, p_token_ids, p_token_counts, p_cumsum_seq_len)
    charged = target.astype(np.float32)
    for row, token, count in zip(charges.rows, charges.token_ids, charges.counts, strict=True):
        charged[row, token] -= np.float32(count) * charges.frequency[row] + charges.presence[row]
    target[...] = charged
    return logits


def _check(logits: Array, presence: Array, frequency: Array, ids: Array, counts: Array, ends: Array) -> _Charges:
    batch, vocab = logits.shape
    token_ids = indexes("p_token_ids", ids, "entries", limit=vocab)
    return _Charges(
        presence=dense(floats("presence_penalty", presence, batch, beside=logits)),
        frequency=dense(floats("frequency_penalty", frequency, batch, beside=logits)),
        rows=np.repeat(np.arange(batch), lengths_between("p_cumsum_seq_len", ends, batch + 1, len(token_ids))),
        token_ids=token_ids,
        counts=indexes("p_token_counts", counts, len(token_ids), limit=2**31, error=ValueError),
    )
