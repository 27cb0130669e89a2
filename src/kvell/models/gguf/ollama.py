"""Models in Ollama's store, which are read where they lie. A manifest names the GGUF blob and the sampling defaults."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kvell.errors import ModelError
from kvell.models.gguf.names import listing
from kvell.models.settings import Settings

PREFIX = "ollama:"

_MANIFESTS = "manifests"
_DEFAULTS = ("registry.ollama.ai", "library")  # the host and the namespace
# A user's own, and then those of the Linux service.
_USUAL_STORES = (
    "~/.ollama/models",
    "/usr/share/ollama/.ollama/models",
    "/var/lib/ollama/.ollama/models",
    "/var/lib/ollama",
)
_NAME = re.compile(r"(?P<path>(?:(?:\w[\w.:-]*/)?\w[\w.-]*/)?\w[\w.-]*)(?::(?P<tag>\w[\w.-]*))?", re.ASCII)
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_LAYER = "application/vnd.ollama.image."


class Layers(NamedTuple):
    model: Path
    parameters: Settings | None


def find_manifest(name: str) -> Path:
    """For `ollama:[[HOST/]NAMESPACE/]NAME[:TAG]`, in any case, as Ollama takes it."""
    if not (match := _NAME.fullmatch(name.removeprefix(PREFIX))):
        raise ModelError(f"{name!r} is no name of an Ollama model; write it as ollama:NAME:TAG, as `ollama list` does")
    given = match["path"].split("/")
    wanted = [part.lower() for part in (*_DEFAULTS[: 3 - len(given)], *given, match["tag"] or "latest")]
    stores = _stores()
    manifests = [path for store in stores for path in _manifests(store)]
    for path in manifests:
        if [part.lower() for part in path.parts[-4:]] == wanted:
            return path
    pull = f"run `ollama pull {match[0]}`"
    if manifests:
        known = listing(sorted({*map(_short_name, manifests)}))
        raise ModelError(f"Ollama's store has no {match[0]}; {pull}, or name one that it has: {known}")
    for store in stores:
        if closed := _closed(store / _MANIFESTS):
            raise ModelError(f"{closed} may not be read; join the group that owns it, or set OLLAMA_MODELS to a copy")
    raise ModelError(f"there are no Ollama models in {stores[0]}; {pull}, or set OLLAMA_MODELS to its store")


def is_manifest(path: Path) -> bool:
    return path.parts[-5:-4] == (_MANIFESTS,) and path.suffix != ".gguf"


def read_manifest(path: Path) -> Layers:
    manifest, blobs, found = Settings.read(path), path.parents[4] / "blobs", dict[str, Path]()

    def are_layers(value: object) -> bool:
        return isinstance(value, list) and all(isinstance(layer, dict) for layer in value)

    for number, values in enumerate(manifest.get("layers", [], are_layers, "a list of objects")):
        layer = Settings(path, values, f"layers[{number}].")
        if (kind := layer.text("mediaType").removeprefix(_LAYER)) in ("model", "params", "adapter"):
            if not (digest := _DIGEST.fullmatch(layer.text("digest"))):  # so it cannot lead out of blobs/
                raise layer.invalid("digest", "sha256: and 64 hexadecimal digits")
            found.setdefault(kind, blobs / f"sha256-{digest[1].lower()}")
    name = _short_name(path)
    if "adapter" in found:
        raise ModelError(f"{name} has a LoRA adapter, which Kvell cannot apply; merge it in with llama-export-lora")
    if "model" not in found:
        raise ModelError(f"{name} has no GGUF weights in {path}; use a model that is not a cloud or MLX one")
    for blob in found.values():
        if not blob.exists():
            raise ModelError(f"{name} lacks its blob {blob}; run `ollama pull {name.removeprefix(PREFIX)}` again")
    return Layers(found["model"], Settings.read(found["params"]) if "params" in found else None)


def _stores() -> list[Path]:
    chosen = os.getenv("OLLAMA_MODELS", "").strip().strip("\"'")
    stores = [*map(Path, [chosen] if chosen else _USUAL_STORES)]
    with suppress(RuntimeError):  # there is no home folder
        stores[0] = stores[0].expanduser()
    return stores


def _manifests(store: Path) -> list[Path]:
    try:
        return sorted(path for path in (store / _MANIFESTS).glob("*/*/*/[!.]*") if path.is_file())
    except OSError:
        return []


def _closed(folder: Path) -> Path | None:
    """The first folder on the way that exists and may not be entered."""
    steps = (*reversed(folder.parents), folder)
    return next((step for step in steps if os.access(step, os.F_OK) and not os.access(step, os.X_OK)), None)


def _short_name(manifest: Path) -> str:
    *place, tag = manifest.parts[-4:]
    name = "/".join(place).removeprefix("/".join(_DEFAULTS) + "/").removeprefix(_DEFAULTS[0] + "/")
    return f"{PREFIX}{name}:{tag}"
