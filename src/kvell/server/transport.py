"""What lies between the socket and the routes: HTTP/1.1 as clients and proxies send it, and the log of answers."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import httptools
from starlette.applications import Starlette
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from kvell.access_log import log_answer

_MOST_HEAD_BYTES = 2**20  # above one read, which may begin with the body before


class Front:
    """Wraps the whole application, so that it also sees what middleware answers.

    A closing slash is ignored. Starlette would redirect, to a scheme and host that are wrong behind any proxy.
    """

    def __init__(self, app: Starlette) -> None:
        app.router.redirect_slashes = False
        self._app, self._paths = app, {route.path for route in app.routes if isinstance(route, Route)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, status = scope["path"], 0

        async def send_and_log(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
            elif status:
                log_answer(scope["method"], path, status, message.get("body", b""))
                status = 0
            await send(message)

        if path.rstrip("/") in self._paths:
            scope["path"] = path.rstrip("/")
        await self._app(scope, receive, send_and_log)


class _Parser(httptools.HttpRequestParser):
    """It stops at the end of a head that offers another protocol, and takes the body for that protocol's."""

    unread: bytes | None = None

    def feed_data(self, data: Any) -> None:
        try:
            super().feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self.unread = data[upgrade.args[0] :]


class Http11(HttpToolsProtocol):
    """Declines an offer such as `Upgrade: h2c` by reading the request again without it, and bounds a request's head."""

    parser: _Parser

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._head_bytes: int | None = None  # while a head is being read
        self._new_parser()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        while (unread := self.parser.unread) is not None and self._offers_upgrade():
            version = self.parser.get_http_version().encode()
            lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
            lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
            self._new_parser()
            super().data_received(b"\r\n".join([*lines, b"", unread]))
        self.parser.unread = None
        if self._head_bytes is not None and not self.transport.is_closing():
            self._head_bytes += len(data)
            if self._head_bytes > _MOST_HEAD_BYTES:
                message = f"A request's URL and headers are larger than the limit of {_MOST_HEAD_BYTES // 2**20} MiB."
                self.logger.warning(message)
                self.send_400_response(message)

    def on_message_begin(self) -> None:
        self._head_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        if not self._offers_upgrade():
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self._offers_upgrade():
            super().on_message_complete()

    def _offers_upgrade(self) -> bool:
        return self.parser.should_upgrade() and any(name == b"upgrade" for name, _ in self.headers)

    def _new_parser(self) -> None:
        self.parser = _Parser(self)
        with suppress(AttributeError):  # as uvicorn does; httptools has it from 0.6.3
            self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
