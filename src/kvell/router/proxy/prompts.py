"""What a request's body says about where it should go. The body itself is never changed or judged here."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import msgspec
from blake3 import blake3

from kvell.router.hashing import TokenIds, ids_from_text

Fields = dict[str, msgspec.Raw]
Value = TypeVar("Value")

GENERATION_ROUTES = ("/v1/completions", "/v1/chat/completions", "/v1/messages", "/v1/responses")
_COUNTING_ROUTES = ("/tokenize", "/render", "/count_tokens")  # they take a prompt, and compute nothing
_PROMPT_FIELDS = ("prompt", "messages", "input")
_UNREADABLE = (msgspec.MsgspecError, ValueError, RecursionError)


@dataclass(frozen=True, kw_only=True)
class Demand:
    """One request as the policy sees it."""

    ids: TokenIds
    exact: bool  # they are tokens, and not stand-ins for text
    salt: str | None
    model: str | None
    max_tokens: int | None
    streamed: bool
    single: bool  # of several prompts only the first is looked at, so hits cannot be predicted


class _Rendered(msgspec.Struct):
    token_ids: list[int]
    cache_namespace: str | None = None


def read_fields(body: bytes) -> Fields:
    """Each value stays as it was written. A body that is not a JSON object has no fields."""
    return parse(body, Fields) or {}


def parse(data: bytes | msgspec.Raw | None, kind: type[Value]) -> Value | None:
    try:
        return None if data is None else msgspec.json.decode(data, type=kind)
    except _UNREADABLE:
        return None


def estimate(path: str, fields: Fields, headers: Mapping[str, str]) -> Demand | None:
    """The demand as far as it can be told without a tokenizer. None if the request generates nothing."""
    if path.endswith(_COUNTING_ROUTES) or not any(name in fields for name in _PROMPT_FIELDS):
        return None
    prompt, single = _first_prompt(fields)
    limits = (parse(fields.get(name), int) for name in ("max_completion_tokens", "max_tokens", "max_output_tokens"))
    caller = [headers.get("authorization"), headers.get("x-api-key"), parse(fields.get("cache_salt"), str)]
    return Demand(
        ids=prompt if isinstance(prompt, list) else ids_from_text(prompt),
        exact=isinstance(prompt, list),
        salt=blake3(ascii(caller).encode()).hexdigest(),  # tenants share no pages, so they share no history
        model=parse(fields.get("model"), str),
        max_tokens=next((limit for limit in limits if limit is not None), None),
        streamed=bool(parse(fields.get("stream"), bool)),
        single=single,
    )


def salted_as_vllm(demand: Demand, fields: Fields) -> Demand:
    return replace(demand, salt=parse(fields.get("cache_salt"), str))


def with_rendering(demand: Demand, answer: bytes, from_kvell: bool) -> Demand | None:
    """The demand with the tokens that a /render route gave, if it gave any."""
    shape: Any = _Rendered | list[_Rendered]
    if not (rendered := parse(answer, shape)):
        return None
    first = rendered[0] if isinstance(rendered, list) else rendered
    return replace(demand, ids=first.token_ids, exact=True, salt=first.cache_namespace if from_kvell else demand.salt)


def _first_prompt(fields: Fields) -> tuple[list[int] | str | bytes, bool]:
    shapes: Any = str | list[int | str | list[int]]
    match prompt := parse(fields.get("prompt"), shapes):
        case str():
            return prompt, True
        case [str() | list() as first, *others]:
            return first, not others
        case list():
            return [token for token in prompt if isinstance(token, int)], True
    # In the order in which templates write them. A later turn then begins with the text of the one before.
    names = ("tools", "instructions", "system", "messages", "input")
    return b"".join(bytes(fields[name]) for name in names if name in fields), True
