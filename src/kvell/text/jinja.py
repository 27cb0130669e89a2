"""The dialect of Jinja that chat templates are written in."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from kvell.effort import checkpoint

MAX_SECONDS = 10  # of processor time, for one prompt
MAX_CHARACTERS = 2**26
_STEPS_PER_CHECK = 256

_step: ContextVar[Callable[[], None]] = ContextVar("step", default=lambda: None)


def render(template: Template, variables: Mapping[str, Any]) -> str:
    """Within limits, since many templates take quadratic time in the number of messages."""
    deadline, steps, characters, pieces = time.thread_time() + MAX_SECONDS, 0, 0, []

    def step() -> None:
        nonlocal steps
        steps += 1
        if not steps % _STEPS_PER_CHECK:
            checkpoint()
            if time.thread_time() > deadline:
                raise TemplateError(f"it took more than {MAX_SECONDS} s. Send fewer messages.")

    token = _step.set(step)
    try:
        for piece in template.generate(variables):
            pieces.append(piece)
            if (characters := characters + len(piece)) > MAX_CHARACTERS:
                raise TemplateError(f"it wrote more than {MAX_CHARACTERS} characters.")
    finally:
        _step.reset(token)
    return "".join(pieces)


def compile_template(source: str) -> Template:
    """A template comes with the model and is not trusted, so it runs in a sandbox."""
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
    environment.filters["tojson"] = _to_json
    functions = {"raise_exception": _raise, "strftime_now": _format_now, "namespace": _namespace}
    return environment.from_string(source, globals=functions)


class _OwnList(list[Any]):
    """A copy that only the template holds, and so may change. Kimi's keeps a queue of ids in one."""


def _namespace(*given: Any, **named: Any) -> Namespace:
    values = dict(*given, **named)
    return Namespace({name: _OwnList(value) if type(value) is list else value for name, value in values.items()})


class _Sandbox(ImmutableSandboxedEnvironment):
    """Counts a step for each look-up and call, of which every loop over messages is made."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        _step.get()()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        _step.get()()
        return super().getitem(obj, argument)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return (isinstance(obj, _OwnList) and attr in ("append", "pop")) or super().is_safe_attribute(obj, attr, value)

    def is_safe_callable(self, obj: Any) -> bool:
        _step.get()()
        return super().is_safe_callable(obj)


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training. In a prompt it stands for its body."""

    tags = {"generation"}  # noqa: RUF012 (declared by the base class)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
