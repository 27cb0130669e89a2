"""A request of the Responses API, as a chat."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from kvell.engine.core import Engine
from kvell.errors import RequestError
from kvell.server import conversation
from kvell.server.generation import Generation
from kvell.server.responses.tools import Offer, ResponsesTool, ToolUpdate, echoed, flat_name
from kvell.server.responses.writer import ResponseWriter
from kvell.server.schemas import BlocksBody, ChatBody, Fields, Items, Limit, ResponseFormat, Tools
from kvell.server.translate import renamed
from kvell.server.wire import Json
from kvell.text.messages import note, part_note, result_parts, warn_once

_ECHOED = (
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "temperature",
    "tool_choice",
    "top_p",
)
_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal")
_CALLS = ("function_call", "custom_tool_call")
_OUTPUTS = ("function_call_output", "custom_tool_call_output")
_SETTINGS = ("additional_tools", "tool_search_output", "configuration_update")
_READ = ("message", "reasoning", *_CALLS, *_OUTPUTS, *_SETTINGS)
_LEFT_OUT = ("item_reference", "compaction_trigger", "reasoning_deadline", "mcp_list_tools")  # nothing for a model


def _as_parts(content: object) -> object:
    return [content] if isinstance(content, str | dict) else content


def _as_items(given: object) -> object:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class TextPart(Fields):
    type: str = Field("input_text", examples=list(_TEXT_PARTS))
    text: str = ""
    refusal: str = ""

    @model_validator(mode="before")
    @classmethod
    def _note_others(cls, part: Any) -> Any:
        if isinstance(part, dict) and part.get("type") not in (*_TEXT_PARTS, None):
            return {"text": part_note(part)}
        return {"text": part} if isinstance(part, str) else part


Parts = Annotated[Items[TextPart], BeforeValidator(_as_parts, json_schema_input_type=str | list[TextPart])]


class TextFormat(ResponseFormat):
    name: Any = None  # this and the next are only repeated in the answer
    description: Any = None


class TextConfig(Fields):
    format: TextFormat | None = None


class ReasoningConfig(Fields):
    effort: str | None = None


class InputItem(Fields):
    type: str = Field("message", examples=list(_READ))
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: Parts = Field(default_factory=list)
    call_id: str = ""
    namespace: str = ""
    name: str = ""
    arguments: Any = ""
    input: str = ""
    output: Annotated[Parts, BeforeValidator(result_parts)] = Field(default_factory=list)
    tools: Tools[ResponsesTool] | ToolUpdate | None = None
    text: TextConfig | None = None
    reasoning: ReasoningConfig | None = None

    @model_validator(mode="before")
    @classmethod
    def _note_others(cls, item: Any) -> Any:
        """Any other type of item, such as a hosted tool's call, becomes a message with a note of it."""
        if not isinstance(item, dict):
            return item
        kind = item.get("type") or ("item_reference" if "id" in item and "content" not in item else "message")
        if kind in _LEFT_OUT:
            warn_once(f"A request's history has an entry of type {kind!r}, which is left out of the prompt")
            return {"type": kind}
        if kind not in _READ:
            by_model = str(kind).endswith(("_call", "_request")) or kind == "program"
            return {"role": "assistant" if by_model else "user", "content": note(item)}
        # Some clients add fields of these names to other items.
        return item if kind in _SETTINGS else item | dict.fromkeys(item.keys() & {"tools", "text", "reasoning"})


class ResponsesBody(BlocksBody):
    api = "responses"

    input: Annotated[Items[InputItem], BeforeValidator(_as_items, json_schema_input_type=str | list[InputItem])]
    instructions: str | None = None
    max_output_tokens: Limit | None = None
    tools: Tools[ResponsesTool] = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = Field(default_factory=TextConfig)
    reasoning: ReasoningConfig = Field(default_factory=ReasoningConfig)
    metadata: dict[str, Any] = Field(default_factory=dict)
    include: Items[str] = Field(default_factory=list)  # `fields` refuses logprobs, and the other parts never occur


def translate(engine: Engine, body: ResponsesBody) -> Generation:
    chat, offer, names = _as_chat(body)
    with renamed(**names):
        turn = conversation.prepare(engine, chat)
    shape = chat.response_format
    settings = {
        **{name: getattr(body, name) for name in _ECHOED},
        "model": body.model,
        "tools": echoed(body.tools),
        "text": {"format": shape.model_dump(by_alias=True, exclude_unset=True) if shape else {"type": "text"}},
    }
    writer = ResponseWriter(settings, turn, engine.tokenizer, offer, include_reasoning=body.include_reasoning)
    return turn.generation(body.stream, writer)


def count_tokens(engine: Engine, body: ResponsesBody) -> Json:
    chat, _, names = _as_chat(body)
    with renamed(**names):
        return {"object": "response.input_tokens", "input_tokens": conversation.count_tokens(engine, chat)}


def _as_chat(body: ResponsesBody) -> tuple[ChatBody, Offer, dict[str, str]]:
    """Also the tools by their names, and what the request calls the chat's fields."""
    offer, text, reasoning = Offer(), body.text, body.reasoning
    for number, tool in enumerate(body.tools):
        offer.define(tool, f"tools[{number}]")
    for number, item in enumerate(body.input):
        text = item.text if item.text and item.text.format else text
        reasoning = item.reasoning if item.reasoning and item.reasoning.effort else reasoning
        if isinstance(item.tools, ToolUpdate):
            offer.update(item.tools, f"input[{number}].tools")
        else:
            for tool in item.tools or ():
                offer.define(tool, f"input[{number}].tools")
    tools = offer.tools()
    chat = body.as_chat(
        messages=_messages(body),
        max_tokens=body.max_output_tokens,
        tools=[form for form, _ in tools],
        tool_choice=offer.choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        response_format=text.format,
        reasoning_effort=reasoning.effort,
    )
    names = {"messages": "input", "response_format": "text.format"}
    return chat, offer, names | {f"tools[{number}]": where for number, (_, where) in enumerate(tools)}


def _messages(body: ResponsesBody) -> list[Json]:
    """An assistant's reasoning, text and calls are separate items, and one turn of a chat."""
    if not body.input:
        raise RequestError("input must be a string or a list of at least one item.", "input")
    messages: list[Json] = [{"role": "system", "content": [body.instructions]}] if body.instructions else []
    for number, item in enumerate(body.input):
        texts = [part.text or part.refusal for part in item.content]
        if item.type in _OUTPUTS:
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": [p.text for p in item.output]})
            continue
        if item.type in (*_SETTINGS, *_LEFT_OUT) or (item.type == "reasoning" and not texts):
            continue
        role = "assistant" if item.type != "message" else "system" if item.role == "developer" else item.role
        if role is None:
            raise RequestError(f"input[{number}].role is required.", f"input[{number}].role")
        if not messages or messages[-1]["role"] != role:
            messages.append({"role": role, "content": []})
        turn = messages[-1]
        if item.type in _CALLS:
            arguments = item.arguments if item.type == "function_call" else {"input": item.input}
            function = {"name": flat_name(item.namespace, item.name), "arguments": arguments}
            turn.setdefault("tool_calls", []).append({"id": item.call_id, "type": "function", "function": function})
        elif item.type == "reasoning":
            turn["reasoning_content"] = "\n".join(texts) or None
        else:
            turn["content"] += texts
    return messages or [{"role": "user", "content": ""}]
