"""The side of constraints that uses llguidance. It runs only in workers, since a grammar can crash or stall that."""

from __future__ import annotations

import json
import re
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from kvell.sampling.depth import check_grammar, check_schema
from kvell.sampling.gbnf import as_lark
from kvell.sampling.grammar import JSON_LAYOUT
from kvell.sampling.worker import serve

# llguidance's defaults guard the latency of a shared thread, and would end a wide grammar halfway through its answer.
# A worker's time and memory are the limits here.
_LIMITS = LLParserLimits(
    max_items_in_row=10**6,
    initial_lexer_fuel=10**8,
    step_lexer_fuel=10**8,
    step_max_items=10**7,
    max_lexer_states=10**6,
    verbose_errors=False,
)
_NAMES = {"json": "JSON schema", "json_object": "JSON schema"}


class Matchers:
    """`load`, `compile` and `masks` come in this order, each in a fork of the worker that did the one before."""

    def load(self, tokenizer_json: str, vocab_size: int, ends: list[int]) -> None:
        self._mask_bytes = 4 * -(-vocab_size // 32)
        try:
            base = LLTokenizer(tokenizer_json, vocab_size, ends, slices=[])
            self._tokenizer = LLTokenizer(TokenizerWrapper(_Vocabulary(base)), eos_token=ends)
        except ValueError as error:
            raise _refusal("This model's tokenizer cannot be used for constrained output", str(error)) from None

    def compile(self, constraint: str) -> bytes:
        """Takes `structured_outputs` as JSON, and gives the mask of the first token."""
        ((kind, value),) = json.loads(constraint).items()
        refused = f"The {_NAMES.get(kind, kind)} is invalid or unsupported"
        try:
            self._start = LLMatcher(self._tokenizer, _grammar(kind, value), log_level=0, limits=_LIMITS)
        except ValueError as error:
            raise _refusal(refused, str(error)) from None
        self._choices: dict[int, LLMatcher] = {}
        mask = self._mask(self._start)  # some faults show only now, and later copies start with a warm lexer
        if self._start.is_error():
            raise _refusal(refused, self._start.get_error())
        return mask

    def masks(self, wanted: list[tuple[int, list[int], list[int]]], ended: list[int]) -> list[bytes]:
        """For each (choice, its new tokens, drafts): the next mask, and one after each draft while they are allowed."""
        for choice in ended:
            self._choices.pop(choice, None)
        return [self._rows(*each) for each in wanted]

    def _rows(self, choice: int, tokens: list[int], drafts: list[int]) -> bytes:
        if choice not in self._choices:
            self._choices[choice] = self._start.deep_copy()
        matcher = self._choices[choice]
        for token in tokens:
            matcher.consume_token(token)
        rows = [self._mask(matcher)]
        if matcher.is_error():
            raise _refusal("The constraint could not be followed", matcher.get_error())
        ahead = matcher.deep_copy() if drafts else matcher
        for token in drafts:
            if not (rows[-1][token // 8] >> token % 8 & 1 and ahead.consume_token(token)):
                break
            mask = self._mask(ahead)
            if ahead.is_error():  # if it is real, the step that gets there will meet it again
                break
            rows.append(mask)
        return b"".join(rows)

    def _mask(self, matcher: LLMatcher) -> bytes:
        return matcher.compute_bitmask()[: self._mask_bytes]  # llguidance adds a spare bit


class _Vocabulary:
    """A tokenizer for llguidance, whose own would write a literal such as "<filename>" as the special token."""

    bos_token_id = None

    def __init__(self, base: LLTokenizer) -> None:
        self._base, self.eos_token_id = base, base.eos_token
        spellings = [base.decode_bytes([token]) for token in range(base.vocab_size)]  # empty for padding
        self.tokens = [spelling or b"<[%d]>" % token for token, spelling in enumerate(spellings)]
        self.special_token_ids = [t for t, spelling in enumerate(spellings) if base.is_special_token(t) or not spelling]

    def __call__(self, text: bytes) -> list[int]:
        tokens = []
        for token in self._base.tokenize_bytes(text):
            spelled = self._base.is_special_token(token)
            tokens += self._base.greedy_tokenize(self.tokens[token].decode()) if spelled else [token]
        return tokens


def _grammar(kind: str, value: Any) -> str:
    if kind == "regex":
        return LLMatcher.grammar_from_regex(value)
    if kind == "choice":  # as one terminal, the parser has nothing to do for each string
        return LLMatcher.grammar_from_lark("start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, value)))
    if kind == "grammar":
        check_grammar(lark := as_lark(value))
        return LLMatcher.grammar_from_lark(lark)
    check_schema(schema := value if kind == "json" else {"type": "object"})
    return LLMatcher.grammar_from_json_schema(schema, JSON_LAYOUT)


def _refusal(what: str, cause: str) -> ValueError:
    cause = re.split(r"<state>|<non-verbose/>|Stack backtrace", cause)[0]
    cause = cause.replace("NoExtensionBias", "no text can satisfy it")
    return ValueError(f"{what}: {' '.join(cause.split()):.400}")


if __name__ == "__main__":
    serve(Matchers())
