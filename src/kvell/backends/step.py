"""What goes into one step of a back end, and what comes out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

PAGE_TOKENS = 32
NO_TOKEN = -1  # predicted when the logits are not finite

Prediction = tuple[int, float, tuple[tuple[int, float], ...]]  # token, its logprob, the likeliest (token, logprob)s


@dataclass(frozen=True, eq=False)
class Sampling:
    """One choice's settings with every default filled in, in the order in which they act."""

    prompt_tokens: int  # positions below this are scored, later ones sampled
    logit_bias: tuple[tuple[int, float], ...] = ()
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    min_tokens: int = 0
    stop_tokens: tuple[int, ...] = ()  # banned until there are min_tokens
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # 64 bits; noise is keyed on (seed, position, token id)
    logprobs: int = -1  # how many likeliest tokens to report; -1 skips logprobs altogether
    prompt_logprobs: int = -1


class Work(NamedTuple):
    """Compute positions [start, start + length) of a sequence. The last `outputs` of them predict their next token."""

    tokens: NDArray[np.int32]  # the whole sequence so far
    pages: NDArray[np.int32]
    start: int
    length: int
    outputs: int
    sampling: Sampling


@dataclass(frozen=True)
class PageLayout:
    """A page holds K and V of PAGE_TOKENS positions for every layer, as fp16."""

    layers: int
    kv_heads: int
    head_dim: int

    @property
    def page_bytes(self) -> int:
        return self.layers * self.kv_heads * 2 * PAGE_TOKENS * self.head_dim * 2
