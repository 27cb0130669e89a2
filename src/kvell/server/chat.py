"""/v1/chat/completions: its messages in, its choices out."""

from __future__ import annotations

import time
import uuid

from kvell.engine.core import Engine
from kvell.engine.outputs import Completion
from kvell.errors import RequestError
from kvell.server.generation import Generation
from kvell.server.logprobs import chat_logprobs
from kvell.server.schemas import ChatBody
from kvell.server.translate import check_length, sampling_params, template_arguments
from kvell.server.wire import Json
from kvell.text import Tokenizer


def translate(engine: Engine, body: ChatBody) -> Generation:
    if body.tool_choice not in ("auto", "none"):
        raise RequestError("tool_choice must be 'auto' or 'none': tool calls are not supported.", "tool_choice")
    if body.tools and body.tool_choice != "none":
        raise RequestError("Tool calls are not supported; leave tools out, or set tool_choice to 'none'.", "tools")
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    params = sampling_params(body, default_max_tokens=None, logprobs=body.top_logprobs if body.logprobs else None)
    prompt = encode(engine, body)
    return Generation(
        prompts=[prompt],
        params=params,
        stream=body.stream,
        include_usage=bool(body.stream_options and body.stream_options.include_usage),
        writer=_ChatWriter(engine.tokenizer, body, prompt),
    )


def encode(engine: Engine, body: ChatBody) -> list[int]:
    try:
        prompt = engine.encode_chat(body.messages, **template_arguments(body))
    except RequestError as error:
        if error.param == "prompt":
            error.param = "messages"
        raise
    check_length(prompt, engine.max_model_len, "messages")
    return prompt


class _ChatWriter:
    def __init__(self, tokenizer: Tokenizer, body: ChatBody, prompt: list[int]) -> None:
        self._tokenizer, self._body = tokenizer, body
        self._head = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "object": "chat.completion.chunk" if body.stream else "chat.completion",
            "created": int(time.time()),
            "model": body.model,
        }
        self._unsent_prompt = prompt if body.return_token_ids else None
        self._begun: set[int] = set()

    def head(self) -> Json:
        prompt, self._unsent_prompt = self._unsent_prompt, None
        return self._head if prompt is None else {**self._head, "prompt_token_ids": prompt}

    def choice(self, piece: Completion) -> Json:
        role = {} if piece.index in self._begun else {"role": "assistant"}
        self._begun.add(piece.index)
        choice: Json = {
            "index": piece.index,
            "delta" if self._body.stream else "message": {**role, "content": piece.text},
            "logprobs": chat_logprobs(self._tokenizer, piece.logprobs) if self._body.logprobs else None,
            "finish_reason": piece.finish_reason,
            "stop_reason": piece.stop_reason,
        }
        if self._body.return_token_ids:
            choice["token_ids"] = piece.token_ids
        return choice
