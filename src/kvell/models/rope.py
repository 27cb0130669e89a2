"""Rotary frequencies for each kind of RoPE scaling.

Models were trained with transformers' float32 values, and an error in a frequency grows with the position.
So the arithmetic here is float32 too, rounded at the same steps.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kvell.models.settings import Settings, is_number
from kvell.program.blocks import Floats, Rope

_ONE = np.float32(1)


def rope_section(config: Settings) -> Settings:
    """transformers 5 writes `rope_parameters`, with the base inside; earlier versions write `rope_scaling`."""
    scaling = config.section("rope_scaling")
    return scaling if scaling.values else config.section("rope_parameters")


def score_gain(config: Settings) -> float:
    """What latent attention multiplies its scores by under YaRN."""
    scaling = rope_section(config)
    unscaled = scaling.values.get("rope_type", scaling.values.get("type")) == "default"
    if unscaled or not scaling.values.get("mscale_all_dim") or "factor" not in scaling:
        return 1.0
    return _stretch_gain(scaling.between("mscale_all_dim", 0, 100), scaling.positive("factor")) ** 2


def read_rope(config: Settings, head_dim: int, context_length: int, served_context: int, partial: bool) -> Rope:
    """With `partial`, the config may have only the first part of a head turn."""
    scaling = rope_section(config)
    for key, value in scaling.values.items():
        if isinstance(value, dict):
            raise scaling.unsupported(key, "one kind of RoPE for all layers")
    kind_key = "type" if "type" in scaling and "rope_type" not in scaling else "rope_type"
    kind = scaling.text(kind_key, None if "factor" in scaling else "default")
    if kind not in _KINDS:
        raise scaling.unsupported(kind_key, f"one of {', '.join(_KINDS)}")

    # Proportional RoPE pairs channels across the whole head, at its frequencies, and stills the slower pairs.
    whole = kind == "proportional"
    for source in (config, scaling):
        if not (partial or whole) and source.positive("partial_rotary_factor", 1.0) != 1:
            raise source.unsupported("partial_rotary_factor", "RoPE on whole heads")
    source = scaling if "partial_rotary_factor" in scaling else config
    turning = int(head_dim * min(2, source.positive("partial_rotary_factor", 1.0)))
    if turning % 2 or not 0 < turning <= head_dim:
        raise source.invalid("partial_rotary_factor", f"a share that leaves an even number of the {head_dim} channels")

    source = scaling if "rope_theta" in scaling else config
    base = float(source.get("rope_theta", 10_000, lambda value: is_number(value) and value > 1, "a number above 1"))
    source = config if "original_max_position_embeddings" in config else scaling
    trained_length = source.count("original_max_position_embeddings", context_length)

    with np.errstate(all="ignore"):  # absurd values are refused below
        exponents = np.arange(0, turning, 2, dtype=np.float32) / np.float32(head_dim if whole else turning)
        # Through float64, so that the result does not depend on the machine's float32 pow.
        periods = (np.float64(np.float32(base)) ** exponents.astype(np.float64)).astype(np.float32)
        rope = _KINDS[kind](periods, _Scaling(scaling, base, trained_length, context_length, served_context))
    if not (np.isfinite(rope.frequencies).all() and rope.frequencies.all() and math.isfinite(rope.gain)):
        raise config.error("the RoPE frequencies do not fit float32; correct rope_theta or its scaling")
    return Rope(np.pad(rope.frequencies, (0, (head_dim - turning) // 2))) if whole else rope


@dataclass(frozen=True)
class _Scaling:
    options: Settings
    base: float
    trained_length: int  # positions, before the context was stretched
    context_length: int
    served_context: int


# Each kind turns `periods` (positions per radian, one for each channel pair) into a Rope.


def _unscaled(periods: Floats, scaling: _Scaling) -> Rope:
    return Rope(_ONE / periods)


def _linear(periods: Floats, scaling: _Scaling) -> Rope:
    return Rope(_ONE / periods / np.float32(scaling.options.positive("factor")))


def _llama3(periods: Floats, scaling: _Scaling) -> Rope:
    """Slows the long waves, keeps the short ones, and blends those between."""
    factor = np.float32(scaling.options.positive("factor"))
    low, high = scaling.options.positive("low_freq_factor"), scaling.options.positive("high_freq_factor")
    if high < low:
        raise scaling.options.invalid("high_freq_factor", "at least low_freq_factor")
    frequencies = _ONE / periods
    wavelengths = _ONE / frequencies * np.float32(2 * math.pi)
    turns = _ONE / wavelengths * np.float32(scaling.trained_length)
    kept = (turns - np.float32(low)) / np.float32(high - low)
    blended = (_ONE - kept) * frequencies / factor + kept * frequencies
    is_long, is_short = wavelengths > scaling.trained_length / low, wavelengths < scaling.trained_length / high
    return Rope(np.select([is_long, is_short], [frequencies / factor, frequencies], blended))


def _yarn(periods: Floats, scaling: _Scaling) -> Rope:
    """Peng et al., arXiv 2309.00071: a ramp over the pairs from kept to slowed, and a gain on the scores."""
    options, pairs = scaling.options, len(periods)
    factor = options.positive("factor", scaling.context_length / scaling.trained_length)

    def pair_that_turns(times: float) -> float:
        return pairs * (math.log(scaling.trained_length / (2 * math.pi)) - math.log(times)) / math.log(scaling.base)

    first, last = pair_that_turns(options.positive("beta_fast", 32)), pair_that_turns(options.positive("beta_slow", 1))
    if options.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    ramp = (np.arange(pairs, dtype=np.float32) - np.float32(first)) / np.float32(last - first or 0.001)
    kept = _ONE - np.clip(ramp, 0, 1)
    frequencies = _ONE / (np.float32(factor) * periods) * (_ONE - kept) + _ONE / periods * kept
    return Rope(frequencies, options.positive("attention_factor", _yarn_gain(options, factor)))


def _longrope(periods: Floats, scaling: _Scaling) -> Rope:
    """transformers changes factors when a sequence outgrows the trained length, which would void its cached keys."""
    options, pairs = scaling.options, len(periods)

    def allowed(value: object) -> bool:
        return isinstance(value, list) and len(value) == pairs and all(is_number(each) and each > 0 for each in value)

    key = "long_factor" if scaling.served_context > scaling.trained_length else "short_factor"
    factors = np.array(options.get(key, None, allowed, f"a list of {pairs} numbers above 0"), np.float32)
    stretch = max(1, options.positive("factor", scaling.context_length / scaling.trained_length))
    gain = math.sqrt(1 + math.log(stretch) / math.log(max(2, scaling.trained_length)))
    return Rope(_ONE / (factors * periods), options.positive("attention_factor", gain))


def _proportional(periods: Floats, scaling: _Scaling) -> Rope:
    return Rope(_ONE / periods / np.float32(scaling.options.positive("factor", 1.0)))


def _stretch_gain(weight: float, factor: float) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _yarn_gain(options: Settings, factor: float) -> float:
    if options.values.get("mscale") and options.values.get("mscale_all_dim"):
        own, common = (_stretch_gain(options.positive(key), factor) for key in ("mscale", "mscale_all_dim"))
        return own / common
    return _stretch_gain(1, factor)


_KINDS: dict[str, Callable[[Floats, _Scaling], Rope]] = {
    "default": _unscaled,
    "linear": _linear,
    "dynamic": _unscaled,  # scales only past max_position_embeddings, where the context ends
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}
