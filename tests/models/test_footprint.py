"""The sizes that shapes imply, against what the CPU back end packs."""

import subprocess
import sys

import pytest

from kvell.backends.cpu import CpuBackend
from kvell.backends.footprint import QUANT_BITS, packed_matrices, resident_bytes
from kvell.models import load_model
from tests.models.test_families import write
from tests.support.models import write_tiny_model

GROWTH = """
import mmap, pathlib, sys
from kvell.backends.cpu import CpuBackend
from kvell.models import load_model
resident = lambda: int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
program, before = load_model(sys.argv[1]).program, resident()
backend = CpuBackend(program, "int8", 1)
print(resident() - before)
"""


@pytest.mark.parametrize("name", ["llama", "gemma4, shared KV", "gemma4, experts", "gpt_oss", "deepseek_v3"])
def test_the_bytes_that_a_token_reads(name, tmp_path, tiny_model):
    program = load_model(write(name, tmp_path, tiny_model)).program
    for quant in QUANT_BITS:
        implied = sum(size * share for size, share in packed_matrices(program, quant))
        assert round(implied) == CpuBackend(program, quant, 1).cost.weight_bytes


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_memory_that_loading_takes(tmp_path):
    write_tiny_model(tmp_path, vocab_size=40_000, hidden_size=512, intermediate_size=2048, tie_word_embeddings=True)
    taken = int(subprocess.check_output([sys.executable, "-c", GROWTH, tmp_path]))
    assert resident_bytes(load_model(tmp_path).program, "int8") == pytest.approx(taken, rel=0.15)
