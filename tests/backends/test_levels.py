"""Weights that keep a checkpoint's levels: their decoding against the gguf package, and the kernels against floats."""

from dataclasses import dataclass, fields, is_dataclass, replace
from itertools import count, cycle

import gguf
import numpy as np
import pytest

from kvell import _native
from kvell.backends.cpu import CpuBackend
from kvell.backends.footprint import packed_matrices, resident_bytes, usual_quant
from kvell.models import load_model
from kvell.models.gguf.types import TYPES, tensor_at
from kvell.models.views import Stored
from kvell.program.weights import ALL, Levels, widened
from tests.backends.test_cpu import PAGES, score
from tests.models.test_families import SIZES, write
from tests.support.models import write_tiny_model

NUMBERS = {kind.name: number for number, kind in TYPES.items()}
WITH_LEVELS = [kind.name for kind in TYPES.values() if kind.levels]
FILE_NUMBERS = count()


def random_blocks(name, shape, random):
    """Any bits that give finite weights of about the size of a trained matrix's."""
    kind, found = TYPES[NUMBERS[name]], []
    for _ in range(1000):
        blocks = random.integers(0, 256, (2000, kind.size), np.uint8)
        with np.errstate(all="ignore"):
            size = np.sqrt(np.mean(gguf.dequantize(blocks, gguf.GGMLQuantizationType[name]) ** 2, axis=1) * shape[1])
        found += [*blocks[(size > 0.2) & (size < 2)]]
        if len(found) > 100:
            break
    return random.choice(found, shape[0] * shape[1] // kind.weights).reshape(shape[0], -1)


def stored_as(name, blocks, folder):
    (path := folder / f"{next(FILE_NUMBERS)}.bin").write_bytes(b"odd" + blocks.tobytes())
    kind = TYPES[NUMBERS[name]]
    return tensor_at(path, 3, (len(blocks), blocks.shape[1] // kind.size * kind.weights), NUMBERS[name])


@dataclass(frozen=True, eq=False)
class Records(Stored):
    rows: np.ndarray
    inputs: np.ndarray | None = None

    def encoded(self, rows=ALL):
        return self.rows[rows]

    def order(self):
        return self.inputs


def with_weights(part, change, changed=None):
    """The program with each matrix replaced, once however often it is used."""
    changed = {} if changed is None else changed
    if isinstance(part, Stored):
        return changed[id(part)] if id(part) in changed else changed.setdefault(id(part), change(part))
    if is_dataclass(part):
        return replace(part, **{f.name: with_weights(getattr(part, f.name), change, changed) for f in fields(part)})
    return tuple(with_weights(each, change, changed) for each in part) if type(part) is tuple else part


def quantised(program, names, folder):
    """The matrices take these types in turn."""
    random, names = np.random.default_rng(0), cycle(names)
    return with_weights(
        program, lambda old: stored_as(name := next(names), random_blocks(name, old.shape, random), folder)
    )


def logprobs(program, quant, lengths=(70,)):
    return np.array([logprob for _, logprob, _ in score(CpuBackend(program, quant, 2), lengths)])


def assert_close_to_floats(program):
    wanted = logprobs(program, "none")
    assert 0 < np.abs(logprobs(program, "file") - wanted).mean() < 0.04 * wanted.std()


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    """Its MLP is deeper than what the kernel stages at once, and its vocabulary ends within a panel."""
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 1, "vocab_size": 301}
    folder = write_tiny_model(tmp_path_factory.mktemp("wide"), attention_bias=True, tie_word_embeddings=True, **sizes)
    return load_model(folder).program


@pytest.mark.parametrize("name", [kind.name for kind in TYPES.values() if kind.weights > 1])
def test_each_type_decodes_as_the_gguf_package_does(name, tmp_path):
    kind, theirs = TYPES[NUMBERS[name]], gguf.GGMLQuantizationType[name]
    assert (theirs.value, gguf.GGML_QUANT_SIZES[theirs]) == (NUMBERS[name], (kind.weights, kind.size))
    blocks = np.random.default_rng(0).integers(0, 256, (300, 3 * kind.size), np.uint8)
    weight = stored_as(name, blocks, tmp_path)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(widened(weight.read()), wanted := gguf.dequantize(blocks, theirs))
        np.testing.assert_array_equal(widened(weight.pick(np.array([9, 4, 7])).read(slice(1, 3))), wanted[[4, 7]])


@pytest.mark.parametrize("name", WITH_LEVELS)
def test_each_type_is_multiplied_as_it_is_and_exactly(program, name, tmp_path):
    program = quantised(program, [name], tmp_path)
    assert_close_to_floats(program)
    by_kind = {}
    for isa in _native.instruction_sets():
        backend = CpuBackend(program, "file", 1, isa)
        wanted = by_kind.setdefault(backend.cpu.fused, score(backend, [190]))
        assert score(CpuBackend(program, "file", 3, isa), [1, 2, 3, 4, 5, 6, 1, 13, 155], PAGES[::-1]) == wanted
    kind = TYPES[NUMBERS[name]]
    matrices = [program.embedding, *(linear.weight for leaf in program.leaves for linear, _ in leaf.matrices())]
    file_bytes = sum(weight.height * weight.width // kind.weights * kind.size for weight in matrices)
    taken = sum(map(len, backend._decoder.packed()))
    assert taken == resident_bytes(program, "file")
    assert taken < 1.08 * file_bytes or name in ("Q2_K", "Q3_K")  # these take 4 bits
    assert usual_quant(program) == ("int8" if name == "Q8_0" else "file")


@pytest.mark.parametrize("names", [["Q4_K", "Q6_K", "Q5_0"], ["Q4_0", "IQ4_NL"], ["Q4_K", "Q4_K", "IQ3_S"]])
def test_fused_matrices_may_mix_types(program, names, tmp_path):
    program = quantised(program, names, tmp_path)
    assert_close_to_floats(program)
    implied = sum(size for size, _ in packed_matrices(program, "file"))
    assert CpuBackend(program, "file", 1).cost.weight_bytes == implied


@pytest.mark.parametrize("name", ["gemma4, shared KV", "gemma4, experts", "gpt_oss", "deepseek_v3"])
def test_tables_experts_and_heads_keep_their_levels(name, tmp_path, tiny_model):
    def rounded(old):
        if old.width % 32:
            return old
        return stored_as("Q5_1", gguf.quantize(widened(old.read()), gguf.GGMLQuantizationType.Q5_1), tmp_path)

    program = with_weights(
        load_model(write(name, tmp_path, tiny_model, sizes=SIZES | {"hidden_size": 96})).program, rounded
    )
    wanted = logprobs(program, "none")
    assert 0 < np.median(np.abs(logprobs(program, "file") - wanted)) < 0.04 * wanted.std()
    assert CpuBackend(program, "file", 1).cost.weight_bytes < CpuBackend(program, "int8", 1).cost.weight_bytes


@pytest.mark.parametrize("quant", ["int8", "int4", "none"])
def test_another_quant_packs_the_decoded_weights(program, quant, tmp_path):
    program = quantised(program, ["Q4_K", "Q6_K"], tmp_path)
    twin = with_weights(program, lambda old: stored_as("F32", old.read().view(np.uint8), tmp_path))
    assert logprobs(program, quant).tolist() == logprobs(twin, quant).tolist()


def test_zero_points_and_columns_in_another_order(program):
    levels, random, orders = Levels(4, span=128, unit="F32", offset_steps=True), np.random.default_rng(0), {}

    def scattered(old):
        order = orders.setdefault(old.width, random.permutation(old.width).astype(np.int32))
        order = None if old is program.embedding else order
        codes, spans = random.integers(0, 16, old.shape, np.uint8), (old.height, old.width // 128)
        units, zeros = random.uniform(0.005, 0.02, spans).astype(np.float32), random.integers(6, 10, spans, np.int8)
        rows = levels.records(codes, units, -zeros.repeat(4, axis=1))
        weight = Records(old.path, "F32", old.shape, rows, order, levels=levels)
        wanted = (codes - zeros.repeat(128, axis=1)) * units.repeat(128, axis=1)
        np.testing.assert_allclose(weight.read()[:, ALL if order is None else order], wanted, atol=1e-7)
        return weight

    assert_close_to_floats(with_weights(program, scattered))


def test_a_tied_embedding_of_floats_is_kept_once(program, tmp_path):
    program = replace(program, blocks=quantised(program, ["Q4_0"], tmp_path).blocks)
    assert_close_to_floats(program)
    backend = CpuBackend(program, "file", 1)
    assert sum(map(len, backend._decoder.packed())) == backend.cost.weight_bytes == resident_bytes(program, "file")


def test_levels_have_keys_of_their_own(program, tmp_path):
    blocks = random_blocks("Q4_0", program.embedding.shape, np.random.default_rng(0))
    tables = [stored_as(name, blocks, tmp_path) for name in ("Q4_0", "IQ4_NL")]  # the same bytes
    keys = {
        CpuBackend(replace(program, embedding=t), quant, 1).fingerprint for t in tables for quant in ("file", "int8")
    }
    assert len(keys) == 4
