"""Quantised folders, made and decoded by other people's code. Each comes with a twin in float32.

A quantiser takes a module's name and weight, and gives the module's parts and what they decode to.
"""

import json
import shutil

import numpy as np
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file

from tests.models.folders import edit_json

PROJECTIONS = ("_proj.weight", "_with_mqa.weight", "experts.gate_up_proj", "experts.down_proj")
PROJECTIONS += ("w1.weight", "w2.weight", "w3.weight")


def quantized(plain, config, quantize, endings=PROJECTIONS):
    """Turns `plain` into the twin of the folder that is returned."""
    folder = shutil.copytree(plain, plain.with_name(f"{plain.name}-quantized"))
    twin = {name: tensor.clone() for name, tensor in load_file(plain / "model.safetensors").items()}
    stored = dict(twin)
    torch.manual_seed(0)
    for name in sorted(name for name in twin if name.endswith(endings)):
        parts, twin[name] = quantize(name, stored.pop(name).float())
        stem = name.removesuffix("weight")
        stored |= {stem + part: tensor for part, tensor in parts.items()}
    for place, tensors in ((plain, twin), (folder, stored)):
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, place / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=config)
    return folder


def by_block(weight, rows, columns, reduce):
    blocks = [[reduce(block, (-2, -1)) for block in band.split(columns, -1)] for band in weight.split(rows, -2)]
    return torch.stack([torch.stack(band, -1) for band in blocks], -2)


def fp8(scale_name="weight_scale_inv", block=None, by_row=False, beside=(), kind=torch.float8_e4m3fn):
    def quantize(name, weight):
        height, width = weight.shape[-2:]
        rows, columns = block or (1 if by_row else height, width)
        scales = by_block(weight.abs(), rows, columns, torch.amax) / 448
        each = scales.repeat_interleave(rows, -2).repeat_interleave(columns, -1)[..., :height, :width]
        values = (weight / each).to(kind)
        parts = {"weight": values, scale_name: scales if block or by_row else scales.squeeze()}
        if weight.ndim == 3:
            parts = {"": values, "_scale_inv": scales, "_activation_scale": torch.ones(len(weight))}
        else:
            parts |= {part: torch.tensor(3.0) for part in beside}
        return parts, values.float() * each

    return {"quant_method": "fp8", "weight_block_size": block}, quantize


def compressed(layout, scale_type=torch.bfloat16, targets=("Linear",), **options):
    arguments = QuantizationArgs(**options)
    scheme, compressor = (
        QuantizationScheme(targets=[], weights=arguments),
        BaseCompressor.get_value_from_registry(layout),
    )

    def quantize(name, weight):
        height, width = weight.shape
        if arguments.strategy in ("group", "channel"):
            low, high = weight.reshape(height, -1, arguments.group_size or width).aminmax(dim=2)
        else:
            block = arguments.block_structure or weight.shape
            low, high = (by_block(weight, *block, reduce) for reduce in (torch.amin, torch.amax))
        scales, zeros = calculate_qparams(low, high, arguments)
        if arguments.strategy == "tensor":
            scales, zeros = scales[0], zeros[0]
        state = {"weight": weight, "weight_scale": scales.to(scale_type), "weight_zero_point": zeros}
        parts = compressor.compress(state, scheme)
        exact = {"weight_scale": parts["weight_scale"].float()} if parts["weight_scale"].is_floating_point() else {}
        decoded = compressor.decompress(parts | exact, scheme)["weight"].float()
        return parts | {"input_scale": torch.ones(1)}, decoded

    group = {"targets": list(targets), "weights": json.loads(arguments.model_dump_json())}
    config = {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"group_0": group}}
    return config | {"ignore": ["lm_head"], "sparsity_config": {}, "transform_config": {}}, quantize


def mixed(usual, special, ending):
    """Of two of `compressed`, the second is for the modules with this ending."""
    groups = [config["config_groups"]["group_0"] | {"format": config["format"]} for config, _ in (usual, special)]
    config = usual[0] | {"format": "mixed-precision", "config_groups": dict(zip("ab", groups, strict=True))}
    return config, lambda name, weight: (special if name.endswith(ending) else usual)[1](name, weight)


def awq(group):
    """Random words, which the converter from AutoAWQ to compressed-tensors makes sense of."""
    converter = AutoAWQConverter(group_size=group)
    arguments = QuantizationArgs(num_bits=4, group_size=group, symmetric=False)
    scheme = QuantizationScheme(targets=[], weights=arguments)

    def quantize(name, weight):
        outputs, inputs = weight.shape
        words = [torch.randint(-(2**31), 2**31, (rows, outputs // 8)).int() for rows in (inputs, inputs // group)]
        scales = ((torch.rand(inputs // group, outputs) + 0.5) * weight.std() / 7).half()
        parts = {"qweight": words[0], "qzeros": words[1], "scales": scales}
        converted = converter.process(
            {f"a.{part}": each for part, each in (parts | {"scales": scales.float()}).items()}
        )
        state = {part.removeprefix("a."): each for part, each in converted.items()}
        return parts, BaseCompressor.get_value_from_registry("pack-quantized").decompress(state, scheme)["weight"]

    return {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM", "zero_point": True}, quantize


def gptq_words(codes, zeros, bits, less_one=True):
    """qweight and qzeros. A test holds this to what AutoGPTQ packs."""

    def pack(values):
        return pack_to_int32((values - 2 ** (bits - 1)).to(torch.int8), bits)

    if not less_one or bits == 3:
        return pack(codes).T, pack((zeros.T - int(less_one)) % 2**bits)
    return pack(codes).T, pack(zeros.T) - pack(torch.ones_like(zeros.T))  # by the word, as GPTQModel does it


def gptq(bits, group, sym=False, desc_act=False, version="gptq", stored_version=None):
    def quantize(name, weight):
        (outputs, inputs), size = weight.shape, weight.shape[1] if group == -1 else group
        numbers, grid = torch.arange(inputs) // size, (outputs, -(-inputs // size))
        if desc_act:  # modules with the same inputs have the same order
            numbers = numbers[np.random.default_rng(inputs).permutation(inputs)]
        codes = torch.randint(2**bits, weight.shape)
        zeros = torch.full(grid, 2 ** (bits - 1)) if sym else torch.randint(2**bits, grid)
        scales = ((torch.rand(grid) + 0.5) * weight.std() * 2.5 / 2**bits).half()
        words, zero_words = gptq_words(codes, zeros, bits, (stored_version or version) == "gptq")
        parts = {"qweight": words, "qzeros": zero_words, "scales": scales.T, "g_idx": numbers.int()}
        return parts, scales.float()[:, numbers] * (codes - zeros[:, numbers])

    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": sym, "desc_act": desc_act}
    return config | {"checkpoint_format": version}, quantize
