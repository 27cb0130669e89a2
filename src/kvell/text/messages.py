"""Chat messages as clients send them, brought to the one shape that templates expect."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from kvell.errors import RequestError

Message = dict[str, Any]

_TEXT_FIELD_OF_PART = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


def normalise(messages: Sequence[Mapping[str, Any]], *, keep_developer_role: bool) -> list[Message]:
    """Copies in which content is a string, tool-call arguments are objects, and no field is null."""
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages must be a list of at least one message.", "messages")
    result = [_message(message, f"messages[{number}]") for number, message in enumerate(messages)]
    for message in result:
        if message["role"] == "developer" and not keep_developer_role:
            message["role"] = "system"
    return result


def _message(given: object, where: str) -> Message:
    if not isinstance(given, Mapping):
        raise _invalid(where, "must be an object with a role and content")
    # Templates ask whether a field is present, so a null would be printed as "None".
    message = {name: value for name, value in given.items() if value is not None}
    if not isinstance(role := message.get("role"), str) or not role:
        raise _invalid(f"{where}.role", "must be a string such as system, user, assistant or tool")
    if "content" not in given and role != "assistant":
        raise _invalid(f"{where}.content", "is required")
    message["content"] = _content(message.get("content", ""), f"{where}.content")
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise _invalid(f"{where}.tool_calls", "must be a list")
        message["tool_calls"] = [_tool_call(call, f"{where}.tool_calls[{number}]") for number, call in enumerate(calls)]
    return message


def _content(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise _invalid(where, "must be a string or a list of text parts")
    return "\n".join(_part_text(part, f"{where}[{number}]") for number, part in enumerate(content))


def _part_text(part: object, where: str) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, Mapping):
        raise _invalid(where, 'must be an object such as {"type": "text", "text": "Hello"}')
    kind = part.get("type") or "text"
    if not isinstance(kind, str) or kind not in _TEXT_FIELD_OF_PART:
        raise _invalid(where, f"has type {kind!r:.40}, but only text parts are supported")
    field = _TEXT_FIELD_OF_PART[kind]
    if not isinstance(text := part.get(field), str):
        raise _invalid(f"{where}.{field}", "must be a string")
    return text


def _tool_call(call: object, where: str) -> dict[str, Any]:
    if not isinstance(call, Mapping) or not isinstance(function := call.get("function"), Mapping):
        raise _invalid(where, "must be an object with a function")
    return {**call, "function": {**function, "arguments": _arguments(function.get("arguments") or {})}}


def _arguments(arguments: object) -> object:
    if not isinstance(arguments, str):
        return arguments
    try:
        return json.loads(arguments)
    except (ValueError, RecursionError):
        return arguments  # a call that max_tokens cut short is still part of the conversation


def _invalid(where: str, problem: str) -> RequestError:
    return RequestError(f"{where} {problem}.", where)
