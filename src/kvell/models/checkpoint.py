"""The weights of a model folder, in one file or in shards, handed out by name and expected shape."""

from __future__ import annotations

from pathlib import Path, PurePosixPath

import numpy as np

from kvell.backends.program import Floats
from kvell.errors import ModelError
from kvell.models.settings import FETCH_AGAIN, Settings, brief
from kvell.models.tensors import FLOAT_TYPES, Tensor, read_header

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


def read_index(path: Path) -> dict[str, str]:
    """Each tensor's shard, as a path within the index's folder."""
    index = Settings.read(path)
    shards = index.section("weight_map")
    if not shards.values:
        raise index.invalid("weight_map", "an object that names each tensor's file")
    for tensor, shard in shards.values.items():
        # Judged by name, not by where links lead: the Hub's cache is made of links to another folder.
        if not (tensor.isprintable() and isinstance(shard, str) and _is_shard_name(shard)):
            raise ModelError(
                f"{path} puts {brief(tensor)} in {brief(shard)}; it must name a .safetensors file inside the folder"
            )
    return shards.values


def _is_shard_name(name: str) -> bool:
    path = PurePosixPath(name)
    return name.isprintable() and path.suffix == ".safetensors" and not path.is_absolute() and ".." not in path.parts


class Checkpoint:
    """Reads headers only, and remembers which tensors were asked for."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._taken: set[str] = set()
        # As in transformers, the single file wins over an index.
        if (folder / SINGLE_FILE).exists():
            self._tensors = read_header(folder / SINGLE_FILE)
        elif (folder / INDEX_FILE).exists():
            self._tensors = _read_shards(folder)
        else:
            raise ModelError(
                f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}; "
                "download the weights as safetensors (.bin, .pth and .gguf files are not read)"
            )

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def take(self, name: str, *shape: int) -> Tensor:
        tensor = self._tensors.get(name)
        if tensor is None:
            raise ModelError(
                f"{self.folder}: the weights lack {name}, which config.json calls for; use matching config and weights"
            )
        if tensor.dtype not in FLOAT_TYPES:
            raise ModelError(
                f"{tensor.path}: {name} has type {brief(tensor.dtype)}; use a checkpoint in {', '.join(FLOAT_TYPES)}"
            )
        if tensor.shape != shape:
            raise ModelError(
                f"{tensor.path}: {name} has shape {list(tensor.shape)} but config.json implies {list(shape)}; "
                "use matching config and weights"
            )
        self._taken.add(name)
        return tensor

    def vector(self, name: str, length: int) -> Floats:
        tensor = self.take(name, length)
        stored = tensor.read()
        values = (
            (stored.astype(np.uint32) << 16).view(np.float32) if tensor.dtype == "BF16" else stored.astype(np.float32)
        )
        if not np.isfinite(values).all():
            raise ModelError(f"{tensor.path}: {name} holds NaN or infinity; {FETCH_AGAIN}")
        return values

    def untaken(self) -> list[str]:
        return sorted(self._tensors.keys() - self._taken)


def _read_shards(folder: Path) -> dict[str, Tensor]:
    index = read_index(folder / INDEX_FILE)
    headers = {shard: read_header(folder / shard) for shard in sorted(set(index.values()))}
    for name, shard in index.items():
        if name not in headers[shard]:
            raise ModelError(f"{folder / shard} lacks {name}, which {INDEX_FILE} places there; {FETCH_AGAIN}")
    return {name: headers[shard][name] for name, shard in index.items()}
