import os
import threading

import pytest

from kvell.cache.host import HostTier
from kvell.scheduler.protocol import tiers
from tests.scheduler.protocol.runner import PAGE, PAGE_BYTES, continuation, prompt

LAYOUTS = [
    {},
    {"v_cache_on": False, "model": {"num_k_heads": 1}},
    {"gpu_device_id": [0, 1]},
    {"gpu_device_id": [0, 1, 2], "full_kv_cache_on_each_gpu": True},
    {"use_self_defined_head_dim": True, "self_defined_head_dim": 6},
]


@pytest.fixture
def disk(tmp_path):
    return {"kvc2_root_path": tmp_path / "cache", "load_from_disk": True, "save_to_disk": True}


def once(start, tokens=None, **changes):
    """The cached tokens of one query, in a scheduler of its own."""
    runner = start(**changes)
    cached = runner.complete(tokens or prompt(21))
    runner.scheduler.stop()
    return cached


def test_the_next_turn_reuses_prompt_and_answer_whoever_asks(start, mode):
    runner = start(mode)
    assert runner.complete(prompt(10), 11, user_id=1) == 0
    assert runner.complete(prompt(10) + continuation(prompt(10), 11) + prompt(5, 1), user_id=2) == 20


def test_gpu_only_reuses_nothing(start, disk):
    runner = start(gpu_only=True, memory_pool_size_GB=1, **disk)
    runner.add(prompt(21))
    runner.add(prompt(21))
    assert len(runner.finish()[0].prefill_mini_batches) == 2
    assert runner.complete(prompt(21)) == 0 and not disk["kvc2_root_path"].exists()


def test_queries_that_arrive_together_compute_their_prefix_once(start, mode):
    runner = start(mode)
    ids = [runner.add(prompt(40) + prompt(3, seed)) for seed in (1, 2, 3)]
    runner.finish()
    assert [runner.cached(id) for id in ids] == [0, 40, 40]


@pytest.mark.parametrize("page_size", [1, PAGE])
def test_a_full_hit_computes_one_token_in_a_page_of_its_own(start, page_size):
    runner = start(page_size=page_size)
    runner.complete(prompt(12))
    assert runner.complete(prompt(12)) == 11
    assert runner.tables[2][11 // page_size] != runner.tables[1][11 // page_size]
    assert runner.tables[2][0] == runner.tables[1][0]


def test_eviction_takes_only_what_it_needs_from_the_least_recent(start):
    runner = start(pages=9)
    for seed in (0, 1, 0, 2):
        runner.complete(prompt(13, seed), 1)
    assert [runner.complete(prompt(13, seed), 1) for seed in (0, 1)] == [12, 8]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("tier", ["host", "disk"])
def test_an_evicted_prefix_comes_back_beside_the_new_owner_of_its_pages(start, disk, layout, tier):
    runner = start(pages=16, **layout, **({"memory_pool_size_GB": 1} if tier == "host" else disk))
    runner.complete(prompt(21))
    runner.complete(prompt(60, 1))
    runner.flush()
    other = runner.add(prompt(9, 2), 20)
    runner.step()
    assert runner.complete(prompt(21)) == 20
    assert runner.output(other) == continuation(prompt(9, 2), 20)


def test_the_host_tier_keeps_to_its_size(start):
    runner = start(pages=8, memory_pool_size_GB=3.5 * PAGE_BYTES / 10**9)
    for _ in range(2):  # a page that recurs outlasts newer ones
        runner.complete(prompt(29), 1)
    runner.flush()
    runner.add([1], 31)
    runner.step()
    runner.scheduler.cancel_query(3)
    assert runner.complete(prompt(29), 1) == 3 * PAGE


def test_a_query_can_be_cancelled_while_its_pages_load(start, monkeypatch):
    runner, fetch = start(pages=16, memory_pool_size_GB=1), HostTier.fetch
    runner.complete(prompt(21))
    runner.complete(prompt(60, 1))
    runner.flush()
    other = runner.add([1], 20)
    runner.step()
    go_on = threading.Event()
    monkeypatch.setattr(HostTier, "fetch", lambda tier, keys: fetch(tier, keys) if go_on.wait(30) else None)
    loading = runner.add(prompt(21))
    assert runner.step().query_ids == [other] and runner.held() == 6 + 7
    runner.scheduler.cancel_query(loading)
    assert runner.held() == 6
    go_on.set()
    runner.complete(prompt(30, 2))


@pytest.mark.parametrize(("save", "load", "cached"), [(True, True, 20), (True, False, 0), (False, True, 0)])
def test_pages_outlive_a_scheduler_if_saved_and_loaded(start, disk, save, load, cached):
    assert once(start, **disk | {"save_to_disk": save}) == 0
    assert bool(list(disk["kvc2_root_path"].rglob("*.kv"))) == save
    assert once(start, **disk | {"load_from_disk": load}) == cached


def test_without_loading_a_scheduler_still_finds_its_own_pages(start, disk):
    once(start, **disk)
    runner = start(pages=8, **disk | {"load_from_disk": False})
    assert runner.complete(prompt(21)) == runner.complete(prompt(28, 1)) == 0
    runner.flush()
    assert runner.complete(prompt(21)) == 20


def test_pages_are_on_disk_without_a_clean_stop(start, disk):
    runner = start(**disk)
    runner.complete(prompt(21))
    runner.flush()
    assert once(start, **disk) == 20


@pytest.mark.parametrize(
    "changes", [{"model_name": "b"}, {"quant_type": "b"}, {"model": {"num_k_heads": 2, "k_head_dim": 8}}, *LAYOUTS[1:]]
)
def test_another_model_or_layout_misses(start, disk, changes):
    once(start, **disk)
    assert [once(start, **disk, **changes), once(start, **disk)] == [0, 20]


@pytest.mark.parametrize("largest_hashed", [0, 100])
def test_other_weights_miss(start, disk, tmp_path, monkeypatch, largest_hashed):
    monkeypatch.setattr(tiers, "_LARGEST_HASHED", largest_hashed)
    weights, changes = tmp_path / "model.safetensors", disk | {"model": {"model_path": tmp_path}}
    weights.write_bytes(b"one")
    os.utime(weights, (0, 0))
    assert [once(start, **changes), once(start, **changes)] == [0, 20]
    weights.write_bytes(b"two")
    assert once(start, **changes) == 0


def test_damaged_pages_are_computed_again(start, disk):
    once(start, **disk)
    for file in disk["kvc2_root_path"].rglob("*.kv"):
        data = bytearray(file.read_bytes())
        data[len(data) // 2] ^= 1
        file.write_bytes(data)
    assert [once(start, **disk), once(start, **disk)] == [0, 20]


@pytest.mark.parametrize("limit", ["disk_quota_GB", "disk_write_budget_GB"])
def test_the_disk_tier_keeps_to_its_limits(start, disk, limit):
    once(start, prompt(100), **disk, **{limit: 5000 / 10**9})
    assert 0 < sum(file.stat().st_size for file in disk["kvc2_root_path"].rglob("*.kv")) <= 5000


def test_an_unusable_folder_gives_one_warning(start, disk, caplog):
    disk["kvc2_root_path"].touch()
    assert once(start, **disk) == 0
    assert [record.levelname for record in caplog.records] == ["WARNING"]
