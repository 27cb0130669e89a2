"""The OpenAPI document, made from the routes and the schemas of their bodies."""

from __future__ import annotations

import asyncio
import math
import re
from collections.abc import Awaitable, Callable, Sequence
from functools import cache
from http import HTTPStatus

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from kvell.sampling.params import MAX_SALT_LENGTH, MAX_STOP_LENGTH, MAX_STOP_STRINGS, RANGES
from kvell.server.fields import Api, rules_of
from kvell.server.schemas import MAX_TOOLS, Body, CompletionBody, GenerationFields, SamplingFields, TemplateFields
from kvell.server.settings import ServerSettings
from kvell.server.wire import Json, dump

_SUMMARIES = {
    "/v1/chat/completions": "Answer a chat (OpenAI)",
    "/v1/completions": "Continue or score prompts (OpenAI)",
    "/v1/responses": "Answer a stateless Responses request (OpenAI)",
    "/v1/responses/input_tokens": "Count the prompt of a Responses request (OpenAI)",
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
_PART: Json = {"type": "object", "properties": {"type": _STRING, "text": _STRING}, "examples": [{"text": "Hello"}]}
_MESSAGES: Json = {
    "type": "array",
    "minItems": 1,
    "items": {
        "type": "object",
        "properties": {
            "role": {"type": "string", "minLength": 1, "examples": ["system", "user", "assistant", "tool"]},
            "content": {"anyOf": [_STRING, {"type": "array", "items": _PART}, {"type": "null"}]},
            "tool_calls": {"type": "array", "items": {"type": "object"}},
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
_OTHER_TOOL: Json = {
    "type": "object",
    "properties": {"type": _STRING, "custom": {"type": "object"}},
    "required": ["type"],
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


def _range(name: str) -> Json:
    kind, low, high = RANGES[name]
    return {"type": kind, "minimum": low} | ({} if high == math.inf else {"maximum": high})


_BIAS: Json = {"anyOf": [_range("logit_bias"), {"const": False}]}

# Shapes and ranges that pydantic does not know, because they are checked later, where the Python API shares the check.
_CHECKED_LATER: dict[type[BaseModel], dict[str, Json]] = {
    GenerationFields: {
        **{name: _range(name) for name in RANGES if name in ("n", *SamplingFields.model_fields)},
        "stop": {"anyOf": [_STOP, {"type": "array", "items": _STOP, "maxItems": MAX_STOP_STRINGS}]},
        "stop_token_ids": {"type": "array", "items": _range("stop_token_ids")},
        "cache_salt": {"type": "string", "maxLength": MAX_SALT_LENGTH},
        "logit_bias": {
            "anyOf": [
                {"type": "object", "propertyNames": {"pattern": "^[0-9]+$"}, "additionalProperties": _BIAS},
                {"type": "array", "items": {"type": "array", "prefixItems": [_TOKENS["items"], _BIAS]}},
            ]
        },
    },
    CompletionBody: {
        "prompt": {
            "anyOf": [_STRING, _TOKENS, {"type": "array", "items": {"anyOf": [_STRING, _TOKENS]}, "minItems": 1}],
            "examples": ["Once upon a time"],
        }
    },
    TemplateFields: {
        "messages": _MESSAGES,
        "tools": {"type": "array", "items": {"anyOf": [_FUNCTION, _OTHER_TOOL]}, "maxItems": MAX_TOOLS},
        "tool_choice": {"anyOf": [{"enum": ["auto", "none", "required"]}, _FUNCTION, _OTHER_TOOL]},
    },
}


class BodyRoute(Route):
    """A POST route that knows the schema of its JSON body."""

    def __init__(self, path: str, endpoint: Callable[[Request], Awaitable[Response]], schema: type[BaseModel]) -> None:
        super().__init__(path, endpoint, methods=["POST"])
        self.schema = schema


def listed_names(settings: ServerSettings) -> list[str]:
    return [name for name in dict.fromkeys((settings.name, *settings.aliases)) if name != "*"]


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
            fields["model"] = {
                "type": "string",
                "examples" if "*" in settings.aliases else "enum": listed_names(settings),
            }
        for method in sorted((route.methods or set()) - {"HEAD"}):
            paths.setdefault(route.path_format, {})[method.lower()] = _operation(route, body, settings)
    document: Json = {
        "openapi": "3.1.0",
        "info": {
            "title": "Kvell",
            "version": version("kvell"),
            "description": "In every body, a null means 'not set', and unknown fields are ignored. "
            "x-harmless-fields and x-refused-fields say what becomes of other servers' fields.",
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
        if "stream" in route.schema.model_fields and not path.endswith(("/render", "_tokens")):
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


def _other_fields(api: Api) -> Json:
    harmless: Json = {}
    refused: Json = {}
    for _, paths, reason, neutral in rules_of(api):
        if neutral:
            refused |= {path: {"unless": neutral.words, "reason": reason} for path in paths}
        else:
            harmless |= dict.fromkeys(paths, reason)
    return {"x-harmless-fields": harmless, "x-refused-fields": refused}


class _AsClientsSeeIt(GenerateJsonSchema):
    """Leaves out the field that the server fills in, and adds what is checked before or after the schema."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        result, model = super().model_schema(schema), schema["cls"]
        fields = result.get("properties", {})
        if issubclass(model, Body):
            del fields["tenant"]
            result |= _other_fields(model.api)
        for owner, shapes in _CHECKED_LATER.items():
            if issubclass(model, owner):
                for name in shapes.keys() & fields.keys():
                    default = fields[name].get("default")
                    fields[name] = shapes[name] | ({} if default is None else {"default": default})
        return result
