import os

import pytest
from hypothesis import settings

from tests.support.models import write_tiny_model

# Triton reads this as it is imported, which transformers may do too. `make test-gpu` sets it to 0.
os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session", autouse=True)
def _keep_out_of_the_users_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KVELL_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def cache_dir(tmp_path_factory, monkeypatch):
    """The default cache folder, which starts empty in each test."""
    folder = tmp_path_factory.mktemp("cache") / "kvell"
    monkeypatch.setenv("KVELL_CACHE_DIR", str(folder))
    return folder
