"""MLX: words along the inputs, with a scale and a bias for each group, or else MX floats."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from kvell.models.quantized import fp8, mxfp4
from kvell.models.quantized.codes import AlongInputs
from kvell.models.quantized.integers import Integers
from kvell.models.quantized.mlx_layout import restore_layout
from kvell.models.quantized.module import WORDS, Module, Reader, Tensors, choice, modules
from kvell.models.settings import Settings
from kvell.models.views import Stored
from kvell.program.weights import FLOAT_TYPES

_BITS = {"affine": (4, 2, 3, 5, 6, 8), "mxfp4": (4,), "mxfp8": (8,)}  # by mode; the first is the default


class _Scheme(NamedTuple):
    mode: str
    bits: int
    group: int


def reader(config: Settings, model_type: str) -> Reader:
    by_module = {key: _scheme(config.section(key)) for key, value in config.values.items() if isinstance(value, dict)}
    return partial(_read, _scheme(config), by_module, model_type)


def _scheme(config: Settings) -> _Scheme:
    mode = choice(config, "mode", "affine", _BITS)
    group = config.count("group_size", 64) if mode == "affine" else choice(config, "group_size", 32, (mxfp4.BLOCK,))
    return _Scheme(mode, choice(config, "bits", _BITS[mode][0], _BITS[mode]), group)


def _read(usual: _Scheme, by_module: dict[str, _Scheme], model_type: str, tensors: Tensors) -> None:
    for module in modules(tensors, "weight"):
        if module.dtype("weight") in WORDS or module.has("scales"):
            module.put("weight", _weight(module, by_module.get(module.stem.removesuffix("."), usual)))
    restore_layout(tensors, model_type)


def _weight(module: Module, scheme: _Scheme) -> Stored:
    if scheme.mode == "mxfp4":
        return mxfp4.of_rows(module, "weight", "scales")
    words = module.matrix("weight", WORDS)
    codes = AlongInputs.of(words, scheme.bits)
    if words.width * 32 % (scheme.bits * scheme.group):
        raise module.misshapen("weight", words, f"whole groups of {scheme.group} codes of {scheme.bits} bits")
    grid = *codes.shape[:-1], codes.width // scheme.group
    if scheme.mode == "mxfp8":
        values = replace(words, dtype="F8_E4M3", shape=codes.shape)
        return fp8.Fp8.of(values, module.take("scales", ("U8",), grid), scheme.group)
    scales = module.take("scales", FLOAT_TYPES, grid)
    return Integers.of(codes, scheme.bits, scheme.group, scales, biases=module.take("biases", (scales.dtype,), grid))
