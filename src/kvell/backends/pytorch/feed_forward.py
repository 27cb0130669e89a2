"""The blocks that take each token by itself."""

from __future__ import annotations

import torch
from torch import Tensor

from kvell.backends.pytorch.block import Block, Step
from kvell.backends.pytorch.weights import WeightReader, normed, scaled
from kvell.kernels.gating import ExpertWeights, activate, activate_fused
from kvell.kernels.routing import choose_by_sigmoid, choose_experts
from kvell.program import blocks as spec


class GatedMlp(Block):
    def __init__(self, block: spec.GatedMlp, reader: WeightReader) -> None:
        self._norm, self._activation = reader.norm(block.norm), block.activation if block.gate else None
        reader.fingerprint.add("mlp")
        self._gate_up, self._down = reader.linear(block.gate, block.up), reader.linear(block.down)
        self._after = reader.optional_norm(block.after)
        self._share = block.share and reader.linear(block.share)
        self.width = self._down.weight.shape[1]

    def addend(self, x: Tensor, step: Step) -> Tensor:
        x = self._norm(x)
        result = self._down(activate_fused(self._gate_up(x), self._activation))
        return normed(result * self._share(x).float().sigmoid() if self._share else result, self._after)


class Experts(Block):
    def __init__(self, block: spec.Experts, reader: WeightReader) -> None:
        self._spec, self._norm, count = block, reader.norm(block.norm), len(block.downs)
        reader.fingerprint.add("experts", block.chosen, block.renormalize)
        self._router = reader.linear(block.router, dtype=torch.float32)  # it is small, and a near tie decides an expert
        share, activation = block.chosen / count, block.activation if block.gates else None
        first, down = (reader.linear(*each, share=share).stacked(count) for each in (block.gate_up, block.downs))
        self._narrow, self._widen = (each and reader.linear(each) for each in (block.narrow, block.widen))
        # The gain of the second matrices joins the routing weights, which multiply their bias too.
        self._input_gain, self._result_gain = first.gain, down.gain
        first_bias = None if first.bias is None else first.bias.float()
        down_bias = None if down.bias is None else down.bias.float() / down.gain
        self._experts = ExpertWeights(first.weight, down.weight, first_bias, down_bias, activation)
        self._router_norm, self._after = map(reader.unhashed_norm, (block.router_norm, block.after))
        self._sigmoid_bias, self._scales = map(reader.unhashed_vector, (block.sigmoid_bias, block.scales))
        self.width = block.chosen * sum(down.weight.shape[1:]) + 3 * count  # the last for ranking the experts

    def addend(self, x: Tensor, step: Step) -> Tensor:
        inputs = self._norm(x)
        weights, ids = self._route(self._router(self._router_norm(x) if self._router_norm else inputs))
        inputs = scaled(self._narrow(inputs) if self._narrow else inputs, self._input_gain)
        mixed = step.kernels.mix_experts(inputs.to(self._experts.down.dtype), self._experts, weights, ids)
        return normed(self._widen(mixed) if self._widen else mixed, self._after)

    def _route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        block, bias = self._spec, self._sigmoid_bias
        if bias is None:
            weights, ids = choose_experts(logits, block.chosen, block.renormalize)
        else:
            weights, ids = choose_by_sigmoid(
                logits, bias, block.chosen, block.renormalize, block.groups, block.kept_groups, block.sum_bias
            )
        return scaled(weights if self._scales is None else weights * self._scales[ids], self._result_gain), ids


class LayerEmbedding(Block):
    def __init__(self, block: spec.LayerEmbedding, reader: WeightReader) -> None:
        self._table_gain, self._activation, columns = block.table_gain, block.activation, block.gate.weight.shape[0]
        self._table = reader.table(block.table)[:, block.first_column : block.first_column + columns]
        self._projection, self._gate, self._output = map(reader.linear, (block.projection, block.gate, block.output))
        self._projection_norm, self._after = reader.norm(block.projection_norm), reader.optional_norm(block.after)
        self.width = 2 * columns

    def addend(self, x: Tensor, step: Step) -> Tensor:
        own = self._projection_norm(self._projection(step.embedded))
        own.add_(self._table[step.batch.tokens], alpha=self._table_gain)
        return normed(self._output(activate(self._gate(x), own, self._activation)), self._after)


class Join(Block):
    def __init__(self, block: spec.Join, reader: WeightReader) -> None:
        self._norm, self._given_norm = map(reader.norm, (block.norm, block.given_norm))
        self._output = reader.linear(block.output)
        self.width = self._output.weight.shape[1]

    def run(self, x: Tensor, step: Step) -> Tensor:
        given = x if step.batch.given is None else step.batch.given  # nothing is given in a warm-up
        return self._output(torch.cat([self._norm(x), self._given_norm(given)], dim=1)).float()

    def addend(self, x: Tensor, step: Step) -> Tensor:
        return self.run(x, step) - x


class Scale(Block):
    width = 0

    def __init__(self, block: spec.Scale, reader: WeightReader) -> None:
        self._gain = block.gain

    def run(self, x: Tensor, step: Step) -> Tensor:
        return scaled(x, self._gain)

    def addend(self, x: Tensor, step: Step) -> Tensor:
        return x * (self._gain - 1)
