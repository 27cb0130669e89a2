import threading

import pytest

from kvell.transfer import LlmDataDist, LlmRole
from tests.transfer.support import BACKENDS, LISTEN, LONG, Process, cluster, eventually, link


@pytest.fixture
def start(monkeypatch):
    """Makes endpoints. After the test they are finalized, and no thread may be left or have crashed."""
    endpoints, crashes = [], []
    monkeypatch.setattr(threading, "excepthook", crashes.append)
    monkeypatch.setattr("kvell.transfer.link.log.exception", lambda *message: crashes.append(message))

    def make(cluster_id, options=(), timeout=LONG):
        endpoints.append(LlmDataDist(cluster_id, LlmRole.MIX))
        endpoints[-1].initialize({"llm.SyncKvCacheWaitTime": str(timeout), **dict(options)})
        return endpoints[-1]

    yield make
    for endpoint in endpoints:
        endpoint.finalize()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("kvell-transfer")]
    assert not crashes


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def pair(start, backend):
    """A listening endpoint with id 1, and one with id 2 that has linked to it."""
    owner, reader = start(1, LISTEN), start(2, {"llm.TransferBackend": backend})
    link(reader, cluster(owner))
    eventually(lambda: owner.links == {2: backend})
    return owner, reader


@pytest.fixture
def spawn():
    processes = []

    def make(*arguments, **keywords):
        processes.append(Process(*arguments, **keywords))
        return processes[-1]

    yield make
    for process in processes:
        process.kill()
