"""The many fields that ask for structured output, brought to the engine's one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic_core import from_json

from kvell.engine.core import Engine
from kvell.errors import RequestError
from kvell.sampling.gbnf import as_lark
from kvell.sampling.params import SamplingParams
from kvell.server.schemas import GenerationBody
from kvell.server.translate import renamed


class Constraint(NamedTuple):
    field: str  # of the request, for errors
    kind: str  # a key of `SamplingParams.structured_outputs`
    value: Any
    strict: bool = True  # of a schema: a keyword that cannot be enforced is an error


def requested_constraint(body: GenerationBody) -> Constraint | None:
    given = [constraint for constraint in _candidates(body) if constraint.value is not None]
    if len(given) > 1:
        first, second = given[:2]
        raise RequestError(f"{first.field} and {second.field} both constrain the answer; give one.", second.field)
    if not given:
        return None
    field, kind, value, strict = given[0]
    if kind == "json":
        value = _schema(value, field)
    if kind == "grammar":
        value = _as_lark(value, field)
    return Constraint(field, kind, value, strict)


def checked(engine: Engine, params: SamplingParams, constraint: Constraint | None) -> SamplingParams:
    """`params` under the constraint, which is compiled now so that a fault in it comes before any stream."""
    if constraint is None:
        return params
    with renamed(structured_outputs=constraint.field):
        params = replace(params, structured_outputs={constraint.kind: constraint.value})
        engine.check_constraint(params)
    return params


def _candidates(body: GenerationBody) -> Iterator[Constraint]:
    if (shape := body.response_format) and shape.type != "text":
        named = shape.json_schema or shape
        if named.schema_ is None and shape.type == "json_schema":
            raise RequestError("response_format of type json_schema needs a schema.", "response_format")
        if shape.type == "json_schema" or named.schema_:  # llama.cpp takes a schema with json_object too
            yield Constraint("response_format", "json", named.schema_, named.strict or shape.strict)
        else:
            yield Constraint("response_format", "json_object", True)
    if outputs := body.structured_outputs:
        yield Constraint("structured_outputs.json", "json", outputs.json_)
        yield Constraint("structured_outputs.json_object", "json_object", outputs.json_object or None)
        for kind in ("regex", "choice", "grammar"):
            yield Constraint(f"structured_outputs.{kind}", kind, getattr(outputs, kind))
    for kind in ("json", "regex", "choice", "grammar"):
        yield Constraint(f"guided_{kind}", kind, getattr(body, f"guided_{kind}"))
    yield Constraint("json_schema", "json", body.json_schema, strict=False)
    yield Constraint("grammar", "grammar", body.grammar or None)


def _schema(given: object, field: str) -> dict[str, Any]:
    if isinstance(given, str):
        try:
            given = from_json(given, allow_inf_nan=False)
        except ValueError as error:
            raise RequestError(f"{field} is not valid JSON: {error}.", field) from None
    if given is True:
        return {}
    if not isinstance(given, dict):
        raise RequestError(f"{field} must give a JSON schema, as an object.", field)
    return given


def _as_lark(text: str, field: str) -> str:
    try:
        return as_lark(text)
    except ValueError as error:
        raise RequestError(f"{field} is not valid GBNF: {error}.", field) from None
