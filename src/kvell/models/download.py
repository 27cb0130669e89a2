"""Fetches from the Hugging Face Hub the files that Kvell reads, and no others."""

from __future__ import annotations

import errno
import re
from collections.abc import Iterable
from pathlib import Path

from kvell.errors import ModelError
from kvell.models.checkpoint import read_index
from kvell.models.families import check_config
from kvell.models.generation import GENERATION_FILE
from kvell.models.layout import (
    ADAPTER_FILE,
    CONFIG_FILE,
    INDEX_FILE,
    MERGE_FIRST,
    SINGLE_FILE,
    numbered_shards,
    read_config,
)

TOKENIZER_FILE = "tokenizer.json"
CONVERT_TOKENIZER = "use a copy with a converted one, since tokenizer.model and Kimi's tiktoken.model are not read"
_SMALL_FILES = (GENERATION_FILE, TOKENIZER_FILE, "tokenizer_config.json", "special_tokens_map.json")
_RARELY_NEEDED = {"added_tokens.json", ADAPTER_FILE}  # fetched, but a cached copy counts as whole without them
_TEMPLATE_FILE = re.compile(r"(chat_template|additional_chat_templates/[\w-]+)\.jinja")
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST)


def small_files(offered: Iterable[str]) -> list[str]:
    """Those of a repository's files that Kvell reads beside the config and the weights."""
    return sorted(file for file in offered if file in _SMALL_FILES or _TEMPLATE_FILE.fullmatch(file))


def download(model_id: str, cache: Path) -> Path:
    """Files that are already in the cache are not fetched again."""
    try:
        return _fetch_model(model_id, cache)
    except ModelError:
        raise
    except Exception as error:  # the types depend on the hub client's version, HTTP library and storage back end
        raise ModelError(f"cannot download {model_id}: {_explain(error, cache)}") from error


def _fetch_model(model_id: str, cache: Path) -> Path:
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, list_repo_files
    from huggingface_hub.errors import EntryNotFoundError

    try:  # with no network this fails at once, where a download would retry for half a minute
        get_hf_file_metadata(hf_hub_url(model_id, CONFIG_FILE))
    except EntryNotFoundError:
        if ADAPTER_FILE in list_repo_files(model_id):
            raise ModelError(f"{model_id} is only an adapter, which Kvell cannot apply; {MERGE_FIRST}") from None
        raise
    # The config comes first, so that a model that cannot run costs a kilobyte.
    snapshot = Path(hf_hub_download(model_id, CONFIG_FILE, cache_dir=cache)).parent
    check_config(read_config(snapshot))
    commit = snapshot.name  # keeps the files of one version together if the repository changes meanwhile

    def fetch(file: str) -> Path:
        return Path(hf_hub_download(model_id, file, revision=commit, cache_dir=cache))

    offered = set(list_repo_files(model_id, revision=commit))
    weights = {SINGLE_FILE} & offered
    if not weights:
        index = read_index(fetch(INDEX_FILE)) if INDEX_FILE in offered else {}
        weights = set(index.values() or numbered_shards(offered, model_id))
    if not weights:
        raise ModelError(f"{model_id} has no {SINGLE_FILE} or shards of it; use a copy with safetensors weights")
    if TOKENIZER_FILE not in offered:
        raise ModelError(f"{model_id} has no {TOKENIZER_FILE}; {CONVERT_TOKENIZER}")
    if absent := weights - offered:
        raise ModelError(f"{model_id} lacks {min(absent)}, which its {INDEX_FILE} names; use a complete copy")
    for file in [*small_files(offered), *sorted(_RARELY_NEEDED & offered), *sorted(weights)]:
        fetch(file)
    return snapshot


def _explain(error: BaseException, cache: Path) -> str:
    """The cause and the fix, from the first error in the chain that tells."""
    from huggingface_hub import errors

    cause: BaseException | None = error
    while cause is not None:
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(cause, errors.GatedRepoError):
            return "it is gated; accept its licence on huggingface.co and set HF_TOKEN"
        if isinstance(cause, errors.EntryNotFoundError) and status == 404:
            return f"it has no {CONFIG_FILE}; use a model in the transformers format, with safetensors weights"
        if status == 403:  # such as a fine-grained token that may not read gated repositories
            said = " ".join(str(getattr(cause, "server_message", None) or "no reason").split())
            return f"the Hub refused access ({said!r:.400}); check the permissions of HF_TOKEN"
        if isinstance(cause, errors.HFValidationError) or status in (401, 404):
            return "no such folder, and no such model on the Hub; check the spelling, or set HF_TOKEN if it is private"
        if status is not None:
            return f"the Hub answered with HTTP {status}; try again later"
        if isinstance(cause, errors.OfflineModeIsEnabled):
            return "it is not fully cached and HF_HUB_OFFLINE is set; unset that, or name a local folder"
        if isinstance(cause, OSError) and cause.errno in _DISK_FAULTS:
            return f"cannot write to {cache} ({cause.strerror}); fix that, or set HF_HOME to another folder"
        cause = cause.__cause__
    return f"the connection failed ({type(error).__name__}); check the network and try again, or name a local folder"
