"""Gated MLPs: their activation, and the weights of a mixture of them."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import gelu, silu

from kvell.program.blocks import GELU, SILU, Activation


class ExpertWeights(NamedTuple):
    gate_up: Tensor  # [experts, 2 * inner, hidden], with any strides
    down: Tensor  # [experts, hidden, inner], likewise
    gate_up_bias: Tensor | None = None  # [experts, 2 * inner], contiguous float32
    down_bias: Tensor | None = None  # [experts, hidden], likewise
    activation: Activation | None = SILU  # None for relu², and then the first matrices have no gate


def activate_fused(wide: Tensor, activation: Activation | None) -> Tensor:
    """Of the gate beside the up projection, or without an activation, of the latter alone."""
    if activation is None:
        return wide.relu().square()
    gate, up = wide.chunk(2, dim=1)
    return activate(gate, up, activation)


def activate(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    """PyTorch has the usual two as one op each, which rounds once."""
    if activation == SILU:
        return silu(gate) * up
    if activation == GELU:
        return gelu(gate, approximate="tanh") * up
    gate, limit = gate.clamp(max=activation.limit), activation.limit
    opening = gate.square().mul_(activation.cubic).add_(activation.slope).mul_(gate).sigmoid_()
    return opening.mul_(gate).mul_(up.clamp(-limit, limit).add_(activation.shift))
