"""Whether a model would load, judged by its small files and the headers of its weights, here or on the Hub."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from kvell.errors import ModelError
from kvell.models.checkpoint import Headers
from kvell.models.download import CONVERT_TOKENIZER, TOKENIZER_FILE, Repository, explained
from kvell.models.families import Description, describe
from kvell.models.hub import cache_folder, find_local
from kvell.models.layout import file_names, read_config, refuse_adapter
from kvell.models.model import model_of
from kvell.models.remote import remote_headers
from kvell.models.settings import unreadable

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pth", ".gguf")


@dataclass
class Survey:
    """Each part is None if a problem kept it from being found."""

    problems: list[str] = field(default_factory=list)  # each would stop it from loading
    folder: Path | None = None  # with the config and the chat template
    model_type: str | None = None
    description: Description | None = None  # with shapes only
    weights_checked: bool = False  # their headers agree with the config
    download_bytes: int | None = None  # of the weights, if they are not here yet

    @contextmanager
    def noting(self) -> Iterator[None]:
        """One problem must not hide the next: people want to know all that a download would run into."""
        try:
            yield
        except ModelError as error:
            self.problems.append(str(error))
        except OSError as error:
            self.problems.append(str(unreadable(Path(error.filename or "."), error)))


def survey(name: str) -> Survey:
    found = Survey()
    with found.noting():
        if folder := find_local(name):
            _survey_folder(found, folder)
        else:
            _survey_hub(found, name)
    return found


def _survey_folder(found: Survey, folder: Path) -> None:
    """Without any weights, the folder stands for a model that is yet to be fetched."""
    whole = any(name.endswith(_WEIGHT_SUFFIXES) for name in file_names(folder))
    _judge(found, folder, (lambda: Headers(folder)) if whole else None)
    if whole and not (folder / TOKENIZER_FILE).exists():
        raise ModelError(f"{folder} has no {TOKENIZER_FILE}; {CONVERT_TOKENIZER}")


def _survey_hub(found: Survey, model_id: str) -> None:
    def headers() -> Headers:
        with explained(model_id, cache_folder()):
            return remote_headers(repository)

    with explained(model_id, cache_folder()):
        repository, files = Repository(model_id, cache_folder()), list[str]()
        for file in repository.side_files():
            if file != TOKENIZER_FILE:  # it can have tens of megabytes
                repository.fetch(file)
        with found.noting(), explained(model_id, cache_folder()):
            files, _ = repository.weight_files()
            found.download_bytes = sum(repository.offered[file] for file in files)
    _judge(found, repository.snapshot, headers if files else None)
    # The cache's folder means nothing to the reader.
    found.problems = [problem.replace(str(repository.snapshot), model_id) for problem in found.problems]
    repository.require_tokenizer()


def _judge(found: Survey, folder: Path, headers: Callable[[], Headers] | None) -> None:
    """The steps of `load_model`."""
    found.folder = folder
    with found.noting():
        refuse_adapter(folder)
        config = read_config(folder)
        found.model_type = config.text("model_type")
        found.description = describe(config)
        if found.description.refusal:
            raise found.description.refusal
        if headers:
            weights = headers()
            found.description = describe(config, weights)
            weights.refuse_unused()
            found.weights_checked = True
        model_of(folder, found.description)
