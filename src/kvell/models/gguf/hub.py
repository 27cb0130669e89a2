"""GGUF models on the Hugging Face Hub and in its cache. Of a repository's many files, only one model's are fetched."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.parse import quote

from kvell.errors import ModelError
from kvell.models.gguf.file import Header, parse_header
from kvell.models.gguf.names import choose, exactly_tagged, models_among, parts_of
from kvell.models.gguf.reader import Gguf
from kvell.models.gguf.splits import read_model_header
from kvell.models.gguf.vocabulary import tokenizer_json
from kvell.models.layout import CONFIG_FILE
from kvell.models.remote import CONNECTIONS, opening


@dataclass(frozen=True)
class Offer:
    """One model of a repository. Use it within `explained`."""

    model_id: str
    commit: str
    sizes: dict[str, int]  # of its parts, in order
    tag: str | None

    def headers(self) -> Gguf:
        """By range requests."""
        from huggingface_hub import hf_hub_url

        def header(file: str) -> Header:
            url = hf_hub_url(self.model_id, file, revision=self.commit)
            return parse_header(Path(self.model_id, file), self.sizes[file], partial(opening, url))

        with ThreadPoolExecutor(CONNECTIONS) as pool:
            headers = {each.path: each for each in pool.map(header, self.sizes)}
        return Gguf(read_model_header(next(iter(headers)), headers.__getitem__))

    def download(self, cache: Path) -> Path:
        """The first part. A model that cannot run costs only its header."""
        from huggingface_hub import hf_hub_download

        model = self.headers()
        model.describe(readable=False)
        tokenizer_json(model.header)
        paths = [hf_hub_download(self.model_id, file, revision=self.commit, cache_dir=cache) for file in self.sizes]
        (note := _note(repository_folder(cache, self.model_id), self.tag)).parent.mkdir(exist_ok=True)
        note.write_text(next(iter(self.sizes)))
        return Path(paths[0])


def find_offer(model_id: str, tag: str | None) -> Offer | None:
    """None if there is no tag, and the repository has safetensors or no GGUF model. Use it within `explained`."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url, list_repo_tree
    from huggingface_hub.errors import EntryNotFoundError

    with suppress(EntryNotFoundError):  # with no network this fails at once, where a listing would be retried
        get_hf_file_metadata(hf_hub_url(model_id, CONFIG_FILE))
    offered = {entry.path: entry.size for entry in list_repo_tree(model_id, recursive=True) if hasattr(entry, "size")}
    models = models_among(offered)
    if not tag and (not models or any(file.endswith(".safetensors") and "/" not in file for file in offered)):
        return None
    files = parts_of(choose(models, tag, model_id))
    if absent := [file for file in files if file not in offered]:
        raise ModelError(f"{model_id} lacks the part {absent[0]}; use another tag, or a complete copy")
    # The commit keeps the parts of one version together if the repository changes meanwhile.
    commit = get_hf_file_metadata(hf_hub_url(model_id, files[0])).commit_hash or "main"
    return Offer(model_id, commit, {file: offered[file] for file in files}, tag)


def repository_folder(cache: Path, model_id: str) -> Path:
    return cache / f"models--{model_id.replace('/', '--')}"


def cached_gguf(repository: Path, tag: str | None) -> Path | None:
    """Tags are fetched at different times, so any snapshot will do, the latest first."""
    with suppress(OSError, ValueError):
        note = _note(repository, tag)
        tag = note.read_text() if not tag or note.exists() else tag
        for snapshot in sorted(repository.glob("snapshots/*"), key=lambda path: -path.stat().st_mtime_ns):
            found = exactly_tagged(models_among(str(path.relative_to(snapshot)) for path in snapshot.rglob("*")), tag)
            if len(found) == 1 and all((snapshot / part).exists() for part in parts_of(found[0])):
                return snapshot / found[0]
    return None


def _note(repository: Path, tag: str | None) -> Path:
    """Holds the name of the file that a tag chose. That depends on the files that were not fetched, too."""
    return repository / "kvell-tags" / quote((tag or "latest").lower(), safe="")
