"""Text to token ids and back, as the model's tokenizer.json defines it."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers

from kvell.errors import ContextLengthError, ModelError, RequestError
from kvell.text.files import named_tokens, read_settings, read_text

_WINDOW = 32_768  # characters tokenised at a time when a text may be far too long
_MOST_CHARACTERS_PER_TOKEN = 128  # on average over a window
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

# Byte-level BPE writes a visible Latin-1 byte as itself, and the other bytes as the characters from U+0100 on.
_VISIBLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in _VISIBLE_BYTES} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)).difference(_VISIBLE_BYTES)))
}


class Tokenizer:
    """A model's tokenizer. Any thread may use it. Raises `ModelError` if its files are missing or broken."""

    def __init__(self, folder: Path) -> None:
        settings = read_settings(folder)
        self._backend = _load(folder, settings)
        added = self._backend.get_added_tokens_decoder()
        eos = named_tokens(settings).get("eos_token")
        self.eos_token_id: int | None = None if eos is None else self._backend.token_to_id(eos)
        self.vocab_size: int = max(self._backend.get_vocab_size(with_added_tokens=False), max(added, default=0) + 1)
        self.special_ids: frozenset[int] = frozenset(token for token, entry in added.items() if entry.special)
        self.added_ids: dict[str, int] = {entry.content: token for token, entry in added.items()}  # special or not
        # Sentencepiece puts a space before the first word, and takes it off again when decoding.
        self.drops_first_space: bool = self._join(["▁a"]) == "a"
        self._byte_level = self._join(["a", "Ġa"]) == "a a"
        self._byte_fallback = self._join(["<0x41>"]) == "A"
        self._bytes: dict[int, bytes] = {}  # filled on demand: the whole table would slow start-up

    def encode(self, text: str, add_special_tokens: bool = True, *, limit: int | None = None) -> list[int]:
        """The ids of `text`, computed with the GIL released.

        A text far beyond `limit` tokens raises `RequestError` before most of it is tokenised;
        one that is only somewhat longer is returned whole, so that the caller can report its exact length.
        """
        try:
            text.encode()
        except UnicodeEncodeError as error:
            found = f"U+{ord(text[error.start]):04X} at character {error.start}"
            raise RequestError(
                f"The prompt is not valid Unicode: it has a lone surrogate, {found}.", "prompt"
            ) from None
        if limit is not None and len(text) > _WINDOW and self._is_far_beyond(text, limit):
            message = f"The prompt has {len(text)} characters, far beyond a maximum context length of {limit} tokens."
            raise ContextLengthError(message, "prompt")
        return self._encode(text, add_special_tokens)

    def offsets(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """For each token that `encode` gives, the index of the character of `text` at which it begins."""
        offsets, covered = [], 0
        for start, end in self._backend.encode_batch([text], add_special_tokens=add_special_tokens)[0].offsets:
            # Some tokenizers leave leading spaces out of a span, and a token that they add has an empty span.
            offsets.append(min(start, covered) if end else covered)
            covered = max(covered, end)
        return offsets

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        text: str = self._backend.decode(list(ids), skip_special_tokens=skip_special_tokens)
        return text

    def token_bytes(self, token: int) -> bytes:
        """What a token adds in the middle of a text, which may be part of a character. Empty for a padding id."""
        data = self._bytes.get(token)
        if data is None:
            data = self._bytes[token] = self._spell(self._backend.id_to_token(token))
        return data

    def to_json(self) -> str:
        text: str = self._backend.to_str()
        return text

    def first_difference(self, other: Tokenizer) -> int | None:
        """The lowest id that both have and that means something else to each."""
        shared = range(min(self.vocab_size, other.vocab_size))
        return next((i for i in shared if self._backend.id_to_token(i) != other._backend.id_to_token(i)), None)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Only the batch calls release the GIL.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def _is_far_beyond(self, text: str, limit: int) -> bool:
        count = 0
        for start in range(0, len(text), _WINDOW):
            window = text[start : start + _WINDOW]
            # The floor bounds the work for characters that the tokenizer drops or fuses.
            count += max(len(self._encode(window, False)), len(window) // _MOST_CHARACTERS_PER_TOKEN)
            if count > 2 * limit:  # a margin much wider than the few tokens that each cut adds
                return True
        return False

    def _spell(self, piece: str | None) -> bytes:
        if piece is None:
            return b""
        if self._byte_level:
            if all(character in _BYTE_OF_CHARACTER for character in piece):
                return bytes(_BYTE_OF_CHARACTER[character] for character in piece)
            return piece.encode()  # an added token, stored as plain text
        if self._byte_fallback and (match := _FALLBACK_BYTE.fullmatch(piece)):
            return bytes.fromhex(match[1])
        return self._join(["a", piece])[1:].encode()  # after another token, so that a leading space is kept

    def _join(self, pieces: list[str]) -> str:
        decoder = self._backend.decoder
        return " ".join(pieces) if decoder is None else str(decoder.decode(pieces))


def _load(folder: Path, settings: dict[str, Any]) -> Any:
    path = folder / "tokenizer.json"
    source = read_text(path)
    try:
        backend = tokenizers.Tokenizer.from_str(source)
    except Exception as error:  # the library has no narrower type
        raise ModelError(f"{path} is not a valid tokenizer: {' '.join(str(error).split()):.200}.") from None
    backend.no_truncation()
    backend.no_padding()
    try:
        _add_configured_tokens(backend, settings)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ModelError(f"{folder / 'tokenizer_config.json'} has a malformed list of added tokens.") from None
    if str(settings.get("tokenizer_class")).startswith("LlamaTokenizer") and not settings.get("legacy"):
        _prefix_only_the_first_word(backend)
    return backend


def _add_configured_tokens(backend: Any, settings: dict[str, Any]) -> None:
    """Fine-tunes often declare their new tokens in tokenizer_config.json alone."""
    known = {entry.content for entry in backend.get_added_tokens_decoder().values()}
    for _, entry in sorted((settings.get("added_tokens_decoder") or {}).items(), key=lambda item: int(item[0])):
        if entry["content"] not in known:
            flags = {name: entry[name] for name in _ADDED_TOKEN_FLAGS if name in entry}
            backend.add_tokens([tokenizers.AddedToken(entry["content"], **flags)])
            known.add(entry["content"])
    for text in named_tokens(settings).values():
        if text not in known and backend.token_to_id(text) is not None:
            backend.add_special_tokens([text])


def _prefix_only_the_first_word(backend: Any) -> None:
    """Early conversions from sentencepiece also put a space after each special token, which transformers undoes."""
    if backend.normalizer is None or backend.pre_tokenizer is not None:
        return
    steps = json.loads(backend.normalizer.__getstate__()).get("normalizers", [])
    if [step["type"] for step in steps] == ["Prepend", "Replace"]:
        backend.normalizer = None
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
