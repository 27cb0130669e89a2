"""Runs a transformers causal model, or anything that is called like one. Neither it nor torch is imported here."""

from __future__ import annotations

import inspect
import sys
from contextlib import nullcontext
from typing import Any

import numpy as np

from kvell.speculative.library.arguments import Tokens, is_tensor
from kvell.speculative.library.distribution import Floats
from kvell.speculative.library.runner import KeyValues

_PLAIN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")  # they hold K and V for each position, and nothing else


class ForeignRunner:
    """A cache that cannot be cut short, or that a failed call left half written, is dropped and computed again."""

    def __init__(self, model: Any) -> None:
        config = getattr(model, "config", None)
        if not callable(model) or getattr(config, "is_encoder_decoder", False):
            raise TypeError(
                f"The model must be a kvell.LLM or a transformers causal model, not {type(model).__name__}."
            )
        text_config = config.get_text_config() if config is not None and hasattr(config, "get_text_config") else config
        self.vocab_size: int | None = getattr(text_config, "vocab_size", None)
        self.context = _context(text_config)
        torch = sys.modules.get("torch")
        self._is_module = torch is not None and isinstance(model, torch.nn.Module)
        self.tensors = self._is_module
        self._parameters = inspect.signature(model.forward if self._is_module else model).parameters
        # Later releases of transformers 5 renamed the argument, and warn of the old name.
        renamed = "cache" in self._parameters and "past_key_values" not in self._parameters
        self._cache_name = "cache" if renamed else "past_key_values"
        self._model, self._new_cache = model, _cache_class(config)
        self._cache: Any = None
        self._length = 0  # positions in the cache

    def follow(self, input_ids: object) -> None:
        self.tensors = self._is_module or is_tensor(input_ids)

    def run(self, tokens: Tokens, start: int, outputs: int) -> Floats:
        self._cut(start)
        cache, first = self._cache, self._length
        self._cache, self._length = None, 0
        options = {self._cache_name: self._new_cache() if cache is None else cache, "use_cache": True}
        if "logits_to_keep" in self._parameters:
            options["logits_to_keep"] = max(1, outputs)  # 0 would mean all
        ids: Any = tokens[:, first:].copy()
        torch = sys.modules["torch"] if self.tensors else None
        if torch:
            ids = torch.from_numpy(ids).to(getattr(self._model, "device", "cpu"))
        with torch.no_grad() if torch else nullcontext():
            result = self._model(ids, **options)

        logits = getattr(result, "logits", None)
        if logits is None or logits.ndim != 3:
            raise TypeError("The model must return logits [batch, length, vocabulary], as AutoModelForCausalLM does.")
        cache = getattr(result, "cache", None)
        self._cache = getattr(result, "past_key_values", None) if cache is None else cache
        self._length = 0 if self._cache is None else tokens.shape[1]
        self.vocab_size = self.vocab_size or logits.shape[2]
        logits = logits[:, logits.shape[1] - outputs :]
        return np.asarray(logits.detach().float().cpu() if is_tensor(logits) else logits, np.float32)

    def key_values(self, tokens: Tokens) -> KeyValues:
        length = tokens.shape[1]
        if length:  # with none, the layers are still needed for their shapes
            self._cut(length)
            if self._length < length:
                self.run(tokens, self._length, 0)
        if hasattr(self._cache, "layers"):
            pairs = [(getattr(layer, "keys", None), getattr(layer, "values", None)) for layer in self._cache.layers]
        else:
            pairs = self._cache or []
        return tuple((_head(keys, length), _head(values, length)) for keys, values, *_ in pairs)

    def _cut(self, length: int) -> None:
        if length >= self._length:
            return
        cache, excess = self._cache, self._length - length
        self._cache, self._length = None, 0
        if length and isinstance(cache, list | tuple):
            self._cache, self._length = tuple(tuple(_head(part, length) for part in layer) for layer in cache), length
        elif length and hasattr(cache, "crop") and _kinds(cache) <= {"DynamicLayer"}:
            cache.crop(-excess)
            self._cache, self._length = cache, length


def _head(part: Any, length: int) -> Any:
    return None if part is None else part[..., :length, :]


def _kinds(cache: Any) -> set[str]:
    return {type(layer).__name__ for layer in getattr(cache, "layers", ())}


def _cache_class(config: Any) -> Any:
    """What makes the first call's cache. A model's own choice forgets positions outside a sliding window, and then
    cannot roll back. A bare `DynamicCache` keeps them all, and the attention mask still applies the window."""
    transformers = sys.modules.get("transformers")
    if transformers is not None and isinstance(config, transformers.PretrainedConfig):
        kinds = _kinds(transformers.DynamicCache(config=config))
        if "DynamicSlidingWindowLayer" in kinds and kinds.issubset(_PLAIN_LAYERS):
            return transformers.DynamicCache
    return lambda: None


def _context(config: Any) -> int | None:
    """With scaled RoPE, a model may reach further than its `max_position_embeddings` says."""
    scaled = (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("linear", "dynamic", "yarn")
    return None if scaled else getattr(config, "max_position_embeddings", None)
