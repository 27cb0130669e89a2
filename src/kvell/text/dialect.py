"""What a chat template can express, and the rendering of conversations that hold more than that."""

from __future__ import annotations

import json
import re
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from kvell.errors import RequestError
from kvell.text import history
from kvell.text.calls import GLM, HERMES, MISTRAL_THINK, RESPONSE, THINK, format_of
from kvell.text.messages import Message, normalise
from kvell.text.reply import Thinking
from kvell.text.template import ChatTemplate

Tools = Sequence[Mapping[str, Any]]
Options = Mapping[str, Any]
Repair = Callable[[list[Message]], list[Message]]

_TOOLS_PROMPT = """You can call these tools:
<tools>
%s
</tools>

To call a tool, answer in this form, once for each call:
<tool_call>
{"name": "the tool's name", "arguments": {"an argument's name": "its value"}}
</tool_call>
Its result will come in <tool_response> tags. If no tool is needed, answer in plain text."""

_REPAIR_SECONDS = 10  # of processor time, after which a failure is final
_PROBE = "kvell_probe"
_NO_PARAMETERS = {"type": "object", "properties": {}}
_USER = {"role": "user", "content": "Hello"}
_PLACE = f"kvell{secrets.token_hex(8)}x"  # no client can write it, and no prompt keeps it


class Dialect:
    """Learnt from the template's text, and by rendering sample conversations to see what reaches the prompt.

    Only a `RequestError` is the template's own answer. Any other error passes, so that nothing is learnt from it.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        source = template.source(for_tools=True)
        tools, other_tools = _tools(_PROBE), _tools("other")
        system = {"role": "system", "content": _PROBE}
        found = format_of(source)
        self._shows_tools = self._shows([_USER], tools)
        self.native = found is not None and (self._shows_tools or found is GLM)  # the template has a form for calls
        self.calls = found if found and self.native else HERMES
        self._shows_calls = self.native and self._shows([_USER, *_round([_PROBE])], other_tools)
        self._shows_two_calls = self._shows([_USER, *_round(["other", _PROBE])], other_tools)
        self._shows_text_with_calls = self._shows([_USER, *_round(["other"], text=_PROBE)], other_tools)
        self._shows_results = self.native and self._shows([_USER, *_round(["other"], result=_PROBE)], other_tools)
        self._shows_system = self._shows([system, _USER])
        self._shows_system_with_results = self._shows([system, _USER, *_round(["other"])], other_tools)
        exchange, other_system = [_USER, {"role": "assistant", "content": "Hi"}], {**system, "content": "Other"}
        self._shows_later_system = self._shows([*exchange, system, _USER]) and (
            self._shows([system, *exchange, other_system, _USER])  # some templates keep only the last
        )
        self.gap = self._gap()  # the space that the template itself puts before an answer
        blocks = [block for block in (THINK, MISTRAL_THINK) if any(marker in source for marker in block)]
        self._thinks, self.reasoning = bool(blocks), blocks[0] if blocks else THINK
        self.wrapper = RESPONSE if all(marker in source for marker in RESPONSE) else None

    def render(self, messages: Sequence[Mapping[str, Any]], *, tools: Tools | None = None, **options: Any) -> str:
        """As `ChatTemplate.render`, but any order of turns is taken, and all their texts reach the prompt.

        The probes tell only of common cases. So repairs are tried, the mildest first, until one loses nothing.
        """
        conversation = [self._with_reasoning(message) for message in normalise(messages, keep_developer_role=True)]
        if "enable_thinking" in options:
            options.setdefault("thinking", options["enable_thinking"])  # its name in Granite's and DeepSeek's
        deadline = time.thread_time() + _REPAIR_SECONDS
        lossy: list[tuple[int, str]] = []
        errors: list[RequestError] = []
        repairs = self._repairs(open_ended=bool(options.get("continue_final_message")))
        while repairs:
            try:
                prompt = self._rendered(conversation, tools, repairs[0], options)
            except RequestError as error:
                if time.thread_time() > deadline:  # the template has met its limit, and would again
                    raise
                errors.append(error)
                if len(errors) == 1 and tools and (simpler := self._simpler(tools, options)):
                    tools = simpler
                    continue
            else:
                if not (lost := self._lost(conversation, bool(tools), repairs[0], options)):
                    return prompt
                lossy.append((lost, prompt))
            del repairs[0]
        if not lossy:
            raise errors[0]
        return min(lossy, key=lambda result: result[0])[1]

    def thinking(self, prompt: str) -> Thinking:
        """Whether the reply to `prompt` can begin with reasoning."""
        end = prompt.rstrip()
        if not self._thinks or end.endswith(self.reasoning.closer):
            return "never"
        return "begun" if end.endswith(self.reasoning.opener) else "maybe"

    def _probe(self, messages: list[Message], tools: Tools | None = None, options: Options | None = None) -> str:
        try:
            return self._template.render(messages, tools=tools, **options or {})
        except RequestError:
            return ""

    def _shows(self, messages: list[Message], tools: Tools | None = None) -> bool:
        return _PROBE in self._probe(messages, tools)

    def _gap(self) -> str:
        before = self._probe([_USER, {"role": "assistant", "content": _PROBE}, _USER]).partition(_PROBE)[0]
        gap = before.removeprefix(self._probe([_USER]))
        return gap if gap.isspace() else ""

    def _with_reasoning(self, message: Message) -> Message:
        if "reasoning" in message:
            message.setdefault("reasoning_content", message["reasoning"])
        if self.reasoning is MISTRAL_THINK and (thoughts := message.pop("reasoning_content", None)):
            # Mistral's templates read no such field.
            message["content"] = f"{MISTRAL_THINK.opener}{thoughts}{MISTRAL_THINK.closer}{message['content']}"
        return message

    def _repairs(self, *, open_ended: bool) -> list[Repair]:
        def ordered(conversation: list[Message], keep_system: bool = True, as_text: bool = False) -> list[Message]:
            if as_text or not (self._shows_results or self.calls is GLM):
                turns = (history.calls_as_text(message, self.calls) for message in conversation)
                conversation = list(history.results_as_user_turns(turns))
            return history.in_order(conversation, self.calls, keep_system=keep_system, open_ended=open_ended)

        transcript = partial(history.as_transcript, form=self.calls, open_ended=open_ended)
        return [list, ordered, partial(ordered, keep_system=False), partial(ordered, as_text=True), transcript]

    def _rendered(self, conversation: list[Message], tools: Tools | None, repair: Repair, options: Options) -> str:
        if tools and not self.native:
            listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            conversation, tools = history.with_instruction(conversation, _TOOLS_PROMPT % listed), None
        conversation = self._with_calls(repair(conversation))
        if tools and not self._shows_tools:  # the first GLM-4 templates look for them in a message
            conversation = [{"role": "system", "content": "", "tools": tools}, *conversation]
        shows_first = self._shows_system_with_results if conversation[-1]["role"] == "tool" else self._shows_system
        conversation = history.system_in_user_turns(
            conversation, keep_first=shows_first, keep_later=self._shows_later_system
        )
        if self._shows_text_with_calls:
            return self._template.render(conversation, tools=tools, **options)
        return self._with_text_before_calls(conversation, tools, options)

    def _with_calls(self, conversation: list[Message]) -> list[Message]:
        if self.calls is GLM:
            return [rewritten for message in conversation for rewritten in history.for_glm(message)]
        if self.calls.name == "mistral":
            conversation = [history.with_short_ids(message) for message in conversation]
        if not self._shows_calls:
            conversation = [history.calls_as_text(message, self.calls) for message in conversation]
        elif not self._shows_two_calls:
            conversation = history.one_call_a_turn(conversation)
        return conversation if self._shows_results else list(history.results_as_user_turns(conversation))

    def _with_text_before_calls(self, conversation: list[Message], tools: Tools | None, options: Options) -> str:
        """Puts the text in afterwards, at a mark in the first call's name: a turn of its own would break the order."""
        marked = list(conversation)
        for number, message in enumerate(conversation):
            if "tool_calls" in message and message["content"].strip():
                first, *rest = message["tool_calls"]
                name, arguments = first["function"].get("name"), first["function"]["arguments"]
                function = {"name": f"{_PLACE}{number}x{name}", "arguments": arguments}
                marked[number] = {**message, "content": "", "tool_calls": [{**first, "function": function}, *rest]}
        prompt = self._template.render(marked, tools=tools, **options)
        lead = self.calls.start + self.calls.head.partition("%s")[0]
        separator = "" if self.calls.name == "mistral" else "\n"
        return re.sub(
            rf"({re.escape(lead)})?{_PLACE}(\d+)x",
            lambda found: f"{conversation[int(found[2])]['content']}{separator}{lead}" if found[1] is not None else "",
            prompt,
        )

    def _lost(self, conversation: list[Message], with_tools: bool, repair: Repair, options: Options) -> int:
        """How many texts do not arrive. Templates trim and escape them, so numbered stand-ins are rendered instead."""
        marks: list[str] = []

        def mark() -> str:
            marks.append(f"{_PROBE}{len(marks)}x")
            return marks[-1]

        stand_ins = [_stand_in(message, mark) for message in conversation]
        with suppress(RequestError):  # the real texts were taken, and nothing more can be told
            prompt = self._rendered(stand_ins, _tools(mark()) if with_tools else None, repair, options)
            return len(set(marks).difference(re.findall(rf"{_PROBE}\d+x", prompt)))
        return 0

    def _simpler(self, tools: Tools, options: Options) -> Tools | None:
        """Other definitions, if it is these that the template fails on."""
        options = {**options, "continue_final_message": False}
        if not self.native or self._probe([_USER], tools, options):
            return None
        complete = [_completed(tool["function"]) for tool in tools]
        flattened = [_flattened(tool["function"]) for tool in tools]
        return complete if self._probe([_USER], complete, options) else flattened


def _tools(name: str) -> Tools:
    return [_completed({"name": name})]


def _completed(function: Mapping[str, Any]) -> Mapping[str, Any]:
    """With the fields that are optional in the APIs, and not in some templates."""
    parameters = {**_NO_PARAMETERS, **function.get("parameters", {})}
    described = {"name": function["name"], "description": "", **function}
    return {"type": "function", "function": {**described, "parameters": parameters}}


def _flattened(function: Mapping[str, Any]) -> Mapping[str, Any]:
    """With its schema as text, for a template that walks through schemas and knows only some."""
    schema = json.dumps(function.get("parameters", {}), ensure_ascii=False)
    description = f"{function.get('description', '')}\n\nIts arguments follow this JSON schema: {schema}"
    return _completed({"name": function["name"], "description": description.lstrip()})


def _round(names: list[str], *, text: str = "", result: str = "") -> list[Message]:
    calls = [{"id": "123456789", "type": "function", "function": {"name": name, "arguments": {}}} for name in names]
    results = [{"role": "tool", "tool_call_id": "123456789", "content": result} for _ in names]
    return [{"role": "assistant", "content": text, "tool_calls": calls}, *results]


def _stand_in(message: Message, mark: Callable[[], str]) -> Message:
    def call(given: Message) -> Message:
        arguments = given["function"]["arguments"]
        if arguments and not isinstance(arguments, dict):  # an object goes wherever its call does
            arguments = mark() if isinstance(arguments, str) else [mark()]
        return {**given, "function": {**given["function"], "name": mark(), "arguments": arguments}}

    calls = {"tool_calls": [call(given) for given in message["tool_calls"]]} if "tool_calls" in message else {}
    return {**message, "content": mark() if message["content"].strip() else message["content"], **calls}
