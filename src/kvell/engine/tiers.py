"""The cache's tiers, from the engine's options and to its statistics."""

from __future__ import annotations

from pathlib import Path

from kvell.cache.disk.folder import Folder
from kvell.cache.disk.store import DiskTier
from kvell.cache.host import HostTier
from kvell.cache.prefix import PrefixCache
from kvell.cache.tier import Tier
from kvell.engine.options import EngineOptions, format_size, parse_size
from kvell.engine.stats import TierStats
from kvell.errors import OptionError


def lower_tiers(options: EngineOptions, model: str, page_bytes: int) -> list[Tier]:
    """Fastest first."""
    tiers: list[Tier] = []
    if host := _capacity(options.host_cache, "--host-cache", page_bytes):
        tiers.append(HostTier(host, page_bytes))
    if disk := _capacity(options.disk_cache, "--disk-cache", page_bytes):
        budget = parse_size(options.disk_write_budget, "--disk-write-budget")
        about = {"model": str(Path(model).absolute()) if Path(model).is_dir() else model, "quant": options.quant}
        tiers.append(DiskTier(Folder(options.cache_dir), disk, budget, page_bytes, about))
    return tiers


def tier_stats(cache: PrefixCache, page_bytes: int) -> list[TierStats]:
    device = TierStats("device", cache.pool.filled * page_bytes, cache.pool.size * page_bytes)
    return [device, *(TierStats(w.name, w.tier.used, w.tier.capacity, w.written, w.skipped) for w in cache.writers)]


def _capacity(size: int | str, flag: str, page_bytes: int) -> int:
    capacity = parse_size(size, flag)
    if 0 < capacity < page_bytes:
        raise OptionError(f"{flag} {size} does not hold one page of {format_size(page_bytes)}. Raise it, or give 0.")
    return capacity
