#!/usr/bin/env python3
"""Just enough of OpenAI's API over OpenVINO GenAI to time it: greedy, streamed completions on loopback.

OpenVINO holds the GIL through a step, so one thread does everything. Between steps it admits every request
that has arrived and writes out every new token. With nothing to do, it sleeps in select().
"""

import argparse
import codecs
import http.client
import itertools
import json
import select
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import openvino as ov
import openvino_genai as genai
from openvino_genai.py_openvino_genai import GenerationHandle

BLOCK_TOKENS = 32  # OpenVINO's KV block on a CPU
Status = genai.GenerationStatus


def head(status: int, content_type: str) -> bytes:
    reason = http.client.responses[status]
    return f"HTTP/1.1 {status} {reason}\r\nContent-Type: {content_type}\r\nConnection: close\r\n\r\n".encode()


def reply(client: socket.socket, status: int, body: dict[str, Any]) -> None:
    with client, suppress(OSError):
        client.sendall(head(status, "application/json") + json.dumps(body).encode())


@dataclass
class Stream:
    client: socket.socket
    handle: GenerationHandle
    prompt_tokens: int
    max_tokens: int
    written: int = 0
    utf8: codecs.IncrementalDecoder = field(default_factory=lambda: codecs.getincrementaldecoder("utf-8")("replace"))

    def send(self, text: str, finish_reason: str | None = None, **more: object) -> None:
        event = {"choices": [{"index": 0, "text": text, "finish_reason": finish_reason}], **more}
        self.client.sendall(f"data: {json.dumps(event)}\n\n".encode())

    def flush(self, pieces: dict[int, bytes]) -> bool:
        """Write out the new tokens. False once the stream is over and closed."""
        try:
            while self.handle.can_read():
                for output in self.handle.read().values():
                    self.written += len(output.generated_ids)
                    self.send(self.utf8.decode(b"".join(pieces.get(token, b"") for token in output.generated_ids)))
            if self.handle.get_status() == Status.RUNNING:
                return True
            # A request too long for the KV pool is dropped; the missing [DONE] tells the client so.
            if self.handle.get_status() == Status.FINISHED:
                usage = {"prompt_tokens": self.prompt_tokens, "completion_tokens": self.written}
                usage["total_tokens"] = sum(usage.values())
                self.send("", "length" if self.written == self.max_tokens else "stop", usage=usage)
                self.client.sendall(b"data: [DONE]\n\n")
        except OSError:
            self.handle.cancel()
        self.client.close()
        return False


class Server:
    def __init__(self, model: str, scheduler: genai.SchedulerConfig, properties: dict[str, str]) -> None:
        self.model = model
        self.pipeline = genai.ContinuousBatchingPipeline(model, scheduler, "CPU", properties)
        self.tokenizer = self.pipeline.get_tokenizer()
        # Tokenizer.decode() runs a model for each call, which would be charged to every step.
        self.pieces = {token: piece for piece, token in self.tokenizer.get_vocab().items()}
        self.ids = itertools.count()
        self.streams: list[Stream] = []

    def submit(self, client: socket.socket, body: dict[str, Any]) -> None:
        prompt, max_tokens = body["prompt"], int(body.get("max_tokens", 16))
        if not body.get("stream") or body.get("temperature"):
            raise ValueError("set stream to true and temperature to 0")
        tokens = self.tokenizer.encode(prompt).input_ids.data[0].tolist() if isinstance(prompt, str) else prompt
        if max_tokens < 1 or not tokens or not all(token in self.pieces for token in tokens):
            raise ValueError("give a positive max_tokens, and a prompt of text or of token ids")
        config = genai.GenerationConfig(max_new_tokens=max_tokens, ignore_eos=bool(body.get("ignore_eos")))
        client.sendall(head(200, "text/event-stream"))
        handle = self.pipeline.add_request(next(self.ids), ov.Tensor(np.array([tokens], np.int64)), config)
        self.streams.append(Stream(client, handle, len(tokens), max_tokens))

    def admit(self, client: socket.socket) -> None:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client.settimeout(5)
        try:
            with client.makefile("rb") as request:
                route = request.readline().split()[:2]
                body = request.read(int(http.client.parse_headers(request).get("Content-Length", 0)))
            match route:
                case [b"POST", b"/v1/completions"]:
                    self.submit(client, json.loads(body))
                case [b"GET", b"/v1/models"]:
                    reply(client, 200, {"object": "list", "data": [{"id": self.model, "object": "model"}]})
                case [b"GET", b"/health"]:
                    reply(client, 200, {"status": "ok"})
                case _:
                    reply(client, 404, {"error": {"message": "no such route"}})
        except (KeyError, TypeError, ValueError, OSError, http.client.HTTPException) as error:
            reply(client, 400, {"error": {"message": repr(error)}})

    def serve(self, port: int) -> None:
        with socket.create_server(("127.0.0.1", port)) as listener:
            while True:
                while select.select([listener], [], [], 0 if self.streams else None)[0]:
                    self.admit(listener.accept()[0])
                self.pipeline.step()
                self.streams = [stream for stream in self.streams if stream.flush(self.pieces)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument("properties", nargs="*", metavar="PROPERTY=VALUE", help="such as KV_CACHE_PRECISION=f16")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--kv-tokens", type=int, default=32768, help="size of the KV pool")
    parser.add_argument("--batch-tokens", type=int, default=512, help="most tokens in one step")
    args = parser.parse_intermixed_args()
    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching = True
    # A fixed pool, like the other servers': left to itself, OpenVINO would grow it while being timed.
    scheduler.num_kv_blocks = args.kv_tokens // BLOCK_TOKENS
    scheduler.max_num_batched_tokens = args.batch_tokens
    Server(args.model, scheduler, dict(text.split("=", 1) for text in args.properties)).serve(args.port)


if __name__ == "__main__":
    main()
