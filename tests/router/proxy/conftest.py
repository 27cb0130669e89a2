import pytest

from tests.support.server import Server


@pytest.fixture(scope="package")
def reference(tiny_model):
    """One server by itself."""
    with Server("--threads", "1", "--disk-cache", "0", model=tiny_model) as server:
        yield server
