"""Keeps the index equal to one replica's cache, through gaps in its events and for one life of its process."""

from __future__ import annotations

import asyncio
import logging
from contextlib import aclosing, closing
from dataclasses import dataclass

import aiohttp
import msgspec
import zmq
import zmq.asyncio

from kvell.cache.peer.messages import SIGNATURE_HEADER, sign
from kvell.router.index import PrefixIndex
from kvell.router.proxy.replica import Replica
from kvell.router.proxy.settings import ANNOUNCED, Settings
from kvell.router.proxy.snapshot import read_batches, read_header
from kvell.router.proxy.sources import Source, Subscription
from kvell.router.proxy.upstream import FAILURES, describe

logger = logging.getLogger("kvell")

_RETRY_SECONDS = 2
_READ_SECONDS = 30
# There is no heartbeat, so only a replay shows that the last batches were lost. That is likeliest just after joining.
_FIRST_SILENCE_SECONDS, _LONGEST_SILENCE_SECONDS = 0.1, 2.0


@dataclass(frozen=True)
class Links:
    """What all the tasks that talk to replicas share."""

    settings: Settings
    http: aiohttp.ClientSession
    zmq: zmq.asyncio.Context


class _RefusedError(ValueError):
    pass


class _ServerInfo(msgspec.Struct):
    kv_events: Source | None = None


class Feed:
    def __init__(self, replica: Replica, index: PrefixIndex, links: Links) -> None:
        self.settled = asyncio.Event()  # the first attempt to catch up is over
        self._replica, self._index, self._links = replica, index, links
        self._next = 0  # the batch that is due
        self._has_snapshot = replica.epoch is not None
        self._complaint = ""

    async def run(self) -> None:
        """Returns if the replica has no events, and otherwise goes on until it is cancelled."""
        while True:
            try:
                if (source := await self._discover()) is None:
                    return
                with closing(Subscription(self._links.zmq, source)) as subscription:
                    await self._follow(subscription)
            except (
                *FAILURES,
                EOFError,
                ValueError,
                OverflowError,
                RecursionError,
                msgspec.MsgspecError,
                zmq.ZMQError,
            ) as error:
                if self._replica.healthy and self._complaint != (complaint := describe(error)):
                    logger.warning("Routing to %s without its KV events: %s.", self._replica.url, complaint)
                    self._complaint = complaint
            finally:
                self._replica.following = False
                self._index.drop(self._replica)
                self.settled.set()
            await asyncio.sleep(_RETRY_SECONDS)

    async def _discover(self) -> Source | None:
        address = self._replica.address
        if address.events and address.events != ANNOUNCED:
            return Source(address.events, address.replay)
        if self._replica.epoch is None:
            return await self._ask_vllm() if address.events else None
        async with await self._get("/server_info") as response:
            source = msgspec.json.decode(await response.read(), type=_ServerInfo).kv_events
        return source and source.on_host(address.host)

    async def _ask_vllm(self) -> Source:
        async with await self._get("/kv_event_sources") as response:
            ranks = msgspec.json.decode(await response.read(), type=dict[int, Source])
        if not ranks:
            raise ValueError("it publishes none; start it with --kv-events-config")
        return ranks[min(ranks)].on_host(self._replica.address.host)

    async def _follow(self, subscription: Subscription) -> None:
        await self._start_over(subscription)
        self._replica.following, self._complaint = True, ""
        self.settled.set()
        last_live, silence = -1, _FIRST_SILENCE_SECONDS
        while True:
            if (batch := await subscription.receive(silence)) is None:
                silence = min(2 * silence, _LONGEST_SILENCE_SECONDS)
                if self._replica.healthy and not await self._replay(subscription):
                    await self._start_over(subscription)
                continue
            seq, payload = batch
            restarted, last_live = seq <= last_live, seq
            if restarted or (seq > self._next and not (await self._replay(subscription) and seq <= self._next)):
                await self._start_over(subscription)
            if seq >= self._next:
                await self._apply(seq, payload)

    async def _start_over(self, subscription: Subscription) -> None:
        """Batches that were missed may have removed anything, so all that was known is forgotten."""
        self._index.drop(self._replica)
        self._replica.counts["syncs"] += 1
        self._next = 0
        if self._has_snapshot:
            try:
                await self._load_snapshot()
                return
            except _RefusedError as error:
                logger.warning("Only the recent pages of %s are known: %s.", self._replica.url, error)
                self._has_snapshot = False
        await self._replay(subscription, from_anywhere=True)

    async def _replay(self, subscription: Subscription, from_anywhere: bool = False) -> bool:
        """False if the batch that is due has expired."""
        async with aclosing(subscription.replay(self._next, self._links.settings.health_timeout)) as batches:
            async for seq, payload in batches:
                if seq > self._next:
                    if not from_anywhere:
                        return False
                    self._index.drop(self._replica)
                if seq >= self._next:
                    await self._apply(seq, payload)
        return True

    async def _load_snapshot(self) -> None:
        async with await self._get("/kv/snapshot") as response:
            header = await read_header(response.content)
            if header.epoch != self._replica.epoch:
                raise ValueError("it has restarted")
            async for payload in read_batches(response.content):
                self._index.apply(self._replica, payload)
                await asyncio.sleep(0)
        self._next = header.seq

    async def _apply(self, seq: int, payload: bytes) -> None:
        self._index.apply(self._replica, payload)
        self._next = seq + 1
        self._replica.counts["event_batches"] += 1
        await asyncio.sleep(0)  # reading what has already arrived never yields, and streams would stall

    async def _get(self, path: str) -> aiohttp.ClientResponse:
        key = self._links.settings.cluster_key
        response = await self._links.http.get(
            self._replica.url + path,
            headers={SIGNATURE_HEADER: sign(key, b"")} if key else None,
            timeout=aiohttp.ClientTimeout(sock_connect=_READ_SECONDS, sock_read=_READ_SECONDS),
            allow_redirects=False,
        )
        if response.status != 200:
            response.close()
            if response.status in (401, 403) and self._replica.epoch is not None:
                raise _RefusedError(f"{path} needs --kv-events on, and the same --cluster-key there and here")
            raise ValueError(f"{path} gave status {response.status}")
        return response
