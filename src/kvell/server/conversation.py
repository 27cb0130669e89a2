"""From a conversation, in whichever API it came, to a prompt, its parameters and what the reply may hold."""

from __future__ import annotations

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
from kvell.text.calls import END_THINK, THINK, CallFormat
from kvell.text.dialect import Dialect
from kvell.text.reply import Expected

# Clients count tokens in order to cut a text down, so counting goes beyond a short context.
COUNT_AT_LEAST = 131_072

_dialects: WeakKeyDictionary[Engine, Dialect] = WeakKeyDictionary()


@dataclass(frozen=True)
class Turn:
    prompt: list[int]
    params: SamplingParams
    expected: Expected

    def generation(self, stream: bool, writer: Writer) -> Generation:
        return Generation(prompts=[self.prompt], params=self.params, stream=stream, writer=writer)

    def within(self, context: int) -> Turn:
        """With `max_tokens` lowered to the room that the prompt leaves."""
        room = max(context - len(self.prompt), 1)
        limit = self.params.max_tokens
        return replace(self, params=replace(self.params, max_tokens=limit and min(limit, room)))


def prepare(engine: Engine, body: ChatBody) -> Turn:
    params = sampling_params(body, default_max_tokens=None, logprobs=body.top_logprobs if body.logprobs else None)
    box, answer, dialect = toolbox(body), requested_constraint(body), _dialect(engine)
    text = render(engine, body.messages, body)
    prompt = _encode(engine, text)
    expected = Expected(
        thinking=dialect.thinking(text),
        calls=dialect.calls if box.allowed else None,
        # A call without a marker would have escaped a strict tool's grammar, as free text.
        names=frozenset(() if _strict(dialect.calls, box) and not answer else box.allowed),
        forced=box.forced,
        parallel=body.parallel_tool_calls and not box.single,
    )
    if body.continue_final_message and expected.thinking == "maybe":
        expected = replace(expected, thinking="never")
    markers = [*(expected.calls.markers if expected.calls else ())]
    markers += (THINK, END_THINK) if expected.thinking != "never" else ()
    if any(engine.tokenizer.added_ids.get(marker) in engine.tokenizer.special_ids for marker in markers):
        params = replace(params, skip_special_tokens=False)
    return Turn(prompt, _constrained(engine, params, expected, box, answer), expected)


def render(engine: Engine, messages: list[Any], body: TemplateFields) -> str:
    return _dialect(engine).render(messages, tools=toolbox(body).shown, **template_arguments(body))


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


def _strict(form: CallFormat, box: Toolbox) -> bool:
    """Without a marker that opens the calls, a grammar could not tell them from free text."""
    return bool(form.start) and any(function.get("strict") for function in box.allowed.values())


def _constrained(
    engine: Engine, params: SamplingParams, expected: Expected, box: Toolbox, answer: Constraint | None
) -> SamplingParams:
    alone = checked(engine, params, answer)  # even if it is then embedded, so that its faults are told as its own
    strict = expected.calls and _strict(expected.calls, box)
    if not (box.forced or strict or (answer and (expected.calls or expected.thinking != "never"))):
        return alone
    grammar = reply_grammar(expected, box, answer, engine.tokenizer.added_ids)
    field = answer.field if answer and not box.allowed else "tools"
    try:
        return checked(engine, params, Constraint(field, "grammar", grammar))
    except RequestError as error:
        if error.param == "tools":
            _blame_a_tool(engine, params, box)
        raise


def _blame_a_tool(engine: Engine, params: SamplingParams, box: Toolbox) -> None:
    for number, function in enumerate(tool["function"] for tool in box.shown):
        if function["name"] in box.allowed:
            checked(engine, params, Constraint(f"tools[{number}]", "json", arguments_schema(function)))
