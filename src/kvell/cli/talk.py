"""`kvell chat` and `kvell generate`."""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer
import webencodings

from kvell.cli.flags import Model
from kvell.engine.options import DEFAULT_MODEL, EngineOptions
from kvell.errors import RequestError
from kvell.sampling.params import SamplingParams

if TYPE_CHECKING:
    from kvell.engine.outputs import Completion

Temperature = Annotated[float | None, typer.Option(help="0 is greedy.")]
MaxTokens = Annotated[int | None, typer.Option(help="Most tokens in an answer. Default: until the model stops.")]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]

_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def generate(
    options: EngineOptions,
    model: Model,
    prompt: Annotated[str, typer.Argument(help="The text to continue, or - to read it from standard input.")],
    temperature: Temperature = 0.0,
    max_tokens: MaxTokens = None,
    seed: Seed = None,
) -> None:
    """Write one completion to standard output."""
    from kvell.engine.llm import LLM

    params = SamplingParams(temperature=temperature, max_tokens=max_tokens, seed=seed)
    if prompt == "-":
        try:
            prompt, _ = webencodings.decode(sys.stdin.buffer.read(), "utf-8", errors="strict")
        except UnicodeDecodeError as error:
            raise RequestError(f"Standard input is not UTF-8 at byte {error.start}. Convert it with iconv.") from None
    with LLM(model, **vars(options)) as llm:
        for piece in llm.stream(prompt, params):
            _show(piece.text)
    print()


def chat(
    options: EngineOptions,
    model: Model = DEFAULT_MODEL,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    temperature: Temperature = None,
    max_tokens: MaxTokens = None,
    seed: Seed = None,
) -> None:
    """Talk to a model in the terminal."""
    from kvell.engine.llm import LLM

    params = SamplingParams(temperature=temperature, max_tokens=max_tokens, seed=seed)
    opening = [{"role": "system", "content": system}] if system else []
    with LLM(model, **vars(options)) as llm:
        llm.tokenize([*opening, {"role": "user", "content": "Hello"}])  # fails now if the model cannot chat
        print("/clear starts afresh, Ctrl-C stops an answer, Ctrl-D or /exit leaves.", file=sys.stderr)
        history = opening
        for line in _lines():
            if line == "/clear":
                history = opening
                continue
            asked = [*history, {"role": "user", "content": line}]
            try:
                history = [*asked, {"role": "assistant", "content": _answer(llm.stream(asked, params))}]
            except RequestError as error:
                print(f"kvell: {error} /clear starts afresh.", file=sys.stderr)


def _lines() -> Iterator[str]:
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 (gives input() line editing and history)
    with suppress(EOFError):
        while (line := input("> " if sys.stdin.isatty() else "").lstrip("\ufeff").strip()) != "/exit":
            if line:
                yield line


def _answer(stream: Iterator[Completion]) -> str:
    pieces, times = [], [time.perf_counter()]
    with suppress(KeyboardInterrupt):
        for piece in stream:
            _show(piece.text)
            pieces.append(piece)
            times.append(time.perf_counter())
    print()
    if pieces and (usage := pieces[-1].usage):
        notes = [f"{usage.completion_tokens} tokens"]
        if len(pieces) > 1:
            notes.append(f"{(usage.completion_tokens - 1) / (times[-1] - times[1]):.1f} tokens/s")
        notes.append(f"first after {times[1] - times[0]:.2f} s")
        notes.append(f"{usage.cached_tokens} of {usage.prompt_tokens} prompt tokens cached")
        if drafts := sum(piece.draft_tokens for piece in pieces):
            notes.append(f"{sum(piece.accepted_draft_tokens for piece in pieces)} of {drafts} drafts accepted")
        print(f"[{', '.join(notes)}]", file=sys.stderr)
    return "".join(piece.text for piece in pieces)


def _show(text: str) -> None:
    print(_TERMINAL_CONTROLS.sub("", text) if sys.stdout.isatty() else text, end="", flush=True)
