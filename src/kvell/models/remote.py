"""The headers of weights on the Hugging Face Hub, by range requests."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from kvell.models.checkpoint import Headers, read_indexed, read_unindexed
from kvell.models.download import Repository
from kvell.models.tensors import Tensor, parse_header

CONNECTIONS = 8  # large models have over a hundred shards
_CHUNK_BYTES = 1 << 16


def remote_headers(repository: Repository) -> Headers:
    from huggingface_hub import hf_hub_url

    (files, index), place = repository.weight_files(), Path(repository.model_id)

    def header(file: str) -> dict[str, Tensor]:
        url = hf_hub_url(repository.model_id, file, revision=repository.commit)
        return parse_header(place / file, repository.offered[file], partial(opening, url))

    with ThreadPoolExecutor(CONNECTIONS) as pool:
        header_of = dict(zip((place / file for file in files), pool.map(header, files), strict=True)).__getitem__
    return Headers(place, read_indexed(place, index, header_of) if index else read_unindexed(place, files, header_of))


def opening(url: str, size: int) -> bytes:
    """A mirror may ignore the range. So it starts at 0, and the connection is dropped once there is enough."""
    from huggingface_hub import constants, get_session
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    headers = build_hf_headers() | {"Range": f"bytes=0-{size - 1}", "Accept-Encoding": "identity"}
    options = {"headers": headers, "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT}
    session: Any = get_session()
    httpx = callable(session.stream)  # before version 1, the Hub's client used requests
    with session.stream("GET", url, **options) if httpx else session.get(url, stream=True, **options) as response:
        response.raise_for_status()
        data = bytearray()
        for chunk in (response.iter_bytes if httpx else response.iter_content)(_CHUNK_BYTES):
            data += chunk
            if len(data) > size:
                break
    return bytes(data[:size])
