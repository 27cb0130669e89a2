"""From a config to the reader of its format."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial

from kvell.models.quantized import awq, compressed, fp8, gptq, mlx
from kvell.models.quantized.module import Reader, Tensors, choice
from kvell.models.settings import Settings

STORAGE_KEYS = ("quantization_config", "quantization", "compression_config")

_METHODS: dict[str, Callable[[Settings], Reader]] = {
    "fp8": fp8.reader,
    "fbgemm_fp8": fp8.reader,
    "compressed-tensors": compressed.reader,
    "awq": awq.reader,
    "gptq": gptq.reader,
}
_INSTEAD = "FP8, compressed-tensors, AWQ, GPTQ, MLX or unquantised weights"
# For quantising activations and KV, which Kvell does in its own way or not at all.
_NOT_OF_WEIGHTS = re.compile(
    r"(?:\.(?:input|output|input_global|q|k|v|kv|prob)_(?:scale|zero_point)|[._]activation_scale"
    r"|\.input_scale_ub|\.qscale_act)$"
)


def find_reader(config: Settings) -> Reader | None:
    """None if the family takes the tensors as they are. Raises `ModelError` for what cannot be read."""
    model_type = config.text("model_type")
    if (stored_as := config.section("quantization")).values:  # beside it, MLX may leave what its source said
        return mlx.reader(stored_as, model_type)
    stored_as = config.section("quantization_config" if "quantization_config" in config else "compression_config")
    if not stored_as.values:
        return None
    if model_type == "gpt_oss":  # each other tool lays its experts out in a way of its own
        choice(stored_as, "quant_method", None, ("mxfp4",), "MXFP4, MLX or unquantised weights")
        return None
    if "load_in_4bit" in stored_as:  # early versions do not name themselves
        stored_as = stored_as.with_defaults(quant_method="bitsandbytes")
    return partial(_read, _METHODS[choice(stored_as, "quant_method", None, _METHODS, _INSTEAD)](stored_as))


def _read(reader: Reader, tensors: Tensors) -> None:
    for name in [*filter(_NOT_OF_WEIGHTS.search, tensors)]:
        del tensors[name]
    reader(tensors)
