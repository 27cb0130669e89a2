"""How the proxy learns where Ray has put the replicas."""

from __future__ import annotations

import asyncio
import time
from typing import TYPE_CHECKING, Any

from ray.exceptions import RayError

from kvell.router.proxy.settings import Address

if TYPE_CHECKING:
    from kvell.router.proxy.pool import Pool

ANNOUNCE_SECONDS = 1.0
_EXPIRY_SECONDS = 5 * ANNOUNCE_SECONDS
_POLL_SECONDS = 0.5


class Roster:
    """A Ray actor. Replicas keep announcing themselves, so it has nothing to lose in a restart."""

    def __init__(self) -> None:
        self._heard: dict[str, float] = {}
        self._failure: str | None = None

    def report_failure(self, message: str) -> None:
        """Ray Serve's own error does not say why a replica could not start."""
        self._failure = message

    def last_failure(self) -> str | None:
        return self._failure

    def announce(self, url: str) -> None:
        self._heard[url] = time.monotonic()

    def urls(self) -> list[str]:
        self._heard = {url: at for url, at in self._heard.items() if time.monotonic() < at + _EXPIRY_SECONDS}
        return list(self._heard)


async def follow(roster: Any, pool: Pool) -> None:
    """A replica is dropped only when it is both unlisted and down, so serving goes on while Ray has trouble."""
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        try:
            urls = await roster.urls.remote()
        except RayError:
            continue
        for url in urls:
            pool.add(Address(url))
        for replica in pool.replicas:
            if replica.healthy is False and replica.url not in urls:
                await pool.remove(replica)
