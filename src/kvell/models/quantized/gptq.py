"""GPTQ: matrices are transposed, a word holds neighbouring inputs, and `desc_act` scatters the groups."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

from numpy.typing import NDArray

from kvell.errors import ModelError
from kvell.models.quantized.codes import AlongInputs, AlongOutputs, Codes, Flipped
from kvell.models.quantized.integers import Integers
from kvell.models.quantized.module import WORDS, Module, Reader, Tensors, choice, group_size, modules
from kvell.models.settings import Settings
from kvell.models.views import Stored
from kvell.program.weights import ALL, FLOAT_TYPES

_BITS = (2, 3, 4, 8)
_FORMATS = ("gptq", "gptq_v2")


def reader(config: Settings) -> Reader:
    version = choice(config, "checkpoint_format" if "checkpoint_format" in config else "format", "gptq", _FORMATS)
    choice(config, "pack_dtype", "int32", ("int32",))
    # GPTQModel's overrides by module. Shapes tell which of them a module has, so their patterns need no matching.
    dynamic = config.section("dynamic")
    overrides = [dynamic.section(key) for key, value in dynamic.values.items() if isinstance(value, dict)]
    schemes = [config, *(replace(each, values=config.values | each.values) for each in overrides)]
    for each, key in product(schemes, ("is_marlin_format", "adapter", "rotation")):
        if each.values.get(key):
            raise each.unsupported(key, "plain GPTQ weights")
    widths = {choice(each, "bits", None, _BITS) for each in schemes}
    sizes = tuple(dict.fromkeys(group_size(each, 128) for each in schemes))
    symmetric = all(each.flag("sym", False) for each in schemes)
    if 3 in widths and version == "gptq" and not symmetric and "gptqmodel" in str(config.values.get("meta")).lower():
        # Its releases differ on what they subtract from such zeros.
        raise config.with_values(bits=3).unsupported("bits", "other bits, or one that GPTQModel saved as gptq_v2")
    return partial(_read, widths, sizes, symmetric, version == "gptq")


def _read(widths: set[int], sizes: tuple[int | None, ...], symmetric: bool, less_one: bool, tensors: Tensors) -> None:
    for module in modules(tensors, "qweight"):
        words, zero_words = (module.matrix(part, WORDS, stacks=False) for part in ("qweight", "qzeros"))
        outputs, groups = words.width, zero_words.height
        bits = next((bits for bits in widths if -(-outputs * bits // 32) == zero_words.width), None)
        if bits is None:
            raise module.misshapen("qzeros", zero_words, f"{-(-outputs * min(widths) // 32)} columns")
        codes: Stored = AlongInputs.of(Flipped.of(words), bits)
        inputs = codes.width
        group = _group(module, zero_words, inputs, sizes)
        scales = Flipped.of(module.take("scales", FLOAT_TYPES, (groups, outputs)))
        numbers = module.take("g_idx", ("I32", "I64"), (inputs,)) if module.has("g_idx") else None
        zeros = _zeros(zero_words, outputs, bits, less_one and not symmetric)
        if symmetric:
            codes = _Centred(module.path, "U8", codes.shape, codes, zeros, bits)
        weight = Integers.of(codes, bits, group, scales, zeros=None if symmetric else zeros, group_numbers=numbers)
        module.put("weight", weight)


def _group(module: Module, zeros: Stored, inputs: int, sizes: tuple[int | None, ...]) -> int:
    for size in sizes:
        if -(-inputs // (size or inputs)) == zeros.height:
            return size or inputs
    raise module.misshapen("qzeros", zeros, f"{-(-inputs // (sizes[0] or inputs))} rows")


def _zeros(words: Stored, outputs: int, bits: int, less_one: bool) -> Stored:
    """The first version stores them less one. Where words hold whole zeros, a 0 has borrowed from its neighbour."""
    if less_one and bits != 3:
        ones = sum(1 << place for place in range(0, 32, bits))
        words = _Raised(words.path, "U32", words.shape, replace(words, dtype="U32"), ones, 32)
    zeros = AlongOutputs(words.path, "U8", (outputs, words.height), Flipped.of(words), bits)
    return _Raised(words.path, "U8", zeros.shape, zeros, 1, bits) if less_one and bits == 3 else zeros


@dataclass(frozen=True, eq=False)
class _Raised(Stored):
    values: Stored
    amount: int
    bits: int  # at which sums wrap around

    def read(self, rows: slice = ALL) -> NDArray[Any]:
        wrapped: NDArray[Any] = (self.values.read(rows) + self.amount) & ((1 << self.bits) - 1)
        return wrapped


@dataclass(frozen=True, eq=False)
class _Centred(Stored):
    """The codes of a symmetric file. Its zeros may be of either version, since files are often mislabelled."""

    codes: Stored
    zeros: Stored
    bits: int

    def read(self, rows: slice = ALL) -> Codes:
        zeros, middle = self.zeros.read(rows), 1 << self.bits - 1
        if not ((zeros == middle).all() or (zeros == middle - 1).all()):
            raise ModelError(
                f"{self.path} has qzeros that are not symmetric, though config.json says so; "
                "if the model was quantised asymmetrically, set quantization_config.sym to false"
            )
        return self.codes.read(rows)
