"""Users' stored pages depend on these keys and bits, so no entry may ever change. A new family adds its own."""

import json
import zlib
from pathlib import Path

import numpy as np
import pytest
from blake3 import blake3

from kvell.backends.cpu import CpuBackend
from kvell.backends.pytorch.backend import TorchBackend
from kvell.backends.pytorch.device import Device
from kvell.models import load_model
from tests.backends.test_cpu import score
from tests.models.folders import edit_weights
from tests.models.test_families import FAMILIES, write

PINNED = json.loads((Path(__file__).parent / "pinned.json").read_text())


def redraw(weights):
    """From integers and by name, since PyTorch's normal values differ between CPUs."""
    for name, weight in weights.items():
        drawn = np.random.RandomState(zlib.crc32(name.encode())).randint(-64, 65, weight.shape) / 256
        weights[name] = (drawn + (weight.ndim == 1 and "bias" not in name)).astype(weight.dtype)


def keys_and_bits(name, folder, tokenizer_folder):
    edit_weights(write(name, folder, tokenizer_folder), redraw)
    program, found = load_model(folder).program, {}
    for quant in ("int8", "int4", "none"):
        backend = CpuBackend(program, quant, 1)
        if not backend.cpu.fused:
            pytest.skip("the bits are those of CPUs with fused multiply-add")
        found[quant] = f"{backend.fingerprint[:16]} {blake3(repr(score(backend, [600])).encode()).hexdigest(8)}"
    return found | {"torch-cpu": TorchBackend(program, Device(1)).fingerprint[:16]}


@pytest.mark.parametrize("name", FAMILIES)
def test_keys_and_bits_are_those_of_the_first_release_with_the_family(name, tmp_path, tiny_model):
    assert keys_and_bits(name, tmp_path, tiny_model) == PINNED[name]
