"""What the proxy says in its own name, and which headers it lets through."""

from __future__ import annotations

import msgspec
from aiohttp import web
from multidict import CIMultiDict, MultiMapping

from kvell.cache.peer.messages import SIGNATURE_HEADER

REPLICA_HEADER = "x-kvell-replica"

_HOP_BY_HOP = {
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
}
_NOT_FOR_REPLICAS = {"content-length", "expect", "host", SIGNATURE_HEADER}


class ProxyError(Exception):
    """Ends a request with an error of the proxy's own, in the shape of the server's."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    def response(self) -> web.Response:
        headers = {"retry-after": "1"} if self.status == 503 else None
        body = msgspec.json.encode({"error": self._fields()})
        return web.Response(status=self.status, body=body, content_type="application/json", headers=headers)

    def event(self, path: str) -> bytes:
        """The last event of a stream, in the form for which that route's clients raise an error."""
        if path == "/v1/messages":
            error = {"type": "error", "error": {"type": "api_error", "message": str(self)}}
            return b"event: error\ndata: %b\n\n" % msgspec.json.encode(error)
        return b"data: %b\n\n" % msgspec.json.encode({"error": self._fields()})

    def _fields(self) -> dict[str, str | None]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"message": str(self), "type": kind, "param": None, "code": self.code}


def no_replica() -> ProxyError:
    return ProxyError(503, "No replica can take the request. The router's log says why.", "no_replica")


def request_headers(headers: MultiMapping[str]) -> CIMultiDict[str]:
    return _without(headers, _HOP_BY_HOP | _NOT_FOR_REPLICAS)


def response_headers(headers: MultiMapping[str], replica_url: str) -> CIMultiDict[str]:
    kept = _without(headers, _HOP_BY_HOP)
    kept[REPLICA_HEADER] = replica_url
    return kept


def _without(headers: MultiMapping[str], names: set[str]) -> CIMultiDict[str]:
    names = names | {name.strip().lower() for line in headers.getall("connection", ()) for name in line.split(",")}
    # A value that is not UTF-8 cannot be written out again.
    return CIMultiDict(
        (name, value.encode(errors="replace").decode()) for name, value in headers.items() if name.lower() not in names
    )
