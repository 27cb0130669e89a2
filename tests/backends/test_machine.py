import os
import sys

import pytest

from kvell.machine import available_memory, usable_cores
from kvell.ops import native

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="cgroups and affinity are Linux's")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        return tmp_path

    return write


V1 = {"proc/self/cgroup": "3:cpu,cpuacct:/pod\n2:memory:/pod", "sys/fs/cgroup/cpu/pod/cpu.cfs_period_us": "100000"}
V2 = {"proc/self/cgroup": "0::/pod/app"}
SIBLINGS = {f"sys/devices/system/cpu/cpu{i}/topology/thread_siblings_list": f"{i % 4},{i % 4 + 4}" for i in range(8)}


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        (SIBLINGS, 4),
        ({"sys/devices/cpu_atom/cpus": "2,4-7,12-15"}, 3),
        (SIBLINGS | {"sys/devices/cpu_atom/cpus": "3,7"}, 3),
        ({"sys/devices/cpu_atom/cpus": "0-11"}, 8),
        (V1 | {"sys/fs/cgroup/cpu/pod/cpu.cfs_quota_us": "100000"}, 1),
        (V1 | {"sys/fs/cgroup/cpu/pod/cpu.cfs_quota_us": "-1"}, 8),
        (V2 | {"sys/fs/cgroup/pod/app/cpu.max": "max 100000"}, 8),
        (V2 | {"sys/fs/cgroup/pod/app/cpu.max": "20000 100000"}, 1),
        (V2 | {"sys/fs/cgroup/pod/app/cpu.max": "max 100000", "sys/fs/cgroup/pod/cpu.max": "300000 100000"}, 3),
    ],
)
def test_cores_follow_topology_and_quota(machine, files, cores):
    assert usable_cores(machine(files)) == cores


def test_memory_follows_the_cgroup_but_not_its_file_cache(machine):
    root = machine({"proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 8000 kB"})
    assert available_memory(root) == 8000 * 1024
    group = "sys/fs/cgroup/pod/app/memory"
    assert available_memory(machine(V2 | {f"{group}.max": "5000", f"{group}.stat": "anon 1000\nfile 3000"})) == 4000


@pytest.mark.parametrize(
    ("files", "available"),
    [
        ({"pod/app/memory.max": "max", "pod/app/memory.high": "4000"}, 4000),
        ({"pod/app/memory.max": "3000", "pod/app/memory.high": "max"}, 3000),
        ({"pod/app/memory.max": "5000", "pod/memory.high": "4000", "pod/memory.stat": "anon 500"}, 3500),
        ({"pod/app/memory.max": "4000", "pod/app/memory.stat": "anon 100\nfile 3500\nshmem 3000"}, 900),
    ],
)
def test_memory_minds_the_throttle_and_shared_memory(machine, files, available):
    assert available_memory(machine(V2 | {f"sys/fs/cgroup/{name}": text for name, text in files.items()})) == available


def test_memory_minds_shared_memory_in_version_1(machine):
    group, usage = "sys/fs/cgroup/memory/pod/memory", "rss 1\nshmem 2\ntotal_rss 100\ntotal_shmem 3000"
    assert available_memory(machine(V1 | {f"{group}.limit_in_bytes": "4000", f"{group}.stat": usage})) == 900


def test_the_ops_start_no_more_threads_than_the_quota_allows(machine, monkeypatch):
    root = machine(V2 | {"sys/fs/cgroup/pod/app/cpu.max": "300000 100000"})
    monkeypatch.setattr(native, "usable_cores", lambda: usable_cores(root))
    monkeypatch.setattr(native._native, "Cpu", lambda _, threads: threads)
    native._cores.cache_clear()
    try:
        assert (native.cpu_for(1), native.cpu_for(2**40)) == (1, 3)
    finally:
        native._cores.cache_clear()
