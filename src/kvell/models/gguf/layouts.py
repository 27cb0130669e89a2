"""Each function undoes one thing that llama.cpp's converter does to a tensor. None decodes a large matrix."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from kvell.models.gguf.views import Numbers, joined, mapped, with_inputs
from kvell.models.gguf.weights import Shape, Site, Source, Undo, stored_shape
from kvell.models.views import Stored


def less_one(site: Site, shape: Shape) -> Stored:
    """For the families that add 1 to a norm's weights, which the converter has done already."""
    return mapped(site.get(shape), lambda values: values - 1)


def logarithms(site: Site, shape: Shape) -> Stored:
    """The file has -exp(A_log). By way of float64, since NumPy's float32 log differs between CPUs."""
    return mapped(site.get(shape), lambda values: np.log(-values.astype(np.float64)))


def in_groups(key: str) -> Undo:
    """Mamba2's norm is stored with a row for each group."""
    return lambda site, shape: site.get((site.count(key), shape[0] // site.count(key)))


def followed_by(stem: str) -> Undo:
    """Two halves that are stored apart."""

    def undo(site: Site, shape: Shape) -> Stored:
        return joined([half.get((shape[0] // 2, *shape[1:])) for half in (site, site.beside(stem))])

    return undo


def projections(paired: bool = False, gated: bool = False) -> dict[str, list[Source]]:
    """Attention's queries, keys and values, which may be fused. With `gated`, a gate has doubled the queries' rows.

    With `paired`, the converter has made neighbours of the two channels that RoPE turns together.
    """

    def third(number: int) -> Undo:
        def undo(site: Site, shape: Shape) -> Stored:
            header = site.weights.header
            if number == 0:  # the others check the whole height
                queries, height = shape[0], max(shape[0], stored_shape(header, site.name)[0])
            else:
                output = replace(site, stem="attn_output", ending=".weight")
                queries = (1 + gated) * stored_shape(header, output.name)[-1]
                height = queries + 2 * shape[0]
            start = (0, queries, queries + shape[0])[number]
            return site.get((height, shape[1])).pick(range(start, start + shape[0]))

        return undo

    found = {}
    for number, letter in enumerate("qkv"):
        apart, fused = Site.get, third(number)
        undos = (_unpaired(apart), _unpaired(fused)) if paired and letter != "v" else (apart, fused)
        found[f"self_attn.{letter}_proj"] = [*map(Source, (f"attn_{letter}", "attn_qkv"), undos)]
    return found


def _unpaired(inner: Undo) -> Undo:
    def undo(site: Site, shape: Shape) -> Stored:
        whole = inner(site, shape)
        return whole.pick(np.arange(whole.height).reshape(-1, site.count("head_dim") // 2, 2).swapaxes(1, 2).ravel())

    return undo


def latent_expansion(site: Site, shape: Shape) -> Stored:
    """Stored as each head's keys, transposed, and apart from them its values."""
    heads, plain, value_dim = map(site.count, ("num_attention_heads", "qk_nope_head_dim", "v_head_dim"))
    keys = site.get((heads, shape[1], plain)).split([shape[1]] * heads)
    values = site.beside("attn_v_b").get((heads, value_dim, shape[1])).split([value_dim] * heads)
    return joined([part for key, value in zip(keys, values, strict=True) for part in (key.transposed(), value)])


def inputs_first(site: Site, shape: Shape) -> Stored:
    """gpt-oss's experts, which transformers holds transposed."""
    count, inputs, outputs = shape
    return joined([expert.transposed() for expert in site.get((count, outputs, inputs)).split([outputs] * count)])


def alternating(site: Site, shape: Shape) -> Stored:
    """The same, with a row of the gate and a row of `up` in turns."""
    count, inputs, size = shape[0], shape[1], shape[2] // 2
    halves = [
        half.get((count, size, inputs)).split([size] * count) for half in (site, site.beside("ffn_up_exps.weight"))
    ]
    turns = np.arange(2 * size).reshape(2, size).T.ravel()
    return joined([joined(pair, turns).transposed() for pair in zip(*halves, strict=True)])


def alternating_biases(site: Site, shape: Shape) -> Stored:
    gates, ups = (half.get((shape[0], shape[1] // 2)) for half in (site, site.beside("ffn_up_exps.bias")))
    return mapped(joined([gates, ups]), lambda both: np.stack(np.split(both, 2), axis=-1))


def by_key_head(site: Site, shape: Shape) -> Stored:
    """Qwen3-Next's queries, keys, values and gates, which transformers holds grouped by key head."""
    keys, values = _delta_widths(site)
    parts = site.get((2 * keys + values, shape[1])), site.beside("attn_gate").get((values, shape[1]))
    kinds = np.split(np.arange(shape[0]), [keys, 2 * keys, 2 * keys + values])
    return joined(parts, np.hstack([rows.reshape(site.count("linear_num_key_heads"), -1) for rows in kinds]).ravel())


def cut(second: bool, first_height: Callable[[Site], int], second_height: Callable[[Site], int]) -> Undo:
    """One of two matrices that are stored as one."""

    def undo(site: Site, shape: Shape) -> Stored:
        heights = first_height(site), second_height(site)
        return site.get((sum(heights), shape[1])).split(heights)[second]

    return undo


def mixed_height(site: Site) -> int:
    keys, values = _delta_widths(site)
    return 2 * keys + values


def value_height(site: Site) -> int:
    return _delta_widths(site)[1]


def value_heads(site: Site) -> int:
    return site.count("linear_num_value_heads")


def untiled(inner: Undo = Site.get) -> Undo:
    """Qwen3.5's value heads are stored with the first of every key head, then the second, and so on.

    They are the last rows: all of them, or those after the queries and keys.
    """

    def undo(site: Site, shape: Shape) -> Stored:
        whole = inner(site, shape)
        count = min(whole.height, value_height(site))
        first = whole.height - count
        return whole.pick(np.concatenate([np.arange(first), first + _tiling(site, count).argsort()]))

    return undo


def untiled_inputs(site: Site, shape: Shape) -> Stored:
    whole, inputs = site.get(shape), _tiling(site, shape[1])
    return whole if (np.diff(inputs) == 1).all() else with_inputs(whole, inputs)


def _tiling(site: Site, count: int) -> Numbers:
    """Where each of so many stored rows or columns belongs."""
    channels = np.arange(count).reshape(site.count("linear_num_key_heads"), -1, count // value_heads(site))
    return (channels.swapaxes(0, 1) if site.weights.config.flag("tiled_value_heads", True) else channels).ravel()


def _delta_widths(site: Site) -> tuple[int, int]:
    keys = site.count("linear_num_key_heads") * site.count("linear_key_head_dim")
    return keys, value_heads(site) * site.count("linear_value_head_dim")
