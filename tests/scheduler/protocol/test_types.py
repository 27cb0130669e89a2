import pickle
import subprocess
import sys
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import kvell.scheduler
from kvell import OptionError, RequestError
from kvell.scheduler import ModelSettings, QueryAdd, QueryUpdate, SampleOptions, Settings, create_scheduler
from tests.scheduler.protocol.runner import PAGE, PAGE_BYTES, prompt, query, settings

FULL_QUERY = QueryAdd([1, 2, 3], 3, 9, [[4], [5, 6]], SampleOptions(0.5, 0.9), 7, 100, 20)


@pytest.mark.parametrize("name", [name for name in kvell.scheduler.__all__ if name[0].isupper()])
def test_every_type_can_be_made_empty_and_pickled(name):
    empty = getattr(kvell.scheduler, name)()
    assert vars(pickle.loads(pickle.dumps(empty))) == vars(empty)


def test_pickling_keeps_every_field(start):
    runner = start()
    runner.scheduler.add_query(FULL_QUERY)
    batch, full_settings = runner.step(), settings(model={"model_path": "models/a"}, kvc2_root_path="cache")
    for value in (FULL_QUERY, QueryUpdate(1, False, True, True, 5, 6), batch, full_settings):
        assert pickle.loads(pickle.dumps(value)) == value
    assert batch != replace(batch, query_tokens=[batch.query_tokens[0] + 1])
    assert "[1]" in batch.debug() and batch.attn_masks == batch.rope_ranges == []


def test_json_keeps_every_field():
    for value in (FULL_QUERY, QueryAdd(), QueryAdd(sample_options=None)):
        assert QueryAdd.deserialize(value.serialize()) == value
    from_numpy = replace(FULL_QUERY, query_token=np.int32([1, 2, 3]), user_id=np.int64(7))
    assert QueryAdd.deserialize(from_numpy.serialize()) == FULL_QUERY


@pytest.mark.parametrize("text", ["", "[]", "3", '{"colour": 1}', '{"sample_options": 1}', None])
def test_other_json_is_refused(text):
    with pytest.raises(RequestError, match="not a serialized QueryAdd"):
        QueryAdd.deserialize(text)


def test_the_engine_does_not_pay_for_the_protocol():
    loaded = (
        "import sys, kvell.scheduler.core; print([m for m in sys.modules if 'prometheus' in m or '.protocol' in m])"
    )
    assert subprocess.check_output([sys.executable, "-c", loaded], text=True) == "[]\n"


def test_sizes_may_be_fractional():
    model = ModelSettings(None, 1000, 0.5, 3, 2, 64, 0.5)
    assert (model.params_size(), model.bytes_per_token_kv_cache()) == (500, 64)


def test_deriving_gives_the_reference_value_and_can_be_repeated():
    model = ModelSettings(layer_count=61, num_k_heads=1, k_head_dim=576)
    derived = Settings(model_settings=model, gpu_device_id=[3], gpu_memory_size=2_302_672_896, v_cache_on=False)
    for _ in range(2):
        derived.auto_derive()
        assert (derived.total_kvcache_pages, derived.gpu_device_count, derived.devices) == (128, 1, ["cpu"])


@pytest.mark.parametrize(
    ("changes", "shape", "dtype", "pools"),
    [
        ({}, (2, 12, PAGE, 4, 4), ml_dtypes.bfloat16, (1, 1)),
        ({"memory_utilization_percentage": 0.5}, (2, 6, PAGE, 4, 4), ml_dtypes.bfloat16, (1, 1)),
        ({"page_size": 3}, (2, 16, 3, 4, 4), ml_dtypes.bfloat16, (1, 1)),
        ({"v_cache_on": False}, (2, 24, PAGE, 4, 4), ml_dtypes.bfloat16, (1, 0)),
        ({"k_cache_on": False, "gpu_only": True}, (2, 24, PAGE, 4, 4), ml_dtypes.bfloat16, (0, 1)),
        ({"gpu_device_id": [0, 5]}, (2, 24, PAGE, 2, 4), ml_dtypes.bfloat16, (2, 2)),
        (
            {"gpu_device_id": [0, 1, 2], "full_kv_cache_on_each_gpu": True},
            (2, 12, PAGE, 4, 4),
            ml_dtypes.bfloat16,
            (3, 3),
        ),
        (
            {"use_self_defined_head_dim": True, "self_defined_head_dim": 6},
            (2, 8, PAGE, 4, 6),
            ml_dtypes.bfloat16,
            (1, 1),
        ),
        ({"model": {"k_head_dim": 3}}, (2, 16, PAGE, 4, 3), ml_dtypes.bfloat16, (1, 1)),
        ({"model": {"bytes_per_kv_cache_element": 4}}, (2, 6, PAGE, 4, 4), np.float32, (1, 1)),
        ({"model": {"bytes_per_kv_cache_element": 0.5}}, (2, 48, PAGE, 4, 2), np.uint8, (1, 1)),
    ],
)
def test_pools_fill_their_budget_and_no_more(start, changes, shape, dtype, pools):
    runner = start(pages=None, gpu_memory_size=12 * PAGE_BYTES + 1, **changes)
    keys, values = runner.context.k_cache, runner.context.v_cache
    assert (len(keys), len(values)) == pools
    assert all(pool.shape == shape and pool.dtype == dtype and pool.flags.c_contiguous for pool in keys + values)
    again = runner.scheduler.get_inference_context()
    assert all(ours is theirs for ours, theirs in zip(keys + values, again.k_cache + again.v_cache, strict=True))
    runner.complete(prompt(9))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"strategy_name": "LIFO"}, "strategy_name must be 'FCFS' or"),
        ({"page_size": 0}, "page_size"),
        ({"page_size": 2.5}, "page_size"),
        ({"max_batch_size": 0}, "max_batch_size"),
        ({"recommended_chunk_prefill_token_count": 0}, "recommended_chunk"),
        ({"memory_utilization_percentage": 90}, "memory_utilization_percentage"),
        ({"gpu_memory_size": float("nan")}, "gpu_memory_size"),
        ({"gpu_memory_size": PAGE_BYTES - 1}, "one page takes"),
        ({"gpu_memory_size": 2**62, "pages": None}, "cannot allocate"),
        ({"pages": 10**6}, "total_kvcache_pages is 1000000"),
        ({"gpu_device_id": [0, 1, 2]}, "split evenly"),
        ({"gpu_device_id": [0, 0]}, "different ids"),
        ({"k_cache_on": False}, "k_cache_on"),
        ({"k_cache_on": False, "v_cache_on": False, "gpu_only": True}, "k_cache_on"),
        ({"use_self_defined_head_dim": True}, "self_defined_head_dim"),
        ({"model": {"layer_count": 0}}, "layer_count"),
        ({"model": {"params_count": 10**9}}, "params_size"),
        ({"memory_pool_size_GB": -1}, "memory_pool_size_GB"),
        ({"kvc2_root_path": 3}, "kvc2_root_path"),
        ({"sched_metrics_port": 70000}, "sched_metrics_port"),
        ({"sample_options": SampleOptions(top_p=2)}, "top_p"),
    ],
)
def test_invalid_settings_raise_with_the_cause(changes, cause):
    with pytest.raises(OptionError, match=cause):
        create_scheduler(settings(**changes))


@pytest.mark.parametrize(
    "changes",
    [
        {"query_token": []},
        {"query_token": "abc"},
        {"query_token": [1, -1, 2]},
        {"query_token": [1, 2**31, 2]},
        {"query_token": [1, 2.0, 3]},
        {"query_length": 2},
        {"estimated_length": 3},
        {"estimated_length": 8 * PAGE + 1},
        {"estimated_length": 10**15},
        {"stop_criteria": [1]},
        {"sample_options": {}},
        {"user_id": "ann"},
        {"SLO_TTFT_ms": -1},
        {"SLO_TBT_ms": float("nan")},
    ],
)
def test_an_invalid_or_oversized_query_is_refused_and_blocks_nothing(start, changes):
    runner = start(pages=8)
    with pytest.raises(RequestError, match=next(iter(changes))):
        runner.scheduler.add_query(query([1, 2, 3], **changes))
    runner.complete(prompt(8 * PAGE - 4))
    assert list(runner.tokens) == [1]
