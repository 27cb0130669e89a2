"""Where a replica's KV events come from, and the ZMQ sockets that bring them."""

from __future__ import annotations

import ipaddress
from collections.abc import AsyncGenerator
from contextlib import suppress

import msgspec
import zmq
import zmq.asyncio

from kvell.router.proxy.snapshot import MOST_BATCH_BYTES

_END_OF_REPLAY = 2**64 - 1


class Source(msgspec.Struct, frozen=True):
    endpoint: str
    replay_endpoint: str | None = None
    topic: str = ""

    def on_host(self, host: str) -> Source:
        """An announcement chooses the ports, but never the host."""
        replay = self.replay_endpoint and _on_host(self.replay_endpoint, host)
        return Source(_on_host(self.endpoint, host), replay, self.topic)


def _on_host(endpoint: str, host: str) -> str:
    if endpoint.startswith("tcp://"):
        port = int(endpoint.rpartition(":")[2])
        return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
    with suppress(ValueError):
        if endpoint.startswith("ipc://") and (host == "localhost" or ipaddress.ip_address(host).is_loopback):
            return endpoint
    raise ValueError(f"{endpoint!r:.100} cannot be reached from here")


class Subscription:
    """Batches come as their sequence number and payload. Messages of any other shape are passed over."""

    def __init__(self, context: zmq.asyncio.Context, source: Source) -> None:
        self._context, self._source = context, source
        self._live = self._connect(zmq.SUB, source.endpoint)
        self._live.subscribe(source.topic)
        self._replay: zmq.asyncio.Socket | None = None

    async def receive(self, timeout: float) -> tuple[int, bytes] | None:
        if await self._live.poll(int(1000 * timeout)):
            return _batch(await self._live.recv_multipart())
        return None

    async def replay(self, start: int, timeout: float) -> AsyncGenerator[tuple[int, bytes], None]:
        """What the publisher still has from `start` on; nothing if it offers no replay or does not answer."""
        if not self._source.replay_endpoint:
            return
        socket, self._replay = self._replay or self._connect(zmq.DEALER, self._source.replay_endpoint), None
        try:
            await socket.send_multipart([b"", start.to_bytes(8, "big")])
            while await socket.poll(int(1000 * timeout)):
                batch = _batch(await socket.recv_multipart())
                if batch and batch[0] == _END_OF_REPLAY:
                    self._replay = socket
                    return
                if batch:
                    yield batch
        finally:
            if self._replay is None:  # the rest of this answer would pass for the next one
                socket.close()

    def close(self) -> None:
        self._live.close()
        if self._replay:
            self._replay.close()

    def _connect(self, kind: int, endpoint: str) -> zmq.asyncio.Socket:
        socket = self._context.socket(kind)
        socket.linger, socket.ipv6, socket.maxmsgsize = 0, "[" in endpoint, MOST_BATCH_BYTES
        try:
            socket.connect(endpoint)
        except zmq.ZMQError:
            socket.close()
            raise
        return socket


def _batch(frames: list[bytes]) -> tuple[int, bytes] | None:
    """Live messages and both shapes of replay end in the same two frames."""
    if len(frames) in (3, 4) and len(frames[-2]) == 8:
        return int.from_bytes(frames[-2], "big"), frames[-1]
    return None
