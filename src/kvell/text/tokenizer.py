"""Text to token ids and back, as the model's tokenizer.json or GGUF file defines it."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Sequence
from pathlib import Path

import msgspec

from kvell.effort import checkpoint
from kvell.errors import ContextLengthError, RequestError
from kvell.text.files import named_tokens, read_settings
from kvell.text.loading import document_of, load_backend, size_of

logger = logging.getLogger("kvell")

_WINDOW = 32_768  # characters tokenised at a time when a text may be far too long
_MOST_CHARACTERS_PER_TOKEN = 128  # on average over a window
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE writes a visible Latin-1 byte as itself, and the other bytes as the characters from U+0100 on.
_VISIBLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in _VISIBLE_BYTES} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)).difference(_VISIBLE_BYTES)))
}
_CHARACTER_OF_BYTE = {byte: character for character, byte in _BYTE_OF_CHARACTER.items()}


class Tokenizer:
    """A model's tokenizer, from its folder or GGUF file. Any thread may use it.

    Raises `ModelError` if its files are missing or broken.
    """

    def __init__(self, folder: Path, rows: float = math.inf) -> None:
        """`rows` is the number of ids that the model has weights for, which adding tokens does not raise by itself."""
        settings = read_settings(folder)
        (self._backend, self._source), self._rows = load_backend(folder, settings, rows), rows
        self.vocab_size: int = size_of(self._backend)
        added = {token: entry for token, entry in self._backend.get_added_tokens_decoder().items() if token < rows}
        eos = self._backend.token_to_id(text) if (text := named_tokens(settings).get("eos_token")) else None
        self.eos_token_id: int | None = eos if eos is not None and eos < rows else None
        self.special_ids: frozenset[int] = frozenset(token for token, entry in added.items() if entry.special)
        self.added_ids: dict[str, int] = {entry.content: token for token, entry in added.items()}  # special or not
        # Sentencepiece puts a space before the first word, and takes it off again when decoding.
        self.drops_first_space: bool = self._join(["▁a"]) == "a"
        self._byte_level = self._join(["a", "Ġa"]) == "a a"
        self._byte_fallback = self._join(["<0x41>"]) == "A"
        # Added words, such as "café", whose letters the library's decoder would take for stand-ins of bytes.
        words, first = self.added_ids.items() if self._byte_level else (), self._backend.get_vocab_size(False)
        self._words = {t: text.encode() for text, t in words if t >= first and not _is_text(_byte_level_bytes(text))}
        self._bytes = dict(self._words)  # filled on demand: the whole table would slow start-up
        if self.vocab_size > rows:
            logger.warning("%s cannot read all of its tokens.%s", folder, self.explain_surplus(self.vocab_size - 1))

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
        if not self._words.keys().isdisjoint(ids):
            kept = (token for token in ids if not (skip_special_tokens and token in self.special_ids))
            return b"".join(map(self.token_bytes, kept)).decode(errors="replace")
        text: str = self._backend.decode(list(ids), skip_special_tokens=skip_special_tokens)
        return text

    def token_bytes(self, token: int) -> bytes:
        """What a token adds in the middle of a text, which may be part of a character. Empty for a padding id."""
        data = self._bytes.get(token)
        if data is None:
            data = self._bytes[token] = self._spell(self._backend.id_to_token(token))
        return data

    def to_json(self) -> str:
        """For grammars: the tokens that the model can write, each of which decodes to its `token_bytes`."""
        document = document_of(self._backend, self._source)
        document["added_tokens"] = [entry for entry in document["added_tokens"] if entry["id"] < self._rows]
        for entry in document["added_tokens"]:
            if entry["id"] in self._words and not entry["special"]:
                entry["content"] = "".join(_CHARACTER_OF_BYTE[byte] for byte in self._words[entry["id"]])
        return msgspec.json.encode(document).decode()

    def explain_surplus(self, token: object) -> str:
        """Sentences to append to a message if `token` is one that the model has no weights for, or else nothing."""
        if not (isinstance(token, int) and self._rows <= token < self.vocab_size):
            return ""
        return (
            f" {self._backend.id_to_token(token)!r:.80} is token {token} of the tokenizer, but the weights have only "
            f"{self._rows} tokens. Save the model after resize_token_embeddings, or use its original tokenizer."
        )

    def first_difference(self, other: Tokenizer) -> int | None:
        """The lowest id that means something else to each. Fine-tunes add and rename tokens, so those do not count."""
        added = set(self.added_ids.values()) & set(other.added_ids.values())
        shared = (i for i in range(min(self.vocab_size, other.vocab_size)) if i not in added)
        return next((i for i in shared if self._backend.id_to_token(i) != other._backend.id_to_token(i)), None)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Only the batch calls release the GIL.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def _is_far_beyond(self, text: str, limit: int) -> bool:
        count = 0
        for start in range(0, len(text), _WINDOW):
            checkpoint()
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
            return _byte_level_bytes(piece)
        if self._byte_fallback and (match := _FALLBACK_BYTE.fullmatch(piece)):
            return bytes.fromhex(match[1])
        return self._join(["a", piece])[1:].encode()  # after another token, so that a leading space is kept

    def _join(self, pieces: list[str]) -> str:
        decoder = self._backend.decoder
        return " ".join(pieces) if decoder is None else str(decoder.decode(pieces))


def _byte_level_bytes(piece: str) -> bytes:
    if all(character in _BYTE_OF_CHARACTER for character in piece):
        return bytes(_BYTE_OF_CHARACTER[character] for character in piece)
    return piece.encode()  # an added token, stored as plain text


def _is_text(data: bytes) -> bool:
    return data.decode(errors="ignore").encode() == data
