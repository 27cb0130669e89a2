"""The engine as a Python library."""

from __future__ import annotations

import asyncio
import os
import weakref
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import fields, replace
from numbers import Integral
from typing import Any, Self, cast

from kvell.backends.base import Backend
from kvell.engine.core import Engine, Prompt
from kvell.engine.options import DEFAULT_MODEL, EngineOptions
from kvell.engine.outputs import Completion, join
from kvell.engine.streams import AsyncStream, Stream
from kvell.errors import ModelError, OptionError, RequestError
from kvell.sampling.params import SamplingParams

Messages = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A loaded model. Calls from any threads and tasks share one batch and one cache.

    Keywords mirror the engine's flags: `LLM("org/model", quant="none", kv_cache="2G")`.
    """

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        if not isinstance(model, str | os.PathLike):
            raise ModelError(f"The model must be a Hub id or a folder, not {type(model).__name__}.")
        known = [option.name for option in fields(EngineOptions)]
        if unknown := options.keys() - set(known):
            raise OptionError(f"Unknown option {min(unknown)}. The options are {', '.join(known)}.")
        self._engine = Engine(os.fspath(model), EngineOptions(**options))
        self._finalizer = weakref.finalize(self, self._engine.close)

    @property
    def max_model_len(self) -> int:
        return self._engine.max_model_len

    def tokenize(self, prompt: str | Messages, **template_options: Any) -> list[int]:
        """The tokens of a text, or of a conversation up to the start of the assistant's next turn."""
        if isinstance(prompt, str):
            return self._engine.encode(prompt)
        return self._engine.encode_chat(prompt, **template_options)

    def detokenize(self, token_ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self._engine.tokenizer.decode(self._engine.encode(token_ids), skip_special_tokens)

    def generate(self, prompts: Prompt | Sequence[Prompt], params: Params = None) -> list[Completion]:
        """Completes one prompt or many, each text or token ids. Returns `n` completions per prompt, in order.

        `params` is one for all prompts, or one for each.
        """
        with ExitStack() as stack:
            streams = [stack.enter_context(closing(Stream(self._engine, *job))) for job in self._jobs(prompts, params)]
            return _numbered([join(piece for pieces in stream for piece in pieces) for stream in streams])

    async def agenerate(self, prompts: Prompt | Sequence[Prompt], params: Params = None) -> list[Completion]:
        """`generate` for an event loop. Cancelling the task cancels the work."""
        jobs = self._jobs(prompts, params)
        for _, each in jobs:
            await self._compile(each)
        with ExitStack() as stack:
            streams = [stack.enter_context(closing(AsyncStream(self._engine, *job, bounded=False))) for job in jobs]
            return _numbered([join([piece async for pieces in stream for piece in pieces]) for stream in streams])

    def chat(
        self, messages: Messages | Sequence[Messages], params: Params = None, **template_options: Any
    ) -> list[Completion]:
        """Answers one conversation or many. Further keywords go to the chat template."""
        if misplaced := template_options.keys() & {setting.name for setting in fields(SamplingParams)}:
            name = min(misplaced)
            raise RequestError(f"{name} is a sampling setting. Pass SamplingParams({name}=...) instead.", name)
        many = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        conversations = cast(Sequence[Messages], messages if many else [messages])
        return self.generate([self._engine.encode_chat(turns, **template_options) for turns in conversations], params)

    def stream(self, prompt: Prompt | Messages, params: SamplingParams | None = None) -> Iterator[Completion]:
        """Yields the output for a prompt or a conversation piece by piece. Closing the iterator cancels the work."""
        with closing(Stream(self._engine, [self._encode(prompt)], params or SamplingParams())) as stream:
            for pieces in stream:
                yield from pieces

    async def astream(
        self, prompt: Prompt | Messages, params: SamplingParams | None = None
    ) -> AsyncIterator[Completion]:
        """`stream` for an event loop."""
        prompts = [self._encode(prompt)]
        await self._compile(params)
        with closing(AsyncStream(self._engine, prompts, params or SamplingParams(), bounded=False)) as stream:
            async for pieces in stream:
                for piece in pieces:
                    yield piece

    def reset_prefix_cache(self) -> None:
        """Forgets this model's cached pages, on disk too."""
        self._engine.reset_prefix_cache()

    def close(self) -> None:
        """Writes the last pages to disk and frees the engine. Unfinished calls raise `EngineStoppedError`."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _lend_backend(self) -> Backend:
        """For `kvell.speculative`, which runs these weights over pages of its own. Raises once this is closed."""
        return self._engine.backend

    async def _compile(self, params: SamplingParams | None) -> None:
        if params and params.structured_outputs:
            await asyncio.to_thread(self._engine.check_constraint, params)

    def _encode(self, prompt: Any) -> list[int]:
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            return self._engine.encode_chat(prompt)
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], str | list | tuple):
            raise RequestError("This takes one prompt, not a list of them. Use generate for many.", "prompt")
        return self._engine.encode(prompt)

    def _jobs(self, prompts: Any, params: Params) -> list[tuple[list[list[int]], SamplingParams]]:
        prompts = prompts.tolist() if hasattr(prompts, "tolist") else prompts
        single = not isinstance(prompts, list | tuple) or (prompts and isinstance(prompts[0], Integral | Mapping))
        encoded = [self._encode(prompt) for prompt in ([prompts] if single else prompts)]
        if params is None or isinstance(params, SamplingParams):
            return [(encoded, params or SamplingParams())]
        if len(params) != len(encoded) or not all(isinstance(each, SamplingParams) for each in params):
            raise RequestError(f"params must be a SamplingParams, or a list of {len(encoded)}: one per prompt.")
        return [([prompt], each) for prompt, each in zip(encoded, params, strict=True)]


def _numbered(jobs: list[list[Completion]]) -> list[Completion]:
    return [replace(completion, index=i) for i, completion in enumerate(each for job in jobs for each in job)]
