"""From the bytes of a request to a validated schema, within limits that keep one request from stalling others."""

from __future__ import annotations

import json
from typing import TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request

from kvell.errors import RequestError
from kvell.server.wire import BodyTooLargeError

MAX_BODY_BYTES = 8 * 2**20
MAX_BODY_VALUES = 1_000_000  # parsing holds the GIL, for a time that follows the number of values

Schema = TypeVar("Schema", bound=BaseModel)


async def read_body(request: Request) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            _check_size(len(body))  # a chunked body declares no length
    except ClientDisconnect:
        raise RequestError("The connection closed before the request body was complete.") from None
    return bytes(body)


def parse_body(body: bytes, schema: type[Schema]) -> Schema:
    if sum(map(body.count, b",[{")) > MAX_BODY_VALUES:
        raise BodyTooLargeError(f"The request body has more than the limit of {MAX_BODY_VALUES} JSON values.")
    try:
        # NaN is let through here, so that its field is named below. The parser limits nesting.
        fields = from_json(body.decode(json.detect_encoding(body)))
    except UnicodeDecodeError as error:
        raise RequestError(f"The request body is not valid UTF-8 at byte {error.start}.") from None
    except ValueError as error:
        raise RequestError(f"The request body is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise RequestError("The request body must be a JSON object.")
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        raise _first_fault(error) from None


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise BodyTooLargeError(f"The request body is larger than the limit of {MAX_BODY_BYTES // 2**20} MiB.")


def _first_fault(error: ValidationError) -> RequestError:
    fault = error.errors(include_url=False, include_input=False)[0]
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part:.60}" for part in fault["loc"]).lstrip(".")
    if fault["type"] == "missing":
        return RequestError(f"{field} is required.", field)
    problem = "Input should be an object" if fault["type"] in ("model_type", "dict_type") else fault["msg"]
    return RequestError(f"{field}: {problem.removeprefix('Value error, ')}.", field)
