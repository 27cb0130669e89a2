"""What a runner and the scheduler say to each other."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from kvell.errors import RequestError

NO_TARGET_MS = 10**9


@dataclass
class SampleOptions:
    temperature: float = 1.0
    top_p: float = 1.0


@dataclass
class QueryAdd:
    query_token: list[int] = field(default_factory=list)
    query_length: int = 0
    estimated_length: int = 0  # the cap on prompt plus output
    stop_criteria: list[list[int]] = field(default_factory=list)  # for the runner to match
    sample_options: SampleOptions | None = field(default_factory=SampleOptions)  # None takes those of the settings
    user_id: int = -1
    SLO_TTFT_ms: float = NO_TARGET_MS
    SLO_TBT_ms: float = NO_TARGET_MS

    def serialize(self) -> str:
        return json.dumps(asdict(self), default=lambda array: np.asarray(array).tolist())

    @classmethod
    def deserialize(cls, text: str | bytes) -> Self:
        try:
            fields = {**json.loads(text)}
            if fields.get("sample_options") is not None:
                fields["sample_options"] = SampleOptions(**fields["sample_options"])
            return cls(**fields)
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"not a serialized QueryAdd ({error}); pass what serialize() returned") from None


@dataclass
class QueryUpdate:
    id: int = 0
    ok: bool = True
    is_prefill: bool = False  # not read: active_position tells
    decode_done: bool = False
    active_position: int = 0  # the first position without KV after the step
    generated_token: int = 0  # the token at that position, unless the prompt has one there


@dataclass(eq=False)
class BatchQueryTodo:
    """One step. The five lists after `query_ids` run parallel to it."""

    query_ids: list[int] = field(default_factory=list)
    query_tokens: list[NDArray[np.int32]] = field(default_factory=list)
    query_lengths: list[int] = field(default_factory=list)  # of the prompts
    block_indexes: list[NDArray[np.int32]] = field(default_factory=list)
    sample_options: list[SampleOptions] = field(default_factory=list)
    stop_criteria: list[list[list[int]]] = field(default_factory=list)
    prefill_mini_batches: list[tuple[int, int, int]] = field(default_factory=list)  # id, start, length
    decode_mini_batches: list[list[int]] = field(default_factory=list)
    attn_masks: list[Any] = field(default_factory=list)  # always empty
    rope_ranges: list[Any] = field(default_factory=list)  # always empty

    def debug(self) -> str:
        return f"queries {self.query_ids}: prefill {self.prefill_mini_batches}, decode {self.decode_mini_batches}"

    def __eq__(self, other: object) -> bool:
        return self._plain() == other._plain() if isinstance(other, BatchQueryTodo) else NotImplemented

    def _plain(self) -> list[list[object]]:
        return [[x.tolist() if isinstance(x, np.ndarray) else x for x in items] for items in vars(self).values()]


@dataclass(eq=False)
class InferenceContext:
    """A live pool for each device, [layers, pages, page_size, heads, head_dim]. A list is empty if its pool is off."""

    k_cache: list[NDArray[Any]] = field(default_factory=list)
    v_cache: list[NDArray[Any]] = field(default_factory=list)
