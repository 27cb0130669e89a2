"""How each family of models writes tool calls. The parser, the grammar and replayed turns all follow this table."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

NAME_CHARACTERS = r"[\w.:/-]"


class Block(NamedTuple):
    """The markers around a part of a reply."""

    opener: str
    closer: str


THINK, MISTRAL_THINK = Block("<think>", "</think>"), Block("[THINK]", "[/THINK]")
RESPONSE = Block("<response>", "</response>")  # Granite 3.3 is told to put it around the answer to its thoughts
FENCES = (Block("```json", "```"), Block("```", "```"), Block("<tools>", "</tools>"))  # Qwen2.5-Coder's, around calls


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """Calls are written `start`, then for each `head`, its JSON arguments and `tail`, `between` them, then `end`."""

    name: str
    start: str = ""
    head: str = '{"name": "%s", "arguments": '
    tail: str = "}"
    between: str | None = None  # None: the model makes one call a turn
    end: str = ""
    openers: tuple[str, ...]  # the markers after which calls follow
    other_markers: tuple[str, ...] = ()
    # What models also write, and a grammar therefore allows:
    other_starts: tuple[str, ...] = ()
    id_after_name: str = ""
    id_after_arguments: str = ""

    @property
    def markers(self) -> tuple[str, ...]:
        """Text that may be a single token of the model."""
        return self.openers + self.other_markers

    @property
    def name_first(self) -> bool:
        """Whether the name stands before the JSON, not in it."""
        return self.head.startswith("%s")

    def opening(self, name: object) -> str:
        """What stands before a call's arguments."""
        return self.head % (name if self.name_first else json.dumps(str(name), ensure_ascii=False)[1:-1])

    def write(self, functions: Sequence[Mapping[str, Any]]) -> str:
        calls = (self.opening(each.get("name")) + arguments_text(each) + self.tail for each in functions)
        return self.start + (self.between or "; ").join(calls) + self.end


HERMES = CallFormat(
    name="hermes",
    start="<tool_call>\n",
    between="\n</tool_call>\n<tool_call>\n",
    end="\n</tool_call>",
    openers=("<tool_call>",),
    other_markers=("</tool_call>",),
)
LLAMA = CallFormat(
    name="llama", head='{"name": "%s", "parameters": ', openers=("<|python_tag|>",), other_starts=("<|python_tag|>",)
)
GRANITE = CallFormat(
    name="granite",
    start="<|tool_call|>[",
    between=", ",
    end="]",
    openers=("<|tool_call|>", "<tool_call>", "<function_call>"),  # Granite 3.1 writes all three
    other_starts=("<tool_call>[", "<function_call>["),
)
MISTRAL = CallFormat(
    name="mistral",
    start="[TOOL_CALLS][",
    between=", ",
    end="]",
    openers=("[TOOL_CALLS]",),
    id_after_arguments=', "id": "%s"',
)
MISTRAL_ARGS = CallFormat(
    name="mistral",
    start="[TOOL_CALLS]",
    head="%s[ARGS]",
    tail="",
    between="[TOOL_CALLS]",
    openers=("[TOOL_CALLS]",),
    other_markers=("[ARGS]", "[CALL_ID]"),
    id_after_name="[CALL_ID]%s",
)
GLM = CallFormat(name="glm", head="%s\n", tail="", between="<|assistant|>", openers=("<|assistant|>",))

# What gives a template away, in the order of trial. None: calls are written as XML, which is not read here.
_SIGNS: tuple[tuple[tuple[str, ...], CallFormat | None], ...] = (
    (("<function=",), None),
    (("<arg_key>",), None),
    (("<|tool_call|>",), GRANITE),
    (("<tool_call>",), HERMES),
    (("[TOOL_CALLS]", "[ARGS]"), MISTRAL_ARGS),
    (("[TOOL_CALLS] [",), replace(MISTRAL, start="[TOOL_CALLS] [")),
    (("[TOOL_CALLS]",), MISTRAL),
    (("<|start_header_id|>", "ipython"), LLAMA),
    (("[gMASK]", "metadata"), GLM),
)


def format_of(template_source: str) -> CallFormat | None:
    return next((found for signs, found in _SIGNS if all(sign in template_source for sign in signs)), None)


def arguments_text(function: Mapping[str, Any]) -> str:
    arguments = function["arguments"]
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
