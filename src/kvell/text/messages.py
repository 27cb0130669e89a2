"""Chat messages as clients send them, brought to the one shape that templates expect."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic_core import from_json

from kvell.effort import checkpoint
from kvell.errors import RequestError

Message = dict[str, Any]

logger = logging.getLogger("kvell")

_TEXT_FIELD_OF_PART = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_MEDIA = {  # by a word of the part's type
    "image": "image",
    "screenshot": "image",
    "audio": "audio",
    "video": "video",
    "file": "document",
    "document": "document",
    "upload": "document",
}
_OPAQUE = re.compile(r"encrypted_.*|.*cache_(control|breakpoint)")
# Only an entry's own fields. Further in, these names are a tool's data.
_BOOKKEEPING = re.compile(r"type|id|.*_id|signature|fingerprint|caller|agent")
_ENCODED = re.compile(r"(data:[^,]{0,100},)?[\w+/=-]{256}")  # how base64 begins
_MOST_WARNINGS = 64
_warned: set[str] = set()


def normalise(messages: Sequence[Mapping[str, Any]], *, keep_developer_role: bool) -> list[Message]:
    """Copies in which content is a string, tool-call arguments are objects, and no field is null."""
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages must be a list of at least one message.", "messages")
    result = [_message(message, f"messages[{number}]") for number, message in enumerate(messages)]
    _link_old_calls(result)
    for message in result:
        if message["role"] == "developer" and not keep_developer_role:
            message["role"] = "system"
    return result


def result_parts(result: object) -> object:
    """A tool's result as a list of parts, or text. Clients also send what the tool returned, in place of its JSON."""
    if result is None or isinstance(result, str):
        return result
    items = result if isinstance(result, list | tuple) else [result]
    if all(map(_is_part, items)):
        return items
    return json.dumps(_readable(result, outermost=False), ensure_ascii=False, default=str)


def part_note(part: Mapping[str, Any]) -> str:
    """What the model is told of a part that is not text. The same part always gives the same note, for the cache."""
    kind = str(part.get("type"))
    if not (medium := next((_MEDIA[word] for word in kind[:100].split("_") if word in _MEDIA), None)):
        return note(part)
    warn_once(f"A request has {medium} content, which the model cannot read; a note takes its place in the prompt")
    inner = part.get("file")
    name = part.get("title") or part.get("name") or (inner if isinstance(inner, Mapping) else part).get("filename")
    named = f" {name:.200}" if isinstance(name, str) else ""
    return f"[{medium}{named} omitted: this model reads only text]"


def note(entry: Mapping[str, Any]) -> str:
    """All that a model can read of an entry that templates have no form for, such as a hosted tool's call."""
    kind, rest = f"{entry.get('type')!s:.100}", _readable(entry)
    warn_once(f"A request's history has an entry of type {kind!r}, which reaches the prompt as a note")
    return f"[{kind}: {json.dumps(rest, ensure_ascii=False, default=str)}]" if rest else f"[{kind}]"


def warn_once(text: str) -> None:
    """Agents send their history again with every turn, and a client can make up any number of types."""
    if text not in _warned and len(_warned) < _MOST_WARNINGS:
        _warned.add(text)
        logger.warning("%s. This is logged once.", text)


def _readable(value: Any, outermost: bool = True) -> Any:
    checkpoint()
    if isinstance(value, Mapping):
        kept = (
            (name, inner)
            for name, inner in value.items()
            if not _OPAQUE.fullmatch(str(name))
            and not (outermost and (inner is None or _BOOKKEEPING.fullmatch(str(name))))
        )
        return {str(name): _readable(inner, outermost=False) for name, inner in kept}
    if isinstance(value, list | tuple):
        return [_readable(inner, outermost=False) for inner in value]
    return "(omitted)" if isinstance(value, str) and _ENCODED.match(value) else value


def _link_old_calls(messages: list[Message]) -> None:
    """Rewrites OpenAI's earlier `function_call` and role `function`, which have no ids, as a tool's call and result."""
    latest = "call_0"
    for number, message in enumerate(messages):
        if isinstance(function := message.pop("function_call", None), Mapping) and "tool_calls" not in message:
            latest = f"call_{number}"
            message["tool_calls"] = [_tool_call({"id": latest, "type": "function", "function": function}, "")]
        elif message["role"] == "function":
            message |= {"role": "tool", "tool_call_id": latest}


def _message(given: object, where: str) -> Message:
    checkpoint()
    if not isinstance(given, Mapping):
        raise _invalid(where, "must be an object with a role and content")
    # Templates ask whether a field is present, so a null would be printed as "None".
    message = {name: value for name, value in given.items() if value is not None}
    if not isinstance(role := message.get("role"), str) or not role:
        raise _invalid(f"{where}.role", "must be a string such as system, user, assistant or tool")
    if "content" not in given and role != "assistant":
        raise _invalid(f"{where}.content", "is required")
    if "content" not in message:  # an answer that was a refusal, or spoken
        message["content"] = message.get("refusal") or ([{"type": "audio"}] if "audio" in message else "")
    content = result_parts(message["content"]) if role in ("tool", "function") else message["content"]
    message["content"] = _content(content, f"{where}.content")
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise _invalid(f"{where}.tool_calls", "must be a list")
        message["tool_calls"] = [_tool_call(call, f"{where}.tool_calls[{number}]") for number, call in enumerate(calls)]
    return message


def _content(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise _invalid(where, "must be a string or a list of parts")
    return "\n".join(_part_text(part, f"{where}[{number}]") for number, part in enumerate(content))


def _part_text(part: object, where: str) -> str:
    checkpoint()
    if isinstance(part, str):
        return part
    if not isinstance(part, Mapping):
        raise _invalid(where, 'must be an object such as {"type": "text", "text": "Hello"}')
    kind = _part_type(part)
    if kind not in _TEXT_FIELD_OF_PART:
        return part_note({**part, "type": kind})
    field = _TEXT_FIELD_OF_PART[kind]
    if field not in part or not isinstance(text := part[field], str | None):
        raise _invalid(f"{where}.{field}", "must be a string")
    return text or ""


def _is_part(item: object) -> bool:
    checkpoint()
    if not isinstance(item, Mapping):
        return isinstance(item, str)
    if (kind := _part_type(item)) in _TEXT_FIELD_OF_PART:
        return isinstance(item.get(_TEXT_FIELD_OF_PART[kind], 0), str | None) and ("type" in item or len(item) == 1)
    return isinstance(item.get("type"), str) or kind.endswith(("image_url", "audio_url", "video_url"))


def _part_type(part: object) -> str:
    """vLLM lets it be left out."""
    if not isinstance(part, Mapping):
        return ""
    return str(part.get("type") or ("text" if "text" in part else next(iter(part), "text")))


def _tool_call(call: object, where: str) -> dict[str, Any]:
    if isinstance(call, Mapping) and isinstance(custom := call.get("custom"), Mapping):
        # As the model wrote it: a custom tool is offered as a function of one argument.
        function: Any = {"name": custom.get("name") or "", "arguments": {"input": custom.get("input") or ""}}
        return {"id": call.get("id"), "type": "function", "function": function}
    if not isinstance(call, Mapping) or not isinstance(function := call.get("function"), Mapping):
        raise _invalid(where, "must be an object with a function")
    name, arguments = function.get("name") or "", _arguments(function.get("arguments") or {})
    return {**call, "function": {**function, "name": name, "arguments": arguments}}


def _arguments(arguments: object) -> object:
    if not isinstance(arguments, str):
        return arguments
    try:
        return from_json(
            arguments.encode()
        )  # which refuses half a surrogate pair, and nesting that a template could not write
    except ValueError:
        return arguments  # a call that max_tokens cut short is still part of the conversation


def _invalid(where: str, problem: str) -> RequestError:
    return RequestError(f"{where} {problem}.", where)
