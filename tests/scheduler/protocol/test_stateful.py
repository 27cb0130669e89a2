"""Random arrivals, stops, cancels, failures and damage. The runner checks all KV and audits the pages at each step."""

import random

import pytest

from tests.scheduler.protocol.runner import PAGE_BYTES, continuation, prompt


@pytest.mark.parametrize("seed", range(8))
def test_every_answer_is_right_and_no_page_leaks(start, mode, seed, tmp_path):
    rng = random.Random(seed)
    size, chunk, page = rng.choice([1, 2, 4, 8]), rng.choice([1, 3, 8]), rng.choice([1, 3, 4])
    runner = start(
        mode,
        pages=rng.choice([60, 120]) // page,
        page_size=page,
        max_batch_size=size,
        recommended_chunk_prefill_token_count=chunk,
        strategy_name=rng.choice(["FCFS", "FCFS-single-prefill"]),
        gpu_device_id=rng.choice([[], [0, 1]]),
        full_kv_cache_on_each_gpu=rng.random() < 0.5,
        memory_pool_size_GB=rng.choice([0, 10 * PAGE_BYTES / 10**9]),
        kvc2_root_path=rng.choice([None, tmp_path]),
        load_from_disk=True,
        save_to_disk=True,
    )
    runner.reports_finished = seed % 2 == 0
    histories, wanted, cancelled = [prompt(30, 1), prompt(30, 2)], {}, set()
    for _ in range(300):
        if rng.random() < 0.25:
            tokens = rng.choice(histories)[: rng.randint(1, 40)] + prompt(rng.choice([0, 5]), rng.randrange(99))
            cap = rng.randint(1, 12)
            answer = continuation(tokens, rng.randint(1, cap))
            targets = {"SLO_TTFT_ms": rng.choice([50, 10**9]), "SLO_TBT_ms": rng.choice([1, 30, 10**9])}
            wanted[runner.add(tokens, cap, stop_criteria=[answer], user_id=rng.randrange(3), **targets)] = answer
            histories.append(tokens + answer)
        if wanted and rng.random() < 0.04:
            cancelled.add(id := rng.choice(list(wanted)))
            runner.scheduler.cancel_query(id)
        if rng.random() < 0.02 and (files := sorted(tmp_path.rglob("*.kv"))):
            rng.choice(files).write_bytes(b"damaged")

        batch = runner.step()
        lengths = [length for _, _, length in batch.prefill_mini_batches]
        assert len(batch.query_ids) <= size and not cancelled & set(batch.query_ids)
        assert len(lengths) <= 2 and all(0 < length <= 2 * chunk // len(lengths) for length in lengths)
        if batch.query_ids and rng.random() < 0.03:
            runner.failing.add(rng.choice(batch.query_ids))
    runner.finish()

    assert all(runner.output(id) == wanted[id] for id in wanted.keys() - cancelled - runner.failing)
    assert any(runner.cached(id) for id in runner.tokens) and runner.held() == 0
