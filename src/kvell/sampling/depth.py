"""Refuses schemas and grammars whose references go so deep that compiling them would overflow the stack."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar
from urllib.parse import unquote

MAX_DEPTH = 512  # references, each met while following the one before

_Node = TypeVar("_Node", bound=Hashable)
_LARK_TOKEN = re.compile(
    r"""(?:\#|//)[^\n]* | "(?:[^"\\\n]|\\.)*+"?\w* | /(?:[^/\\]|\\.)*+/?\w* | <[^<>\s]*>
    | (?P<json>%json\s*) | (?P<open>\{) | (?P<close>\})
    | ^[ \t]*[?!]?(?P<rule>[\w-]++)(?:\[[^\n\]]*+\]|\.\d+|::_)*+[ \t]*: | (?P<name>[\w-]+)""",
    re.VERBOSE | re.MULTILINE,
)


def check_schema(schema: Any) -> None:
    """Raises `ValueError`."""
    _check(["#"], lambda pointer: _references(_resolve(schema, pointer)), "$ref")


def check_grammar(lark: str) -> None:
    """Raises `ValueError`. Faults of syntax are left to the compiler."""
    uses: dict[tuple[int, str], list[tuple[int, str]]] = {}  # a nested grammar has names of its own, in a scope
    scopes: list[tuple[int, list[tuple[int, str]]]] = [(0, [])]  # each with the uses of its current rule
    position = 0
    while found := _LARK_TOKEN.search(lark, position):
        position, (scope, used) = found.end(), scopes[-1]
        if found["json"]:
            try:
                schema, position = json.JSONDecoder().raw_decode(lark, position)
            except (ValueError, RecursionError):
                return
            check_schema(schema)
        elif found["open"]:
            used.append((position, "start"))
            scopes.append((position, []))
        elif found["close"] and len(scopes) > 1:
            scopes.pop()
        elif found["rule"]:
            scopes[-1] = scope, uses.setdefault((scope, found["rule"]), [])
        elif found["name"]:
            used.append((scope, found["name"]))
    _check(uses, lambda rule: uses.get(rule, ()), "rule")


def _check(roots: Iterable[_Node], successors: Callable[[_Node], Iterable[_Node]], noun: str) -> None:
    """Walks depth first, as a compiler does, so a cycle counts once."""
    heights: dict[_Node, int] = {}
    for root in roots:
        if root in heights:
            continue
        heights[root], path, tallest = 0, [(root, iter(successors(root)))], [0]
        while path:
            if (node := next(path[-1][1], None)) is None:
                height = heights[path.pop()[0]] = 1 + tallest.pop()
                if path:
                    tallest[-1] = max(tallest[-1], height)
            elif len(path) + heights.get(node, 1) > MAX_DEPTH + 1:
                raise ValueError(f"one {noun} leads to another more than {MAX_DEPTH} times in a row. Flatten it")
            elif node in heights:
                tallest[-1] = max(tallest[-1], heights[node])
            else:
                heights[node] = 0
                path.append((node, iter(successors(node))))
                tallest.append(0)


def _references(schema: Any) -> Iterator[str]:
    parts = [schema]
    while parts:
        part = parts.pop()
        if isinstance(part, list):
            parts += part
        elif isinstance(part, dict):
            if isinstance(target := part.get("$ref"), str):
                yield target
            parts += (value for key, value in part.items() if key not in ("$defs", "definitions"))


def _resolve(schema: Any, pointer: str) -> Any:
    if not re.match(r"#(/|$)", pointer):
        return None
    for step in unquote(pointer).split("/")[1:]:
        if isinstance(schema, list):
            schema = schema[int(step)] if step.isdecimal() and int(step) < len(schema) else None
        else:
            schema = schema.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(schema, dict) else None
    return schema
