"""The OpenAPI document, made from the routes and the schemas of their bodies."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from functools import cache
from http import HTTPStatus
from typing import Any

from pydantic import AfterValidator, BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from kvell.sampling.params import MAX_CHOICES, MAX_SALT_LENGTH, MAX_STOP_LENGTH, MAX_STOP_STRINGS
from kvell.server.schemas import BlocksBody, CompletionBody, GenerationBody, SamplingFields, TemplateFields
from kvell.server.settings import ServerSettings
from kvell.server.wire import Json, dump

_SUMMARIES = {
    "/v1/chat/completions": "Answer a chat (OpenAI)",
    "/v1/completions": "Continue or score prompts (OpenAI)",
    "/v1/responses": "Answer a stateless Responses request (OpenAI)",
    "/v1/messages": "Answer a Messages request (Anthropic)",
    "/v1/messages/count_tokens": "Count the prompt of a Messages request (Anthropic)",
    "/v1/chat/completions/render": "The token ids of a chat's prompt",
    "/v1/completions/render": "The token ids of each prompt",
    "/v1/messages/render": "The token ids of a Messages request's prompt",
    "/v1/responses/render": "The token ids of a Responses request's prompt",
    "/tokenize": "Text or messages to token ids",
    "/detokenize": "Token ids to text",
    "/reset_prefix_cache": "Forget the caller's cached prefixes",
    "/v1/models": "List the served model",
    "/v1/models/{name}": "Describe the served model",
    "/health": "Whether the engine can serve",
    "/metrics": "Prometheus metrics",
    "/server_info": "The model and the engine's settings",
    "/status": "The totals behind the status page",
}
_KEYLESS = ("/health", "/metrics")

_STRING: Json = {"type": "string"}
_STOP: Json = {"type": "string", "maxLength": MAX_STOP_LENGTH}
_TOKENS: Json = {"type": "array", "items": {"type": "integer", "minimum": 0}, "minItems": 1}
_TEXT_PART: Json = {"type": "object", "properties": {"type": {"const": "text"}, "text": _STRING}, "required": ["text"]}
_MESSAGES: Json = {
    "type": "array",
    "minItems": 1,
    "items": {
        "type": "object",
        "properties": {
            "role": {"type": "string", "minLength": 1, "examples": ["system", "user", "assistant", "tool"]},
            "content": {"anyOf": [_STRING, {"type": "array", "items": _TEXT_PART}, {"type": "null"}]},
            "tool_calls": {"type": "array", "items": {"type": "object", "required": ["function"]}},
            "tool_call_id": _STRING,
        },
        "required": ["role"],
    },
    "examples": [[{"role": "user", "content": "Hello"}]],
}
_FUNCTION: Json = {
    "type": "object",
    "properties": {
        "type": {"const": "function"},
        "function": {
            "type": "object",
            "properties": {"name": _STRING, "description": _STRING, "parameters": {"type": "object"}},
            "required": ["name"],
        },
    },
    "required": ["type", "function"],
}
_ERROR: Json = {
    "type": "object",
    "properties": {
        "error": {
            "type": "object",
            "properties": {
                "message": _STRING,
                "type": _STRING,
                "param": {"type": ["string", "null"]},
                "code": {"type": ["string", "null"]},
            },
            "required": ["message", "type"],
        }
    },
    "required": ["error"],
}


def _between(kind: str, low: float, high: float) -> Json:
    return {"type": kind, "minimum": low, "maximum": high}


# Shapes and ranges that pydantic does not know, because they are checked later, where the Python API shares the check.
_CHECKED_LATER: dict[type[BaseModel], dict[str, Json]] = {
    SamplingFields: {
        "n": _between("integer", 1, MAX_CHOICES),
        "min_tokens": {"type": "integer", "minimum": 0},
        "temperature": _between("number", 0, 100),
        "top_p": _between("number", 0, 1),
        "top_k": {"type": "integer", "minimum": -1},
        "min_p": _between("number", 0, 1),
        "repetition_penalty": _between("number", 0.01, 100),
        "presence_penalty": _between("number", -2, 2),
        "frequency_penalty": _between("number", -2, 2),
        "stop": {"anyOf": [_STOP, {"type": "array", "items": _STOP, "maxItems": MAX_STOP_STRINGS}]},
        "cache_salt": {"type": "string", "maxLength": MAX_SALT_LENGTH},
    },
    GenerationBody: {
        "logit_bias": {
            "type": "object",
            "propertyNames": {"pattern": "^[0-9]+$"},
            "additionalProperties": _between("number", -100, 100),
        }
    },
    CompletionBody: {
        "prompt": {
            "anyOf": [_STRING, _TOKENS, {"type": "array", "items": {"anyOf": [_STRING, _TOKENS]}, "minItems": 1}],
            "examples": ["Once upon a time"],
        }
    },
    TemplateFields: {
        "messages": _MESSAGES,
        "tools": {"type": "array", "items": _FUNCTION},
        "tool_choice": {"anyOf": [{"enum": ["auto", "none", "required"]}, _FUNCTION]},
    },
}
_CHECKED_LATER[BlocksBody] = _CHECKED_LATER[SamplingFields]


class BodyRoute(Route):
    """A POST route that knows the schema of its JSON body."""

    def __init__(self, path: str, endpoint: Callable[[Request], Awaitable[Response]], schema: type[BaseModel]) -> None:
        super().__init__(path, endpoint, methods=["POST"])
        self.schema = schema


def openapi_route(routes: Sequence[Route], settings: ServerSettings) -> Route:
    """Peers' and routers' routes are left out: their bodies are not for clients, and they take the cluster's key."""
    public = [route for route in routes if route.include_in_schema and not route.path.startswith("/kv/")]
    text = cache(lambda: dump(_document(public, settings)))  # on first use, to keep the schemas out of start-up

    async def endpoint(request: Request) -> Response:
        return Response(await asyncio.to_thread(text), media_type="application/json")

    return Route("/openapi.json", endpoint, include_in_schema=False)


def _document(routes: Sequence[Route], settings: ServerSettings) -> Json:
    from importlib.metadata import version

    references, definitions = models_json_schema(
        [(route.schema, "validation") for route in routes if isinstance(route, BodyRoute)],
        ref_template="#/components/schemas/{model}",
        schema_generator=_AsClientsSeeIt,
    )
    schemas = definitions["$defs"]
    paths: dict[str, Json] = {}
    for route in routes:
        body = references[route.schema, "validation"] if isinstance(route, BodyRoute) else None
        if body:
            fields = schemas[body["$ref"].rpartition("/")[2]]["properties"]
            fields["model"] = {"type": "string", "enum": [settings.name]}
        for method in sorted((route.methods or set()) - {"HEAD"}):
            paths.setdefault(route.path_format, {})[method.lower()] = _operation(route, body, settings)
    document: Json = {
        "openapi": "3.1.0",
        "info": {
            "title": "Kvell",
            "version": version("kvell"),
            "description": "In every body, a null means 'not set', and unknown fields are ignored.",
        },
        "paths": paths,
        "components": {"schemas": schemas | {"Error": _ERROR}},
    }
    if settings.api_keys:
        document["security"] = [{"bearer": []}, {"apiKey": []}]
        document["components"]["securitySchemes"] = {
            "bearer": {"type": "http", "scheme": "bearer"},
            "apiKey": {"type": "apiKey", "in": "header", "name": "x-api-key"},
        }
    return document


def _operation(route: Route, body: Json | None, settings: ServerSettings) -> Json:
    path = route.path_format
    identifier = "_".join(re.findall(r"\w+", path.removeprefix("/v1")))
    operation: Json = {"operationId": identifier, "summary": _SUMMARIES[path]}
    answer: Json = {"text/plain" if path == "/metrics" else "application/json": {}}
    errors = {503}
    if isinstance(route, BodyRoute):
        operation["requestBody"] = {"required": True, "content": {"application/json": {"schema": body}}}
        errors |= {400, 404, 413}
        if "stream" in route.schema.model_fields and not path.endswith(("/render", "/count_tokens")):
            answer["text/event-stream"] = {}
            errors.add(429)
    if route.param_convertors:
        operation["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": _STRING, "example": settings.name}
            for name in route.param_convertors
        ]
        errors.add(404)
    if path in _KEYLESS:
        operation["security"] = []
    elif settings.api_keys:
        errors.add(401)
    error = {"application/json": {"schema": {"$ref": "#/components/schemas/Error"}}}
    operation["responses"] = {"200": {"description": "OK", "content": answer}} | {
        str(status): {"description": HTTPStatus(status).phrase, "content": error} for status in sorted(errors)
    }
    return operation


class _AsClientsSeeIt(GenerateJsonSchema):
    """Leaves out the fields that are refused or that the server fills in, and adds what is checked later."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        result, model = super().model_schema(schema), schema["cls"]
        fields = result.get("properties", {})
        for name, field in model.model_fields.items():
            refused = field.annotation is Any and any(isinstance(check, AfterValidator) for check in field.metadata)
            if refused or name == "tenant":
                fields.pop(name, None)
        for owner, shapes in _CHECKED_LATER.items():
            if issubclass(model, owner):
                for name in shapes.keys() & fields.keys():
                    default = fields[name].get("default")
                    fields[name] = shapes[name] | ({} if default is None else {"default": default})
        return result
