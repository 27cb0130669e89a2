"""`LlmDataDist`: the calls of one endpoint."""

import itertools
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvell.transfer import checks, copies, wire
from kvell.transfer.checks import Indexes
from kvell.transfer.interrupts import sheltered
from kvell.transfer.memory import Region
from kvell.transfer.options import Options, Settings
from kvell.transfer.peers import Peers
from kvell.transfer.registry import Registry
from kvell.transfer.request import Fit, Request, select_tensors
from kvell.transfer.status import Status, TransferError, invalid
from kvell.transfer.types import (
    Cache,
    CacheDesc,
    CacheIndex,
    ClusterInfo,
    IpInfo,
    KvCacheExtParam,
    LlmRole,
    RegisterCfg,
)

Blocks: TypeAlias = Sequence[int] | NDArray[np.integer[Any]]


@dataclass(frozen=True)
class _State:
    """What lives from `initialize` to `finalize`."""

    settings: Settings
    registry: Registry
    peers: Peers


class LlmDataDist:
    """An endpoint that holds caches and moves their rows to and from linked peers.

    Calls block, may come from any thread, and raise `TransferError`. Times are in milliseconds.
    """

    def __init__(self, cluster_id: int, role: LlmRole) -> None:
        self._cluster_id = checks.cluster_id("cluster_id", cluster_id)
        self._role = checks.member("role", role, LlmRole)
        self._cache_ids = itertools.count(1)  # outlives `finalize`, so that an old id never names a new cache
        self._lifecycle = threading.Lock()
        self._state: _State | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.finalize()

    @property
    def cluster_id(self) -> int:
        return self._cluster_id

    @property
    def role(self) -> LlmRole:
        return self._role

    @property
    def listen_address(self) -> IpInfo | None:
        """Where this endpoint accepts links, with the port that was bound."""
        listener = state.peers.listener if (state := self._state) else None
        return listener.address if listener else None

    @property
    def links(self) -> dict[int, str]:
        """The linked peers' cluster ids, each with the name of its link's back end."""
        return state.peers.backends() if (state := self._state) else {}

    @sheltered
    def initialize(self, options: Options | None = None) -> None:
        """Does nothing if the endpoint is initialized already."""
        with self._lifecycle:
            if self._state is None:
                settings = Settings().updated(options)
                registry = Registry(self._cache_ids, settings.pool_bytes)
                peers = Peers(self._cluster_id, settings, registry)
                peers.listen(settings.listen)
                self._state = _State(replace(settings, listen=None), registry, peers)

    @sheltered
    def finalize(self) -> None:
        """Drops all links and caches, and ends all threads. Running transfers fail."""
        with self._lifecycle:
            state, self._state = self._state, None
            if state:
                state.peers.close()
                state.registry.close()

    @sheltered
    def set_role(self, role: LlmRole, options: Options | None = None) -> None:
        """Needs zero links. `llm.ListenIpInfo` starts or moves the listener, and its absence stops it."""
        with self._lifecycle:
            state = self._running()
            role, settings = checks.member("role", role, LlmRole), state.settings.updated(options)
            if replace(settings, listen=None) != state.settings:
                raise invalid("set_role can change only llm.ListenIpInfo; give other options to initialize")
            if links := state.peers.backends():
                raise TransferError(Status.EXIST_LINK, f"unlink clusters {sorted(links)} before changing the role")
            state.peers.listen(settings.listen)
            self._role = role

    @sheltered
    def link_llm_clusters(self, clusters: Iterable[ClusterInfo], timeout: int = 1000) -> list[Status]:
        """Links in parallel, and returns a status per cluster. Raises only if the call itself is wrong."""
        return self._running().peers.link(clusters, timeout)

    @sheltered
    def unlink_llm_clusters(
        self, clusters: Iterable[ClusterInfo], timeout: int = 1000, force_flag: bool = False
    ) -> list[Status]:
        """Waits for running transfers, and returns a status per cluster. A forced unlink needs nothing of the peer."""
        return self._running().peers.unlink(clusters, timeout, force_flag)

    def register_kv_cache(self, desc: CacheDesc, tensors: Iterable[Any], cfg: RegisterCfg | None = None) -> Cache:
        """Exposes the caller's arrays, torch tensors or buffers to every linked peer. Read-only ones are only read."""
        return self._running().registry.register(desc, tensors)

    def unregister_kv_cache(self, cache_id: int | Cache) -> None:
        """Returns once no transfer touches the memory. An unknown id succeeds."""
        self._release(cache_id, allocated=False)

    def allocate_cache(self, desc: CacheDesc) -> Cache:
        """Takes zeroed NumPy arrays from the pool, all or none, and exposes them like registered ones."""
        return self._running().registry.allocate(desc)

    def deallocate_cache(self, cache_id: int | Cache) -> None:
        """Gives an allocated cache back to the pool. An unknown id succeeds, and a registered cache stays."""
        self._release(cache_id, allocated=True)

    def pull_kv_cache(
        self,
        src_index: CacheIndex,
        dst: Cache,
        batch_index: int = 0,
        size: int = -1,
        ext: KvCacheExtParam | None = None,
    ) -> None:
        """The first `size` bytes of the peer's row go to row `batch_index`. -1 means whole rows of equal size."""
        with (claim := threading.Lock()):
            region = self._pin("dst", dst, claim)
            whole = checks.integer("size", size, -1) == -1
            prefix = None if whole else checks.integer("size", size, 1, region.layout.stride)
            rows, fit = _row("batch_index", batch_index), Fit.EQUAL if whole else Fit.PREFIX
            self._transfer(region, rows, src_index, _row_of(src_index), ext, push=False, fit=fit, size=prefix)

    def pull_kv_blocks(
        self,
        src_index: CacheIndex,
        dst: Cache,
        src_blocks: Blocks,
        dst_blocks: Blocks,
        ext: KvCacheExtParam | None = None,
    ) -> None:
        """The peer's row `src_blocks[i]` goes to row `dst_blocks[i]`.

        With no `src_blocks`, the peer's row `src_index.batch_index` is cut into pieces that fill `dst_blocks`.
        """
        with (claim := threading.Lock()):
            region = self._pin("dst", dst, claim)
            theirs, ours = checks.blocks("src_blocks", src_blocks), checks.blocks("dst_blocks", dst_blocks)
            if len(ours) and not len(theirs):
                self._transfer(region, ours, src_index, _row_of(src_index), ext, push=False, fit=Fit.CUT)
            else:
                _check_block_call(src_index, theirs, ours)
                self._transfer(region, ours, src_index, theirs, ext, push=False)

    def push_kv_cache(
        self,
        src: Cache,
        dst_index: CacheIndex,
        src_batch_index: int = 0,
        size: int = -1,
        ext: KvCacheExtParam | None = None,
    ) -> None:
        """Row `src_batch_index` goes to the peer's row. `size` must be -1."""
        with (claim := threading.Lock()):
            region = self._pin("src", src, claim)
            if checks.integer("size", size, -1) != -1:
                raise invalid("a push moves whole rows, so size must be -1")
            rows = _row("src_batch_index", src_batch_index)
            self._transfer(region, rows, dst_index, _row_of(dst_index), ext, push=True)

    def push_kv_blocks(
        self,
        src: Cache,
        dst_index: CacheIndex,
        src_blocks: Blocks,
        dst_blocks: Blocks,
        ext: KvCacheExtParam | None = None,
    ) -> None:
        """Row `src_blocks[i]` goes to the peer's row `dst_blocks[i]`."""
        with (claim := threading.Lock()):
            region = self._pin("src", src, claim)
            ours, theirs = checks.blocks("src_blocks", src_blocks), checks.blocks("dst_blocks", dst_blocks)
            _check_block_call(dst_index, ours, theirs)
            self._transfer(region, ours, dst_index, theirs, ext, push=True)

    def copy_kv_cache(
        self,
        src: Cache,
        dst: Cache,
        src_batch_index: int = 0,
        dst_batch_index: int = 0,
        offset: int = 0,
        size: int = -1,
    ) -> None:
        """Copies `size` bytes at `offset` of one local row to the same place in another. -1 means to the row's end."""
        with (claim := threading.Lock()):
            source, target = self._pin("src", src, claim), self._pin("dst", dst, claim)
            copies.copy_row(source, target, src_batch_index, dst_batch_index, offset, size)

    def copy_kv_blocks(self, src: Cache, dst: Cache, src_blocks: Blocks, dst_blocks_list: Iterable[Blocks]) -> None:
        """Local row `src_blocks[i]` goes to row `d[i]` for every list `d`."""
        with (claim := threading.Lock()):
            source, target = self._pin("src", src, claim), self._pin("dst", dst, claim)
            copies.copy_blocks(source, target, src_blocks, dst_blocks_list)

    def _running(self) -> _State:
        if state := self._state:
            return state
        raise TransferError(Status.FAILED, "the endpoint is not initialized; call initialize first")

    def _pin(self, name: str, cache: Cache, claim: "threading.Lock") -> Region:
        return self._running().registry.pin(checks.instance(name, cache, Cache), claim)

    @sheltered
    def _release(self, cache: int | Cache, allocated: bool) -> None:
        state = self._running()
        state.registry.release(cache, allocated, patience=state.settings.timeout)

    def _transfer(
        self,
        region: Region,
        rows: Indexes,
        index: CacheIndex,
        peer_rows: Indexes,
        ext: KvCacheExtParam | None,
        *,
        push: bool,
        fit: Fit = Fit.EQUAL,
        size: int | None = None,
    ) -> None:
        state, layout = self._running(), region.layout
        deadline = wire.after(state.settings.timeout)
        tensors, peer_tensors, per_layer = select_tensors(ext, push, layout.num_tensors)
        region.check_rows(rows)
        if not push:
            region.check_writable()
        request = Request(
            push=push,
            fit=fit,
            data_type=layout.data_type,
            tensors=peer_tensors,
            per_layer=per_layer,
            timeout_ms=round(1000 * state.settings.timeout),
            cache_id=_cache_id(index.cache_id),
            stride=layout.stride,
            size=size or len(rows) * layout.stride,
            rows=peer_rows,
        )
        link = state.peers.find(checks.cluster_id("cluster_id", index.cluster_id))
        link.transfer(request, partial(region.spans, tensors, rows), deadline)


def _cache_id(given: int) -> int:
    return checks.integer("cache_id", given, -checks.MAX_INT64)


def _row(name: str, given: int) -> Indexes:
    return np.array([checks.integer(name, given)], np.int64)


def _row_of(index: CacheIndex) -> Indexes:
    return _row("the index's batch_index", checks.instance("the peer's cache", index, CacheIndex).batch_index)


def _check_block_call(index: CacheIndex, src_blocks: Indexes, dst_blocks: Indexes) -> None:
    if _row_of(index)[0]:
        raise invalid("with block lists, the index's batch_index must be 0")
    checks.paired(src_blocks, dst_blocks)
