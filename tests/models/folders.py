"""Ways to edit a model folder, and to look at what comes of it."""

import json
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from kvell.errors import ModelError
from kvell.models import load_model

INDEX = "model.safetensors.index.json"


def edit_json(path: Path, **changes: Any) -> None:
    values = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(values | changes))


def edit_weights(folder: Path, edit: Callable[[dict[str, np.ndarray]], object]) -> None:
    weights = load_file(folder / "model.safetensors")
    edit(weights)
    (folder / "model.safetensors").unlink()  # it may be a link into the Hub's cache
    save_file(weights, folder / "model.safetensors")


def split_into_shards(folder: Path, count: int = 3) -> list[Path]:
    weights = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    shards = [f"model-{number + 1:05}-of-{count:05}.safetensors" for number in range(count)]
    weight_map = {name: shards[position % count] for position, name in enumerate(sorted(weights))}
    for shard in shards:
        save_file({name: weights[name] for name in weights if weight_map[name] == shard}, folder / shard)
    edit_json(folder / INDEX, weight_map=weight_map)
    return [folder / shard for shard in shards]


def contents(part: Any) -> Any:
    """A program as plain values that compare with ==, wherever its weights are stored."""
    if hasattr(part, "read"):
        part = part.read()
    if isinstance(part, np.ndarray):
        return part.shape, str(part.dtype), part.tobytes()
    if is_dataclass(part):
        return [contents(getattr(part, field.name)) for field in fields(part)]
    return [contents(item) for item in part] if isinstance(part, tuple) else part


def refusal(source: Any, attempt: Callable[[Any], object] = load_model) -> str:
    """The message with which `source` is refused: one line, with a fix after the cause."""
    with pytest.raises(ModelError) as caught:
        attempt(source)
    message = str(caught.value)
    assert "\n" not in message
    assert "; " in message
    return message
