import os
import sys

import pytest

from kvell.backends.machine import available_memory, usable_cores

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
