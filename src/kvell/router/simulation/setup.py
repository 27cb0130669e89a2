"""What is simulated: a replica's sizes and speeds. The defaults are round figures for an 8B model on an 80 GB GPU."""

from __future__ import annotations

from dataclasses import dataclass

from kvell.cache.prefix import ONE_OFF_SECONDS
from kvell.scheduler.cost import StepCost

GIB = 2**30


@dataclass(frozen=True, kw_only=True)
class Setup:
    replicas: int = 4
    kv_cache: int = 56 * GIB  # bytes in each replica, as are the next two
    host_cache: int = 0
    disk_cache: int = 0
    token_bytes: int = 128 * 1024  # of KV
    state_bytes: int = 0  # of a sequence, in a model with recurrent layers
    one_off_seconds: float = ONE_OFF_SECONDS

    max_num_seqs: int = 64
    step_tokens: int = 8192
    pause_seconds: float = 0.25

    step_seconds: float = 0.006  # to read the weights once
    prefill_speed: float = 30_000  # tokens per second, at the start of a prompt
    attention_depth: float = 30_000  # a token this deep takes twice as long
    memory_speed: float = 2.5e12  # bytes per second at which streams read their KV, in each step
    host_speed: float = 20e9  # bytes per second at which pages load
    disk_speed: float = 3e9

    def step_cost(self) -> StepCost:
        cost = StepCost(key_work=1 / self.attention_depth)
        cost.base, cost.rate = self.step_seconds, 1 / self.prefill_speed
        return cost
