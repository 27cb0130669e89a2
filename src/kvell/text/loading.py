"""tokenizer.json, with the changes that transformers makes to it from the files beside it."""

from __future__ import annotations

import json
import logging
import math
from pathlib import Path
from typing import Any

import msgspec
import tokenizers
from tokenizers import decoders, pre_tokenizers

from kvell.errors import ModelError
from kvell.models.gguf.file import read_header
from kvell.models.gguf.vocabulary import CONVERT_AGAIN, tokenizer_json
from kvell.text.files import listed_tokens, named_tokens, read_optional, read_text

logger = logging.getLogger("kvell")

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_FIRST_NAMES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]  # in the order of ids
# For these, transformers takes tokenizer.json as it is, whichever class the settings name.
_CLASS_IGNORED = ("mistral", "mixtral", "ministral", "granite", "granitemoe", "glm", "glm4")


def load_backend(folder: Path, settings: dict[str, Any], rows: float = math.inf) -> tuple[Any, str]:
    """A `tokenizers.Tokenizer`, and the text that it was made from. The model has weights for `rows` ids."""
    if folder.is_file():  # a GGUF file, which has no files beside it
        source = tokenizer_json(read_header(folder))
        return _parse(folder, source, f"; {CONVERT_AGAIN}"), source
    path = folder / "tokenizer.json"
    if not path.exists():
        raise ModelError(
            f"{path} is missing; save the model's tokenizer there with "
            "AutoTokenizer.from_pretrained(...).save_pretrained, which also converts tokenizer.model and vocab.json. "
            "Kimi's tiktoken.model needs transformers' TikTokenConverter"
        )
    source = read_text(path)
    backend = _parse(path, source)
    backend.no_truncation()
    backend.no_padding()
    llama = str(settings.get("tokenizer_class")).startswith("LlamaTokenizer")
    if llama and read_optional(folder / "config.json").get("model_type") not in _CLASS_IGNORED:
        _space_as_configured(backend, settings)
    _add_declared_tokens(backend, folder, settings, rows)
    _add_special_tokens(backend, settings, rows)
    return backend, source


def document_of(backend: Any, source: str) -> dict[str, Any]:
    """The tokenizer.json of a loaded backend, for msgspec to encode.

    The library's `to_str` holds the GIL for a quarter of a second with 150,000 tokens. Loading leaves the vocabulary
    as it is, so that is taken from the source, unparsed.
    """
    document: dict[str, Any] = msgspec.json.decode(source, type=dict[str, msgspec.Raw])
    for name in ("normalizer", "pre_tokenizer", "post_processor", "decoder"):
        document[name] = None if (part := getattr(backend, name)) is None else msgspec.Raw(part.__getstate__())
    added = [
        {"id": token, **{name: getattr(entry, name) for name in ("content", *_FLAGS)}}
        for token, entry in sorted(backend.get_added_tokens_decoder().items())
    ]
    return document | {"added_tokens": added, "truncation": None, "padding": None}


def _parse(path: Path, source: str, advice: str = ".") -> Any:
    try:
        return tokenizers.Tokenizer.from_str(source)
    except Exception as error:  # the library has no narrower type
        raise ModelError(f"{path} is not a valid tokenizer: {' '.join(str(error).split()):.200}{advice}") from None


def _add_declared_tokens(backend: Any, folder: Path, settings: dict[str, Any], rows: float) -> None:
    """Fine-tunes often declare their new tokens outside tokenizer.json alone."""
    current = "added_tokens_decoder" in settings
    path = folder / ("tokenizer_config.json" if current else "added_tokens.json")
    known = {entry.content: entry for entry in backend.get_added_tokens_decoder().values()}
    try:
        if current:
            declared = {int(token): entry for token, entry in (settings["added_tokens_decoder"] or {}).items()}
        else:
            declared = _old_declarations(backend, read_optional(path), settings, rows)
        for _, entry in sorted(declared.items()):
            flags, old = {name: entry[name] for name in _FLAGS if name in entry}, known.get(entry["content"])
            if old is None or any(getattr(old, name) != value for name, value in flags.items()):
                backend.add_tokens([tokenizers.AddedToken(entry["content"], **flags)])
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ModelError(f"{path} has a malformed list of added tokens.") from None
    for token, entry in declared.items():
        if (actual := backend.token_to_id(entry["content"])) != token:
            message = "%s gives %.80r the id %d, but tokenizer.json makes it %s. Make the same change in both files."
            logger.warning(message, path, entry["content"], token, actual)
            break


def _old_declarations(backend: Any, ids: dict[str, Any], settings: dict[str, Any], rows: float) -> dict[int, Any]:
    """added_tokens.json may be left from an earlier save, so it counts only for ids that are free and have a row."""
    special = {*named_tokens(settings).values(), *listed_tokens(settings)}
    return {
        token: {"content": text, "special": text in special, "normalized": text not in special}
        for text, token in ids.items()
        if backend.id_to_token(token) is None and token < rows
    }


def _add_special_tokens(backend: Any, settings: dict[str, Any], rows: float) -> None:
    """A token that is only named takes the next id. It stays plain text if the model has no row for that."""
    named, added = named_tokens(settings), backend.get_added_tokens_decoder()
    known, next_id = {entry.content for entry in added.values()}, size_of(backend)
    for text in [*(named[name] for name in _FIRST_NAMES if name in named), *named.values(), *listed_tokens(settings)]:
        new = backend.token_to_id(text) is None
        if text and text not in known and (not new or next_id < rows):
            backend.add_special_tokens([text])
            known.add(text)
            next_id += new


def size_of(backend: Any) -> int:
    """One more than the highest id."""
    size: int = backend.get_vocab_size(with_added_tokens=False)
    return max(size, int(max(backend.get_added_tokens_decoder(), default=0)) + 1)


def _space_as_configured(backend: Any, settings: dict[str, Any]) -> None:
    """Conversions from sentencepiece differ in where they put a space before a word. The settings decide."""
    normalizer = {} if backend.normalizer is None else json.loads(backend.normalizer.__getstate__())
    steps = [step["type"] for step in normalizer.get("normalizers", [normalizer] if normalizer else [])]
    by_normalizer = steps in (["Prepend", "Replace"], ["Replace"]) and backend.pre_tokenizer is None
    if not (by_normalizer or (not steps and isinstance(backend.pre_tokenizer, pre_tokenizers.Metaspace))):
        return
    prefixed = settings.get("add_prefix_space") is not False
    scheme = "never" if not prefixed else "always" if settings.get("legacy") else "first"
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    joining = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(joining + [decoders.Strip(" ", left=1)] * prefixed)
