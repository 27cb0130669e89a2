"""One HTTP exchange with a replica."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from kvell.router.proxy.replica import Replica

FAILURES = (aiohttp.ClientError, OSError)  # TimeoutError is among the latter

_HELD_BYTES = 16 * 2**20  # an answer that is not a stream is held back up to this size, so that it can be asked again
_IDLE_SECONDS = 4  # vLLM closes an idle connection after 5

# In a JSON string the closing quote would be escaped, so a model's text cannot match.
_CACHED = re.compile(rb'"(?:cached_tokens|cache_read_input_tokens)": ?(\d{1,12})[,}\s]')
_BORROWED = re.compile(rb'"cached_by_tier": ?\{[^{}]{0,200}"peer": ?(\d{1,12})[,}\s]')
_OVERLAP = 256
_STOPPED = re.compile(rb'data: ?\{"error".*"engine_stopped"|event: ?error\r?\n')


def open_session(connect_timeout: float) -> aiohttp.ClientSession:
    """It keeps no cookies, ignores the environment's proxies, and adds and decodes nothing."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=connect_timeout),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        auto_decompress=False,
        trust_env=False,
    )


def describe(error: BaseException) -> str:
    return "no answer in time" if isinstance(error, TimeoutError) else f"{str(error) or type(error).__name__:.200}"


@dataclass(frozen=True)
class Call:
    method: str
    target: str  # the path and query, as the client wrote them
    headers: CIMultiDict[str]
    body: bytes

    def for_proxy(self, target: str, body: bytes) -> Call:
        """A call with the client's keys, whose answer the proxy will read itself."""
        headers = self.headers.copy()
        headers.popall("accept-encoding", None)
        return replace(self, target=target, headers=headers, body=body)


class Reply:
    """An answer that has begun. `opening` is a stream's first bytes, or all of any other answer that is not huge."""

    def __init__(self, replica: Replica, response: aiohttp.ClientResponse, patience: float) -> None:
        self.replica, self.status, self.headers = replica, response.status, response.headers
        self.is_stream = response.content_type == "text/event-stream"
        self.opening = b""
        self.complete = False
        self.cached_tokens: int | None = None  # as the answer says, once that part has been read
        self.borrowed_tokens = 0  # those of them that came from a peer
        self._response, self._patience, self._tail = response, patience, b""

    @classmethod
    async def fetch(cls, session: aiohttp.ClientSession, replica: Replica, call: Call, patience: float) -> Reply:
        """Raises one of `FAILURES`. The caller must close the reply."""
        url = URL(replica.url + call.target, encoded=True)
        async with replica.waiting(patience):
            response = await session.request(
                call.method, url, headers=call.headers, data=call.body or None, allow_redirects=False
            )
        reply, held = cls(replica, response, patience), bytearray()
        try:
            while not reply.complete and len(held) < (1 if reply.is_stream else _HELD_BYTES):
                held += await reply.read()
        except BaseException:
            reply.close()
            raise
        reply.opening = bytes(held)
        return reply

    @property
    def refused(self) -> bool:
        """The replica is full or stopping, and another might serve the request."""
        if self.is_stream:
            return bool(_STOPPED.match(self.opening))
        return self.complete and self.status in (429, 502, 503, 504)

    async def read(self) -> bytes:
        """The next bytes that have arrived; none at the end."""
        async with self.replica.waiting(self._patience):
            data = await self._response.content.readany()
        self.complete = self._response.content.at_eof()
        seen = self._tail + data
        if found := _CACHED.search(seen):
            self.cached_tokens = int(found[1])
        if found := _BORROWED.search(seen):
            self.borrowed_tokens = int(found[1])
        self._tail = seen[-_OVERLAP:]
        return data

    def close(self) -> None:
        """Before the end this drops the connection, which cancels the request on the replica."""
        self._response.close()
