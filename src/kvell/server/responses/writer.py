"""An answer of the Responses API."""

from __future__ import annotations

import itertools
import time
import uuid
from collections.abc import Iterable, Iterator

from kvell.errors import KvellError
from kvell.server.blocks import Block, BlocksWriter
from kvell.server.conversation import Turn
from kvell.server.wire import Json, describe_error
from kvell.text import Tokenizer

_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
_EVENTS = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}


class ResponseWriter(BlocksWriter):
    def __init__(self, settings: Json, turn: Turn, tokenizer: Tokenizer) -> None:
        """`settings` are the request's fields that the answer repeats."""
        super().__init__(turn.expected)
        self._tokenizer, self._numbers = tokenizer, itertools.count()
        self._begun = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            **settings,
            "store": False,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
        }

    def send(self, events: Iterable[Json]) -> bytes:
        return super().send({**event, "sequence_number": next(self._numbers)} for event in events)

    def answer(self, usage: Json) -> Json:
        status = self._status(final=True)
        return {
            **self._begun,
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [_item(block, self._status(block is self.blocks[-1])) for block in self.blocks],
            "usage": {
                "input_tokens": usage["prompt_tokens"],
                "input_tokens_details": {**usage["prompt_tokens_details"], "cache_write_tokens": 0},
                "output_tokens": usage["completion_tokens"],
                "output_tokens_details": {"reasoning_tokens": min(self._reasoning(), usage["completion_tokens"])},
                "total_tokens": usage["total_tokens"],
            },
        }

    def opening(self) -> bytes:
        return self.send({"type": f"response.{name}", "response": self._begun} for name in ("created", "in_progress"))

    def opened(self, block: Block) -> Iterator[Json]:
        item: Json = _item(block, "in_progress") | ({} if block.kind == "call" else {"content": []})
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield _event(block, "content_part.added", part=_part(block))

    def grown(self, block: Block, text: str) -> Iterator[Json]:
        yield _event(block, f"{_EVENTS[block.kind]}.delta", delta=text)

    def closed(self, block: Block, final: bool) -> Iterator[Json]:
        if block.kind == "call":
            yield _event(block, "function_call_arguments.done", name=block.name, arguments=block.text)
        else:
            yield _event(block, f"{_EVENTS[block.kind]}.done", text=block.text)
            yield _event(block, "content_part.done", part=_part(block))
        item = _item(block, self._status(final))
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def ending(self, usage: Json) -> bytes:
        response = self.answer(usage)
        return self.send([{"type": f"response.{response['status']}", "response": response}])

    def failure(self, error: KvellError) -> bytes:
        cause = {"code": "server_error", "message": describe_error(error)[1]["error"]["message"]}
        return self.send([{"type": "response.failed", "response": {**self._begun, "status": "failed", "error": cause}}])

    def _status(self, final: bool) -> str:
        return "incomplete" if final and self.last.finish_reason == "length" else "completed"

    def _reasoning(self) -> int:
        first = self.blocks[0]
        return len(self._tokenizer.encode(first.text, False)) if first.kind == "reasoning" else 0


def _id(block: Block) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.id}"


def _event(block: Block, name: str, /, **fields: object) -> Json:
    event = {"type": f"response.{name}", "item_id": _id(block), "output_index": block.index, **fields}
    if block.kind != "call":
        event["content_index"] = 0
    return {**event, "logprobs": []} if name.startswith("output_text") else event


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": []}


def _item(block: Block, status: str) -> Json:
    item = {"id": _id(block), "status": status}
    if block.kind == "call":
        call = {"call_id": f"call_{block.id}", "name": block.name, "arguments": block.text}
        return {**item, "type": "function_call", **call}
    if block.kind == "reasoning":
        return {**item, "type": "reasoning", "summary": [], "content": [_part(block)]}
    return {**item, "type": "message", "role": "assistant", "content": [_part(block)]}
