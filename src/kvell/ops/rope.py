"""GLM's rotary embedding: neighbouring channels pair up, and only the first part of a head turns."""

from __future__ import annotations

import numpy as np

from kvell import _native
from kvell.ops.arrays import Array, SameArray, floats, on_gpu, writable
from kvell.ops.host_copies import on_host_copies
from kvell.ops.native import cpu_for, dense


def glm2_rope(x: SameArray, cos: Array, sin: Array) -> SameArray:
    """Turns channels (2i, 2i + 1) of x [tokens, heads, dim] in place, by cos and sin [tokens, 1, pairs]."""
    turning, cosines, sines = _check(x, cos, sin)
    if on_gpu(turning):
        from kvell.ops import gpu

        gpu.rotate(turning, cosines, sines)
        return x
    turned = turning.astype(np.float32, order="C")
    _native.rotate_neighbours(cpu_for(turned.size), turned, dense(cosines[:, 0]), dense(sines[:, 0]))
    turning[...] = turned
    return x


@on_host_copies
def ref_glm2_rope(x: SameArray, cos: Array, sin: Array) -> SameArray:
    """The plain form of `glm2_rope`."""
    turning, cosines, sines = _check(x, cos, sin)
    a, b, cosines, sines = (part.astype(np.float32) for part in (turning[..., ::2], turning[..., 1::2], cosines, sines))
    turning[..., ::2] = a * cosines - b * sines
    turning[..., 1::2] = b * cosines + a * sines
    return x


def _check(x: Array, cos: Array, sin: Array) -> tuple[Array, Array, Array]:
    """The channels of x that turn, cos and sin."""
    heads = writable("x", x, "tokens", "heads", "head_dim")
    cosines = floats("cos", cos, len(heads), 1, "pairs", beside=heads)
    sines = floats("sin", sin, *cosines.shape, beside=heads)
    pairs = cosines.shape[2]
    if 2 * pairs > heads.shape[2]:
        raise ValueError(f"cos has {pairs} pairs, more than fit the {heads.shape[2]} channels of x")
    return heads[..., : 2 * pairs], cosines, sines
