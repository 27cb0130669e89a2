"""From a POST to its answer: the work that a body causes, kept off the event loop."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from kvell.engine.core import Engine
from kvell.server.answer import Answer
from kvell.server.auth import tenant_of
from kvell.server.body import parse_body, read_body
from kvell.server.cluster import Cluster
from kvell.server.generation import Generation
from kvell.server.openapi import BodyRoute
from kvell.server.schemas import AnyBody
from kvell.server.wire import json_response


class Intake:
    def __init__(self, engine: Engine, cluster: Cluster, check_model: Callable[[str | None], str]) -> None:
        self._engine, self._cluster, self._check_model = engine, cluster, check_model

    def post(self, path: str, schema: type[AnyBody], handle: Callable[[Engine, AnyBody], object]) -> Route:
        """A route with a JSON body. `handle` runs in a thread, and returns a generation to run or the JSON to send."""

        def prepare(data: bytes, tenant: str | None) -> Response:
            body = parse_body(data, schema)
            body.model, body.tenant = self._check_model(body.model), tenant
            result = handle(self._engine, body)
            if not isinstance(result, Generation):
                return json_response(result)
            transfer = getattr(body, "kv_transfer_params", None)
            hand_over = (
                self._cluster.hand_over(len(result.prompts[0])) if transfer and transfer.do_remote_decode else None
            )
            return Answer(self._engine, result, hand_over)

        async def endpoint(request: Request) -> Response:
            return await asyncio.to_thread(prepare, await read_body(request), tenant_of(request.scope))

        return BodyRoute(path, endpoint, schema)
