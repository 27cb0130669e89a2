"""Runs the proxy on a socket until a signal comes."""

from __future__ import annotations

import asyncio
import gc
import logging
import signal
import socket
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress

import uvloop
import zmq.asyncio
from aiohttp import web
from aiohttp.http import HttpProcessingError

from kvell.router.proxy.app import Proxy
from kvell.router.proxy.feed import Links
from kvell.router.proxy.pool import Pool
from kvell.router.proxy.settings import Address, Settings
from kvell.router.proxy.suspects import Suspects
from kvell.router.proxy.upstream import open_session

Membership = Callable[[Pool], Coroutine[None, None, None]]

_KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so that none reuses one as it closes
_FAREWELL_SECONDS = 1  # for clients to read the errors that end their requests


def run(
    listener: socket.socket,
    settings: Settings,
    replicas: Sequence[Address],
    *,
    prefill: Sequence[Address] = (),
    membership: Membership | None = None,
    ready: Callable[[], None],
) -> None:
    """Answers until SIGTERM or SIGINT. Call on the main thread.

    With `prefill`, the `replicas` are those that decode. `membership` runs throughout, and may add and remove them.
    """

    async def main() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        with zmq.asyncio.Context() as context:
            async with open_session(settings.health_timeout) as http:
                links = Links(settings, http, context)
                suspects = Suspects()
                pool = Pool("decode" if prefill else "mixed", links, suspects, replicas)
                proxy = Proxy(links, pool, Pool("prefill", links, suspects, prefill) if prefill else None)
                await _serve(proxy, listener, settings, membership, ready, stop)

    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    gc.freeze()  # a full collection stalls every stream, so spare it everything that start-up made
    uvloop.run(main())


def _is_our_fault(record: logging.LogRecord) -> bool:
    """Malformed HTTP gets one line. Its traceback would quote the request, perhaps with a key."""
    if malformed := bool(record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)):
        logging.getLogger("kvell").warning("A request that is not valid HTTP: 400")
    return not malformed


async def _serve(
    proxy: Proxy,
    listener: socket.socket,
    settings: Settings,
    membership: Membership | None,
    ready: Callable[[], None],
    stop: asyncio.Event,
) -> None:
    server = web.Server(
        proxy.handle,
        handler_cancellation=True,
        auto_decompress=False,
        access_log=None,
        keepalive_timeout=_KEEP_ALIVE_SECONDS,
    )
    runner = web.ServerRunner(server, shutdown_timeout=_FAREWELL_SECONDS)
    await runner.setup()
    await asyncio.gather(*(pool.settle() for pool in proxy.pools))
    site = web.SockSite(runner, listener, backlog=2048)
    await site.start()
    keeper = asyncio.create_task(membership(proxy.pool)) if membership else None
    ready()
    await stop.wait()

    stop.clear()
    if keeper:
        keeper.cancel()
    await site.stop()
    server.pre_shutdown()
    waits = [asyncio.create_task(event.wait()) for event in (proxy.idle, stop)]  # a second signal ends the wait
    await asyncio.wait(waits, timeout=settings.drain_timeout, return_when=asyncio.FIRST_COMPLETED)
    await asyncio.gather(*(pool.close() for pool in proxy.pools))
    with suppress(TimeoutError):
        await asyncio.wait_for(proxy.idle.wait(), _FAREWELL_SECONDS)
    await runner.cleanup()
