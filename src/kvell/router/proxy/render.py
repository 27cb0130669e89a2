"""Has a replica turn a request into tokens, because the proxy has neither tokenizer nor chat template."""

from __future__ import annotations

import asyncio
from contextlib import closing, suppress

from kvell.router.proxy.feed import Links
from kvell.router.proxy.pool import Pool
from kvell.router.proxy.prompts import GENERATION_ROUTES, Demand, Fields, salted_as_vllm, with_rendering
from kvell.router.proxy.upstream import FAILURES, Call, Reply

_ATTEMPTS = 2


async def render(links: Links, pool: Pool, path: str, call: Call, fields: Fields, estimate: Demand) -> Demand:
    """The demand in the terms of the pool's events, or `estimate` if there are none or no replica says how."""
    replicas = [replica for replica in pool.healthy if replica.following]
    if not replicas or path not in GENERATION_ROUTES:
        return estimate
    demand = salted_as_vllm(estimate, fields)
    if demand.exact and all(replica.epoch is None for replica in replicas):
        return demand  # only Kvell has more to add to token ids: the namespace
    replicas = [replica for replica in replicas if path not in replica.unrendered]
    call = call.for_proxy(f"{path}/render", call.body)
    for _ in range(min(_ATTEMPTS, len(replicas))):
        replicas.remove(replica := pool.idlest(replicas))
        with suppress(*FAILURES):
            async with asyncio.timeout(links.settings.health_timeout):
                reply = await Reply.fetch(links.http, replica, call, patience=0)
            with closing(reply):
                if reply.status == 200:
                    return with_rendering(demand, reply.opening, from_kvell=replica.epoch is not None) or estimate
                if reply.status in (404, 405) and b"model" not in reply.opening:  # the route is missing, not the model
                    replica.unrendered.add(path)
                elif reply.status < 500:
                    break  # the request is at fault, and will be told so
    return estimate
