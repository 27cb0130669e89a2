"""OpenAI's two layouts for log-probabilities."""

from __future__ import annotations

from collections.abc import Sequence

from kvell.engine.outputs import TokenLogprob
from kvell.server.wire import Json
from kvell.text import Tokenizer

_LOWEST = -9999.0  # stands for minus infinity, which JSON lacks


def token_label(tokenizer: Tokenizer, token: int, as_id: bool = False) -> str:
    """A token's text. Part of a character is spelled out, since as U+FFFD such tokens could not be told apart."""
    if as_id:
        return f"token_id:{token}"
    data = tokenizer.token_bytes(token)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def completion_logprobs(
    tokenizer: Tokenizer,
    tokens: Sequence[int],
    entries: Sequence[TokenLogprob | None],
    offsets: list[int],
    as_ids: bool,
) -> Json:
    """The entry of a prompt's first token is None: nothing predicts it."""
    return {
        "tokens": [token_label(tokenizer, token, as_ids) for token in tokens],
        "token_logprobs": [entry and max(entry.logprob, _LOWEST) for entry in entries],
        "top_logprobs": [entry and _likeliest_and_chosen(tokenizer, entry, as_ids) for entry in entries],
        "text_offset": offsets,
    }


def chat_logprobs(tokenizer: Tokenizer, entries: Sequence[TokenLogprob], as_ids: bool) -> Json:
    def describe(token: int, logprob: float) -> Json:
        data = tuple(tokenizer.token_bytes(token))  # the garbage collector stops tracking a tuple, but not a list
        return {"token": token_label(tokenizer, token, as_ids), "logprob": max(logprob, _LOWEST), "bytes": data}

    content = [
        {**describe(entry.token_id, entry.logprob), "top_logprobs": [describe(*other) for other in entry.top]}
        for entry in entries
    ]
    return {"content": content, "refusal": None}


def _likeliest_and_chosen(tokenizer: Tokenizer, entry: TokenLogprob, as_ids: bool) -> dict[str, float]:
    by_label: dict[str, float] = {}
    for token, logprob in (*entry.top, (entry.token_id, entry.logprob)):
        by_label.setdefault(token_label(tokenizer, token, as_ids), max(logprob, _LOWEST))
    return by_label
