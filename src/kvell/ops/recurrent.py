"""The gated delta net and the convolution before it. Both take a state and give the next, so any chunks will do."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from kvell import _native
from kvell.ops.arrays import Array, floats, like, on_gpu, same_kind
from kvell.ops.host_copies import on_host_copies
from kvell.ops.native import cpu_for, dense

_MOST_TAPS = 16
_WIDEST_KEY = 1024


def causal_conv1d(
    x: Array, weight: Array, bias: Array = None, state: Array = None, silu: bool = True
) -> tuple[Array, Array]:
    """Convolves each channel of x [batch, tokens, channels] with its row of weight [channels, taps], causally.

    `state` [batch, taps - 1, channels] is the inputs before x, zeros by default. Returns the output and the next state.
    """
    inputs, taps, offsets, earlier = _check_convolution(x, weight, bias, state)
    if on_gpu(inputs):
        from kvell.ops import gpu

        return gpu.convolve(inputs, taps, offsets, earlier, bool(silu))
    whole, output = np.concatenate([earlier, dense(inputs)], axis=1), np.empty(inputs.shape, np.float32)
    _native.convolve(cpu_for(output.size * len(taps)), dense(whole), taps, offsets, bool(silu), output)
    return like(x, output.astype(inputs.dtype)), same_kind(x, whole[:, inputs.shape[1] :].copy())


@on_host_copies
def ref_causal_conv1d(
    x: Array, weight: Array, bias: Array = None, state: Array = None, silu: bool = True
) -> tuple[Array, Array]:
    """The plain form of `causal_conv1d`."""
    inputs, taps, offsets, earlier = _check_convolution(x, weight, bias, state)
    whole, tokens = np.concatenate([earlier, dense(inputs)], axis=1), inputs.shape[1]
    output = offsets + sum(tap.astype(np.float64) * whole[:, first : first + tokens] for first, tap in enumerate(taps))
    output = output * _sigmoid(output) if silu else output
    return like(x, output.astype(inputs.dtype)), same_kind(x, whole[:, tokens:].copy())


class DeltaInputs(NamedTuple):
    """Checked, in float32."""

    query: Array
    key: Array
    value: Array
    a: Array
    b: Array
    a_log: Array
    dt_bias: Array
    state: Array


def gated_delta_net(
    query: Array, key: Array, value: Array, a: Array, b: Array, a_log: Array, dt_bias: Array, state: Array = None
) -> tuple[Array, Array]:
    """Takes each head's state [batch, heads, key_dim, value_dim], zeros by default, through the tokens in turn.

    query and key are [batch, tokens, key_heads, key_dim], value is [batch, tokens, heads, value_dim], a and b are
    [batch, tokens, heads], and the next two [heads]. Returns an output like value, and the next state.
    """
    given, dtype = _check_delta_net(query, key, value, a, b, a_log, dt_bias, state)
    if on_gpu(given.value):
        from kvell.ops import gpu

        results = gpu.delta_net(*given)
        return results[0].to(dtype), results[1]
    output, after = np.zeros(given.value.shape, np.float32), given.state.copy()
    if output.size:
        mixed = np.concatenate([part.reshape(*part.shape[:2], -1) for part in given[:5]], axis=2)
        rates, cpu = (
            np.exp(np.minimum(given.a_log, 80, dtype=np.float64)).astype(np.float32),
            cpu_for(4 * output.size * after.shape[2]),
        )
        _native.delta_net(cpu, mixed, given.key.shape[2], given.dt_bias, rates, after, output)
    return like(value, output.astype(dtype)), same_kind(value, after)


@on_host_copies
def ref_gated_delta_net(
    query: Array, key: Array, value: Array, a: Array, b: Array, a_log: Array, dt_bias: Array, state: Array = None
) -> tuple[Array, Array]:
    """The plain form of `gated_delta_net`."""
    checked, dtype = _check_delta_net(query, key, value, a, b, a_log, dt_bias, state)
    given = DeltaInputs(*(part.astype(np.float64) for part in checked))
    group, output, now = given.value.shape[2] // given.key.shape[2], np.zeros(given.value.shape), given.state
    q, k = ((each / np.sqrt((each**2).sum(3, keepdims=True) + 1e-6)).repeat(group, 2) for each in given[:2])
    decays, strengths = np.exp(-np.exp(given.a_log) * np.logaddexp(0, given.a + given.dt_bias)), _sigmoid(given.b)
    for token in range(output.shape[1]):
        now = now * decays[:, token, :, None, None]
        news = strengths[:, token, :, None] * (given.value[:, token] - np.einsum("bhk,bhkv->bhv", k[:, token], now))
        now = now + k[:, token, :, :, None] * news[:, :, None]
        output[:, token] = np.einsum("bhk,bhkv->bhv", q[:, token], now) / np.sqrt(k.shape[3])
    return like(value, output.astype(dtype)), same_kind(value, now.astype(np.float32))


def _sigmoid(x: Array) -> Array:
    return 0.5 * (1 + np.tanh(x / 2))


def _or_zeros(name: str, given: Array, beside: Array, *shape: int) -> Array:
    if given is not None:
        return dense(floats(name, given, *shape, beside=beside))
    return beside.new_zeros(shape).float() if on_gpu(beside) else np.zeros(shape, np.float32)


def _check_convolution(x: Array, weight: Array, bias: Array, state: Array) -> tuple[Array, Array, Array, Array]:
    """x, and in float32 the weights as [taps, channels], the bias and the state."""
    inputs = floats("x", x, "batch", "tokens", "channels")
    batch, _, channels = inputs.shape
    taps = floats("weight", weight, channels, "taps", beside=inputs).T
    if not 1 <= len(taps) <= _MOST_TAPS:
        raise ValueError(f"weight must have from 1 to {_MOST_TAPS} taps, not {len(taps)}")
    earlier = _or_zeros("state", state, inputs, batch, len(taps) - 1, channels)
    return inputs, dense(taps), _or_zeros("bias", bias, inputs, channels), earlier


def _check_delta_net(
    query: Array, key: Array, value: Array, a: Array, b: Array, a_log: Array, dt_bias: Array, state: Array
) -> tuple[DeltaInputs, Array]:
    """Also the type of the values."""
    values = floats("value", value, "batch", "tokens", "heads", "value_dim")
    batch, tokens, heads, value_dim = values.shape
    keys = floats("key", key, batch, tokens, "key_heads", "key_dim", beside=values)
    key_heads, key_dim = keys.shape[2:]
    if not key_heads or heads % key_heads:
        raise ValueError(f"key has {key_heads} heads, which must divide the {heads} of value")
    if not 1 <= key_dim <= _WIDEST_KEY:
        raise ValueError(f"key must have from 1 to {_WIDEST_KEY} channels, not {key_dim}")
    parts = [floats("query", query, *keys.shape, beside=values), keys, values]
    parts += [floats(name, each, batch, tokens, heads, beside=values) for name, each in (("a", a), ("b", b))]
    parts += [floats(name, each, heads, beside=values) for name, each in (("a_log", a_log), ("dt_bias", dt_bias))]
    parts.append(_or_zeros("state", state, values, batch, heads, key_dim, value_dim))
    return DeltaInputs(*map(dense, parts)), values.dtype
