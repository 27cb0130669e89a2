"""Reading the tokenizer's files in a model folder, or what a GGUF file has in their place."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from kvell.errors import ModelError
from kvell.models.gguf.file import Header, read_header
from kvell.models.gguf.vocabulary import tokenizer_settings
from kvell.models.settings import Settings, read_bytes


def read_text(path: Path) -> str:
    """The file's text, in any encoding that `Settings.read` takes."""
    data = read_bytes(path)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} is not valid UTF-8 at byte {error.start}; save it as UTF-8") from None


def read_optional(path: Path) -> dict[str, Any]:
    return Settings.read(path).values if path.exists() else {}


def read_settings(model: Path | Header) -> dict[str, Any]:
    """tokenizer_config.json, with the gaps filled from the older special_tokens_map.json. Both are optional."""
    if isinstance(model, Header):
        return tokenizer_settings(model)
    if model.is_file():
        return tokenizer_settings(read_header(model))
    return read_optional(model / "special_tokens_map.json") | read_optional(model / "tokenizer_config.json")


def named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """The text of bos_token, eos_token and their like, by name."""
    extra = settings.get("extra_special_tokens")
    entries = settings | extra if isinstance(extra, dict) else settings
    texts = {name: _content(value) for name, value in entries.items()}
    return {name: text for name, text in texts.items() if name.endswith("_token") and isinstance(text, str)}


def listed_tokens(settings: dict[str, Any]) -> list[str]:
    """The text of the special tokens that have no name."""
    listed = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    return [text for text in map(_content, listed) if isinstance(text, str)] if isinstance(listed, list) else []


def _content(token: object) -> object:
    return token.get("content") if isinstance(token, dict) else token
