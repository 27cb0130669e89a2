"""The class that Ray Serve deploys. Requests never pass through it: the proxy talks to its server directly."""

from __future__ import annotations

import asyncio
import http.client
import ipaddress
from contextlib import closing
from importlib import import_module
from typing import Any
from urllib.parse import urlsplit

import ray

from kvell.errors import KvellError
from kvell.router.fleet.process import Launch, ServerProcess

HEALTH_SECONDS = 20  # Ray replaces a replica after three such silences in a row


class KvellReplica:
    def __init__(self, launch: Launch, roster: Any) -> None:
        host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call, unused-ignore]
        if ipaddress.ip_address(host).is_loopback:
            _keep_serve_on(host)
        try:
            self._roster, self._server = roster, ServerProcess(launch, host)
        except KvellError as error:
            ray.get(roster.report_failure.remote(str(error)))
            raise
        ray.get(roster.announce.remote(self._server.url))

    async def check_health(self) -> None:
        if not self._server.running:
            raise RuntimeError(f"The server at {self._server.url} has ended.")
        if (status := await asyncio.to_thread(self._health_status)) != 200:
            raise RuntimeError(f"{self._server.url}/health gave status {status}.")
        self._roster.announce.remote(self._server.url)

    def __del__(self) -> None:
        """Ray Serve calls this, and waits for it, when it stops a replica."""
        if hasattr(self, "_server"):
            self._server.stop()

    def _health_status(self) -> int:
        with closing(http.client.HTTPConnection(urlsplit(self._server.url).netloc, timeout=HEALTH_SECONDS)) as link:
            link.request("GET", "/health")
            return link.getresponse().status


def _keep_serve_on(host: str) -> None:
    """Serve opens a gRPC port on every interface once a replica is built, and has no option for its address."""
    module = vars(import_module("ray.serve._private.replica"))
    if add_port := module.get("add_port_to_grpc_server"):
        own = f"[{host}]" if ":" in host else host
        module["add_port_to_grpc_server"] = lambda server, address: add_port(server, address.replace("[::]", own))
