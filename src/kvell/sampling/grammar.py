"""Constrained output: which tokens may come next under a schema, a pattern or a grammar."""

from __future__ import annotations

import json
import re
import threading
from collections.abc import Callable, Sequence, Set
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from kvell.errors import RequestError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

FIELD = "structured_outputs"
# Free whitespace lets a small model pad for ever. The separators are those with which templates print JSON, so that a
# replayed call has the tokens that were generated and is found in the cache.
JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_KEPT_GRAMMARS = 64


class Guide:
    """Follows one choice's output through its grammar."""

    def __init__(self, matcher: LLMatcher, vocab_size: int) -> None:
        self._matcher, self._words = matcher, -(-vocab_size // 32)

    def masks(self, drafts: Sequence[int]) -> NDArray[np.uint32]:
        """[rows, words]: a bit for each token that may come next, and then after each draft while those are allowed."""
        masks = [_mask(self._matcher)]
        if self._matcher.is_error():
            raise _refusal("The constraint could not be followed", self._matcher.get_error())
        ahead = self._matcher.deep_copy() if drafts else self._matcher
        for token in drafts:
            if not (masks[-1][token // 32] >> token % 32 & 1 and ahead.consume_token(token)):
                break
            mask = _mask(ahead)
            if ahead.is_error():  # if it is real, the step that gets there will meet it again
                break
            masks.append(mask)
        return np.stack([mask[: self._words] for mask in masks])  # llguidance adds a spare bit

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)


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


class Grammars:
    """Compiles constraints for one model. Any thread may use it."""

    def __init__(self, tokenizer_json: Callable[[], str], vocab_size: int, eos_tokens: Set[int]) -> None:
        self._tokenizer_json, self._vocab_size, self._eos_tokens = tokenizer_json, vocab_size, eos_tokens
        self._starting = threading.Lock()
        self._compiled = lru_cache(_KEPT_GRAMMARS)(self._compile)

    def guide(self, constraint: str) -> Guide:
        """Takes `structured_outputs` as JSON. Raises `RequestError`; can take a second, unless it was seen lately."""
        return Guide(self._compiled(constraint).deep_copy(), self._vocab_size)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        from llguidance import LLTokenizer, TokenizerWrapper  # on first use: most servers never need it

        if not self._eos_tokens:
            raise RequestError("This model has no end token, which constrained output needs.", FIELD)
        try:
            ends = sorted(self._eos_tokens)
            base = LLTokenizer(self._tokenizer_json(), self._vocab_size, ends, slices=[])
            return LLTokenizer(TokenizerWrapper(_Vocabulary(base)), eos_token=ends)
        except ValueError as error:
            raise _refusal("This model's tokenizer cannot be used for constrained output", str(error)) from None

    def _compile(self, constraint: str) -> LLMatcher:
        from llguidance import LLMatcher

        with self._starting:
            tokenizer = self._tokenizer
        ((kind, value),) = json.loads(constraint).items()
        try:
            if kind in ("json", "json_object"):
                grammar = LLMatcher.grammar_from_json_schema(
                    value if kind == "json" else {"type": "object"}, JSON_LAYOUT
                )
            elif kind == "regex":
                grammar = LLMatcher.grammar_from_regex(value)
            elif kind == "choice":
                grammar = LLMatcher.grammar_from_lark(
                    "start: " + " | ".join(json.dumps(text, ensure_ascii=False) for text in value)
                )
            else:
                grammar = LLMatcher.grammar_from_lark(value)
            matcher = LLMatcher(tokenizer, grammar, log_level=0)
        except ValueError as error:
            raise _refusal(f"The {_NAMES[kind]} is invalid or unsupported", str(error)) from None
        matcher.compute_bitmask()  # some faults show only now, and later copies start with a warm lexer
        if matcher.is_error():
            raise _refusal(f"The {_NAMES[kind]} is invalid or unsupported", matcher.get_error())
        return matcher


_NAMES = {
    "json": "JSON schema",
    "json_object": "JSON schema",
    "regex": "regex",
    "choice": "choice",
    "grammar": "grammar",
}


def _mask(matcher: LLMatcher) -> NDArray[np.uint32]:
    return np.frombuffer(matcher.compute_bitmask(), np.uint32)


def _refusal(what: str, cause: str) -> RequestError:
    cause = re.split(r"<state>|Stack backtrace", cause)[0]
    cause = cause.replace("NoExtensionBias", "no text can satisfy it")
    return RequestError(f"{what}: {' '.join(cause.split()):.400}", FIELD)
