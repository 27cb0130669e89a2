"""A chat's one pass, in whichever API it came: its body is read, its prompt rendered, its reply constrained."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

from kvell.engine.core import Engine
from kvell.errors import RequestError
from kvell.sampling.params import SamplingParams
from kvell.server.constraints import Constraint, checked, requested_constraint
from kvell.server.generation import Generation, Writer
from kvell.server.grammar import arguments_schema, reply_grammar
from kvell.server.schemas import ChatBody, TemplateFields
from kvell.server.tools import Toolbox, toolbox
from kvell.server.translate import check_length, renamed, sampling_params, template_arguments
from kvell.text.calls import CallFormat
from kvell.text.dialect import Dialect
from kvell.text.reply import Expected

# Clients count tokens in order to cut a text down, so counting goes beyond a short context.
COUNT_AT_LEAST = 131_072

_dialects: WeakKeyDictionary[Engine, Dialect] = WeakKeyDictionary()


@dataclass(frozen=True)
class Chat:
    """All that a prompt is rendered from."""

    messages: Sequence[Any]
    tools: Toolbox
    options: Mapping[str, Any]  # for the template

    @classmethod
    def read(cls, messages: Sequence[Any], body: TemplateFields) -> Chat:
        return cls(tuple(messages), toolbox(body), template_arguments(body))

    def followed_by(self, *messages: Any, **options: Any) -> Chat:
        return replace(self, messages=(*self.messages, *messages), options={**self.options, **options})

    def render(self, engine: Engine) -> str:
        """`tool_choice` leaves the prompt as it is, and so keeps its cache, wherever a grammar can enforce it."""
        dialect, box = _dialect(engine), self.tools
        shown = box.allowed if box.narrowed and not (box.forced or dialect.calls.start) else box.offered
        tools = [{"type": "function", "function": tool.function} for tool in shown.values()]
        return dialect.render(self.messages, tools=tools, **self.options)


@dataclass(frozen=True)
class Turn:
    chat: Chat
    prompt: list[int]
    params: SamplingParams
    expected: Expected
    cut_by_context: bool  # a reply that ends for its length has filled the context, not met the request's limit

    def generation(self, stream: bool, writer: Writer) -> Generation:
        return Generation(prompts=[self.prompt], params=self.params, stream=stream, writer=writer, turn=self)

    def within(self, context: int) -> Turn:
        """With `max_tokens` lowered to the room that the prompt leaves, as `prepare` gives it."""
        limit, room = self.params.max_tokens, max(context - len(self.prompt), 1)
        if limit is not None and limit <= room:
            return self
        # If even min_tokens has no room, the engine says so.
        lowered = None if limit is None or self.params.min_tokens > room else room
        return replace(self, params=replace(self.params, max_tokens=lowered), cut_by_context=True)


def prepare(engine: Engine, body: ChatBody) -> Turn:
    params = sampling_params(body, default_max_tokens=None, logprobs=body.top_logprobs if body.logprobs else None)
    chat, answer = Chat.read(body.messages, body), requested_constraint(body)

    text = chat.render(engine)
    prompt = _encode(engine, text)

    expected = _expected(_dialect(engine), chat, text, answered=bool(answer), parallel=body.parallel_tool_calls)
    if any(engine.tokenizer.added_ids.get(marker) in engine.tokenizer.special_ids for marker in expected.markers):
        params = replace(params, skip_special_tokens=False)
    params = _constrained(engine, params, expected, chat.tools, answer)
    # Agents name a limit far beyond a small model's context.
    return Turn(chat, prompt, params, expected, cut_by_context=False).within(engine.max_model_len)


def render(engine: Engine, messages: list[Any], body: TemplateFields) -> str:
    return Chat.read(messages, body).render(engine)


def encode(engine: Engine, body: ChatBody) -> list[int]:
    return _encode(engine, render(engine, body.messages, body))


def count_tokens(engine: Engine, body: ChatBody) -> int:
    text = render(engine, body.messages, body)
    with renamed(prompt="messages"):
        return len(engine.tokenizer.encode(text, False, limit=max(engine.max_model_len, COUNT_AT_LEAST)))


def _dialect(engine: Engine) -> Dialect:
    if engine not in _dialects:  # learnt on first use, to keep Jinja out of start-up
        _dialects[engine] = Dialect(engine.chat_template)
    return _dialects[engine]


def _encode(engine: Engine, text: str) -> list[int]:
    with renamed(prompt="messages"):
        prompt = engine.encode(text, add_special_tokens=False)
    check_length(prompt, engine.max_model_len, "messages")
    return prompt


def _expected(dialect: Dialect, chat: Chat, prompt: str, *, answered: bool, parallel: bool) -> Expected:
    box, thinking = chat.tools, dialect.thinking(prompt)
    # A call without a marker would have escaped a strict tool's grammar, as free text.
    free_text = dialect.calls.start and not (answered or box.forced)
    escapes = free_text and any(tool.strict for tool in box.allowed.values())
    continued = chat.options["continue_final_message"]
    return Expected(
        thinking="never" if thinking == "maybe" and continued else thinking,
        reasoning=dialect.reasoning,
        wrapper=None if answered else dialect.wrapper,
        gap=dialect.gap if chat.options["add_generation_prompt"] and not continued and thinking != "begun" else "",
        calls=dialect.calls if box.allowed else None,
        names=frozenset(() if escapes else box.allowed),
        forced=box.forced,
        parallel=parallel and not box.single,
    )


def _guides_calls(form: CallFormat | None, box: Toolbox) -> bool:
    """Without a marker that opens the calls, a grammar could not tell them from free text."""
    return bool(form and form.start) and (box.narrowed or any(tool.strict for tool in box.allowed.values()))


def _constrained(
    engine: Engine, params: SamplingParams, expected: Expected, box: Toolbox, answer: Constraint | None
) -> SamplingParams:
    alone = checked(engine, params, answer)  # even if it is then embedded, so that its faults are told as its own
    embedded = answer and (expected.calls or expected.gap or expected.thinking != "never")
    if not (box.forced or embedded or _guides_calls(expected.calls, box)):
        return alone
    grammar = reply_grammar(expected, box, answer, engine.tokenizer.added_ids)
    field = answer.field if answer and not box.allowed else "tools"
    try:
        return checked(engine, params, Constraint(field, "grammar", grammar))
    except RequestError as error:
        if error.param == "tools":
            for tool in box.allowed.values():
                checked(engine, params, Constraint(tool.where, "json", arguments_schema(tool.function)))
        raise
