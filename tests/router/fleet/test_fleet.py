"""`kvell fleet` on real Ray clusters, all on this machine."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec

import pytest

from kvell.router.fleet.cluster import private_variables
from tests.router.proxy.support import Router, ask, prompt, until
from tests.support.server import KVELL

pytestmark = pytest.mark.skipif(not find_spec("ray"), reason="ray is not installed")

TWO_NODES = """
import sys
from ray.cluster_utils import Cluster
from kvell.router.fleet.cluster import without_usage_process

with without_usage_process():
    cluster = Cluster()
    for _ in range(2):
        cluster.add_node(num_cpus=1, include_dashboard=False)
print("address", cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@pytest.fixture
def psutil():
    import_module("ray")  # which puts its own copy on the path
    return import_module("psutil")


@pytest.fixture
def two_nodes():
    variables = private_variables()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", TWO_NODES], env=os.environ | variables, **pipes) as cluster:
        address = next(line for line in cluster.stdout if line.startswith("address")).split()[1]
        yield cluster.pid, address, variables


def fleet(model, *flags, env=None):
    return Router(str(model), "--replicas", "2", *flags, env=env, command="fleet")


def servers(psutil, pid):
    """The servers among a process's descendants."""
    found = []
    for process in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [process] * any("stop_with_parent" in part for part in process.cmdline())
    return found


def gone(psutil, process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def assert_repeats_hit(router, seeds, headers=None):
    homes = [ask(router, prompt(seed), headers).replica for seed in seeds]
    repeats = [ask(router, prompt(seed), headers) for seed in seeds]
    assert [(answer.replica, answer.cached) for answer in repeats] == [(home, 192) for home in homes]


def test_a_killed_replica_fails_no_request_and_comes_back(tiny_model, two_nodes, psutil, tmp_path):
    pid, address, variables = two_nodes
    with fleet(tiny_model, "--address", address, "--disk-cache", "0", env=variables) as router:
        first, second = servers(psutil, pid)
        assert first.parent().ppid() != second.parent().ppid(), "the replicas share a node"
        assert_repeats_hit(router, range(6))
        served, stop = [], threading.Event()

        def load(client):
            while not stop.wait(0.05):
                served.append(ask(router, prompt(f"{client} {len(served)}"), max_tokens=50).replica)

        with ThreadPoolExecutor(3) as clients:
            loads = [clients.submit(load, client) for client in range(3)]
            try:
                until(lambda: len(set(served)) == 2)
                first.parent().kill()  # Ray's actor, whose server must not outlive it
                until(lambda: len(set(served)) == 3, 120)
                assert gone(psutil, first)
                second.kill()
                until(lambda: len(set(served)) == 4, 120)
            finally:
                stop.set()
            assert [client.result() for client in loads] == [None] * 3
        until(lambda: router.http.get("/health").json()["replicas"] == {"mixed": {"up": 2, "total": 2}})
        assert_repeats_hit(router, range(6, 12))
        last = servers(psutil, pid)
    assert router.process.returncode == 0
    until(lambda: all(gone(psutil, process) for process in last))

    command = [*KVELL, "fleet", tmp_path, "--port", "0", "--replicas", "1", "--address", address]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=300)
    assert result.returncode == 1 and "A replica did not start" in result.stderr and "config.json" in result.stderr


def test_a_local_fleet_stays_on_loopback_and_leaves_nothing_running(tiny_model, psutil):
    flags = ("--api-key", "secret", "--max-model-len", "300", "--served-model-name", "*", "--log-level", "error")
    with fleet(os.path.relpath(tiny_model), *flags) as router:
        key = {"x-api-key": "secret"}
        assert_repeats_hit(router, range(4), key)
        assert router.count("replica_events") == 2 and router.http.get("/v1/models").status_code == 401
        (card,) = router.http.get("/v1/models", headers=key).json()["data"]
        assert (card["id"], card["max_model_len"]) == (os.path.relpath(tiny_model), 300)
        ask(router, prompt(0), key, model="any name")

        processes, listeners = psutil.Process(router.process.pid).children(recursive=True), set()
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                listeners |= {link.laddr.ip for link in process.net_connections() if link.status == "LISTEN"}
                assert not any("UsageStats" in part or "secret" in part for part in process.cmdline())
        assert listeners <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
        assert {server.nice() for server in servers(psutil, router.process.pid)} == {os.nice(0)}
        log = router.log()
    assert router.process.returncode == 0 and "Traceback" not in log and "/v1/models: 401" not in log
    until(lambda: all(gone(psutil, process) for process in processes))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--address", "ray://"], "--address must be"),
        (["--device", "cuda:1"], "use --device cuda, not cuda:1"),
        (["--device", "cuda"], "Each replica needs a GPU, and Ray finds 0 here"),
    ],
)
def test_what_cannot_work_is_refused(flags, words):
    command, hidden = [*KVELL, "fleet", "--port", "0", *flags], os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, env=hidden, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1 and words in result.stderr
