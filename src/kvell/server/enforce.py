"""A request's constraints, compiled before it starts: once if all is well, else with what is not strict loosened."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from kvell.engine.core import Engine
from kvell.errors import RequestError
from kvell.sampling.params import SamplingParams
from kvell.server.constraints import Constraint, checked
from kvell.server.grammar import Detail, reply_grammar
from kvell.server.json_rules import with_layout
from kvell.server.json_schema import Rigour, repaired
from kvell.server.tools import Toolbox
from kvell.text.reply import Expected

Option = TypeVar("Option")


def constrained(engine: Engine, params: SamplingParams, answer: Constraint | None) -> SamplingParams:
    """`params` for an output that is nothing but the answer. Raises `RequestError`."""
    return _alone(engine, params, answer)[1] if answer else params


def constrained_reply(
    engine: Engine, params: SamplingParams, expected: Expected, box: Toolbox, answer: Constraint | None
) -> SamplingParams:
    """`params` for a chat's reply, in which reasoning or calls may stand before the answer or in its place."""
    # Without a marker that opens the calls, a grammar could not tell them from free text.
    guided = expected.calls and expected.calls.marked and (box.narrowed or box.binding)
    embedded = answer and (expected.calls or expected.gap or expected.thinking != "never")
    if not (box.forced or guided or embedded):
        return constrained(engine, params, answer)
    field = answer.field if answer and not box.allowed else "tools"

    def compiled(detail: Detail, box: Toolbox, answer: Constraint | None, field: str = field) -> SamplingParams:
        grammar = reply_grammar(expected, box, answer, engine.tokenizer.added_ids, detail)
        return checked(engine, params, Constraint(field, "grammar", grammar))

    if answer:
        with suppress(RequestError):
            return compiled(Detail.ALL, box, _enforceable(answer, _rigours(answer)[0]))
        answer = _alone(engine, params, answer)[0]  # so that its faults are told as its own
    try:
        return _first(list(Detail) if box.allowed else [Detail.ALL], lambda detail: compiled(detail, box, answer))[1]
    except RequestError as error:
        suspects = [(name, tool) for name, tool in box.allowed.items() if tool.binding]
        if error.param != "tools" or not suspects:
            raise
        while len(suspects) > 1:
            half = suspects[: len(suspects) // 2]
            try:
                compiled(Detail.KEYS, replace(box, allowed=dict(half), forced=False), None)
                suspects = suspects[len(half) :]
            except RequestError:
                suspects = half
        compiled(Detail.KEYS, replace(box, allowed=dict(suspects)), None, suspects[0][1].where)
        raise


def _alone(engine: Engine, params: SamplingParams, answer: Constraint) -> tuple[Constraint, SamplingParams]:
    rigour, result = _first(_rigours(answer), lambda rigour: checked(engine, params, _enforceable(answer, rigour)))
    return _enforceable(answer, rigour), result


def _first(options: Sequence[Option], compiled: Callable[[Option], SamplingParams]) -> tuple[Option, SamplingParams]:
    for option in options[:-1]:
        with suppress(RequestError):
            return option, compiled(option)
    return options[-1], compiled(options[-1])


def _rigours(answer: Constraint) -> list[Rigour]:
    return [Rigour.STRICT] if answer.strict or answer.kind != "json" else [Rigour.LENIENT, Rigour.SHAPES]


def _enforceable(answer: Constraint, rigour: Rigour) -> Constraint:
    if answer.kind != "json":
        return answer
    schema = repaired(answer.value, rigour, answer.field)
    if isinstance(options := answer.value.get("x-guidance"), dict):
        schema["x-guidance"] = options
    return answer._replace(value=with_layout(schema, lenient=rigour is not Rigour.STRICT))
