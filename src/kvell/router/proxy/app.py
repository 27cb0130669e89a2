"""The proxy's routes: a few of its own, and all others passed on."""

from __future__ import annotations

import asyncio
from contextlib import closing, suppress
from urllib.parse import unquote

from aiohttp import web

from kvell.router.proxy import handover
from kvell.router.proxy.feed import Links
from kvell.router.proxy.metrics import Metrics
from kvell.router.proxy.pool import Pool
from kvell.router.proxy.prompts import estimate, read_fields
from kvell.router.proxy.render import render
from kvell.router.proxy.replica import Replica
from kvell.router.proxy.upstream import FAILURES, Call, Reply
from kvell.router.proxy.wire import ProxyError, no_replica, request_headers, response_headers

# A replica opens these to its own host without a key, and the proxy may be on that host.
_INTERNAL = ("kv", "server_info")
_RESET_SECONDS = 60


class Proxy:
    """`pool` gives the answers. With `prefill`, those replicas read each prompt first."""

    def __init__(self, links: Links, pool: Pool, prefill: Pool | None) -> None:
        self.pool, self.pools = pool, [prefill, pool] if prefill else [pool]
        self._links, self._prefill = links, prefill
        self._metrics = Metrics(self.pools)
        self._open = 0
        self.idle = asyncio.Event()
        self.idle.set()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        """The server cancels this when the client disconnects."""
        self._open += 1
        self.idle.clear()
        try:
            return await self._answer(request)
        except ProxyError as error:
            self._metrics.unserved += error.status == 503
            return error.response()
        finally:
            self._open -= 1
            if not self._open:
                self.idle.set()

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        if not request.raw_path.isascii():
            raise ProxyError(400, "The URL must be ASCII. Percent-encode other characters.")
        path = unquote(request.rel_url.raw_path)
        segments = [segment for segment in path.split("/") if segment not in ("", ".")]
        if not path.startswith("/") or ".." in segments or (segments and segments[0] in _INTERNAL):
            raise ProxyError(404, f"Not Found: {request.method} {ascii(path)[1:-1]:.200}")
        if path == "/health" and request.method in ("GET", "HEAD"):
            return self._health()
        if path == "/metrics" and request.method in ("GET", "HEAD"):
            return web.Response(body=self._metrics.exposition(), headers={"content-type": "text/plain; version=0.0.4"})
        body = await self._read_body(request)
        call = Call(request.method, request.rel_url.raw_path_qs, request_headers(request.headers), body)
        if path == "/reset_prefix_cache" and request.method == "POST":
            return await self._reset(call)

        fields = read_fields(body) if request.method == "POST" else {}
        if self._prefill:
            call, fields = handover.without_params(call, fields)
        if demand := estimate(path, fields, request.headers):
            source = self._prefill if self._prefill and not _follows(self.pool) else self.pool
            demand = await render(self._links, source, path, call, fields, demand)
            if self._prefill and self.pool.healthy and handover.wants_prefill(path, fields):
                call, handed = await handover.prefill(self._prefill, path, call, fields, demand)
                self._metrics.handovers["ok" if handed else "failed"] += 1
        async with self.pool.exchange(call, demand) as reply:
            return await _relay(request, path, reply)

    def _health(self) -> web.Response:
        if not self.pool.healthy:
            return no_replica().response()
        counts = {pool.role: {"up": len(pool.healthy), "total": len(pool.replicas)} for pool in self.pools}
        return web.json_response({"status": "ok", "replicas": counts})

    async def _read_body(self, request: web.BaseRequest) -> bytes:
        limit, body = self._links.settings.max_body_bytes, bytearray()
        if (request.content_length or 0) <= limit:
            if request.headers.get("expect", "").lower() == "100-continue" and request.transport:
                request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            try:
                while len(body) <= limit and (data := await request.content.readany()):
                    body += data
            except (web.RequestPayloadError, ConnectionError):
                raise ProxyError(400, "The request body is incomplete or wrongly framed.") from None
            if len(body) <= limit:
                return bytes(body)
        raise ProxyError(413, f"The request body is larger than the limit of {limit} bytes.", "request_too_large")

    async def _reset(self, call: Call) -> web.Response:
        """Goes to every replica, and fails if any has kept its pages."""

        async def ask(pool: Pool, replica: Replica) -> Reply | None:
            with suppress(*FAILURES):
                async with asyncio.timeout(_RESET_SECONDS):
                    reply = await Reply.fetch(self._links.http, replica, call, self._links.settings.health_timeout)
                with closing(reply):
                    if reply.status == 200 and not replica.following:
                        pool.policy.drop(replica)  # no event will say that its history is void
                    return reply
            return None

        replies = await asyncio.gather(*(ask(pool, replica) for pool in self.pools for replica in pool.replicas))
        worst = max((reply for reply in replies if reply), key=lambda reply: reply.status, default=None)
        if worst is None or (worst.status == 200 and None in replies):
            message = f"{replies.count(None)} of {len(replies)} replicas could not be reached, and keep their pages."
            raise ProxyError(503, message, "no_replica")
        headers = response_headers(worst.headers, worst.replica.url)
        return web.Response(status=worst.status, body=worst.opening, headers=headers)


def _follows(pool: Pool) -> bool:
    return any(replica.following for replica in pool.healthy)


async def _relay(request: web.BaseRequest, path: str, reply: Reply) -> web.StreamResponse:
    """Reads no faster than the client does, so a slow one holds up its replica's stream and not our memory."""
    response = web.StreamResponse(status=reply.status, headers=response_headers(reply.headers, reply.replica.url))
    with suppress(ConnectionError):  # the client has gone
        await response.prepare(request)
        data, ending = reply.opening, b""
        while data:
            await response.write(data)
            ending = (ending + data[-4:])[-4:]
            try:
                data = b"" if reply.complete else await reply.read()
            except FAILURES:
                reply.replica.counts["broken_answers"] += 1
                reply.replica.check_wanted.set()
                if reply.is_stream and ending.endswith((b"\n\n", b"\r\n\r\n")):
                    error = ProxyError(503, "The replica was lost before the answer was complete.", "replica_lost")
                    await response.write(error.event(path))
                elif request.transport:
                    request.transport.abort()  # anything tidier would pass for a whole answer
                break
    return response
