"""How many cores and how much memory this process may really use, inside a container too."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")


def usable_cores(root: Path = ROOT) -> int:
    """Physical cores within the affinity mask, capped by the cgroup's CPU quota.

    Efficiency cores count only where there are no others: a tile on one holds up the rest.
    """
    cores = _physical_cores(root)
    for group in _cgroups(root, "cpu"):
        words = (_read(group / "cpu.max") or f"{_read(group / 'cpu.cfs_quota_us')} ").split()
        words += _read(group / "cpu.cfs_period_us").split()
        if len(words) == 2 and words[0].isdigit():  # else "max" or -1
            cores = min(cores, round(int(words[0]) / int(words[1])))
    return max(1, cores)


def available_memory(root: Path = ROOT) -> int:
    """Bytes that can be taken without swapping or meeting a cgroup's limit."""
    available = _fields(root / "proc/meminfo").get("MemAvailable:", 0) * 1024
    available = available or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    for group in _cgroups(root, "memory"):
        # Past memory.high the kernel throttles, which for a server is as bad as meeting memory.max.
        limits = [_read(group / f"memory.{name}") for name in ("max", "high", "limit_in_bytes")]
        if numbers := [int(limit) for limit in limits if limit.isdigit()]:
            usage = _fields(group / "memory.stat")  # the file cache gives way, but not the shared memory within it
            kinds = ("anon", "shmem") if "anon" in usage else ("total_rss", "total_shmem")  # in version 2, or 1
            taken = sum(usage.get(kind, 0) for kind in kinds)
            available = min(available, min(numbers) - taken)
    return max(0, available)


def _physical_cores(root: Path) -> int:
    if sys.platform == "darwin":
        command = ["/usr/sbin/sysctl", "-ni", "hw.perflevel0.physicalcpu", "hw.physicalcpu"]
        counts = subprocess.run(command, capture_output=True, text=True, check=False).stdout.split()
        return int(counts[0]) if counts else os.cpu_count() or 1
    else:  # noqa: RET505 (mypy follows the platform through `else` only)
        topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        allowed = os.sched_getaffinity(0)
        fast = allowed - _cpu_list(_read(root / "sys/devices/cpu_atom/cpus"))  # only hybrid Intel CPUs have the file
        return len({_read(root / topology.format(cpu)) or cpu for cpu in fast or allowed})


def _cpu_list(text: str) -> set[int]:
    """From the kernel's form, such as "0-3,8"."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", text)
    return {cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1)}


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and its ancestors, in version 1 and 2."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for ancestor in (group, *group.parents):
                yield root / "sys/fs/cgroup" / (controllers and controller) / ancestor


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _fields(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, _read(path).splitlines())}
