"""API keys. Each is a tenant."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from blake3 import blake3
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from kvell.server.wire import UnauthorizedError, answer_error


def tenant_of(scope: Scope) -> str | None:
    tenant: str | None = scope.get("kvell.tenant")
    return tenant


class RequireKey:
    """ASGI middleware. It compares digests, so the time that it takes tells nothing of a key."""

    def __init__(self, app: ASGIApp, keys: Sequence[str], exempt: Callable[[Request], bool]) -> None:
        self._exempt = exempt
        self._app, self._tenants = app, {tenant_named(key.encode()) for key in keys}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if not self._exempt(Request(scope)):
            offered = _offered_keys(scope)
            scope["kvell.tenant"] = next((name for name in map(tenant_named, offered) if name in self._tenants), None)
            if tenant_of(scope) is None:
                problem = "The API key is not one of this server's" if any(offered) else "This server needs an API key"
                error = UnauthorizedError(f"{problem}. Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'.")
                app = await answer_error(Request(scope), error)
        await app(scope, receive, send)


def _offered_keys(scope: Scope) -> list[bytes]:
    headers = dict(scope["headers"])
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    return [token.strip() if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"").strip()]


def tenant_named(key: bytes) -> str:
    return blake3(key, derive_key_context="kvell tenant").hexdigest()
