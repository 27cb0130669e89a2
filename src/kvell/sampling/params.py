"""What a caller may ask of one generation, with the limits that hold for every model."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from kvell.errors import RequestError

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024  # characters
MAX_SALT_LENGTH = 1024  # characters
MAX_CONSTRAINT_LENGTH = 1 << 20  # bytes, as JSON


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Settings of one request. A sampling field left at None takes its value from the model's generation_config.json.

    Raises `RequestError` if a value is out of range.
    """

    n: int = 1
    max_tokens: int | None = None  # None: until the context is full
    min_tokens: int = 0
    temperature: float | None = None  # 0 is greedy
    top_p: float | None = None
    top_k: int | None = None  # 0 or -1: off
    min_p: float | None = None
    repetition_penalty: float | None = None  # counts prompt and output
    presence_penalty: float = 0.0  # this and the next count the output only
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None  # report each output token's logprob, and this many likeliest tokens
    prompt_logprobs: int | None = None  # the same for the prompt's tokens
    cache_salt: str | None = None  # only requests with equal salts share cached pages
    # One of {"json": schema}, {"json_object": True}, {"regex": text}, {"choice": [texts]}, {"grammar": Lark text}.
    structured_outputs: Mapping[str, Any] | None = None
    priority: int = 0  # lower goes first, among one tenant's requests
    slo_ttft_ms: float | None = None  # target for the first token; None: the engine's
    slo_tbt_ms: float | None = None  # target for the longest pause between tokens; None: the engine's

    def __post_init__(self) -> None:
        _check_integer("n", self.n, 1, MAX_CHOICES)
        _check_integer("min_tokens", self.min_tokens, 0)
        _check_integer("priority", self.priority, -(2**63), 2**63 - 1)
        _check_number("presence_penalty", self.presence_penalty, -2, 2)
        _check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        for name, check, low, high in _OPTIONAL_RANGES:
            if (value := getattr(self, name)) is not None:
                check(name, value, low, high)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            message = f"min_tokens ({self.min_tokens}) must not exceed max_tokens ({self.max_tokens})."
            raise RequestError(message, "min_tokens")
        salt = self.cache_salt
        if salt is not None and not (isinstance(salt, str) and len(salt) <= MAX_SALT_LENGTH):
            raise RequestError(f"cache_salt must be a string of at most {MAX_SALT_LENGTH} characters.", "cache_salt")
        # Copies, so that a caller who reuses a list cannot change a running request.
        object.__setattr__(self, "stop", _stop_strings(self.stop))
        object.__setattr__(self, "stop_token_ids", tuple(self.stop_token_ids or ()))
        object.__setattr__(self, "logit_bias", dict(self.logit_bias or {}))
        if self.structured_outputs is not None:
            object.__setattr__(self, "structured_outputs", _constraint(self.structured_outputs))
            if self.min_tokens:
                raise RequestError(
                    "min_tokens cannot be used with a constraint, which may have to end sooner.", "min_tokens"
                )
        for token in self.stop_token_ids:
            _check_integer("stop_token_ids", token, 0)
        for token, bias in self.logit_bias.items():
            if not isinstance(token, Integral):
                raise RequestError(f"logit_bias keys must be integer token ids, not {token!r:.40}.", "logit_bias")
            _check_number("logit_bias", bias, -100, 100)


def _constraint(given: object) -> dict[str, Any]:
    """A deep copy with just the one kind that is set, and a schema parsed."""
    name = "structured_outputs"
    kinds = (
        {kind: value for kind, value in given.items() if value is not None and value is not False}
        if isinstance(given, Mapping)
        else {}
    )
    try:
        if isinstance(kinds.get("json"), str):
            kinds["json"] = json.loads(kinds["json"])
        text = json.dumps(kinds, allow_nan=False, ensure_ascii=False)
        if len(text.encode()) > MAX_CONSTRAINT_LENGTH:
            raise ValueError(f"it is longer than {MAX_CONSTRAINT_LENGTH} bytes")
        copy: dict[str, Any] = json.loads(text)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{name} is not usable JSON: {error!s:.200}.", name) from None
    match list(copy.items()):
        case [("json", dict()) | ("json_object", True) | ("regex" | "grammar", str())]:
            return copy
        case [("choice", [_, *_] as texts)] if all(isinstance(text, str) for text in texts):
            return copy
    message = "must set one of json (a schema), json_object (true), regex, grammar, or choice (a list of strings)"
    raise RequestError(f"{name} {message}.", name)


def _stop_strings(stop: Sequence[str] | None) -> tuple[str, ...]:
    strings = (stop,) if isinstance(stop, str) else tuple(stop or ())
    if len(strings) > MAX_STOP_STRINGS:
        raise RequestError(f"stop has {len(strings)} strings; the limit is {MAX_STOP_STRINGS}.", "stop")
    if not all(isinstance(string, str) and len(string) <= MAX_STOP_LENGTH for string in strings):
        raise RequestError(f"stop must hold strings of at most {MAX_STOP_LENGTH} characters.", "stop")
    return tuple(filter(None, strings))  # clients send "" to mean "none"


def _check_number(name: str, value: float, low: float, high: float = math.inf, kind: type = Real) -> None:
    if isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high:
        noun = "an integer" if kind is Integral else "a number"
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise RequestError(f"{name} must be {noun} {bounds}, not {value!r:.40}.", name)


def _check_integer(name: str, value: float, low: float, high: float = math.inf) -> None:
    _check_number(name, value, low, high, Integral)


_OPTIONAL_RANGES = (
    ("max_tokens", _check_integer, 0, math.inf),
    ("temperature", _check_number, 0, 100),
    ("top_p", _check_number, 0, 1),
    ("top_k", _check_integer, -1, math.inf),
    ("min_p", _check_number, 0, 1),
    ("repetition_penalty", _check_number, 0.01, 100),
    ("slo_ttft_ms", _check_number, 0.001, math.inf),
    ("slo_tbt_ms", _check_number, 0.001, math.inf),
    ("seed", _check_integer, -(2**63), 2**64 - 1),
    ("logprobs", _check_integer, 0, MAX_LOGPROBS),
    ("prompt_logprobs", _check_integer, 0, MAX_LOGPROBS),
)
