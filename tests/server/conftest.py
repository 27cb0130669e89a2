import pytest
from openai import OpenAI

from tests.server.calls import CONTEXT
from tests.support.server import Server


@pytest.fixture(scope="session")
def server():
    with Server("--max-model-len", str(CONTEXT), "--served-model-name", "small") as running:
        yield running
        assert "Traceback" not in running.log()


@pytest.fixture(scope="module")  # a module may have a server of its own
def client(server):
    with OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as opened:
        yield opened
