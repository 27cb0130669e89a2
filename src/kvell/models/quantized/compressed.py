"""compressed-tensors, which llm-compressor writes: groups of modules, each with a scheme of its own."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import partial

from kvell.models.quantized import fp8, mxfp4
from kvell.models.quantized.codes import AlongInputs, AlongOutputs, Signed
from kvell.models.quantized.integers import Integers
from kvell.models.quantized.module import WORDS, Module, Reader, Tensors, block_size, choice, group_size, modules
from kvell.models.settings import Settings
from kvell.models.views import Stored
from kvell.program.weights import FLOAT_TYPES

_FORMATS = ("int-quantized", "float-quantized", "naive-quantized", "pack-quantized", "mixed-precision")
_MX_FORMATS = ("mxfp4-pack-quantized", "mxfp8-quantized")
_INSTEAD = "integer, FP8 or MXFP4 weights"


@dataclass(frozen=True)
class _Scheme:
    names: tuple[str, ...]  # of modules, or of their classes
    patterns: tuple[re.Pattern[str], ...]
    floats: bool
    bits: int
    block: tuple[int | None, int | None]  # the outputs and inputs that share a scale; None for all
    symmetric: bool


def reader(config: Settings) -> Reader:
    if config.section("transform_config").values:
        raise config.unsupported("transform_config", "weights that need no rotations or other transforms")
    choice(config.section("sparsity_config"), "format", "dense", ("dense",), "dense weights")
    listed = config.section("config_groups")
    groups = [listed.section(key) for key in listed.values]
    return partial(_read, [_scheme(config, group) for group in groups if "weights" in group])


def _scheme(config: Settings, group: Settings) -> _Scheme:
    choice(group if "format" in group else config, "format", None, _FORMATS + _MX_FORMATS, _INSTEAD)
    weights = group.section("weights")
    floats, symmetric = choice(weights, "type", "int", ("int", "float")) == "float", weights.flag("symmetric", True)
    if floats and not symmetric:
        raise weights.unsupported("symmetric", "symmetric floats")
    bits = choice(weights, "num_bits", 8, (4, 8) if floats else range(2, 9))
    usual = "tensor" if "group_size" not in weights else "group"
    block: tuple[int | None, int | None]
    match choice(weights, "strategy", usual, ("tensor", "channel", "group", "block")):
        case "block":
            block = block_size(weights, "block_structure")
        case "group":
            block = 1, group_size(weights)
        case strategy:
            block = 1 if strategy == "channel" else None, None
    if floats and bits == 4 and block != (1, mxfp4.BLOCK):
        raise weights.unsupported("num_bits", f"{_INSTEAD}, and not NVFP4")

    expected = "a list of names, and of patterns after re:"
    targets = group.get("targets", [], lambda value: isinstance(value, list), expected)
    try:
        patterns = tuple(re.compile(target[3:]) for target in map(str, targets) if target.startswith("re:"))
    except (re.error, RecursionError, OverflowError) as error:
        raise group.invalid("targets", expected) from error
    return _Scheme(tuple(map(str, targets)), patterns, floats, bits, block, symmetric)


def _read(schemes: list[_Scheme], tensors: Tensors) -> None:
    for module in modules(tensors, "weight_scale"):
        scheme = _scheme_of(module, schemes)
        module.put("weight", _floats(module, scheme) if scheme.floats else _integers(module, scheme))
        module.drop("weight_shape")  # headers and the config tell it too
    for module in modules(tensors, "weight_packed"):
        raise module.fault("weight_scale", "is missing")
    for module in modules(tensors, "weight"):
        if tensors[f"{module.stem}weight"].dtype in ("I8", *fp8.TYPES):
            raise module.fault("weight_scale", "is missing")


def _scheme_of(module: Module, schemes: list[_Scheme]) -> _Scheme:
    """By name, then pattern, then class. `ignore` is not needed, since what it names has no scales."""
    if len(schemes) == 1:
        return schemes[0]
    name = module.stem.removesuffix(".")
    # Targets are names in memory, and transformers saves those of a model that also sees in another order.
    names = name, name.replace("language_model.model.", "model.language_model.").removeprefix("language_model.")
    kind = "Embedding" if "embed" in name.rpartition(".")[2] else "Linear"
    found = [scheme for scheme in schemes if any(each in scheme.names for each in names)]
    by_pattern = [
        (each.pattern, scheme) for scheme in schemes for each in scheme.patterns if any(map(each.match, names))
    ]
    found += [scheme for _, scheme in sorted(by_pattern, key=lambda pair: pair[0])]
    found += [scheme for scheme in schemes if kind in scheme.names]
    if not found:
        raise module.fault("weight_scale", "belongs to none of config.json's config_groups")
    return found[0]


def _block(scheme: _Scheme, weight: Stored) -> tuple[int, int]:
    return scheme.block[0] or weight.shape[-2], scheme.block[1] or weight.width


def _floats(module: Module, scheme: _Scheme) -> Stored:
    module.drop("weight_zero_point")  # early versions saved it, all zeros
    if scheme.bits == 4:
        return mxfp4.of_rows(module, "weight_packed", "weight_scale")
    values = module.matrix("weight", fp8.TYPES)
    block = _block(scheme, values)
    return fp8.Fp8.of(values, module.by_row("weight_scale", fp8.SCALE_TYPES, values.shape, block), block[1])


def _integers(module: Module, scheme: _Scheme) -> Stored:
    codes: Stored
    if module.has("weight") and not module.has("weight_packed"):
        codes = Signed.of(module.matrix("weight", ("I8",)), scheme.bits)
    else:
        codes = AlongInputs.of(module.matrix("weight_packed", WORDS), scheme.bits)
    block, zeros = _block(scheme, codes), None
    scales = module.by_row("weight_scale", FLOAT_TYPES, codes.shape, block)
    if not scheme.symmetric or module.has("weight_zero_point"):
        zeros = _zeros(module, scheme.bits, codes.shape, block, scales)
    numbers = module.take("weight_g_idx", ("I32", "I64"), (codes.width,)) if module.has("weight_g_idx") else None
    return Integers.of(codes, scheme.bits, block[1], scales, zeros=zeros, group_numbers=numbers)


def _zeros(module: Module, bits: int, shape: tuple[int, ...], block: tuple[int, int], scales: Stored) -> Stored:
    if module.dtype("weight_zero_point") not in WORDS:
        return Signed.of(module.by_row("weight_zero_point", ("I8",), shape, block), bits)
    # One matrix may end within a word. Those of a stack must not, so that their rows run on.
    *stack, outputs, groups = scales.shape
    words = module.take("weight_zero_point", WORDS, (*stack, -(-outputs * bits // 32), groups))
    if stack and outputs * bits % 32:
        raise module.misshapen("weight_zero_point", words, "whole words for each expert")
    return AlongOutputs(words.path, "U8", scales.shape, words, bits)
