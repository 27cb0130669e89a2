"""One Lark grammar for a whole reply: its reasoning, then tool calls or a constrained answer."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from kvell.sampling.grammar import JSON_LAYOUT
from kvell.server.constraints import Constraint
from kvell.server.tools import Toolbox
from kvell.server.wire import Json
from kvell.text.calls import CallFormat
from kvell.text.reply import Expected

_OPEN_SHAPES = ("additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref")


def reply_grammar(expected: Expected, box: Toolbox, answer: Constraint | None, tokens: Mapping[str, int]) -> str:
    """`tokens` are the tokenizer's added ones, which a grammar has to name by id."""
    rules = _Rules(tokens)
    form, endings = expected.calls, []
    if form and (box.forced or answer or not form.start):
        endings.append(rules.calls(form, box, expected.parallel, form.start))
    elif form:
        calls = rules.calls(form, box, expected.parallel, form.start.removeprefix(form.openers[0]))
        endings += ["TEXT?", f"{rules.text_until(form.openers, 'before_calls')} {calls}"]
    # The parser drops the gap, so it must be there, or an answer's own first space would go. A name takes its place.
    gap, named = _quoted(expected.gap) if expected.gap else "", form and form.name_first
    if answer and not box.forced:
        endings.append(f"{gap if named else ''} {rules.add('answer', _expression(answer))}")
    thought = ""
    if expected.thinking != "never":
        thought = rules.text_until((expected.reasoning.closer,), "reasoning") + r" /\n{1,2}/?"
    if expected.thinking == "maybe":
        thought = f"({rules.literal(expected.reasoning.opener, (expected.reasoning.opener,))} {thought})?"
    return "\n".join(
        [f"start: {'' if named else gap} {thought} ({' | '.join(endings)})", r"TEXT: /(?s:.+)/", *rules.lines]
    )


class _Rules:
    def __init__(self, tokens: Mapping[str, int]) -> None:
        self._tokens = tokens
        self.lines: list[str] = []

    def add(self, name: str, expression: str) -> str:
        self.lines.append(f"{name}: {expression}")
        return name

    def literal(self, text: str, markers: tuple[str, ...]) -> str:
        pieces = filter(None, re.split(f"({'|'.join(map(re.escape, markers))})", text))
        return " ".join(
            f"<[{self._tokens[piece]}]>" if piece in markers and piece in self._tokens else _quoted(piece)
            for piece in pieces
        )

    def text_until(self, markers: tuple[str, ...], name: str) -> str:
        """A marker counts as a token or spelled out, because the parser sees only the text."""
        self.add(f"{name}_spelled[lazy]", f"/(?s:.*)/ ({' | '.join(map(_quoted, markers))})")
        by_token = [f"TEXT? <[{self._tokens[marker]}]>" for marker in markers if marker in self._tokens]
        return self.add(name, " | ".join([f"{name}_spelled", *by_token]))

    def calls(self, form: CallFormat, box: Toolbox, parallel: bool, start: str) -> str:
        def literal(text: str) -> str:
            return self.literal(text, form.markers)

        options = []
        for number, (name, tool) in enumerate(box.allowed.items()):
            arguments = self.add(f"arguments_{number}", f"%json {json.dumps(arguments_schema(tool.function))}")
            options.append(f"{literal(form.opening(name))} {arguments} {literal(form.tail)}")
        self.add("call", " | ".join(options))
        more = f"({literal(form.between)} call)*" if form.between and parallel else ""
        return f"{literal(start)} call {more} {literal(form.end)}"


def arguments_schema(function: Json) -> Json:
    """Only a strict tool is refused for a keyword that cannot be enforced."""
    schema = {**function["parameters"], "type": "object"}
    if not function.get("strict"):
        schema = _without_bad_patterns(schema)
    if not any(key in schema for key in _OPEN_SHAPES):
        schema["additionalProperties"] = False  # a function takes no arguments but those that it declares
    return {**schema, "x-guidance": {**JSON_LAYOUT, "lenient": not function.get("strict")}}


def _without_bad_patterns(schema: Any) -> Any:
    """llguidance's lenience does not cover patterns that it cannot compile, such as look-arounds."""
    from llguidance import LLMatcher

    if isinstance(schema, list):
        return [_without_bad_patterns(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {key: value if key in ("const", "enum") else _without_bad_patterns(value) for key, value in schema.items()}
    if isinstance(pattern := kept.get("pattern"), str):
        alone = LLMatcher.grammar_from_json_schema({"type": "string", "pattern": pattern})
        if LLMatcher.validate_grammar_with_warnings(alone)[0]:
            del kept["pattern"]
    return kept


def _expression(answer: Constraint) -> str:
    if answer.kind == "choice":
        return " | ".join(map(_quoted, answer.value))
    if answer.kind == "regex":
        escapes = {"/": r"\/", "\n": r"\n", "\\\n": r"\n"}
        return "/" + re.sub(r"(?s)\\.|[/\n]", lambda found: escapes.get(found[0], found[0]), answer.value) + "/"
    if answer.kind == "grammar":
        return f"%lark {{\n{answer.value}\n}}"
    schema = answer.value if answer.kind == "json" else {"type": "object"}
    return f"%json {json.dumps({'x-guidance': JSON_LAYOUT, **schema})}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
