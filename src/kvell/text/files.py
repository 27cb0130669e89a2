"""Reading the tokenizer's files in a model folder."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from kvell.errors import ModelError


def read_text(path: Path) -> str:
    """The file's text, also when an editor has saved it with a byte order mark or as UTF-16."""
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except FileNotFoundError:
        raise ModelError(f"{path} is missing; copy it from the original model.") from None
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} is not valid UTF-8 at byte {error.start}.") from None


def read_settings(folder: Path) -> dict[str, Any]:
    """tokenizer_config.json, with the gaps filled from the older special_tokens_map.json. Both are optional."""
    return _read_object(folder / "special_tokens_map.json") | _read_object(folder / "tokenizer_config.json")


def named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """The text of bos_token, eos_token and their like, by name."""
    extra = settings.get("extra_special_tokens")
    entries = settings | extra if isinstance(extra, dict) else settings
    texts = {name: value.get("content") if isinstance(value, dict) else value for name, value in entries.items()}
    return {name: text for name, text in texts.items() if name.endswith("_token") and isinstance(text, str)}


def _read_object(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise ModelError(f"{path} must hold a JSON object.")
    return value
