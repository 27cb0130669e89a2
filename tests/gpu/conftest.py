"""These tests run on a pretend GPU, or under `make test-gpu` on a real one."""

import os
import sys

import pytest
import torch

REAL = os.environ["TRITON_INTERPRET"] != "1"

if sys.platform != "linux":  # Triton has no other builds
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def machine():
    """The pretend GPUs, for tests that look at how they are used."""
    from tests.support.cuda import pretend_cuda

    if REAL:
        pytest.skip("it inspects the pretend GPU")
    with pretend_cuda() as machine:
        yield machine


@pytest.fixture
def gpu(request):
    """The last GPU's name. It is not the current device, unless it is the only one."""
    if not REAL:
        request.getfixturevalue("machine")
    assert torch.cuda.is_available(), "PyTorch finds no GPU"
    return f"cuda:{torch.cuda.device_count() - 1}"
