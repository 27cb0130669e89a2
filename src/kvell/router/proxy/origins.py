"""CORS for a proxy with --allowed-origins. Without the flag, preflights and the replicas' headers simply pass."""

from __future__ import annotations

from collections.abc import Sequence

from aiohttp import web

from kvell.router.proxy.wire import REPLICA_HEADER, ProxyError


def preflight(origins: Sequence[str], request: web.BaseRequest) -> web.Response | None:
    """None for any other request."""
    if not (origins and request.method == "OPTIONS" and "access-control-request-method" in request.headers):
        return None
    if not _allowed(origins, request):
        raise ProxyError(400, "This origin is not among the router's --allowed-origins.", "origin_not_allowed")
    asked = request.headers.get("access-control-request-headers", "").encode("ascii", "ignore").decode()
    headers = {"allow-methods": "GET, POST", "allow-headers": asked, "max-age": "600"}
    return web.Response(headers={f"access-control-{name}": value for name, value in headers.items()})


def allow(origins: Sequence[str], request: web.BaseRequest, response: web.StreamResponse) -> None:
    if not origins:
        return
    response.headers.popall("access-control-allow-origin", None)
    response.headers.add("vary", "Origin")
    if origin := _allowed(origins, request):
        response.headers["access-control-allow-origin"] = origin
        response.headers["access-control-expose-headers"] = f"retry-after, {REPLICA_HEADER}"


def _allowed(origins: Sequence[str], request: web.BaseRequest) -> str | None:
    return next((origin for origin in origins if origin in ("*", request.headers.get("origin"))), None)
