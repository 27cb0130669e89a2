import threading

import numpy as np
import pytest

from kvell import EngineStoppedError, RequestError
from kvell.scheduler import BatchQueryTodo, QueryUpdate, SampleOptions
from tests.scheduler.protocol.runner import CHUNK, PAGE, continuation, prompt, query


def test_a_batch_describes_its_queries(start):
    runner = start(sample_options=SampleOptions(0.2))
    assert runner.step() == BatchQueryTodo()
    added = query([7, 8, 9], 6, stop_criteria=[[1, 2]], sample_options=SampleOptions(0.5, 0.9))
    runner.scheduler.add_query(added)
    added.query_token[0] = added.sample_options.top_p = 0
    runner.add([5], sample_options=None)
    batch = runner.step()
    assert (batch.query_ids, batch.query_lengths, batch.stop_criteria) == ([1, 2], [3, 1], [[[1, 2]], []])
    assert batch.sample_options == [SampleOptions(0.5, 0.9), SampleOptions(0.2)]
    assert batch.query_tokens[0].tolist() == [7, 8, 9, 0, 0, 0, 0, 0, 0]
    assert batch.query_tokens[0].dtype == batch.block_indexes[0].dtype == np.int32
    assert len(set(np.concatenate(batch.block_indexes))) == 3 + 2
    assert batch.prefill_mini_batches == [(1, 0, 3), (2, 0, 1)]
    batch = runner.step()
    assert (batch.decode_mini_batches, batch.query_lengths) == ([[1, 2]], [3, 1])
    assert batch.query_tokens[0][3] == runner.output(1)[0]


@pytest.mark.parametrize("memory_pool_size_GB", [0, 1])
def test_the_strategies_read_two_prompts_at_once_or_one(start, memory_pool_size_GB):
    for strategy, chunks in (("FCFS", [(1, 0, CHUNK), (2, 0, CHUNK)]), ("FCFS-single-prefill", [(1, 0, 2 * CHUNK)])):
        runner = start(strategy_name=strategy, memory_pool_size_GB=memory_pool_size_GB)
        for seed in range(3):
            runner.add(prompt(40, seed))
        batches = runner.finish()
        assert max(len(batch.prefill_mini_batches) for batch in batches) == len(chunks)
        assert memory_pool_size_GB or (batches[0].prefill_mini_batches == chunks and list(runner.chunks) == [1, 2, 3])


@pytest.mark.parametrize(("decodes", "length"), [(0, 2 * CHUNK), (2, 2 * CHUNK), (3, CHUNK)])
def test_a_lone_chunk_is_doubled_unless_decodes_fill_the_batch(start, decodes, length):
    runner = start()
    for seed in range(decodes):
        runner.add(prompt(2, seed), 20)
        runner.step()
    id = runner.add(prompt(40, 9))
    batch = runner.step()
    assert batch.prefill_mini_batches == [(id, 0, length)] and sum(map(len, batch.decode_mini_batches)) == decodes


@pytest.mark.parametrize("size", [1, 2, 3])
def test_any_batch_size_works(start, mode, size):
    runner = start(mode, max_batch_size=size)
    prompts = {runner.add(prompt(5, seed), 9): prompt(5, seed) for seed in range(5)}
    batches = runner.finish()
    assert all(runner.output(id) == continuation(tokens, 9) for id, tokens in prompts.items())
    assert max(sum(map(len, batch.decode_mini_batches)) for batch in batches) == size
    assert max(len(ids) for batch in batches for ids in batch.decode_mini_batches) == max(1, size - 1)


@pytest.mark.parametrize("reports_finished", [True, False])
def test_a_stop_ends_a_query_and_frees_its_pages(start, mode, reports_finished):
    runner, wanted = start(mode), continuation(prompt(6), 5)
    runner.reports_finished = reports_finished
    id = runner.add(prompt(6), 30, stop_criteria=[wanted[-2:]])
    assert len(runner.finish()) == 5 + (mode != "at once")
    assert runner.output(id) == wanted and runner.held() == 0


@pytest.mark.parametrize("ending", ["stop", "cancel"])
def test_pages_are_kept_until_the_steps_handed_out_have_run(start, ending):
    runner = start("background", pages=4)
    runner.reports_finished = False
    first = runner.add(prompt(3), 13, stop_criteria=[continuation(prompt(3), 1)] if ending == "stop" else [])
    second = runner.add(prompt(9, 1), 7)
    assert runner.step().query_ids == runner.step().query_ids == [first]
    if ending == "cancel":
        runner.scheduler.cancel_query(first)
    assert runner.step().query_ids == [] and runner.held() == 4
    assert runner.step().query_ids == [second]


@pytest.mark.parametrize("steps", range(8))
def test_cancelling_works_in_every_state(start, mode, steps):
    runner = start(mode, max_batch_size=2)
    ids = [runner.add(prompt(20, seed), 3) for seed in range(4)]
    for _ in range(steps):
        runner.step()
    for id in (ids[0], ids[0], ids[2], 0, 99):
        runner.scheduler.cancel_query(id)
    assert not any({ids[0], ids[2]} & set(batch.query_ids) for batch in runner.finish())
    assert all(runner.output(ids[seed]) == continuation(prompt(20, seed), 3) for seed in (1, 3))
    assert runner.held() == 0


def test_a_failure_ends_only_its_query_and_caches_none_of_that_step(start, mode):
    runner = start(mode)
    failing, other = runner.add(prompt(40)), runner.add(prompt(40, 1))
    runner.step()
    runner.step()
    runner.failing.add(failing)
    runner.finish()
    assert runner.output(other) == continuation(prompt(40, 1), 4) and runner.held() == 0
    assert 0 < runner.complete(prompt(40)) <= 2 * CHUNK


@pytest.mark.parametrize("bad", [QueryUpdate(1, active_position=6), QueryUpdate(1, True, False, False, 5, -1), None])
def test_an_impossible_update_raises_and_changes_nothing(start, bad):
    runner = start()
    runner.add(prompt(5))
    runner.add(prompt(5, 1))
    runner.step()
    with pytest.raises(RequestError):
        runner.scheduler.update_last_batch([QueryUpdate(2, ok=False), bad])
    runner.finish()
    assert [runner.output(1), runner.output(2)] == [continuation(prompt(5, seed), 4) for seed in (0, 1)]


def test_a_token_that_was_never_reported_names_no_page(start):
    scheduler = start().scheduler
    scheduler.add_query(query([1, 2, 3], 6))
    for updates in ([], [], [QueryUpdate(1, active_position=4, generated_token=9, decode_done=True)]):
        scheduler.update_last_batch(updates)
    scheduler.add_query(query([1, 2, 3, 0, 9]))
    assert scheduler.update_last_batch([]).prefill_mini_batches == [(2, 0, 5)]


def test_the_earliest_deadline_goes_first(start):
    runner = start(max_batch_size=1)
    for seed, target in enumerate((10**9, 5000, 100)):
        runner.add(prompt(5, seed), SLO_TTFT_ms=target)
    runner.finish()
    assert list(runner.chunks) == [3, 2, 1]


def test_users_take_turns(start):
    runner = start(max_batch_size=1)
    for seed, user in enumerate((1, 1, 1, 1, 2, 2)):
        runner.add(prompt(5, seed), user_id=user)
    runner.finish()
    assert list(runner.chunks) == [1, 5, 2, 6, 3, 4]


@pytest.mark.parametrize("token_seconds", [0.001, 0.004])
def test_the_pause_target_sizes_chunks_from_measured_steps(start, mode, token_seconds):
    runner = start(mode, pages=64, page_size=64, recommended_chunk_prefill_token_count=100)
    runner.seconds = lambda tokens: 0.005 + token_seconds * tokens
    stream = runner.add(prompt(3), 400, SLO_TBT_ms=50)
    for _ in range(10):
        runner.step()
    long = runner.add(prompt(1200, 1), 1)
    for _ in range(25):
        batch = runner.step()
        assert batch.decode_mini_batches == [[stream]] and len(batch.prefill_mini_batches) == 1
    assert all(0.025 < runner.seconds(length + 1) <= 0.05 for _, length in runner.chunks[long][-8:])
    runner.scheduler.cancel_query(stream)
    assert runner.step().prefill_mini_batches[0][2] == 200


def test_other_threads_may_add_and_cancel(start, mode):
    runner, kept = start(mode, pages=24, memory_pool_size_GB=1), {}

    def client(user):
        for index in range(20):
            tokens = prompt(2 * PAGE, index % 3) + prompt(index, user)
            id = runner.add(tokens, user_id=user)
            if index % 4:
                kept[id] = tokens
            else:
                runner.scheduler.cancel_query(id)

    clients = [threading.Thread(target=client, args=(user,)) for user in range(4)]
    for thread in clients:
        thread.start()
    while any(thread.is_alive() for thread in clients):
        runner.step()
    runner.finish()
    assert len(kept) == 60 and all(runner.output(id) == continuation(tokens, 4) for id, tokens in kept.items())
    assert runner.held() == 0


def test_stopping_ends_queries_and_threads(start, tmp_path):
    before = set(threading.enumerate())
    runner = start(memory_pool_size_GB=1, kvc2_root_path=tmp_path, save_to_disk=True)
    runner.add(prompt(30))
    runner.step()
    runner.scheduler.stop()
    assert runner.finish() == [] and runner.held() == 0
    with pytest.raises(EngineStoppedError):
        runner.add(prompt(3))
    for thread in set(threading.enumerate()) - before:
        thread.join(30)
        assert not thread.is_alive()
