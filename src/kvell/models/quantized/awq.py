"""AWQ's `gemm` version: matrices are transposed, and a word holds eight outputs of 4 bits, shuffled."""

from __future__ import annotations

from functools import partial

from kvell.models.quantized.codes import AlongOutputs, Flipped
from kvell.models.quantized.integers import Integers
from kvell.models.quantized.module import WORDS, Reader, Tensors, choice, group_size, modules
from kvell.models.settings import Settings
from kvell.models.views import Stored
from kvell.program.weights import FLOAT_TYPES

_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)


def reader(config: Settings) -> Reader:
    for key in ("version", "format", "checkpoint_format"):
        choice(config, key, "gemm", ("gemm",), "AWQ's gemm version")
    if config.values.get("backend") == "llm-awq":  # it packs otherwise, whatever the version says
        raise config.unsupported("backend", "AWQ's gemm version")
    choice(config, "bits", 4, (4,))
    return partial(_read, group_size(config, 128), config.flag("zero_point", True))


def _read(size: int | None, has_zeros: bool, tensors: Tensors) -> None:
    for module in modules(tensors, "qweight"):
        codes = _codes(module.matrix("qweight", WORDS, stacks=False))
        (outputs, inputs), zeros = codes.shape, None
        groups = -(-inputs // (group := size or inputs))
        scales = Flipped.of(module.take("scales", FLOAT_TYPES, (groups, outputs)))
        if has_zeros or module.has("qzeros"):
            zeros = _codes(module.take("qzeros", WORDS, (groups, outputs // 8)))
        module.put("weight", Integers.of(codes, 4, group, scales, zeros=zeros))


def _codes(words: Stored) -> Stored:
    return AlongOutputs(words.path, "U8", (8 * words.width, words.height), Flipped.of(words), 4, _PLACES)
