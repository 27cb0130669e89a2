"""What goes into one step of a back end, and what comes out."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvell.backends.program import Experts, Linear, Program

PAGE_TOKENS = 32
NO_TOKEN = -1  # predicted when the logits are not finite
BIAS = np.dtype([("token", np.int32), ("value", np.float32)])

Prediction = tuple[int, float, tuple[tuple[int, float], ...]]  # token, its logprob, the likeliest (token, logprob)s


@dataclass(frozen=True, eq=False)
class Sampling:
    """One choice's settings with every default filled in, in the order in which they act. Choices share the arrays."""

    prompt_tokens: int  # positions below this are scored, later ones sampled
    logit_bias: NDArray[np.void] = field(default_factory=lambda: np.empty(0, BIAS))  # each token once
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    min_tokens: int = 0
    stop_tokens: NDArray[np.int32] = field(default_factory=lambda: np.empty(0, np.int32))  # banned until min_tokens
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
    masks: NDArray[np.uint32] | None = None  # [last outputs, words]: a bit for each token that may be sampled


@dataclass(frozen=True)
class PageLayout:
    """A page holds K and V of PAGE_TOKENS positions for every layer, as fp16."""

    layers: int
    kv_heads: int
    head_dim: int

    @property
    def page_bytes(self) -> int:
        return self.layers * self.kv_heads * 2 * PAGE_TOKENS * self.head_dim * 2


@dataclass(frozen=True)
class Cost:
    """The work in a step. A multiply-add counts as two operations."""

    weight_bytes: int  # read once per step; of a mixture, only the experts of one token
    body_operations: int  # per token
    head_operations: int  # per prediction
    key_operations: int  # per token and key that it attends to
    key_bytes: int  # per sequence and key
    expert_share: float = 0.0  # of weight_bytes
    chosen_share: float = 1.0  # of the experts, for one token
    launched_blocks: int = (
        0  # whose ops Python starts one by one, which takes as long in a small model as in a large one
    )

    def bytes_for(self, tokens: int) -> float:
        """The weights that a step reads, if its tokens choose their experts independently."""
        spread = (1 - (1 - self.chosen_share) ** tokens) / self.chosen_share
        return self.weight_bytes * (1 + self.expert_share * (spread - 1))

    @classmethod
    def of(cls, program: Program, weight_bytes: int, layout: PageLayout) -> Cost:
        parts = [part for block in program.blocks for part in vars(block).values() if isinstance(part, Linear)]
        mixtures = [block for block in program.blocks if isinstance(block, Experts)]
        experts = sum(6 * block.chosen * math.prod(block.downs[0].weight.shape) for block in mixtures)
        body = experts + sum(2 * math.prod(part.weight.shape) for part in parts)
        head = 2 * math.prod(program.head.weight.shape)
        return cls(
            weight_bytes,
            body_operations=body,
            head_operations=head,
            expert_share=experts / (body + head),
            chosen_share=mixtures[0].chosen / len(mixtures[0].downs) if mixtures else 1.0,
            key_operations=4 * program.layers * program.heads * program.head_dim,
            key_bytes=layout.page_bytes // PAGE_TOKENS,
        )
