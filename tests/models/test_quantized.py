"""FP8, compressed-tensors, AWQ and GPTQ folders, against twins that other people's code has decoded."""

import json
import tracemalloc
from hashlib import sha256

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from kvell import LLM
from kvell.backends.cpu import CpuBackend
from kvell.backends.footprint import usual_quant
from kvell.engine.inspection import inspect_model
from kvell.models import load_model
from kvell.models.checkpoint import Checkpoint
from kvell.models.families import check_config
from kvell.models.layout import read_config
from kvell.models.quantized.methods import find_reader
from kvell.models.tensors import Tensor
from kvell.program.weights import widened
from tests.backends.test_cpu import score
from tests.models.folders import edit_json, refusal
from tests.models.quantizers import awq, compressed, fp8, gptq, gptq_words, mixed, quantized
from tests.models.test_families import SIZES, write
from tests.support.models import write_tiny_model

EVEN = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4}
DOWN = "model.layers.1.mlp.down_proj."
KIMI = compressed("pack-quantized", num_bits=4, group_size=32)
WITH_LEVELS = {
    "Kimi's int4": KIMI,
    "packed with zeros": compressed("pack-quantized", torch.float16, num_bits=4, group_size=128, symmetric=False),
    "packed by row": compressed("pack-quantized", torch.float32, num_bits=4, strategy="channel"),
    "packed, 3 bits": compressed("pack-quantized", num_bits=3, group_size=64, symmetric=False),
    "packed, 5 bits": compressed("pack-quantized", num_bits=5, group_size=64),
    "4 bits in bytes": compressed("int-quantized", num_bits=4, group_size=64, symmetric=False),
    "MXFP4": compressed("mxfp4-pack-quantized", num_bits=4, type="float", group_size=32, scale_dtype=torch.uint8),
    "two schemes": mixed(
        KIMI, compressed("pack-quantized", targets=["re:.*down_proj"], num_bits=8, group_size=64), "down_proj.weight"
    ),
    "AWQ": awq(128),
    "AWQ, groups of 32": awq(32),
    "GPTQ": gptq(4, 128, sym=True),
    "GPTQ, mislabelled": gptq(4, 64, sym=True, stored_version="gptq_v2"),
    "GPTQ, desc_act": gptq(4, 32, desc_act=True),
    "GPTQ v2": gptq(4, 64, version="gptq_v2"),
    "GPTQ, a short last group": gptq(4, 256, desc_act=True),
    "GPTQ, by row": gptq(4, -1),
    "GPTQ, 2 bits": gptq(2, 32),
    "GPTQ, 2 bits, symmetric": gptq(2, 32, sym=True),
    "GPTQ, 3 bits": gptq(3, 64, desc_act=True),
}
FORMATS = WITH_LEVELS | {
    "FP8, blocks": fp8(block=[128, 128]),
    "FP8, ragged blocks": fp8(block=[48, 80]),
    "FP8, Mistral's": fp8(beside=["activation_scale"]),
    "FP8, Mistral's own names": fp8("qscale_weight", beside=["qscale_act"]),
    "FP8, by tensor": fp8("weight_scale", beside=["input_scale", "k_scale"]),
    "FP8, by row": fp8("weight_scale", by_row=True),
    "FP8, E5M2": fp8(kind=torch.float8_e5m2),
    "floats by row": compressed("float-quantized", type="float", strategy="channel"),
    "floats by tensor": compressed("float-quantized", type="float", strategy="tensor"),
    "floats by block": compressed("float-quantized", type="float", strategy="block", block_structure=[32, 64]),
    "MXFP8": compressed("mxfp8-quantized", type="float", group_size=32, scale_dtype=torch.uint8),
    "int8 by row": compressed("int-quantized", strategy="channel"),
    "int8 by tensor, with a zero": compressed("int-quantized", strategy="tensor", symmetric=False),
    "packed, 7 bits": compressed("pack-quantized", num_bits=7, group_size=64, symmetric=False),
    "packed, 8 bits with zeros": compressed("pack-quantized", group_size=64, symmetric=False),
    "packed, groups of 16": compressed("pack-quantized", num_bits=4, group_size=16),
    "GPTQ, 8 bits": gptq(8, 128, sym=True),
    "GPTQ, 8 bits with zeros": gptq(8, 32, desc_act=True),
    "GPTQ, groups of 16": gptq(4, 16, desc_act=True),
}


def logprobs(folder, quant=None):
    program = load_model(folder).program
    return np.array([logprob for _, logprob, _ in score(CpuBackend(program, quant or usual_quant(program), 1), [100])])


def weights_of(folder):
    weights = Checkpoint(folder)
    if reader := find_reader(read_config(folder)):
        weights.read_with(reader)
    return weights


def down_of(folder):
    weights = weights_of(folder)
    return weights.take(f"{DOWN}weight", *weights.shape(f"{DOWN}weight"))


def edit(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")


def assert_twins(folder, twin, quant, tolerance=0.07):
    wanted = logprobs(twin, "none")
    np.testing.assert_array_equal(logprobs(folder, "none"), wanted)
    assert usual_quant(load_model(folder).program) == quant
    if quant == "file":  # only activations and the head are rounded
        assert np.median(np.abs(logprobs(folder) - wanted)) < tolerance
    else:
        np.testing.assert_array_equal(logprobs(folder), logprobs(twin))


@pytest.fixture
def twin(tmp_path):
    return write_tiny_model(tmp_path / "model", dtype="float32", **EVEN)


@pytest.mark.parametrize("name", FORMATS)
def test_a_folder_gives_the_logprobs_of_its_decoded_twin(name, twin):
    assert_twins(quantized(twin, *FORMATS[name]), twin, "file" if name in WITH_LEVELS else "int8")


@pytest.mark.parametrize("name", FORMATS)
def test_any_rows_can_be_read_and_in_any_pieces(name, twin, monkeypatch):
    weight, wanted = down_of(quantized(twin, *FORMATS[name])), down_of(twin).read()
    whole = weight.encoded()
    monkeypatch.setattr("kvell.models.quantized.module._SMALLEST_PIECE", 1)
    for rows in (slice(None), slice(5, 6), slice(3, 110), slice(47, 128)):
        assert weight.read(rows).flags.c_contiguous and weight.encoded(rows).flags.c_contiguous
        np.testing.assert_array_equal(widened(weight.read(rows)), wanted[rows])
        np.testing.assert_array_equal(weight.encoded(rows), whole[rows])


@pytest.mark.parametrize(
    ("family", "name", "options"),
    [
        ("mixtral", "AWQ, groups of 32", {}),
        ("mixtral", "GPTQ, desc_act", {}),
        ("mixtral", "Kimi's int4", {}),
        ("qwen3_moe", "FP8, ragged blocks", {"save_original_format": False}),
        ("qwen3_moe", "FP8, Mistral's", {"save_original_format": False}),
        ("deepseek_v3", "FP8, ragged blocks", {}),
        ("glm4", "AWQ, groups of 32", {}),
        ("glm4", "GPTQ, desc_act", {}),
        ("glm4", "FP8, ragged blocks", {}),
    ],
)
def test_mixtures_and_fused_matrices(family, name, options, tmp_path, tiny_model):
    sizes = SIZES if family == "deepseek_v3" else SIZES | EVEN | {"num_key_value_heads": 4}
    twin = write(family, tmp_path / "model", tiny_model, sizes=sizes, **options)
    folder = quantized(twin, *FORMATS[name])
    assert_twins(folder, twin, "file" if name in WITH_LEVELS else "int8", 0.1)


def test_modules_that_are_left_unquantised_beside_fused_ones(tmp_path):
    twin = write_tiny_model(tmp_path / "model", **EVEN)
    assert_twins(quantized(twin, *awq(64), endings=("k_proj.weight", "up_proj.weight")), twin, "file", 0.12)


def test_every_byte_of_fp8_is_what_pytorch_makes_of_it(twin):
    def quantize(name, weight):
        values = torch.arange(weight.numel()).to(torch.uint8).reshape(weight.shape).view(torch.float8_e4m3fn)
        return {"weight": values, "weight_scale": torch.ones(())}, values.float()

    np.testing.assert_array_equal(down_of(quantized(twin, fp8()[0], quantize)).read(), down_of(twin).read())


def test_fp8_scales_for_columns_are_not_taken_for_those_of_rows(twin):
    folder, name = quantized(twin, *FORMATS["FP8, by row"]), "model.layers.0.self_attn.o_proj.weight_scale"
    edit(folder, lambda tensors: tensors.update({name: tensors[name].T}))
    assert "has shape [1, 128]" in refusal(folder)


def test_a_quantised_text_model_beside_a_tower_that_is_not_read(twin):
    def wrap(tensors):
        tensors |= {f"language_model.{name}": tensors.pop(name) for name in [*tensors]}
        tensors["vision_tower.patches.weight"] = torch.ones(3).to(torch.float8_e4m3fn)

    folder = quantized(twin, *FORMATS["FP8, Mistral's"])
    edit(folder, wrap)
    text = json.loads((folder / "config.json").read_text())
    outer = {key: text.pop(key) for key in ("quantization_config", "tie_word_embeddings")}
    (folder / "config.json").write_text(json.dumps(outer | {"model_type": "mistral3", "text_config": text}))
    assert_twins(folder, twin, "int8")


@pytest.mark.parametrize(("name", "quant"), [("GPTQ, desc_act", "file"), ("FP8, blocks", "int8")])
def test_the_engine_serves_a_quantised_folder(name, quant, twin):
    with LLM(quantized(twin, *FORMATS[name]), device="cpu", threads=1, kv_cache="1MiB") as llm:
        assert llm._engine.describe()["quant"] == quant


def sample(bits):
    """Codes [64, 64], and zeros for groups of 32. AutoGPTQ cannot pack a zero of 0."""
    numbers = torch.arange(64 * 64).reshape(64, 64) ** 2 % 1009
    return numbers % 2**bits, numbers[:, 5:7] % (2**bits - 1) + 1


# Of `qweight` and then `qzeros`, after AutoGPTQ 0.7.1's `qlinear_cuda.QuantLinear.pack` was given `sample` with scales
# of 1. That package is not a requirement, since it has no wheels for today's Python and PyTorch.
@pytest.mark.parametrize(
    ("bits", "digest"),
    [(2, "c6c4971c8cee0fee"), (3, "0f998279dc180a24"), (4, "14713a9db798e9a7"), (8, "4f2fb74bbcab87e1")],
)
def test_our_gptq_folders_are_packed_as_autogptq_packs(bits, digest):
    assert (
        sha256(b"".join(part.numpy().tobytes() for part in gptq_words(*sample(bits), bits))).hexdigest()[:16] == digest
    )


def test_gptq_overrides_by_module(twin):
    (config, usual), (_, special) = gptq(4, 128, sym=True), gptq(8, 32)
    config |= {"dynamic": {"+:.*down_proj": {"bits": 8, "group_size": 32, "sym": False}, "-:lm_head": {}}}
    folder = quantized(twin, config, lambda name, weight: (special if "down" in name else usual)(name, weight))
    assert_twins(folder, twin, "file")


def test_compressed_tensors_with_scattered_groups(twin):
    def quantize(name, weight):
        order = np.random.default_rng(0).permutation(weight.shape[1])
        parts, decoded = gptq(4, 32, sym=True)[1](name, weight)
        codes = decoded / parts["scales"].T.repeat_interleave(32, 1) + 8
        packed = gptq_words(codes[:, order], codes, 4)[0].T
        stored = {"weight_packed": packed, "weight_scale": parts["scales"].T, "weight_g_idx": parts["g_idx"][order]}
        return stored, decoded[:, order]

    assert_twins(quantized(twin, KIMI[0], quantize), twin, "file")


def test_the_biases_that_autogptq_adds_must_be_zero(twin):
    folder = quantized(twin, *FORMATS["GPTQ"])
    edit(folder, lambda tensors: tensors.update({f"{DOWN}bias": torch.zeros(128).half()}))
    assert_twins(folder, twin, "file")
    edit(folder, lambda tensors: tensors[f"{DOWN}bias"][-1:].fill_(1))
    assert f"{DOWN}bias" in refusal(folder)


@pytest.mark.parametrize("name", ["Kimi's int4", "AWQ", "AWQ, groups of 32", "GPTQ", "GPTQ, desc_act"])
def test_headers_tell_that_a_small_folder_stays_small(name, twin, monkeypatch):
    folder = quantized(twin, *FORMATS[name])
    monkeypatch.delattr(Tensor, "read")
    report = inspect_model(str(folder), 1 << 30)
    assert report.loads and report.weights_checked and report.sizes.default_quant == "file"
    assert report.sizes.quants["file"].weight_bytes < 1.2 * (folder / "model.safetensors").stat().st_size


@pytest.mark.parametrize("name", ["AWQ", "GPTQ, desc_act", "FP8, blocks"])
def test_reading_takes_little_more_memory_than_its_result(name, tmp_path, monkeypatch):
    twin = write_tiny_model(tmp_path / "model", hidden_size=1024, intermediate_size=2048, head_dim=16)
    weight = down_of(quantized(twin, *FORMATS[name], endings=f"{DOWN}weight"))
    monkeypatch.setattr("kvell.models.quantized.module._SMALLEST_PIECE", 1)
    for rows, room in ((slice(None), 1.3), (slice(512, 544), 8)):
        tracemalloc.start()
        size, (_, peak) = weight.encoded(rows).nbytes, tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < room * size


def with_weights(**changes):
    group = KIMI[0]["config_groups"]["group_0"]
    return KIMI[0] | {"config_groups": {"group_0": group | {"weights": group["weights"] | changes}}}


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"quant_method": "bitsandbytes"}, 'quant_method "bitsandbytes" is not supported'),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "modelopt"),
        ({"quant_method": "mxfp4"}, "mxfp4"),
        ({"quant_method": ["fp8"]}, "quant_method"),
        ({"bits": 4}, "quant_method is missing"),
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, "weight_block_size"),
        ({"quant_method": "awq", "version": "gemv"}, 'version "gemv"'),
        ({"quant_method": "awq", "backend": "llm-awq"}, "llm-awq"),
        ({"quant_method": "awq", "bits": 8}, "bits 8"),
        ({"quant_method": "awq", "group_size": 0}, "group_size is 0"),
        ({"quant_method": "gptq", "bits": 5}, "bits 5"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq", "bits": 4, "is_marlin_format": True}, "marlin"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"a": {"adapter": {"rank": 8}}}}, "adapter"),
        ({"quant_method": "gptq", "bits": 3, "meta": {"quantizer": ["gptqmodel:2.0"]}}, "gptq_v2"),
        (KIMI[0] | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transform_config"),
        (KIMI[0] | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (KIMI[0] | {"format": "nvfp4-pack-quantized"}, "nvfp4-pack-quantized"),
        (with_weights(type="float", group_size=16), "NVFP4"),
        (with_weights(strategy="tensor_group"), "tensor_group"),
        (compressed("pack-quantized", targets=["re:("])[0], "targets"),
    ],
)
def test_what_cannot_be_read_is_refused_by_its_config_alone(config, words, tmp_path):
    text = SIZES | {"model_type": "ministral3"}
    for values in (text, {"model_type": "mistral3", "text_config": text}):
        (tmp_path / "config.json").write_text(json.dumps(values | {"quantization_config": config}))
        assert words in refusal(read_config(tmp_path), check_config)


@pytest.mark.parametrize("name", ["Kimi's int4", "packed with zeros", "MXFP4", "AWQ", "GPTQ", "FP8, blocks"])
def test_each_missing_or_misshapen_part_is_named(name, twin):
    folder = quantized(twin, *FORMATS[name], endings=f"{DOWN}weight")
    sound = (folder / "model.safetensors").read_bytes()
    parts = {name for name in load_file(folder / "model.safetensors") if name.startswith(DOWN)}
    changes = [None, lambda part: part[..., 1:], lambda part: part[:0], lambda part: part.double()]
    changes += [lambda part: torch.cat([part, part]), lambda part: part.flatten()[0]]
    for part in parts - {f"{DOWN}weight_shape", f"{DOWN}input_scale"}:
        for change in changes[part.endswith("g_idx") :]:
            (folder / "model.safetensors").write_bytes(sound)
            edit(folder, lambda all: all.update({part: change(all[part])}) if change else all.pop(part))  # noqa: B023
            assert DOWN in refusal(folder)


@pytest.mark.parametrize(
    ("name", "part", "value", "words"),
    [
        ("GPTQ, desc_act", "g_idx", 12, "g_idx from 0 to 12"),
        ("GPTQ, groups of 16", "g_idx", -1, "g_idx from -1"),
        ("GPTQ", "g_idx", 0, "128 inputs in each group"),
        ("GPTQ", "qzeros", 5, "not symmetric"),
        ("4 bits in bytes", "weight", 8, "more than the 4 bits"),
    ],
)
def test_values_that_contradict_the_config_are_refused(name, part, value, words, twin):
    folder = quantized(twin, *FORMATS[name])
    edit(folder, lambda tensors: tensors[DOWN + part].view(-1)[-1:].fill_(value))
    for quant in ("file", "none"):
        assert words in refusal(folder, lambda folder: logprobs(folder, quant))  # noqa: B023


@pytest.mark.parametrize("name", ["Kimi's int4", "GPTQ", "FP8, blocks"])
def test_a_config_that_does_not_say_how_its_weights_are_quantised(name, twin):
    edit_json((folder := quantized(twin, *FORMATS[name])) / "config.json", quantization_config=None)
    assert "add the quantization_config" in refusal(folder)
