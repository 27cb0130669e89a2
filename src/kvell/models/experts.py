"""Mixtures of experts, in the layouts that families and versions of transformers store them in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kvell.models.parts import Layer
from kvell.models.settings import Settings
from kvell.program.blocks import UNQUANTIZED, Experts, Linear
from kvell.program.weights import Weight

_ROUTERS = ("mlp.gate", "block_sparse_moe.gate", "block_sparse_moe.router.layer", "block_sparse_moe.router")
_STACKED = {"experts.gate_up_proj": "experts.down_proj", "input_linear.weight": "output_linear.weight"}
_SEPARATE = {"gate_proj": ("up_proj", "down_proj"), "w1": ("w3", "w2")}
_MOST_EXPERTS = 1 << 12


@dataclass(frozen=True)
class Mixture:
    count: int
    chosen: int  # for each token
    size: int  # of an expert's inner layer
    gated: bool = True
    inputs: int = 0  # of an expert, if fewer than the residual stream's

    @classmethod
    def of(cls, config: Settings, count_key: str, size_key: str, chosen_key: str = "num_experts_per_tok") -> Mixture:
        count, chosen = config.count(count_key), config.count(chosen_key)
        if count > _MOST_EXPERTS:
            raise config.invalid(count_key, f"at most {_MOST_EXPERTS}")
        if chosen > count:
            raise config.invalid(chosen_key, f"at most {count_key} ({count})")
        return cls(count, chosen, config.count(size_key))

    def router(self, layer: Layer, name: str, bias: bool = False) -> Linear:
        """It keeps its precision: it is small, and a near tie decides a whole expert."""
        return replace(layer.linear(name, self.count, bias=bias), least_bits=UNQUANTIZED)

    def sigmoid_routing(self, config: Settings) -> dict[str, Any]:
        """The fields of `Experts` for DeepSeek's router, but for its bias."""
        groups, kept = config.count("n_group", 1), config.count("topk_group", 1)
        if self.count % groups or self.count < 2 * groups:
            raise config.invalid(
                "n_group", f"a number that cuts the {self.count} experts into equal groups of 2 or more"
            )
        if kept > groups or kept * self.count < groups * self.chosen:
            raise config.invalid("topk_group", "at most n_group, and enough groups to hold num_experts_per_tok")
        scales = np.full(self.count, config.positive("routed_scaling_factor", 1.0), np.float32)
        return {
            "renormalize": config.flag("norm_topk_prob", False),
            "groups": groups,
            "kept_groups": kept,
            "scales": scales,
        }

    def experts(
        self, layer: Layer, *, router: str | None = None, norm: str = "post_attention_layernorm", **fields: Any
    ) -> Experts:
        """Under a router of the usual names the experts lie beside it, and otherwise at the top of the layer."""
        weights, block = layer.parts.weights, layer.name
        if router is None:
            router = next((name for name in _ROUTERS if weights.among(f"{block}.{name}.weight")), _ROUTERS[0])
            block += "." + router.split(".")[0]
        gates, ups, downs = self._matrices(layer, block)
        return Experts(
            layer.norm(norm),
            self.router(layer, router),
            tuple(map(Linear, gates)),
            tuple(map(Linear, ups)),
            tuple(Linear(down, gain=layer.parts.residual_gain) for down in downs),
            self.chosen,
            fields.pop("renormalize", True),
            **fields,
        )

    def _matrices(self, layer: Layer, block: str) -> list[Sequence[Weight]]:
        weights, hidden, count, size = layer.parts.weights, self.inputs or layer.parts.hidden, self.count, self.size
        if not self.gated:
            return [
                (),
                self._each(layer, block, "up_proj", size, hidden),
                self._each(layer, block, "down_proj", hidden, size),
            ]
        for first, second in _STACKED.items():
            if weights.among(f"{block}.{first}"):
                halves = weights.take(f"{block}.{first}", count, 2 * size, hidden).split([size] * 2 * count)
                downs = weights.take(f"{block}.{second}", count, hidden, size).split([hidden] * count)
                return [halves[::2], halves[1::2], downs]
        gate = next((name for name in _SEPARATE if weights.among(f"{block}.experts.0.{name}.weight")), "gate_proj")
        shapes = zip((gate, *_SEPARATE[gate]), [(size, hidden)] * 2 + [(hidden, size)], strict=True)
        return [self._each(layer, block, name, *shape) for name, shape in shapes]

    def _each(self, layer: Layer, block: str, name: str, outputs: int, inputs: int) -> Sequence[Weight]:
        weights = layer.parts.weights
        if weights.among(stacked := f"{block}.experts.{name}"):
            return weights.take(stacked, self.count, outputs, inputs).split([outputs] * self.count)
        return [
            weights.take(f"{block}.experts.{expert}.{name}.weight", outputs, inputs) for expert in range(self.count)
        ]
