"""From a name to a folder or a file: a local one, a complete copy in the Hugging Face cache, or a download.

The cache is read without huggingface_hub, whose import would be a large share of start-up.
"""

from __future__ import annotations

import os
import re
from pathlib import Path

from kvell.errors import ModelError
from kvell.models.checkpoint import read_index
from kvell.models.download import TOKENIZER_FILE, download, explained, small_files
from kvell.models.gguf import ollama
from kvell.models.gguf.file import MAGIC
from kvell.models.gguf.hub import cached_gguf, find_offer, repository_folder
from kvell.models.layout import CONFIG_FILE, INDEX_FILE, SINGLE_FILE, file_names, numbered_shards
from kvell.models.settings import Settings

_HUB_ID = re.compile(r"(?:(?:hf|huggingface)\.co/)?((?:\w[\w.-]*/)?\w[\w.-]*)(?::(\w[\w./-]*))?", re.ASCII)


def find_model(name: str) -> Path:
    """What `load_model` takes for this name. A path wins over a name that is spelled the same."""
    if found := find_local(name):
        return found
    (model_id, tag), cache = hub_name(name), cache_folder()
    with explained(model_id, cache):
        offer = find_offer(model_id, tag)
        return offer.download(cache) if offer else download(model_id, cache)


def find_local(name: str) -> Path | None:
    """None for a Hub id of which there is no complete copy here."""
    if not name:
        raise ModelError("the model's name is empty; give a folder, a GGUF file or a Hub id such as owner/name")
    try:
        path = Path(name).expanduser()
        if path.is_dir():
            return path
        if path.exists():
            if _may_be_gguf(path):
                return path
            raise ModelError(
                f"{name!r} is a file, but not GGUF; name the folder that holds {CONFIG_FILE} and safetensors weights"
            )
    except (OSError, RuntimeError) as error:  # RuntimeError: an unknown ~user
        raise ModelError(f"cannot open {name!r} ({error}); check the path and its permissions") from error
    if name.startswith(ollama.PREFIX):
        return ollama.find_manifest(name)
    model_id, tag = hub_name(name)
    repository = repository_folder(cache_folder(), model_id)
    return (None if tag else _cached_copy(repository)) or cached_gguf(repository, tag)


def hub_name(name: str) -> tuple[str, str | None]:
    """The repository and the tag. As in Ollama, `latest` is no tag."""
    match = _HUB_ID.fullmatch(name)
    if name.endswith(".gguf") and not (match and match[2]):
        raise ModelError(f"there is no file {name!r}; check the path, or for a file on the Hub write owner/name:TAG")
    if not match:
        raise ModelError(f"{name!r} is neither a folder nor a Hub id such as owner/name; check the spelling")
    if match[2] and "/" not in match[1]:
        raise ModelError(
            f"{name!r} has no owner; write ollama:{name} for Ollama's model, or owner/{name} for the Hub's"
        )
    return match[1], None if match[2] == "latest" else match[2]


def _may_be_gguf(path: Path) -> bool:
    """A damaged one is left for its reader to explain."""
    if not path.is_file():  # reading a pipe would wait for ever
        return False
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC or path.suffix == ".gguf" or ollama.is_manifest(path)


def cache_folder() -> Path:
    """Where huggingface_hub keeps its cache, by the same variables."""
    home = os.getenv("HF_HOME") or f"{os.getenv('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    folder = os.getenv("HF_HUB_CACHE") or os.getenv("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(folder)).expanduser()


def _cached_copy(repository: Path) -> Path | None:
    """The cache names a file only when it is whole, and `download` fetches the weights last."""
    try:
        commit = (repository / "refs" / "main").read_text().strip()
        snapshot = repository / "snapshots" / commit
        needed = {CONFIG_FILE, TOKENIZER_FILE, *_weight_files(snapshot), *_listed_small_files(repository, commit)}
        return snapshot if all((snapshot / file).exists() for file in needed) else None
    except (OSError, ValueError, ModelError):
        return None


def _weight_files(snapshot: Path) -> list[str]:
    names = file_names(snapshot)
    if SINGLE_FILE in names:
        return [SINGLE_FILE]
    if INDEX_FILE in names:
        return [*read_index(snapshot / INDEX_FILE).values()]
    return numbered_shards(names, snapshot) or [SINGLE_FILE]


def _listed_small_files(repository: Path, commit: str) -> list[str]:
    """Another program may have cached the weights without, say, the chat template. The cached listing tells."""
    try:
        listed = Settings.read(repository / "trees" / f"{commit}.json").section("files")
    except ModelError:
        return []
    return small_files(listed.values)
