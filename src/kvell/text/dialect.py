"""What a chat template can express, and the rewriting of conversations that hold more than that."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from hashlib import sha256
from itertools import groupby
from typing import Any

from kvell.errors import RequestError
from kvell.text.calls import GLM, HERMES, THINK, arguments_text, format_of
from kvell.text.messages import Message, normalise
from kvell.text.reply import Thinking
from kvell.text.template import ChatTemplate

Tools = Sequence[Mapping[str, Any]]

_TOOLS_PROMPT = """You can call these tools:
<tools>
%s
</tools>

To call a tool, answer in this form, once for each call:
<tool_call>
{"name": "the tool's name", "arguments": {"an argument's name": "its value"}}
</tool_call>
Its result will come in <tool_response> tags. If no tool is needed, answer in plain text."""
_RESULT = "<tool_response>\n%s\n</tool_response>"

_PROBE = "kvell_probe"
_PROBE_TOOL = {"name": _PROBE, "description": "", "parameters": {"type": "object", "properties": {}}}
_USER = {"role": "user", "content": "Hello"}


class Dialect:
    """Learnt from the template's text, and by rendering sample conversations to see what reaches the prompt."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        source = template.source(for_tools=True)
        tools = [{"type": "function", "function": _PROBE_TOOL}]
        other_tools = [{"type": "function", "function": {**_PROBE_TOOL, "name": "other"}}]
        system = {"role": "system", "content": _PROBE}
        found = format_of(source)
        self._shows_tools = self._shows([_USER], tools)
        self._native = found is not None and (self._shows_tools or found is GLM)
        self.calls = found if found and self._native else HERMES
        self._shows_calls = self._native and self._shows([_USER, *_round([_PROBE], "")], other_tools)
        self._shows_two_calls = self._shows([_USER, *_round(["other", _PROBE], "")], other_tools)
        self._shows_results = self._native and self._shows([_USER, *_round(["other"], _PROBE)], other_tools)
        self._shows_system = self._shows([system, _USER])
        self._shows_system_with_results = self._shows([system, _USER, *_round(["other"], "")], other_tools)
        exchange, other_system = [_USER, {"role": "assistant", "content": "Hi"}], {**system, "content": "Other"}
        self._shows_later_system = self._shows([*exchange, system, _USER]) and (
            self._shows([system, *exchange, other_system, _USER])  # some templates keep only the last
        )
        self._thinks = any(marker in source for marker in THINK)

    def render(self, messages: Sequence[Mapping[str, Any]], *, tools: Tools | None = None, **options: Any) -> str:
        """As `ChatTemplate.render`, but tools, calls, results and system messages always reach the prompt."""
        conversation = normalise(messages, keep_developer_role=True)
        for message in conversation:
            if "reasoning" in message:
                message.setdefault("reasoning_content", message["reasoning"])
        conversation = self._with_calls(conversation)
        if tools and not self._native:
            listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            conversation, tools = _with_instruction(conversation, _TOOLS_PROMPT % listed), None
        elif tools and not self._shows_tools:  # the first GLM-4 templates look for them in a message
            conversation.insert(0, {"role": "system", "content": "", "tools": tools})
        return self._template.render(self._with_system(conversation), tools=tools, **options)

    def thinking(self, prompt: str) -> Thinking:
        """Whether the reply to `prompt` can begin with reasoning."""
        end = prompt.rstrip()
        if not self._thinks or end.endswith(THINK.closer):
            return "never"
        return "begun" if end.endswith(THINK.opener) else "maybe"

    def _shows(self, messages: Sequence[Mapping[str, Any]], tools: Tools | None = None) -> bool:
        try:
            return _PROBE in self._template.render(messages, tools=tools)
        except RequestError:
            return False

    def _with_calls(self, conversation: list[Message]) -> list[Message]:
        if self.calls is GLM:
            return [rewritten for message in conversation for rewritten in _for_glm(message)]
        if self.calls.name == "mistral":
            conversation = [_with_short_ids(message) for message in conversation]
        if self._shows_calls and not self._shows_two_calls:
            conversation = _one_call_a_turn(conversation)
        for message in conversation:
            if "tool_calls" in message and not self._shows_calls:
                calls = self.calls.write([call["function"] for call in message.pop("tool_calls")])
                message["content"] = _joined(message["content"], calls, "\n")
        return conversation if self._shows_results else list(_results_as_user_turns(conversation))

    def _with_system(self, conversation: list[Message]) -> list[Message]:
        """Moves system text that the template would lose or refuse into the next user turn."""
        result: list[Message] = []
        moved: list[str] = []
        shows_first = self._shows_system_with_results if conversation[-1]["role"] == "tool" else self._shows_system
        for message in conversation:
            shown = self._shows_later_system if result else shows_first
            if message["role"] not in ("system", "developer") or shown or "tools" in message:
                if moved and message["role"] == "user":
                    message["content"], moved = "\n\n".join([*moved, message["content"]]), []
                result.append(message)
            else:
                moved.append(message["content"])
        if moved and result and result[-1]["role"] == "user":
            result[-1]["content"] = "\n\n".join([result[-1]["content"], *moved])
        elif moved:
            result.append({"role": "user", "content": "\n\n".join(moved)})
        return result


def _round(names: list[str], result: str) -> list[Message]:
    calls = [{"id": "123456789", "type": "function", "function": {"name": name, "arguments": {}}} for name in names]
    results = [{"role": "tool", "tool_call_id": "123456789", "content": result} for _ in names]
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *results]


def _joined(first: str, second: str, separator: str) -> str:
    return first + separator + second if first else second


def _with_instruction(conversation: list[Message], text: str) -> list[Message]:
    first, *rest = conversation
    if first["role"] in ("system", "developer"):
        return [{**first, "content": _joined(first["content"], text, "\n\n")}, *rest]
    return [{"role": "system", "content": text}, *conversation]


def _results_as_user_turns(conversation: list[Message]) -> Iterator[Message]:
    """Results and the user turns beside them become one turn, because many templates want roles to alternate."""
    for from_user, group in groupby(conversation, key=lambda message: message["role"] in ("user", "tool")):
        run = list(group)
        if from_user and any(message["role"] == "tool" for message in run):
            texts = (_RESULT % turn["content"] if turn["role"] == "tool" else turn["content"] for turn in run)
            yield {"role": "user", "content": "\n".join(texts)}
        else:
            yield from run


def _for_glm(message: Message) -> Iterator[Message]:
    """A call is a turn whose `metadata` is the tool's name, and a result is an observation."""
    calls = message.pop("tool_calls", ())
    if message["content"] or not calls:
        yield {**message, "role": "observation"} if message["role"] == "tool" else message
    for function in (call["function"] for call in calls):
        yield {"role": "assistant", "metadata": function.get("name"), "content": arguments_text(function)}


def _with_short_ids(message: Message) -> Message:
    """Mistral's templates refuse any id but one of nine letters and digits."""

    def short(given: object) -> str:
        text = str(given)
        return text if re.fullmatch(r"[A-Za-z0-9]{9}", text) else sha256(ascii(text).encode()).hexdigest()[:9]

    for call in message.get("tool_calls", ()):
        call["id"] = short(call.get("id"))
    return {**message, "tool_call_id": short(message.get("tool_call_id"))} if message["role"] == "tool" else message


def _one_call_a_turn(conversation: list[Message]) -> list[Message]:
    """Turns parallel calls into a turn each, which stands just before its result."""
    result: list[Message] = []
    waiting: dict[str, Message] = {}
    for message in conversation:
        if message["role"] != "tool":
            result += waiting.values()
            waiting = {}
        elif turn := waiting.pop(str(message.get("tool_call_id")), None):
            result.append(turn)
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            result.append(message)
            continue
        for number, call in enumerate(calls):
            key = f"{number} {call.get('id')}" if str(call.get("id")) in waiting else str(call.get("id"))
            waiting[key] = {**message, "content": "" if number else message["content"], "tool_calls": [call]}
    return [*result, *waiting.values()]
