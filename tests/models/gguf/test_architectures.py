"""Files that llama.cpp's converter wrote, against the safetensors that it was given."""

from dataclasses import fields, is_dataclass

import numpy as np
import pytest

from kvell.backends.cpu import CpuBackend
from kvell.models import load_model
from kvell.models.gguf.architectures import ARCHITECTURES
from kvell.models.gguf.file import read_header
from kvell.models.survey import survey
from kvell.program.blocks import UNQUANTIZED
from kvell.program.weights import widened
from tests.backends import test_cpu
from tests.models.gguf.files import SAMPLES, read, write
from tests.models.gguf.originals import ORIGINALS, QUANTIZED, SIZES, write_original


def assert_same(one, other, place="program", rounding=0.0):
    """Two programs, whatever their weights' types. Only the last bits of RoPE and of decay rates may differ."""
    if hasattr(one, "read"):
        assert one.shape == other.shape, place
        np.testing.assert_allclose(widened(one.read()), widened(other.read()), 0, rounding, err_msg=place)
    elif is_dataclass(one):
        assert type(one) is type(other), place
        for field in fields(one):
            assert_same(getattr(one, field.name), getattr(other, field.name), f"{place}.{field.name}", rounding)
    elif isinstance(one, tuple):
        for number, pair in enumerate(zip(one, other, strict=True)):
            assert_same(*pair, f"{place}[{number}]", rounding)
    elif isinstance(one, np.ndarray | float):
        np.testing.assert_allclose(one, other, rtol=1e-6, err_msg=place, strict=True)
    else:
        assert one == other, place


def logprobs(program, quant="none"):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(test_cpu, "TOKENS", test_cpu.TOKENS % SIZES["vocab_size"])
        return np.array([logprob for _, logprob, _ in test_cpu.score(CpuBackend(program, quant, 1), [600])])


@pytest.mark.parametrize("name", ORIGINALS)
def test_a_converted_model_is_its_original(name, tmp_path):
    converted, original = load_model(SAMPLES / f"{name}.gguf"), load_model(write_original(name, tmp_path))
    assert_same(converted.program, original.program)
    assert_same(converted.drafting_head(), original.drafting_head(), "head")
    assert converted.context_length == original.context_length or name == "chatglm"  # whose converter drops it
    np.testing.assert_allclose(logprobs(converted.program), logprobs(original.program), atol=2e-3)


@pytest.mark.parametrize("name", QUANTIZED)
def test_every_matrix_keeps_the_files_levels(name, tmp_path):
    program = load_model(SAMPLES / f"{name}-Q8_0.gguf").program
    original = load_model(write_original(name, tmp_path, **QUANTIZED[name])).program
    assert_same(program, original, rounding=0.0025)
    linears = [program.head, *(linear for leaf in program.leaves for linear, _ in leaf.matrices())]
    small = [linear for linear in linears if linear.least_bits == UNQUANTIZED or linear.weight.shape[0] == 1]
    assert all(linear.weight.levels for linear in linears if not any(linear is each for each in small))
    own, requantized = (
        np.abs(each - logprobs(original)) for each in (logprobs(program, "file"), logprobs(original, "int8"))
    )
    assert np.median(own) < 2 * np.median(requantized)  # both have 8 bits


def test_every_architecture_has_a_sample_and_some_have_heads():
    covered = {read_header(SAMPLES / f"{name}.gguf").metadata.text("general.architecture") for name in ORIGINALS}
    assert ARCHITECTURES.keys() - covered == {"gptoss", "glm4moelite"}  # Ollama's names
    with_heads = {name.split("-")[0] for name in ORIGINALS if load_model(SAMPLES / f"{name}.gguf").drafting_head()}
    assert with_heads == {"deepseek2", "glm4moe", "qwen35", "qwen35moe", "qwen3next"}


@pytest.mark.parametrize(("layers", "stretch", "scale"), [(26, 1, 8**-0.5), (34, 8, 8**-0.5), (62, 8, 4**-0.5)])
def test_gemma_3s_sizes_are_known_by_their_layers(layers, stretch, scale, tmp_path):
    """The published 27B divides scores by the root of width over heads. All from 4B up stretch global RoPE 8 times."""
    metadata, stored = read("gemma3")
    metadata |= {"gemma3.block_count": layers, "gemma3.attention.head_count": 4}
    metadata |= {"gemma3.rope.scaling.type": None, "gemma3.rope.scaling.factor": None}
    first = {name.removeprefix("blk.0."): stored[name] for name in stored if name.startswith("blk.0.")}
    first |= {"attn_q.weight": np.ones((32, 16), np.float32), "attn_output.weight": np.ones((16, 32), np.float32)}
    tensors = stored | {f"blk.{number}.{name}": first[name] for number in range(layers) for name in first}
    local, *_, whole = load_model(write(tmp_path / "m.gguf", metadata, tensors)).program.attending[:6]
    assert (local.rope.frequencies[0], whole.rope.frequencies[0], whole.scale) == (1, 1 / stretch, scale)


def test_longropes_factors_follow_the_served_context(tmp_path):
    short, long = (load_model(SAMPLES / "phi3.gguf", context).program for context in (128, 129))
    assert_same(short, load_model(write_original("phi3", tmp_path), 128).program)
    assert (short.attending[0].rope.frequencies != long.attending[0].rope.frequencies).any()


@pytest.mark.parametrize("name", ORIGINALS)
def test_the_header_alone_describes_it(name, monkeypatch):
    monkeypatch.delattr("kvell.models.tensors.mmap")
    found = survey(str(SAMPLES / f"{name}.gguf"))
    assert found.weights_checked and all("tokenizer" in problem for problem in found.problems)
