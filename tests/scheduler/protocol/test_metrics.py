import socket
from contextlib import ExitStack

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvell import OptionError
from kvell.scheduler.protocol import metrics
from tests.scheduler.protocol.runner import PAGE_BYTES, prompt


def free_ports(count):
    with ExitStack() as sockets:
        return [sockets.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def scrape(port):
    families = text_string_to_metric_families(httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text)
    samples = (sample for family in families for sample in family.samples)
    return {" ".join([sample.name, *sample.labels.values()]): sample.value for sample in samples}


def test_every_metric_moves(start, tmp_path):
    ports = free_ports(2)
    tiers = {"memory_pool_size_GB": 1, "kvc2_root_path": tmp_path, "save_to_disk": True}
    runner = start(sched_metrics_port=ports[0], kvc2_metrics_port=ports[1], **tiers)
    runner.complete(prompt(10), 3)
    runner.complete(prompt(10), 3)
    runner.scheduler.cancel_query(runner.add(prompt(3)))
    runner.add(prompt(2, 1))
    runner.step()
    runner.flush()

    found = scrape(ports[0]) | scrape(ports[1])
    wanted = {
        "scheduler_generated_tokens_total": 6,
        "scheduler_TTFT_ms_count": 2,
        "scheduler_TBT_ms_sum": pytest.approx(40),
        "scheduler_event_count_total AddQuery": 4,
        "scheduler_query_count_total Decode": 3,
        "scheduler_query_count_total Done": 2,
        "scheduler_query_count_total Cancelled": 1,
        "scheduler_batch_count_total Taken": 7,
        "kvc2_lookup_prefixmatch_length_sum": 8,
        "kvc2_cached_tokens_total device": 8,
        "kvc2_prefix_block_count": 3,
        "kvc2_gpu_page_count": 2,
        "kvc2_memory_pool_size": 3 * PAGE_BYTES,
    }
    assert {name: found[name] for name in wanted} == wanted
    assert all(value > 0 for name, value in found.items() if " " not in name and not name.endswith("_sum"))

    runner.scheduler.stop()
    for port in ports:
        socket.create_server(("127.0.0.1", port)).close()


def test_only_a_port_that_is_set_listens_and_only_on_loopback(start, monkeypatch):
    servers, listen = [], metrics.start_http_server
    monkeypatch.setattr(
        metrics, "start_http_server", lambda *arguments: servers.append(listen(*arguments)) or servers[-1]
    )
    [port] = free_ports(1)
    start()
    start(kvc2_metrics_port=port).scheduler.run()
    assert [server.server_address for server, _ in servers] == [("127.0.0.1", port)]


def test_a_port_that_is_taken_raises_and_leaves_nothing_open(start):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        [port] = free_ports(1)
        with pytest.raises(OptionError, match="kvc2_metrics_port"):
            start(sched_metrics_port=port, kvc2_metrics_port=taken.getsockname()[1])
    socket.create_server(("127.0.0.1", port)).close()
