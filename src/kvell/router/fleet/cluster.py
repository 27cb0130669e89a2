"""Starts a private Ray on this machine, or joins a cluster. Ray reads its settings on import, so that comes late."""

from __future__ import annotations

import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec

from kvell.errors import OptionError

_OBJECT_STORE_BYTES = 80 * 2**20  # about the least that Ray takes; no request goes through it


def private_variables() -> dict[str, str]:
    """For a Ray that listens on loopback only, and that the machine's other users cannot run code on."""
    return {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this makes the node's address 127.0.0.1
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_worker_niceness": "0",  # or the servers would give way to every other process
    }


@contextmanager
def without_usage_process() -> Iterator[None]:
    """Even with the dashboard and reporting off, Ray starts a process that probes cloud metadata addresses."""
    node = import_module("ray._private.node").Node
    start, node.start_api_server = node.start_api_server, lambda *_, **__: None
    try:
        yield
    finally:
        node.start_api_server = start


@contextmanager
def connected(address: str | None, local_cpus: int) -> Iterator[None]:
    if not find_spec("ray"):
        raise OptionError('kvell fleet needs Ray. Run pip install ".[ray]" in Kvell\'s folder.')
    if address is not None and (address == "local" or "://" in address or not address):
        raise OptionError(f"--address must be auto or the head node's HOST:PORT, not {address!r}.")
    os.environ.update({"RAY_USAGE_STATS_ENABLED": "0"} if address else private_variables())
    import ray

    try:
        with without_usage_process():
            if address:
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
            else:
                ray.init(
                    "local",
                    num_cpus=local_cpus,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    include_dashboard=False,
                    logging_level=logging.ERROR,
                    log_to_driver=False,
                )
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        task = f"join Ray at {address}" if address else "start Ray"
        raise OptionError(f"Cannot {task}: {' '.join(str(error).split()):.400}") from None
    try:
        yield
    finally:
        ray.shutdown()


def gpu_count() -> int:
    import ray

    return int(ray.cluster_resources().get("GPU", 0))  # type: ignore[no-untyped-call, unused-ignore]


def threads_for(replicas: int, asked: int | None) -> int:
    """The CPUs that each replica books: those asked for, or the most with which all of them fit."""
    import ray

    if asked:
        return asked  # a cluster that lacks them may be about to grow
    known = ray.nodes()  # type: ignore[no-untyped-call, unused-ignore]
    nodes = [int(node["Resources"].get("CPU", 0)) for node in known if node["Alive"]]
    for threads in range(max(nodes, default=0), 1, -1):
        if sum(cpus // threads for cpus in nodes) >= replicas:
            return threads
    return 1
