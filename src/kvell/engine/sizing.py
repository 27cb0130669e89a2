"""How large the KV pool, the context and a step are."""

from __future__ import annotations

from kvell.backends.step import PAGE_TOKENS, Cost
from kvell.engine.options import EngineOptions, format_size, parse_size
from kvell.errors import OptionError
from kvell.scheduler.budget import Limits
from kvell.scheduler.cost import StepCost

USUAL_SHARE, LARGEST_SHARE = 0.25, 0.8  # of free memory: by default, and when one full context needs more
STEP_TOKENS = 512  # a longer step reads a prompt no faster, and keeps a new request waiting
_FLOAT_WEIGHT = 3  # attention is float arithmetic, which takes about this many times as long as int8


def step_limits(options: EngineOptions) -> Limits:
    return Limits(options.max_num_seqs, options.max_num_batched_tokens or max(STEP_TOKENS, 2 * options.max_num_seqs))


def step_cost(cost: Cost, quant: str) -> StepCost:
    key_operations = cost.key_operations * (1 if quant == "none" else _FLOAT_WEIGHT)
    return StepCost(key_operations / cost.body_operations, cost.head_operations / cost.body_operations)


def context_wanted(options: EngineOptions, model_context: int) -> int:
    if (options.max_model_len or 0) > model_context:
        raise OptionError(f"--max-model-len {options.max_model_len} exceeds the model's context of {model_context}.")
    return options.max_model_len or model_context


def pool_pages(options: EngineOptions, context: int, page_bytes: int, free_memory: int) -> int:
    """At least one page, and a whole context if --max-model-len was given."""
    context_bytes = -(-context // PAGE_TOKENS) * page_bytes
    if options.kv_cache is None:
        size = int(min(max(USUAL_SHARE * free_memory, context_bytes), LARGEST_SHARE * free_memory))
    else:
        size = parse_size(options.kv_cache, "--kv-cache")
    if size < page_bytes:
        page = format_size(page_bytes)
        raise OptionError(f"A KV pool of {format_size(size)} does not hold one page of {page}. Raise --kv-cache.")
    if options.max_model_len and size < context_bytes:
        raise OptionError(
            f"--max-model-len {context} needs {format_size(context_bytes)} of KV, but the pool has "
            f"{format_size(size)}. Raise --kv-cache or lower --max-model-len."
        )
    return size // page_bytes
