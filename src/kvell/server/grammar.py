"""One Lark grammar for a whole reply: its reasoning, then tool calls or a constrained answer."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from enum import IntEnum
from functools import partial

from kvell.sampling.grammar import JSON_LAYOUT
from kvell.server.constraints import Constraint
from kvell.server.input_rules import input_rules
from kvell.server.json_rules import JsonRules, quoted
from kvell.server.json_schema import Rigour, repaired
from kvell.server.notation_rules import NotationRules
from kvell.server.terminals import Spelling, without
from kvell.server.tools import Tool, Toolbox
from kvell.server.wire import Json
from kvell.text.calls import CallFormat
from kvell.text.channels import Channels
from kvell.text.reply import Expected

_BREAK = r"/\n{1,2}/?"
_OPEN_SHAPES = ("additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref")


class Detail(IntEnum):
    """How much is enforced of the tools that are not strict. Each is tried if the one before does not compile."""

    ALL = 0
    SHAPES = 1
    KEYS = 2


def reply_grammar(
    expected: Expected, box: Toolbox, answer: Constraint | None, tokens: Mapping[str, int], detail: Detail = Detail.ALL
) -> str:
    """`tokens` are the tokenizer's added ones, which a grammar has to name by id. Raises `RequestError`."""
    rules = _Rules(tokens, box, detail, expected.calls)
    if expected.channels:
        start = _messages(rules, expected, expected.channels, box, answer)
    else:
        start = _one_message(rules, expected, box, answer)
    return "\n".join([f"start: {start}", r"TEXT: /(?s:.+)/", *rules.lines])


def _one_message(rules: _Rules, expected: Expected, box: Toolbox, answer: Constraint | None) -> str:
    form, endings = expected.calls, []
    if form and (box.forced or answer or not form.start):
        starts = " | ".join(rules.literal(start, form.markers) for start in (form.start, *form.other_starts) if start)
        opening = f"({starts}){'' if form.start else '?'}" if starts else ""
        endings.append(f"{opening} {rules.calls(form, expected.parallel)}")
    elif form:
        rest_of_start = rules.literal(form.start.removeprefix(form.openers[0]), form.markers)
        calls = f"{rest_of_start} {rules.calls(form, expected.parallel)}"
        endings += ["TEXT?", f"{rules.text_until(form.openers, 'before_calls')} {calls}"]
    # The parser drops the gap, so it must be there, or an answer's own first space would go. A name takes its place.
    gap, named = quoted(expected.gap) if expected.gap else "", form and form.name_first
    if answer and not box.forced:
        endings.append(f"{gap if named else ''} {rules.answer(answer)}")
    (opener, closer), thought = expected.reasoning, ""
    if expected.thinking != "never":
        thought = rules.text_until((closer,), "reasoning") + f" {_BREAK}"
    if expected.thinking == "maybe":
        thought = f"({rules.literal(opener, expected.reasoning.markers)} {thought})?"
    return f"{'' if named else gap} {thought} ({' | '.join(endings)})"


def _messages(rules: _Rules, expected: Expected, form: Channels, box: Toolbox, answer: Constraint | None) -> str:
    """Perhaps a thought, then the answer or a call. Text may stand before a call that is not forced."""

    def literal(text: str) -> str:
        return rules.literal(text, form.markers)

    rules.add("BODY", without((form.end, form.start, form.channel)))  # each of which would end it for the parser
    body = rules.add("body", rules.spelling(form.markers).closed("BODY", form.end, partial(rules.add, "ENDED_BODY")))
    message = f"{body} {literal(form.start + form.role)}"
    calls = [rules.calls(expected.calls, parallel=False)] if expected.calls else []
    answers = [] if box.forced else [rules.answer(answer) if answer else "BODY"]
    if expected.thinking == "never":  # the prompt has opened the answer
        lead = literal(form.restart) if box.forced or answer else message
        return " | ".join([*answers, *(f"{lead} {call}" for call in calls)])
    aside = "" if box.forced or answer else f"({literal(form.header(form.aside))} {message})?"
    endings = [f"{aside} {call}" for call in calls]
    endings += [f"{aside} {literal(form.header(form.answer))} {text}" for text in answers]
    return f"({literal(form.header(form.thought))} {message})? ({' | '.join(endings)})"


class _Rules:
    def __init__(self, tokens: Mapping[str, int], box: Toolbox, detail: Detail, form: CallFormat | None) -> None:
        self._tokens, self._box, self._detail = tokens, box, detail
        self._json = JsonRules()
        if form and form.notation:
            self._json = NotationRules(form.notation, self.spelling(form.markers))
        self.lines = self._json.lines

    def spelling(self, markers: tuple[str, ...]) -> Spelling:
        return Spelling({marker: self._tokens[marker] for marker in markers if marker in self._tokens}, markers)

    def add(self, name: str, expression: str) -> str:
        self.lines.append(f"{name}: {expression}")
        return name

    def answer(self, answer: Constraint) -> str:
        # As one terminal, the parser has nothing to do for each string of a choice.
        return self.add("CHOICE" if answer.kind == "choice" else "answer", _expression(answer))

    def literal(self, text: str, markers: tuple[str, ...]) -> str:
        return self.spelling(markers).literal(text)

    def text_until(self, markers: tuple[str, ...], name: str) -> str:
        """A marker counts as a token or spelled out, because the parser sees only the text."""
        self.add(f"{name}_spelled[lazy]", f"/(?s:.*)/ ({' | '.join(map(quoted, markers))})")
        by_token = [f"TEXT? <[{self._tokens[marker]}]>" for marker in markers if marker in self._tokens]
        return self.add(name, " | ".join([f"{name}_spelled", *by_token]))

    def calls(self, form: CallFormat, parallel: bool) -> str:
        def literal(text: str) -> str:
            return self.literal(text, form.markers)

        def optional_id(written: str) -> str:
            before, _, after = written.partition("%s")
            return f"({literal(before)} /[A-Za-z0-9]{{9}}/ {literal(after)})?" if written else ""

        options, index = [], '":" /[0-9]{1,6}/' if form.numbered else optional_id(form.id_after_name)
        for number, (name, tool) in enumerate(self._box.allowed.items()):
            sides = (head.split("%s") for head in (form.head, *form.other_heads))
            heads = (f"{literal(before + form.spelled(name))} {index} {literal(after)}" for before, after in sides)
            options.append(f"({' | '.join(heads)}) {self._arguments(tool, number)}")
        self.add("call", f"({' | '.join(options)}) {optional_id(form.id_after_arguments)} {literal(form.tail)}")
        if form.between is None or not parallel:
            return f"call {literal(form.end)}"
        # A model that wants a new paragraph must be able to end there, or its newline commits it to another call.
        return f"call ({literal(form.between)} call)* {literal(form.end)} {_BREAK}"

    def _arguments(self, tool: Tool, number: int) -> str:
        demanded = self._box.forced and len(self._box.allowed) == 1
        if tool.input_grammar and (demanded or self._detail < Detail.KEYS):
            own = self._json if isinstance(self._json, NotationRules) else None
            start, lines = input_rules(
                *tool.input_grammar, f"input_{number}", tool.where, own.quotes[0] if own else '"'
            )
            self.lines += lines
            return own.only("input", start) if own else f"""{quoted('{"input": "')} {start} {quoted('"}')}"""
        schema = arguments_schema(tool, self._detail)
        any_order = not tool.strict or self._detail is Detail.ALL
        return self._json.add(schema, tool.where, lenient=not tool.strict, any_order=any_order)


def arguments_schema(tool: Tool, detail: Detail) -> Json:
    schema = {**tool.function["parameters"], "type": "object"}
    if not any(key in schema for key in _OPEN_SHAPES):
        schema["additionalProperties"] = False  # a function takes no arguments but those that it declares
    if tool.strict:
        return repaired(schema, Rigour.STRICT, tool.where)
    if detail is Detail.KEYS:
        listed = schema.get("properties")
        keys = dict.fromkeys(listed, True) if isinstance(listed, dict) else {}
        schema = {"type": "object", "properties": keys, "required": schema.get("required")}
    return repaired(schema, Rigour.LENIENT if detail is Detail.ALL else Rigour.SHAPES, tool.where, forgiving=True)


def _expression(answer: Constraint) -> str:
    if answer.kind == "choice":
        return " | ".join(map(quoted, answer.value))
    if answer.kind == "regex":
        escapes = {"/": r"\/", "\n": r"\n", "\\\n": r"\n"}
        return "/" + re.sub(r"(?s)\\.|[/\n]", lambda found: escapes.get(found[0], found[0]), answer.value) + "/"
    if answer.kind == "grammar":
        return f"%lark {{\n{answer.value}\n}}"
    schema = answer.value if answer.kind == "json" else {"type": "object"}
    return f"%json {json.dumps({'x-guidance': JSON_LAYOUT, **schema})}"
