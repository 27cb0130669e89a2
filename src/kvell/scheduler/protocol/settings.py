"""The scheduler's settings, and the pool size that follows from them."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from kvell.errors import OptionError, RequestError
from kvell.scheduler.protocol import checks
from kvell.scheduler.protocol.messages import SampleOptions

PREFILLS_AT_ONCE = {"FCFS": 2, "FCFS-single-prefill": 1}
_FLOAT_OF_WIDTH: dict[float, np.dtype[Any]] = {2: np.dtype(ml_dtypes.bfloat16), 4: np.dtype(np.float32)}


@dataclass
class ModelSettings:
    model_path: str | os.PathLike[str] | None = None
    params_count: int = 0
    bytes_per_params: float = 2
    layer_count: int = 0
    num_k_heads: int = 0
    k_head_dim: int = 0
    bytes_per_kv_cache_element: float = 2

    def params_size(self) -> float:
        return self.params_count * self.bytes_per_params

    def bytes_per_token_kv_cache(self) -> float:
        """Of one layer, and of K only."""
        return self.bytes_per_kv_cache_element * self.num_k_heads * self.k_head_dim


@dataclass
class Settings:
    model_name: str = ""
    quant_type: str = ""
    model_settings: ModelSettings = field(default_factory=ModelSettings)
    sample_options: SampleOptions = field(default_factory=SampleOptions)

    page_size: int = 256
    gpu_device_id: list[int] = field(default_factory=list)
    gpu_memory_size: int = 0  # bytes, on each device
    memory_utilization_percentage: float = 1.0  # a fraction
    k_cache_on: bool = True
    v_cache_on: bool = True
    use_self_defined_head_dim: bool = False
    self_defined_head_dim: int = 0
    full_kv_cache_on_each_gpu: bool = False

    strategy_name: str = "FCFS"
    max_batch_size: int = 256
    recommended_chunk_prefill_token_count: int = 256

    gpu_only: bool = False
    memory_pool_size_GB: float = 100
    kvc2_root_path: str | os.PathLike[str] | None = None
    load_from_disk: bool = False
    save_to_disk: bool = False
    disk_quota_GB: float = 8
    disk_write_budget_GB: float = 100  # a day
    kvc2_config_path: str | os.PathLike[str] | None = None  # not read: these settings describe the pages
    evict_count: int = 20  # not read: a tier frees just what it needs

    sched_metrics_port: int | None = None
    kvc2_metrics_port: int | None = None

    gpu_device_count: int = 0
    devices: list[str] = field(default_factory=list)
    total_kvcache_pages: int | None = None

    def auto_derive(self) -> None:
        """Fills the last three fields. Raises `OptionError`, and changes nothing, if a setting is invalid."""
        try:
            _check_model(self.model_settings)
            _check_pools(self)
            _check_serving(self)
        except RequestError as error:
            raise OptionError(str(error)) from None
        layout = layout_of(self)
        self.total_kvcache_pages = _page_count(self, layout)
        self.gpu_device_count, self.devices = layout.devices, ["cpu"] * layout.devices


class Layout(NamedTuple):
    """One page, as it is allocated."""

    kinds: str  # "k", "v" or "kv"
    devices: int
    replicated: bool  # else each device has its own heads
    shape: tuple[int, int, int, int]  # in one pool: layers, page_size, heads, width
    dtype: np.dtype[Any]

    @property
    def device_bytes(self) -> int:
        return len(self.kinds) * math.prod(self.shape) * self.dtype.itemsize


def layout_of(settings: Settings) -> Layout:
    model, devices = settings.model_settings, len(settings.gpu_device_id) or 1
    replicated = bool(settings.full_kv_cache_on_each_gpu)
    if not replicated and model.num_k_heads % devices:
        raise OptionError(
            f"num_k_heads ({model.num_k_heads}) cannot be split evenly over {devices} devices; "
            "change gpu_device_id, or set full_kv_cache_on_each_gpu"
        )
    heads = model.num_k_heads if replicated else model.num_k_heads // devices
    width = settings.self_defined_head_dim if settings.use_self_defined_head_dim else model.k_head_dim
    dtype = _FLOAT_OF_WIDTH.get(model.bytes_per_kv_cache_element, np.dtype(np.uint8))
    width = math.ceil(width * model.bytes_per_kv_cache_element / dtype.itemsize)
    kinds = ("k" if settings.k_cache_on else "") + ("v" if settings.v_cache_on else "")
    shape = int(model.layer_count), int(settings.page_size), int(heads), width
    return Layout(kinds, devices, replicated, shape, dtype)


def check_sample_options(options: SampleOptions) -> None:
    checks.instance("sample_options", options, SampleOptions)
    checks.number("temperature", options.temperature, 0)
    checks.number("top_p", options.top_p, 0, 1)


def _page_count(settings: Settings, layout: Layout) -> int:
    budget = math.floor(settings.gpu_memory_size * settings.memory_utilization_percentage)
    most, wanted = budget // layout.device_bytes, settings.total_kvcache_pages
    allowance = f"gpu_memory_size and memory_utilization_percentage allow {budget} bytes a device"
    if budget * layout.devices < (weights := settings.model_settings.params_size()):
        raise OptionError(f"{allowance}, too few for params_size() of {weights:.0f}; raise them, or add devices")
    if not most:
        raise OptionError(f"{allowance}, but one page takes {layout.device_bytes}; raise them, or lower page_size")
    if wanted is not None and wanted > most:
        raise OptionError(f"total_kvcache_pages is {wanted}, but {allowance}: {most} pages; lower it, or set None")
    return int(wanted or most)


def _check_model(model: ModelSettings) -> None:
    checks.instance("model_settings", model, ModelSettings)
    for name in ("layer_count", "num_k_heads", "k_head_dim"):
        checks.whole(name, getattr(model, name), 1)
    checks.number("params_count", model.params_count, 0)
    checks.number("bytes_per_params", model.bytes_per_params, 0)
    checks.number("bytes_per_kv_cache_element", model.bytes_per_kv_cache_element, 1 / 8)
    _check_path("model_path", model.model_path)


def _check_pools(settings: Settings) -> None:
    checks.whole("page_size", settings.page_size, 1)
    checks.number("gpu_memory_size", settings.gpu_memory_size, 1)
    checks.number("memory_utilization_percentage", settings.memory_utilization_percentage, 0, 1)
    ids = checks.tokens("gpu_device_id", settings.gpu_device_id)
    if len(set(ids)) < len(ids):
        raise checks.invalid("gpu_device_id", ids, "a list of different ids")
    if not settings.k_cache_on and not (settings.v_cache_on and settings.gpu_only):
        raise checks.invalid("k_cache_on", settings.k_cache_on, "true unless v_cache_on and gpu_only both are")
    if settings.use_self_defined_head_dim:
        checks.whole("self_defined_head_dim", settings.self_defined_head_dim, 1)
    if settings.total_kvcache_pages is not None:
        checks.whole("total_kvcache_pages", settings.total_kvcache_pages, 1)
    for name in ("memory_pool_size_GB", "disk_quota_GB", "disk_write_budget_GB"):
        checks.number(name, getattr(settings, name), 0)
    _check_path("kvc2_root_path", settings.kvc2_root_path)


def _check_serving(settings: Settings) -> None:
    for name in ("model_name", "quant_type", "strategy_name"):
        checks.instance(name, getattr(settings, name), str)
    if settings.strategy_name not in PREFILLS_AT_ONCE:
        raise checks.invalid("strategy_name", settings.strategy_name, " or ".join(map(repr, PREFILLS_AT_ONCE)))
    for name in ("max_batch_size", "recommended_chunk_prefill_token_count"):
        checks.whole(name, getattr(settings, name), 1)
    for name in ("sched_metrics_port", "kvc2_metrics_port"):
        checks.whole(name, getattr(settings, name) or 0, 0, 65535)
    check_sample_options(settings.sample_options)


def _check_path(name: str, value: object) -> None:
    if not isinstance(value, str | os.PathLike | None) or "\0" in str(value):
        raise checks.invalid(name, value, "a path or None")
