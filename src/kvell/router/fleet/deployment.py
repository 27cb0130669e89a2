"""The Ray Serve application, for as long as the command runs."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray import serve

from kvell.errors import KvellError
from kvell.router.fleet.process import STOP_SECONDS, Launch
from kvell.router.fleet.replica import HEALTH_SECONDS, KvellReplica
from kvell.router.fleet.roster import ANNOUNCE_SECONDS, Roster

logger = logging.getLogger("kvell")


@contextmanager
def deployed(name: str, launch: Launch, replicas: int, cpus: int, gpus: int) -> Iterator[tuple[Any, list[str]]]:
    """Once every replica serves, gives the roster and their URLs."""
    for kind, each in (("CPU", cpus), ("GPU", gpus)):
        if (free := ray.available_resources().get(kind, 0)) < replicas * each:
            logger.warning("Waiting for Ray to find %d %ss; %d are free.", replicas * each, kind, free)
    roster: Any = ray.remote(num_cpus=0, max_restarts=-1)(Roster).remote()
    deployment: Any = serve.deployment(
        name="kvell",
        num_replicas=replicas,
        ray_actor_options={"num_cpus": cpus, "num_gpus": gpus},
        health_check_period_s=ANNOUNCE_SECONDS,
        health_check_timeout_s=HEALTH_SECONDS + 5,
        graceful_shutdown_wait_loop_s=0,
        graceful_shutdown_timeout_s=STOP_SECONDS + 5,
        max_constructor_retry_count=1,
    )(KvellReplica)
    logging.getLogger("ray.serve").disabled = True  # it narrates each step; failures are raised
    serve.start(proxy_location="Disabled")
    try:
        try:
            serve.run(deployment.bind(launch, roster), name=name, route_prefix=None)
        except RuntimeError as error:
            advice = f"{error!s:.300} Does every node have Kvell? Ray's logs have the cause."
            raise KvellError(ray.get(roster.last_failure.remote()) or advice) from None
        yield roster, ray.get(roster.urls.remote())
    finally:
        serve.delete(name)
