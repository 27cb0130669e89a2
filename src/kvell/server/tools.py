"""A request's `tools` and `tool_choice`, checked."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from kvell.errors import RequestError
from kvell.server.schemas import TemplateFields
from kvell.server.wire import Json
from kvell.text.calls import NAME_CHARACTERS

_NAME = re.compile(f"{NAME_CHARACTERS}{{1,256}}")
_NO_PARAMETERS = {"type": "object", "properties": {}}


@dataclass(frozen=True)
class Toolbox:
    shown: list[Json]  # to the model, as chat templates expect them
    allowed: dict[str, Json]  # the functions that may be called, by name
    forced: bool = False  # the reply must be calls
    single: bool = False  # and exactly one


def toolbox(body: TemplateFields) -> Toolbox:
    tools = [_tool(tool, f"tools[{number}]") for number, tool in enumerate(body.tools or ())]
    functions: dict[str, Json] = {}
    for function in (tool["function"] for tool in tools):
        if functions.setdefault(function["name"], function) is not function:
            raise RequestError(f"tools has two functions named {function['name']!r}.", "tools")
    choice = body.tool_choice
    if choice == "none":
        return Toolbox([], {})
    if choice == "auto":
        return Toolbox(tools, functions)
    if choice == "required":
        if not tools:
            raise RequestError("tool_choice asks for a call, but tools is empty.", "tool_choice")
        return Toolbox(tools, functions, forced=True)
    kind = choice.get("type", "function") if isinstance(choice, dict) else None
    if kind == "function":
        return Toolbox(tools, _chosen([choice], functions), forced=True, single=True)
    if kind == "allowed_tools" and isinstance(subset := choice.get("allowed_tools", choice), dict):
        names, mode = subset.get("tools"), subset.get("mode", "auto")
        if names and isinstance(names, list) and mode in ("auto", "required"):
            allowed = _chosen(names, functions)
            shown = [tool for tool in tools if mode == "required" or tool["function"]["name"] in allowed]
            return Toolbox(shown, allowed, forced=mode == "required")
    message = "tool_choice must be 'auto', 'none', 'required', a function by name, or a list of allowed_tools."
    raise RequestError(message, "tool_choice")


def _tool(tool: Json, where: str) -> Json:
    if (kind := tool.get("type") or "function") != "function":
        raise RequestError(f"{where} has type {kind!r:.60}, but only functions are supported.", where)
    if not isinstance(given := tool.get("function"), dict):
        raise RequestError(f"{where} must have a function, as an object.", where)
    function = {name: value for name, value in given.items() if value is not None}
    if not isinstance(name := function.get("name"), str) or not _NAME.fullmatch(name):
        raise RequestError(f"{where} needs a name of 1 to 256 letters, digits and the signs _ - . : /", where)
    parameters = function.setdefault("parameters", _NO_PARAMETERS)
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise RequestError(f"{where} must give its parameters as a JSON schema of type 'object'.", where)
    if not isinstance(function.get("description", ""), str):
        raise RequestError(f"{where} must give its description as a string.", where)
    return {"type": "function", "function": function}


def _chosen(entries: list[Any], functions: dict[str, Json]) -> dict[str, Json]:
    chosen = {}
    for entry in entries:
        function = entry.get("function", entry) if isinstance(entry, dict) else None
        name = function.get("name") if isinstance(function, dict) else None
        if not isinstance(name, str) or name not in functions:
            raise RequestError(f"tool_choice names {name!r:.80}, which is not among the tools.", "tool_choice")
        chosen[name] = functions[name]
    return chosen
