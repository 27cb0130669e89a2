"""How each family of models writes tool calls. The parser, the grammar and replayed turns all follow this table."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from kvell.text.channels import NAME_CHARACTERS as NAME_CHARACTERS
from kvell.text.channels import Channels
from kvell.text.notation import Notation, Pythonic, Quoted, Tagged


class Block(NamedTuple):
    """The markers around a part of a reply."""

    opener: str
    closer: str

    @property
    def markers(self) -> tuple[str, str]:
        """What may be a single token: a word can follow the opener's tag."""
        return "".join(self.opener.partition(">")[:2]), self.closer


THINK, MISTRAL_THINK = Block("<think>", "</think>"), Block("[THINK]", "[/THINK]")
GEMMA_THINK = Block("<|channel>thought", "<channel|>")
RESPONSE = Block("<response>", "</response>")  # Granite 3.3 is told to put it around the answer to its thoughts
FENCES = (Block("```json", "```"), Block("```", "```"), Block("<tools>", "</tools>"))  # Qwen2.5-Coder's, around calls


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """Calls are written `start`, then for each `head`, its arguments and `tail`, `between` them, then `end`."""

    name: str
    title: str  # for people
    start: str = ""
    head: str = '{"name": "%s", "arguments": '
    notation: Notation | None = None  # of the arguments; None: JSON
    tail: str = "}"
    between: str | None = None  # None: the model makes one call a turn
    end: str = ""
    text_before: str = "%s\n"  # how text stands before the calls of its turn
    numbered: bool = False  # a colon and the call's number in the conversation follow its name, and make its id
    channels: Channels | None = None  # a call is one of the messages of a reply
    explained: bool = False  # its templates may list no tools, and expect them in the system prompt
    openers: tuple[str, ...]  # the markers after which calls follow
    weak_openers: tuple[str, ...] = ()  # these count only before the name of a tool
    other_markers: tuple[str, ...] = ()
    turn_ends: tuple[str, ...] = ()  # tokens that end an answer
    # What models also write, and a grammar therefore allows:
    other_starts: tuple[str, ...] = ()
    other_heads: tuple[str, ...] = ()
    id_after_name: str = ""
    id_after_arguments: str = ""

    @property
    def markers(self) -> tuple[str, ...]:
        """Text that may be a single token of the model."""
        return self.openers + self.other_markers + (self.channels.markers if self.channels else ())

    @property
    def marked(self) -> bool:
        """Whether a marker opens every call, by which a grammar can tell it from free text."""
        return bool(self.start or self.channels)

    @property
    def name_first(self) -> bool:
        """Whether a call is only its name and then JSON."""
        return self.head.startswith("%s") and not (self.tail or self.notation)

    @property
    def listed(self) -> bool:
        """Whether its calls stand in square brackets, with commas between them."""
        return self.start.endswith("[")

    @property
    def framed(self) -> bool:
        """Whether markers stand around the name and the arguments."""
        return not (self.name_first or self.head.startswith("{"))

    def pieces(self, text: str) -> list[str]:
        """The markers and words in a part of the format, between which models vary the space."""
        return [piece for piece in re.split(rf"({'|'.join(map(re.escape, self.markers))})|\s", text) if piece]

    def spelled(self, name: object) -> str:
        """A tool's name as it stands in `head`."""
        return json.dumps(str(name), ensure_ascii=False)[1:-1] if self.head.startswith("{") else str(name)

    def opening(self, name: object, number: int = 0) -> str:
        """What stands before a call's arguments."""
        return self.head % (self.spelled(name) + f":{number}" * self.numbered)

    def write(self, functions: Sequence[Mapping[str, Any]]) -> str:
        calls = (self.opening(f.get("name"), at) + self._arguments(f) + self.tail for at, f in enumerate(functions))
        return self.start + ("; " if self.between is None else self.between).join(calls) + self.end

    def _arguments(self, function: Mapping[str, Any]) -> str:
        if not self.notation:
            return arguments_text(function)
        given = function["arguments"]
        return self.notation.write(given if isinstance(given, Mapping) else {"arguments": given})


HERMES = CallFormat(
    name="hermes",
    title="Hermes",
    start="<tool_call>\n",
    between="\n</tool_call>\n<tool_call>\n",
    end="\n</tool_call>",
    openers=("<tool_call>",),
    other_markers=("</tool_call>",),
)
LLAMA = CallFormat(
    name="llama",
    title="Llama 3",
    head='{"name": "%s", "parameters": ',
    openers=("<|python_tag|>",),
    other_starts=("<|python_tag|>",),
)
GRANITE = CallFormat(
    name="granite",
    title="Granite 3",
    start="<|tool_call|>[",
    between=", ",
    end="]",
    openers=("<|tool_call|>", "<tool_call>", "<function_call>"),  # Granite 3.1 writes all three
    other_starts=("<tool_call>[", "<function_call>["),
)
MISTRAL = CallFormat(
    name="mistral",
    title="Mistral (JSON list)",
    start="[TOOL_CALLS][",
    between=", ",
    end="]",
    text_before="%s",
    openers=("[TOOL_CALLS]",),
    id_after_arguments=', "id": "%s"',
)
MISTRAL_ARGS = CallFormat(
    name="mistral",
    title="Mistral",
    start="[TOOL_CALLS]",
    head="%s[ARGS]",
    tail="",
    between="[TOOL_CALLS]",
    text_before="%s",
    openers=("[TOOL_CALLS]",),
    other_markers=("[ARGS]", "[CALL_ID]"),
    id_after_name="[CALL_ID]%s",
)
GLM = CallFormat(name="glm", title="GLM-4", head="%s\n", tail="", between="<|assistant|>", openers=("<|assistant|>",))
QWEN_XML = replace(
    HERMES,
    name="qwen_xml",
    title="Qwen XML",
    head="<function=%s>\n",
    notation=Tagged(
        before_key="<parameter=",
        after_key=">",
        after_value="</parameter>",
        newline="\n",
        padding="\n",
        unclosed=("<parameter=", "</function>"),
    ),
    tail="</function>",
    text_before="%s\n\n",
    weak_openers=("<function=",),  # Qwen3-Coder often leaves out <tool_call>
)
_GLM_TAGS = Tagged(
    before_key="<arg_key>", after_key="</arg_key>", before_value="<arg_value>", after_value="</arg_value>"
)
GLM_4_7 = CallFormat(
    name="glm_4_7",
    title="GLM-4.7",
    start="<tool_call>",
    head="%s",
    notation=_GLM_TAGS,
    tail="</tool_call>",
    between="<tool_call>",
    text_before="%s",
    openers=("<tool_call>",),
    other_markers=("</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    turn_ends=("<|observation|>", "<|user|>"),
)
GLM_4_5 = replace(
    GLM_4_7,
    name="glm_4_5",
    title="GLM-4.5",
    head="%s\n",
    notation=replace(_GLM_TAGS, newline="\n"),
    between="\n<tool_call>",
    text_before="%s\n",
)
GEMMA_4 = CallFormat(
    name="gemma_4",
    title="Gemma 4",
    start="<|tool_call>",
    head="call:%s",
    notation=Quoted('<|"|>'),
    tail="<tool_call|>",
    between="<|tool_call>",
    text_before="%s",
    openers=("<|tool_call>",),
    other_markers=("<tool_call|>", '<|"|>'),
    turn_ends=("<turn|>", "<|tool_response>"),
)
LFM_2 = CallFormat(
    name="lfm_2",
    title="LFM2",
    start="<|tool_call_start|>[",
    head="%s",
    notation=Pythonic(),
    tail="",
    between=", ",
    end="]<|tool_call_end|>",
    text_before="%s",
    openers=("<|tool_call_start|>",),
    other_markers=("<|tool_call_end|>",),
)
KIMI = CallFormat(
    name="kimi",
    title="Kimi-K2",
    start="<|tool_calls_section_begin|>",
    head="<|tool_call_begin|>functions.%s<|tool_call_argument_begin|>",
    tail="<|tool_call_end|>",
    between="",
    end="<|tool_calls_section_end|>",
    text_before="%s",
    numbered=True,
    openers=("<|tool_calls_section_begin|>",),
    weak_openers=("<|tool_call_begin|>",),
    other_markers=(
        "<|tool_call_begin|>",
        "<|tool_call_argument_begin|>",
        "<|tool_call_end|>",
        "<|tool_calls_section_end|>",
    ),
    turn_ends=("<|im_end|>",),
)


def _deepseek(words: str) -> str:
    """Its markers have a full-width bar and sentencepiece's sign for a space."""
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


_CALL, _SEPARATOR, _CALL_END = map(_deepseek, ("tool call begin", "tool sep", "tool call end"))
DEEPSEEK_V3_1 = CallFormat(
    name="deepseek_v3_1",
    title="DeepSeek-V3.1",
    start=_deepseek("tool calls begin"),
    head=f"{_CALL}%s{_SEPARATOR}",
    tail=_CALL_END,
    between="",
    end=_deepseek("tool calls end"),
    text_before="%s",
    explained=True,
    openers=(_deepseek("tool calls begin"),),
    other_markers=(_CALL, _SEPARATOR, _CALL_END, _deepseek("tool calls end")),
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V3_1,
    name="deepseek_v3",
    title="DeepSeek-V3",
    head=f"{_CALL}function{_SEPARATOR}%s\n```json\n",
    tail=f"\n```{_CALL_END}",
    between="\n",
)
HARMONY = CallFormat(
    name="harmony",
    title="Harmony",
    head=" to=functions.%s<|channel|>commentary json<|message|>",
    tail="",
    text_before="<|channel|>commentary<|message|>%s<|end|><|start|>assistant",
    channels=Channels(
        start="<|start|>",
        role="assistant",
        channel="<|channel|>",
        body="<|message|>",
        end="<|end|>",
        constrain="<|constrain|>",
        recipient="to=",
        namespace="functions.",
        thought="analysis",
        aside="commentary",
        answer="final",
        efforts=("low", "medium", "high"),
    ),
    openers=(),
    turn_ends=("<|return|>", "<|call|>"),
    other_heads=(
        " to=functions.%s<|channel|>commentary <|constrain|>json<|message|>",
        "<|channel|>commentary to=functions.%s <|constrain|>json<|message|>",
        "<|channel|>commentary to=functions.%s json<|message|>",
    ),
)

# What gives a template away, in the order of trial. None: calls are written in a form that is not read here.
_SIGNS: tuple[tuple[tuple[str, ...], CallFormat | None], ...] = (
    (("<tool_call>", "<function=", "<parameter="), QWEN_XML),
    (("<function=",), None),
    (("<tool_call>", "</arg_key><arg_value>"), GLM_4_7),
    (("<tool_call>", "<arg_key>"), GLM_4_5),
    (("<arg_key>",), None),
    (("<|tool_call>call:",), GEMMA_4),
    (("<|tool_call_start|>",), LFM_2),
    (("<|channel|>", "<|message|>", "<|call|>"), HARMONY),
    (("<|tool_call_argument_begin|>",), KIMI),
    ((_SEPARATOR, "```json"), DEEPSEEK_V3),
    ((_SEPARATOR,), DEEPSEEK_V3_1),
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
