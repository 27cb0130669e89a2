"""/v1/chat/completions: its messages in, its choices out."""

from __future__ import annotations

import time
import uuid

from kvell.engine.core import Engine
from kvell.engine.outputs import Completion
from kvell.errors import RequestError
from kvell.server.choices import ChoicesWriter
from kvell.server.conversation import Turn, prepare
from kvell.server.generation import Generation
from kvell.server.logprobs import chat_logprobs
from kvell.server.schemas import ChatBody
from kvell.server.wire import Json
from kvell.text import Tokenizer
from kvell.text.reply import ReplyParser


def translate(engine: Engine, body: ChatBody) -> Generation:
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    turn = prepare(engine, body)
    return turn.generation(body.stream, _ChatWriter(engine.tokenizer, body, turn))


class _ChatWriter(ChoicesWriter):
    def __init__(self, tokenizer: Tokenizer, body: ChatBody, turn: Turn) -> None:
        super().__init__(body)
        self._tokenizer, self._body, self._expected = tokenizer, body, turn.expected
        self._head = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "object": "chat.completion.chunk" if body.stream else "chat.completion",
            "created": int(time.time()),
            "model": body.model,
        }
        self._unsent_prompt = turn.prompt if body.return_token_ids else None
        self._parsers: dict[int, ReplyParser] = {}

    def head(self) -> Json:
        prompt, self._unsent_prompt = self._unsent_prompt, None
        return self._head if prompt is None else {**self._head, "prompt_token_ids": prompt}

    def choice(self, piece: Completion) -> Json:
        role = {}
        if piece.index not in self._parsers:
            role, self._parsers[piece.index] = {"role": "assistant"}, ReplyParser(self._expected)
        parser = self._parsers[piece.index]
        message = self._message(parser, piece)
        called = piece.finish_reason == "stop" and parser.calls and not parser.call_is_open
        choice: Json = {
            "index": piece.index,
            "delta" if self._body.stream else "message": {**role, **message},
            "logprobs": chat_logprobs(self._tokenizer, piece.logprobs) if self._body.logprobs else None,
            "finish_reason": "tool_calls" if called else piece.finish_reason,
            "stop_reason": piece.stop_reason,
        }
        if self._body.return_token_ids:
            choice["token_ids"] = piece.token_ids
        return choice

    def _message(self, parser: ReplyParser, piece: Completion) -> Json:
        texts: dict[str, list[str]] = {"text": [], "reasoning": []}
        calls: list[Json] = []
        index = parser.calls - 1
        last, cut_short = piece.finish_reason is not None, piece.finish_reason == "length"
        for kind, text in parser.push(piece.text, last=last, cut_short=cut_short):
            if kind == "call":
                index += 1
                call = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
                numbered = {"index": index} if self._body.stream else {}
                calls.append({**numbered, **call, "function": {"name": text, "arguments": ""}})
            elif kind != "arguments":
                texts[kind].append(text)
            elif calls:
                calls[-1]["function"]["arguments"] += text
            else:
                calls.append({"index": index, "function": {"arguments": text}})
        message: Json = {"content": "".join(texts["text"]) or (None if parser.calls else "")}
        if texts["reasoning"]:
            message["reasoning_content"] = "".join(texts["reasoning"])
        return {**message, "tool_calls": calls} if calls else message
