"""How a conversation's next prompt will begin, once its client has sent the answer back."""

from __future__ import annotations

from typing import Any

from kvell.engine.core import Engine
from kvell.server.conversation import Chat, Turn
from kvell.server.wire import Json
from kvell.text.reply import Part, ReplyParser


def is_continued(turn: Turn) -> bool:
    """Whether the next turn can be foreseen: there is one answer, and it is a message of its own."""
    options = turn.chat.options
    return turn.params.n == 1 and options["add_generation_prompt"] and not options["continue_final_message"]


def next_prompt(engine: Engine, turn: Turn, answer: str, cut_short: bool) -> list[int]:
    """The tokens that stay the same whatever comes next. None if no next turn would fit. Raises `RequestError`."""
    parts = ReplyParser(turn.expected).push(answer, last=True, cut_short=cut_short)
    first, second = (
        engine.encode(turn.chat.followed_by(*_exchange(turn.chat, parts, unknown)).render(engine), False)
        for unknown in ("a" * 9, "7" * 9)
    )
    shared = next((at for at, (one, other) in enumerate(zip(first, second, strict=False)) if one != other), len(first))
    return first[:shared] if shared < engine.max_model_len else []


def _exchange(chat: Chat, parts: list[Part], unknown: str) -> list[Json]:
    """The answer as a message, then its calls' results or else the user's turn. `unknown` stands for ids and texts."""
    message: Json = {"role": "assistant", "content": "".join(text for kind, text in parts if kind == "text")}
    if _returns_reasoning(chat) and (thought := "".join(text for kind, text in parts if kind == "reasoning")):
        message["reasoning_content"] = thought
    calls: list[Json] = []
    for kind, text in parts:
        if kind == "call":
            function = {"name": text, "arguments": ""}
            calls.append({"id": f"{unknown}{len(calls)}", "type": "function", "function": function})
        elif kind == "arguments":
            calls[-1]["function"]["arguments"] += text
    if not calls:
        return [message, {"role": "user", "content": unknown}]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": unknown} for call in calls]
    return [{**message, "tool_calls": calls}, *results]


def _returns_reasoning(chat: Chat) -> bool:
    """Agents do, and some chat clients do not. Earlier answers show which this is."""
    answers: list[Any] = [message for message in chat.messages if message["role"] == "assistant"]
    return not answers or any(answer.get("reasoning_content") or answer.get("reasoning") for answer in answers)
