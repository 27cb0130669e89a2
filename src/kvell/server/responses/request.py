"""A request of the Responses API, as a chat."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field

from kvell.engine.core import Engine
from kvell.errors import RequestError
from kvell.server import conversation
from kvell.server.generation import Generation
from kvell.server.responses.writer import ResponseWriter
from kvell.server.schemas import BlocksBody, Count, Fields, Items, ResponseFormat, Unsupported
from kvell.server.translate import renamed
from kvell.server.wire import Json

_ECHOED = (
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "temperature",
    "tool_choice",
    "top_p",
)


def _as_parts(content: object) -> object:
    return [{"text": content}] if isinstance(content, str) else content


def _as_items(given: object) -> object:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


def _refuse_state(value: object) -> None:
    if value:
        raise ValueError("This server stores no responses; send the whole conversation in input")


Stateful = Annotated[Any, AfterValidator(_refuse_state)]


class TextPart(Fields):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal"] = "input_text"
    text: str = ""
    refusal: str = ""


Parts = Annotated[Items[TextPart], BeforeValidator(_as_parts, json_schema_input_type=str | list[TextPart])]


class InputItem(Fields):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: Parts = Field(default_factory=list)
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: Parts = Field(default_factory=list)


class ResponsesTool(Fields):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class TextFormat(ResponseFormat):
    model_config = ConfigDict(extra="allow")  # the answer repeats its name


class TextConfig(Fields):
    format: TextFormat | None = None


class ReasoningConfig(Fields):
    effort: str | None = None


class ResponsesBody(BlocksBody):
    input: Annotated[Items[InputItem], BeforeValidator(_as_items, json_schema_input_type=str | list[InputItem])]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: Items[ResponsesTool] = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = Field(default_factory=TextConfig)
    reasoning: ReasoningConfig = Field(default_factory=ReasoningConfig)
    metadata: dict[str, Any] = Field(default_factory=dict)

    previous_response_id: Stateful = None
    conversation: Stateful = None
    background: Stateful = None
    prompt: Unsupported = None
    top_logprobs: Unsupported = None
    include: Items[str] = Field(default_factory=list)


def translate(engine: Engine, body: ResponsesBody) -> Generation:
    if "message.output_text.logprobs" in body.include:
        raise RequestError("This route gives no logprobs; use /v1/chat/completions for them.", "include")
    chat = body.as_chat(
        messages=_messages(body),
        max_tokens=body.max_output_tokens,
        tools=[{"function": tool.model_dump(exclude={"type"})} for tool in body.tools],
        tool_choice=body.tool_choice,
        parallel_tool_calls=body.parallel_tool_calls,
        response_format=body.text.format,
        reasoning_effort=body.reasoning.effort,
    )
    with renamed(messages="input", response_format="text.format"):
        turn = conversation.prepare(engine, chat).within(engine.max_model_len)
    shape = body.text.format.model_dump(by_alias=True, exclude_none=True) if body.text.format else {"type": "text"}
    settings = {
        **{name: getattr(body, name) for name in _ECHOED},
        "model": body.model,
        "tools": [tool.model_dump() for tool in body.tools],
        "text": {"format": shape},
    }
    return turn.generation(body.stream, ResponseWriter(settings, turn, engine.tokenizer))


def _messages(body: ResponsesBody) -> list[Json]:
    """An assistant's reasoning, text and calls are separate items, and one turn of a chat."""
    if not body.input:
        raise RequestError("input must be a string or a list of at least one item.", "input")
    messages: list[Json] = [{"role": "system", "content": [body.instructions]}] if body.instructions else []
    for number, item in enumerate(body.input):
        texts = [part.text or part.refusal for part in item.content]
        if item.type == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": [p.text for p in item.output]})
            continue
        role = "assistant" if item.type != "message" else "system" if item.role == "developer" else item.role
        if role is None:
            raise RequestError(f"input[{number}].role is required.", f"input[{number}].role")
        if not messages or messages[-1]["role"] != role:
            messages.append({"role": role, "content": []})
        turn = messages[-1]
        if item.type == "function_call":
            function = {"name": item.name, "arguments": item.arguments}
            turn.setdefault("tool_calls", []).append({"id": item.call_id, "type": "function", "function": function})
        elif item.type == "reasoning":
            turn["reasoning_content"] = "\n".join(texts) or None
        else:
            turn["content"] += texts
    return messages
