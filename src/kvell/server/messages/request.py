"""A request of the Messages API, as a chat."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from kvell.engine.core import Engine
from kvell.errors import RequestError
from kvell.server import conversation
from kvell.server.generation import Generation
from kvell.server.messages.writer import MessageWriter
from kvell.server.schemas import BlocksBody, ChatBody, Count, Fields, Items, ResponseFormat, Unsupported
from kvell.server.translate import renamed
from kvell.server.wire import Json

# One coding agent opens its system text with this line. It differs in each call, so no prefix would ever be reused.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


def _as_blocks(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class TextBlock(Fields):
    type: Literal["text"] = "text"
    text: str


Text = Annotated[Items[TextBlock], BeforeValidator(_as_blocks, json_schema_input_type=str | list[TextBlock])]


class ContentBlock(Fields):
    type: Literal["text", "thinking", "redacted_thinking", "tool_use", "tool_result"]
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = Field(default_factory=dict)
    tool_use_id: str = ""
    content: Text = Field(default_factory=list)
    is_error: bool = False


class InputMessage(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        Items[ContentBlock], BeforeValidator(_as_blocks, json_schema_input_type=str | list[ContentBlock])
    ]


class MessagesTool(Fields):
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class MessagesToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class ThinkingConfig(Fields):
    type: str


class OutputConfig(Fields):
    format: ResponseFormat | None = None


class CountTokensBody(BlocksBody):
    messages: Items[InputMessage]
    system: Text = Field(default_factory=list)
    tools: Items[MessagesTool] = Field(default_factory=list)
    tool_choice: MessagesToolChoice = Field(default_factory=MessagesToolChoice)
    thinking: ThinkingConfig | None = None
    mcp_servers: Unsupported = None


class MessagesBody(CountTokensBody):
    max_tokens: Count | None = None
    stop_sequences: Items[str] = Field(default_factory=list)
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: ResponseFormat | None = None  # the earlier place of output_config.format


def translate(engine: Engine, body: MessagesBody) -> Generation:
    shape = body.output_format or body.output_config.format
    chat = _as_chat(body, max_tokens=body.max_tokens, stop=body.stop_sequences, response_format=shape)
    with renamed(stop="stop_sequences", response_format="output_format" if body.output_format else "output_config"):
        # The API makes clients name a limit, and agents name one far beyond a small model's context.
        turn = conversation.prepare(engine, chat).within(engine.max_model_len)
    return turn.generation(body.stream, MessageWriter(body.model, turn))


def count_tokens(engine: Engine, body: CountTokensBody) -> Json:
    return {"input_tokens": conversation.count_tokens(engine, _as_chat(body))}


def _as_chat(body: CountTokensBody, **fields: Any) -> ChatBody:
    if not body.messages:
        raise RequestError("messages must be a list of at least one message.", "messages")
    system = "\n".join(filter(None, (_BILLING_LINE.sub("", block.text) for block in body.system)))
    messages: list[Json] = [{"role": "system", "content": [system]}] if system else []
    for message in (turn for given in body.messages for turn in _turns(given)):
        if messages and messages[-1]["role"] == message["role"] != "tool":  # the API joins these
            for name, value in message.items():
                if name != "role":
                    messages[-1].setdefault(name, []).extend(value)
        else:
            messages.append(message)
    for message in messages:
        if "reasoning_content" in message:
            message["reasoning_content"] = "\n".join(message["reasoning_content"]) or None
    last, choice = messages[-1], body.tool_choice
    choices = {"any": "required", "tool": {"type": "function", "name": choice.name}}
    chat = body.as_chat(
        messages=messages,
        tools=[{"function": _function(tool)} for tool in body.tools],
        tool_choice=choices.get(choice.type, choice.type),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        continue_final_message=last["role"] == "assistant" and not last["tool_calls"],
        **fields,
    )
    thinks = body.thinking is not None and body.thinking.type != "disabled"
    chat.chat_template_kwargs = {"enable_thinking": thinks, **body.chat_template_kwargs}
    return chat


def _function(tool: MessagesTool) -> Json:
    return {"name": tool.name, "description": tool.description, "parameters": tool.input_schema, "strict": tool.strict}


def _turns(message: InputMessage) -> Iterator[Json]:
    """Each result becomes a turn of its own, before the rest of the message."""
    blocks = message.content
    results = [block for block in blocks if block.type == "tool_result"]
    for block in results:
        text = "\n".join(part.text for part in block.content)
        yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": "Error: " * block.is_error + text}
    texts = [block.text for block in blocks if block.type == "text"]
    calls = [
        {"id": block.id, "type": "function", "function": {"name": block.name, "arguments": block.input}}
        for block in blocks
        if block.type == "tool_use"
    ]
    if texts or calls or not results:
        thoughts = [block.thinking for block in blocks if block.type == "thinking"]
        yield {"role": message.role, "content": texts, "tool_calls": calls, "reasoning_content": thoughts}
